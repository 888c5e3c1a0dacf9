"""vLLM's CPU build, through its engine, which tells when a reply's first tokens come."""

import itertools
from typing import Any

from vllm import LLM, SamplingParams

from protocol import Generate, Ids, Stopwatch, serve

_TOKEN_BYTES = 230_000  # of the cache: the 1.7B model's and the draft model's


def load(model: str, context: int, **options: Any) -> Generate:
    engine = LLM(
        model,
        max_model_len=context,
        kv_cache_memory_bytes=(context + 256) * _TOKEN_BYTES,
        max_num_seqs=16,
        enable_prefix_caching=False,
        **options,
    ).llm_engine
    numbers = map(str, itertools.count())

    def generate(prompts: list[Ids], tokens: int, endless: bool, watch: Stopwatch) -> list[Ids]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=endless)
        replies: dict[str, Ids] = {}
        for ids, number in zip(prompts, numbers, strict=False):
            engine.add_request(number, {"prompt_token_ids": ids}, params)
            replies[number] = []
        while engine.has_unfinished_requests():
            for result in engine.step():
                replies[result.request_id] = list(result.outputs[0].token_ids)
                watch.tokens_came(len(replies[result.request_id]))
        return list(replies.values())

    return generate


serve(load)
