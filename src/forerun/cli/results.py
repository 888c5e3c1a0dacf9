"""A finished request as a JSON row, and as the closing line."""

import dataclasses
from typing import Any

from forerun.outputs import Metrics, RequestOutput


def as_row(result: RequestOutput) -> dict[str, Any]:
    metrics = dataclasses.asdict(result.metrics)
    return {
        "outputs": result.outputs,
        "prompt_token_ids": result.prompt_token_ids,
        "prompt_logprobs": result.prompt_logprobs,
        "metrics": metrics | {"tokens_per_step": result.metrics.tokens_per_step},
    }


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def speed(metrics: Metrics, tokens_per_second: float, isa: str) -> str:
    return (
        f"{count(metrics.generated_tokens, 'token')}, {tokens_per_second:.1f} tokens/s, "
        f"{metrics.tokens_per_step:.2f} tokens/step, {isa}"
    )


def summary(result: RequestOutput, isa: str) -> str:
    metrics = result.metrics
    # Each choice's first token comes from the prompt's pass, which is not decoding time.
    tokens, seconds = metrics.generated_tokens - len(result.outputs), metrics.decode_time
    if tokens <= 0 or seconds <= 0:
        tokens, seconds = metrics.generated_tokens, metrics.total_time
    cut = any(output.finish_reason == "length" for output in result.outputs)
    return (
        f"{count(len(result.prompt_token_ids), 'prompt token')} ({metrics.cached_tokens} cached); "
        f"{speed(metrics, tokens / seconds if seconds else 0.0, isa)}"
        f"{'; length limit reached' if cut else ''}"
    )
