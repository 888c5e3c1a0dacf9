"""What a generating route must provide: the engine's requests, and the words for their deltas."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from forerun.engine.request import Request
from forerun.errors import ForerunError, OptionError
from forerun.outputs import Delta, RequestOutput
from forerun.server.errors import ApiError, error_about, translate
from forerun.server.options import ChoiceOptions, Options
from forerun.server.wire import Json, encode, new_id, pieces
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


class ResponseBuilder(ABC):
    """A whole reply is a stream in which each choice came as one delta, so the two agree."""

    repeats_itself = False  # as a stream ends, so that it must hold all that it has sent

    def __init__(self, id_prefix: str, options: Options, requests: Sequence[Request]) -> None:
        self.id = new_id(id_prefix)
        self.is_streamed = bool(options.stream)
        self.requests = requests
        self._grammar_field = options.field_of("structured_outputs")

    def explain(self, error: ForerunError | ApiError) -> ApiError:
        """For a failure in mid-reply, which is the request's fault if its grammar caused it."""
        if isinstance(error, OptionError):
            return error_about(self._grammar_field, error)
        return translate(error)

    def begin(self) -> Iterable[str]:
        """In pieces, the server-sent events before any token. The next four give the others."""
        return ()

    def keep_alive(self) -> Iterable[str]:
        return [": keep-alive\n\n"]

    @abstractmethod
    def push(self, delta: Delta) -> Iterable[str]: ...

    @abstractmethod
    def end(self, usage: Usage) -> Iterable[str]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterable[str]: ...

    @abstractmethod
    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        """The body of a reply that is not streamed, from one delta for each choice, in order."""


class ChoicesBuilder(ResponseBuilder):
    """The envelope that chat and completions share."""

    def __init__(
        self,
        id_prefix: str,
        kind: str,
        model: str,
        options: ChoiceOptions,
        requests: Sequence[Request],
    ) -> None:
        super().__init__(id_prefix, options, requests)
        self._envelope = {
            "id": self.id,
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._shows_ids = bool(options.return_token_ids)
        self._shows_usage = bool(options.stream_options and options.stream_options.include_usage)
        # All that a chunk repeats is encoded once.
        repeated = self._envelope | ({"usage": None} if self._shows_usage else {})
        self._chunk_start = f'data: {encode(repeated)[:-1]},"choices":['

    def end(self, usage: Usage) -> Iterator[str]:
        if self._shows_usage:
            yield from event(self._body([], usage))
        yield "data: [DONE]\n\n"

    def fail(self, error: ApiError) -> Iterator[str]:
        yield from event(error.body())
        yield "data: [DONE]\n\n"

    def _chunk(self, choice: Json) -> Iterator[str]:
        yield self._chunk_start
        yield from pieces(choice)
        yield "]}\n\n"

    def _body(self, choices: list[Json], usage: Usage) -> Json:
        counts = usage.for_choices(self._reasoning_tokens())
        return self._envelope | {"choices": choices, "usage": counts}

    def _reasoning_tokens(self) -> int:
        return 0


def event(data: Json) -> Iterator[str]:
    yield "data: "
    yield from pieces(data)
    yield "\n\n"


def named_event(data: Json) -> Iterator[str]:
    yield f"event: {data['type']}\n"
    yield from event(data)
