"""The tokens that a request used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forerun.engine.request import Request
from forerun.outputs import RequestOutput
from forerun.server.wire import Json
from forerun.speculation.prediction import count_foreseen


@dataclass(slots=True)
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    accepted_prediction: int = 0
    rejected_prediction: int = 0

    @classmethod
    def of(cls, requests: Sequence[Request], results: Mapping[int, RequestOutput]) -> "Usage":
        usage = cls()
        for index, request in enumerate(requests):
            usage.prompt += len(request.prompt_ids)
            usage.cached += results[index].metrics.cached_tokens
            for output in results[index].outputs:
                usage.completion += len(output.token_ids)
                if request.compiled and request.compiled.prediction:
                    accepted, rejected = count_foreseen(
                        request.compiled.prediction, request.prompt_ids, output.token_ids
                    )
                    usage.accepted_prediction += accepted
                    usage.rejected_prediction += rejected
        return usage

    def for_choices(self, reasoning: int) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {
                "reasoning_tokens": reasoning,
                "accepted_prediction_tokens": self.accepted_prediction,
                "rejected_prediction_tokens": self.rejected_prediction,
            },
        }

    def for_response(self, reasoning: int) -> Json:
        return {
            "input_tokens": self.prompt,
            "output_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": reasoning},
        }
