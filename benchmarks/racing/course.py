"""What every engine is given, as token ids, so that no tokenizer or template can differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forerun import SamplingParams
from forerun.cli.prompts import Framing
from forerun.cli.rows import read_cases
from racing.engines import Ids

PREFILL_TOKENS = 512
SHORT_CONTEXT, LONG_CONTEXT = 128, 8000
DECODE_TOKENS = 48
CLIENTS, CLIENT_PROMPT_TOKENS, CLIENT_TOKENS = 16, 128, 64
GENERAL_TOKENS, EDIT_TOKENS = 96, 160


@dataclass(frozen=True)
class Job:
    prompts: Sequence[Ids]
    tokens: int
    endless: bool = True


@dataclass(frozen=True)
class Course:
    text: Ids
    jobs: dict[str, list[Job]]


def read_prompts(file: str, encode: Callable[[object], Ids]) -> list[Ids]:
    return [encode(case.prompt) for case in read_cases(file, SamplingParams(), Framing(None))]


def lay_out(general: list[Ids], edits: list[Ids], counts: Sequence[int], rounds: int) -> Course:
    text = [token for prompt in general for token in prompt]
    short = [prompt for prompt in general if len(prompt) <= CLIENT_PROMPT_TOKENS][:CLIENTS]
    if len(text) < (least := max(LONG_CONTEXT, rounds * PREFILL_TOKENS)) or len(short) < CLIENTS:
        raise SystemExit(
            f"the general prompts need {least} tokens in all, "
            f"and {CLIENTS} of at most {CLIENT_PROMPT_TOKENS}"
        )

    def stretches(length: int, tokens: int, count: int) -> list[Job]:
        return [Job([text[n * length :][:length]], tokens) for n in range(count)]

    jobs = {
        "prefill": stretches(PREFILL_TOKENS, 1, rounds),
        "decode": stretches(SHORT_CONTEXT, DECODE_TOKENS, rounds),
        "crowd": [Job(short, CLIENT_TOKENS)],
        "long": stretches(LONG_CONTEXT, DECODE_TOKENS, 1),
        "general": [Job([ids], GENERAL_TOKENS, False) for ids in general[: counts[0]]],
        "edit": [Job([ids], EDIT_TOKENS, False) for ids in edits[: counts[1]]],
    }
    return Course(text, jobs)
