"""What can become of another engine's option, and readers of its value.

A value is text if it comes from a command line, and anything if it comes from Python.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forerun.config.checks import brief

Settings = dict[str, Any]  # under Forerun's names


class Notice(NamedTuple):
    reason: str


class Substitute(NamedTuple):
    """The nearest that Forerun has, with a notice."""

    settings: Settings
    effect: str


class Refusal(NamedTuple):
    advice: str


Outcome = Settings | Notice | Substitute | Refusal
Rule = Callable[[Any], Outcome]  # a ValueError from it is a refusal too
Reader = Callable[[Any], Any]

TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
AS_IT_IS = Notice("Forerun works that way already")


def ignored(reason: str) -> Rule:
    return lambda _: Notice(reason)


def refused(advice: str, *harmless: object) -> Rule:
    """With no `harmless` values named, they are false and anything empty."""

    def rule(value: Any) -> Outcome:
        if harmless:
            is_harmless = any(_same(value, it) for it in harmless)
        else:
            is_harmless = value is False or (hasattr(value, "__len__") and not len(value))
        return AS_IT_IS if is_harmless else Refusal(advice)

    return rule


def sets(target: str, read: Reader = lambda value: value) -> Rule:
    """`target` may be a path, as in `speculative_config.model`. A reader's None is the default."""
    return lambda value: {} if (it := read(value)) is None else nested(target.split("."), it)


def by_value(outcomes: Mapping[object, Outcome], otherwise: Rule) -> Rule:
    def rule(value: Any) -> Outcome:
        for known, outcome in outcomes.items():
            if _same(value, known):
                return outcome
        return otherwise(value)

    return rule


def nested(path: list[str], value: Any) -> Any:
    return functools.reduce(lambda inner, key: {key: inner}, reversed(path), value)


def literal(value: Any) -> Any:
    """The number or other JSON that a text spells, or else the text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def count(value: Any) -> Any:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmKM])", value) if isinstance(value, str) else None
    if not match:
        return literal(value)
    return round(float(match[1]) * {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}[match[2]])


def unless(*automatic: object, read: Reader = count) -> Reader:
    """For options in which these values leave the choice to the engine."""
    return lambda value: None if any(_same(value, it) for it in automatic) else read(value)


def truth(value: str) -> bool:
    if value.lower() not in TRUTHS:
        raise ValueError(f"expected on, off or auto, not {brief(value)}")
    return TRUTHS[value.lower()]


def positive(value: Any) -> float:
    number = literal(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < 1e300:
        raise ValueError(f"expected a positive number, not {brief(value)}")
    return number


def mapping(value: Any) -> dict[str, Any]:
    found = literal(value)
    if not isinstance(found, Mapping) or not all(isinstance(key, str) for key in found):
        raise ValueError(f"expected a JSON object, not {brief(value)}")
    return dict(found)


def file_text(path: Any) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ValueError(f"cannot read {path}: {reason}") from None


def _same(value: Any, known: object) -> bool:
    if isinstance(value, str) and isinstance(known, str):
        return value.lower() == known
    value = literal(value)
    return isinstance(value, int | float | list | dict) and value == known
