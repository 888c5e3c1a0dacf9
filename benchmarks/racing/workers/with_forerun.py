"""Forerun, through its public API."""

from typing import Any

from forerun import LLM, SamplingParams
from protocol import Generate, Ids, Stopwatch, serve


def load(**options: Any) -> Generate:
    llm = LLM(enable_prefix_caching=False, **options)

    def generate(prompts: list[Ids], tokens: int, endless: bool, watch: Stopwatch) -> list[Ids]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=endless)
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params)
        watch.first_seconds, watch.first_tokens = results[0].metrics.time_to_first_token, 1
        return [result.outputs[0].token_ids for result in results]

    return generate


serve(load)
