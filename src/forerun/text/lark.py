"""Structured outputs as Lark, the language that llguidance compiles. Call these in a sandbox."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError

# A model may write free whitespace without end. One layout also makes the punctuation forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
_DEFINITION = re.compile(r"^[ \t]*[?!]?([\w-]+)[ \t]*(?:\[.*?\]|\.-?\d+)?[ \t]*:", re.MULTILINE)
_LITERAL = re.compile(r'("(?:description|title)": )?("(?:\\.|[^"\\\n])*+"|/(?:\\.|[^/\\\n])++/)')
_TERMINAL = re.compile(r"\b_?[A-Z][A-Z0-9_-]*")
_REPEAT = re.compile(r"(\)\s*)?[{~]\s*(\d{1,9})")
_HUGE = 10**9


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


def longest_lexeme(grammar: str) -> int:
    """About the most bytes that one lexeme can force, going by its text."""
    _, *parts = _DEFINITION.split(grammar)
    terminals: dict[str, str] = {}  # nested grammars may reuse a name
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        if _TERMINAL.fullmatch(name):
            terminals[name] = terminals.get(name, "") + body
    # A schema's notes force nothing, unless they are members of a constant.
    has_constant_objects = re.search(r'"(const": [{\[]|enum": \[[^\]]*[{\[])', grammar)

    @functools.cache
    def of_terminal(name: str) -> int:
        body = terminals.pop(name, "")  # so that a cycle ends
        rest = _LITERAL.sub("", body)
        counts = [count for _, count in _REPEAT.findall(rest)]
        size = sum(_literal_size(it) for _, it in _LITERAL.findall(body))
        return _repeated(size + sum(map(of_terminal, _TERMINAL.findall(rest))), counts)

    literals = (it for note, it in _LITERAL.findall(grammar) if has_constant_objects or not note)
    return max([1, *map(_literal_size, literals), *map(of_terminal, list(terminals))])


def _literal_size(literal: str) -> int:
    """A string may be a schema's pattern, so it is read as a regex too."""
    is_choice = literal[0] == "/" and not re.search(r"[(\[]|\\\|", literal)
    size = max(len(it.encode()) for it in (literal.split("|") if is_choice else [literal]))
    size += sum(int(count) for group, count in _REPEAT.findall(literal) if not group)
    return _repeated(size, [count for group, count in _REPEAT.findall(literal) if group])


def _repeated(size: int, counts: Iterable[str]) -> int:
    for count in counts:  # which may nest
        size = min(size * max(int(count), 1), _HUGE)
    return min(size, _HUGE)
