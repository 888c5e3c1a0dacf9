"""Structured outputs as Lark, the language that llguidance compiles. Call these in a sandbox."""

import json
from collections.abc import Mapping
from typing import Any

from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError

# A model may write free whitespace without end. One layout also makes the punctuation forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}


def unenforceable(reason: str) -> OptionError:
    return OptionError(f"structured_outputs cannot be enforced: {reason}", "structured_outputs")


def grammar_of(shape: StructuredOutputsParams) -> str:
    if not shape.grammar:
        return f"start: {rule_of(shape)}"
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(shape.grammar)
    except Exception as error:  # the converter raises nothing narrower
        reason = str(error).partition("\n")[0][:200]
        raise OptionError(
            f"structured_outputs: the grammar is neither Lark nor GBNF: {reason}",
            "structured_outputs",
        ) from None


def rule_of(shape: StructuredOutputsParams) -> str:
    """The right-hand side of a rule."""
    from llguidance import regex_to_lark

    if shape.grammar:
        return f"%lark {{\n{grammar_of(shape)}\n}}"
    if shape.regex:
        return f"/{regex_to_lark(shape.regex, '')}/"
    if shape.choice:
        # One regex, since a rule may have only 2,000 alternatives.
        return f"/{'|'.join(choice.translate(_ESCAPES) for choice in shape.choice)}/"
    return json_rule(json.loads(str(shape.json)) if shape.json else {"type": "object"})


def json_rule(schema: Mapping[str, Any]) -> str:
    own = schema.get("x-guidance", {})
    layout = _LAYOUT | own if isinstance(own, dict) and "whitespace_flexible" not in own else own
    return "%json " + json.dumps({**schema, "x-guidance": layout}, ensure_ascii=False)
