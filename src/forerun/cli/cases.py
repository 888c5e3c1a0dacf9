"""A set of prompts to measure or train on, read whole. One bad row refuses the file."""

from collections import Counter
from typing import Any, NamedTuple

from forerun.cli import rows
from forerun.cli.prompts import Framing
from forerun.config import SamplingParams
from forerun.config.checks import brief
from forerun.errors import OptionError, PromptError


class Case(NamedTuple):
    line: int
    category: str
    prompt: Any
    params: SamplingParams


def read_cases(source: str, params: SamplingParams, framing: Framing) -> list[Case]:
    """One from each category in turn, so that any first few are a fair sample."""
    cases = []
    with rows.open_lines(source) as lines:
        rows.require_rows(lines, source)
        for number, line in rows.numbered(lines):
            try:
                row = rows.parse(line)
                category = " ".join(str(row.pop("category", "prompts")).split())
                cases.append(
                    Case(number, category, *rows.interpret(_first_turn(row), params, framing))
                )
            except (PromptError, OptionError) as error:
                raise PromptError(f"{source}, line {number}: {error}") from None
    if not cases:
        raise PromptError(f"{source} holds no prompts")
    seen: Counter[str] = Counter()
    turns = {}
    for case in cases:
        turns[case.line] = seen[case.category]
        seen[case.category] += 1
    return sorted(cases, key=lambda case: turns[case.line])


def _first_turn(row: dict[str, Any]) -> dict[str, Any]:
    """Also takes the prompts of Spec-Bench, MT-Bench and OpenAI's batches, without the rest."""
    match row:
        case {"body": {"messages": messages} | {"input": list(messages)}}:
            return {"messages": messages}
        case {"body": {"prompt": text} | {"input": text}}:
            return {"prompt": text}
        case {"turns": [first, *_]}:
            return {"prompt": first}
        case {"turns": other}:
            raise PromptError(f"turns must be a list of texts, not {brief(other)}")
    return row
