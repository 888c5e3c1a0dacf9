"""The shape that a reply must have, under vLLM's names."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.config import checks
from forerun.config.checks import option, options
from forerun.errors import OptionError

MAX_GRAMMAR_LENGTH = 2**20  # characters of a schema, a regex, a grammar, or all the choices

_text = checks.text(MAX_GRAMMAR_LENGTH)


def _schema(name: str, value: Any) -> str:
    try:
        schema = json.loads(_text(name, value)) if isinstance(value, str) else value
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except OptionError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} must be a JSON schema: {error}", name) from None
    if not isinstance(schema, dict):
        raise checks.refusal(name, "a JSON schema, as an object or as its text", value)
    return str(_text(name, text))


def _choices(name: str, value: Any) -> tuple[str, ...]:
    choices = tuple(_text(name, one) for one in checks.items(name, value, "strings", 2**16))
    if not 0 < sum(map(len, choices)) <= MAX_GRAMMAR_LENGTH:
        raise checks.refusal(name, f"strings of 1 to {MAX_GRAMMAR_LENGTH} characters in all", value)
    return choices


@options()
class StructuredOutputsParams:
    """Give one of these. `grammar` is in GBNF, or in Lark as llguidance reads it."""

    json: str | Mapping[str, Any] | None = option(_schema, default=None)  # stored as text
    json_object: bool = option(checks.boolean, default=False)
    regex: str | None = option(_text, default=None)
    choice: Sequence[str] | None = option(_choices, default=None)  # stored as a tuple
    grammar: str | None = option(_text, default=None)

    def __post_init__(self) -> None:
        names = [field.name for field in dataclasses.fields(self)]
        if sum(bool(getattr(self, name)) for name in names) != 1:
            raise OptionError(
                f"structured_outputs takes exactly one of {', '.join(names)}", "structured_outputs"
            )


def structured_outputs(name: str, value: Any) -> StructuredOutputsParams:
    if isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise checks.refusal(name, 'a mapping such as {"regex": "[0-9]+"}', value)
    try:
        return StructuredOutputsParams(**value)
    except OptionError as error:
        where = "" if error.option == name else f"{name}: "
        raise OptionError(f"{where}{error}", name) from None
