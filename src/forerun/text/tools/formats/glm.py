"""GLM-4.5: `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

A string is written bare and any other value as JSON, so only the schema tells 1 from "1".
"""

import json
import re
from collections.abc import Mapping, Set
from typing import Any

from forerun.text.lark import json_rule
from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats.base import Callables
from forerun.text.tools.formats.pairs import Pairs, escaping
from forerun.text.tools.formats.xml_values import Value
from forerun.text.tools.json_reader import copy_value, parse_json
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import NAME_CHARACTER, resolve, standalone
from forerun.text.tools.values import branches_of, choices_of, type_of, types_of

_KEY, _KEY_END = "<arg_key>", "</arg_key>"
_VALUE, _VALUE_END = "<arg_value>", "</arg_value>"
_CLOSER = "</tool_call>"
_NAME = re.compile(NAME_CHARACTER + "*")
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "$ref", "allOf", "anyOf", "oneOf"}


class Glm(Pairs):
    opener = "<tool_call>"
    inner_tags = (_KEY, _KEY_END, _VALUE, _VALUE_END, _CLOSER)
    break_before_calls = True
    key_text = re.compile("[^<]*")

    def __init__(self, newline: str) -> None:
        self.between_blocks = self.after_thought = self._newline = newline

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.skip_space()
        name = yield from cursor.span(_NAME)
        if name in reply.tools:
            yield from self.read_pairs(cursor, reply, name)

    def read_end(self, cursor: Cursor) -> Reading[bool]:
        return (yield from cursor.accept_after_space(_CLOSER))

    def read_key(self, cursor: Cursor) -> Reading[str | None]:
        if not (yield from cursor.accept_after_space(_KEY)):
            return None
        key = yield from cursor.span(self.key_text)
        if (yield from cursor.accept(_KEY_END)) and (yield from cursor.accept_after_space(_VALUE)):
            return key
        return None

    def read_value(
        self, cursor: Cursor, reply: Reply, part: object, root: Mapping[str, Any], unused: Set[str]
    ) -> Reading[bool]:
        if _is_bare(part, root):
            reply.arguments('"')
            closed = yield from cursor.until(escaping(reply.arguments), _VALUE_END, due=True)
            reply.arguments('"' if closed else "")
            return closed is not None

        pieces: list[str] = []
        if reply.constrained and (union := _bare_union(part, root)):
            closed = yield from cursor.until(pieces.append, _VALUE_END, due=True)
            text = "".join(pieces)
            reply.arguments(union.as_json(text, constrained=True) if closed else text)
            return closed is not None

        types = types_of(branches_of(part, root))
        if "string" not in types or (reply.constrained and part is not True):
            yield from copy_value(cursor, pieces.append)  # a string in it may hold the closing tag
        closed = yield from cursor.until(pieces.append, _VALUE_END, due=True)
        text = "".join(pieces)
        try:
            is_json = type_of(parse_json(text)) in types or "string" not in types
        except ValueError:
            is_json = False
        reply.arguments(text if is_json or not closed else json.dumps(text, ensure_ascii=False))
        return closed is not None

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        calls = one_of(
            f"{quote(name, self._newline)} {self.pairs_rule(rules, callables, name)}"
            for name in callables.schemas
        )
        return f"{calls} {rules.tag(_CLOSER)}"

    def pair_rule(self, rules: Rules, key: str, part: object, root: Mapping[str, Any]) -> str:
        return self._tagged(rules, quote(key), _value_rule(rules, part, root))

    def any_pairs_rule(self, rules: Rules) -> str:
        return rules.rule(self._tagged(rules, r"/[^<\n]+/", rules.text_through(_VALUE_END))) + "*"

    def _tagged(self, rules: Rules, key: str, closed_value: str) -> str:
        newline = quote(self._newline)
        label = f"{rules.tag(_KEY)} {key} {rules.tag(_KEY_END)} {newline}"
        return f"{label} {rules.tag(_VALUE)} {closed_value} {newline}"


def _value_rule(rules: Rules, part: object, root: Mapping[str, Any]) -> str:
    if union := _bare_union(part, root):
        choices = [] if union.is_free else union.words
    elif _is_bare(part, root):
        choices = [it for it in choices_of(resolve(part, root)) or () if isinstance(it, str)]
    else:
        return f"{rules.rule(json_rule(standalone(part, root)))} {rules.tag(_VALUE_END)}"
    if choices:
        words = one_of(quote(choice) for choice in choices if choice) if any(choices) else ""
        return f"{words}{'?' if words and '' in choices else ''} {rules.tag(_VALUE_END)}"
    return rules.text_through(_VALUE_END)


def _bare_union(part: object, root: Mapping[str, Any]) -> Value | None:
    """A string or some other value, if the schema can be kept without quotes round the string."""
    if part is True or _is_bare(part, root):
        return None
    value = Value(part, root)
    is_listed = value.words and not any(_VALUE_END in word for word in value.words)
    return value if value.is_free or is_listed else None


def _is_bare(part: object, root: Mapping[str, Any]) -> bool:
    """Whether the value is a string that needs no JSON grammar to keep it within its schema."""
    is_string = types_of(branches_of(part, root)) == {"string"}
    return is_string and not _STRING_LIMITS & resolve(part, root).keys()
