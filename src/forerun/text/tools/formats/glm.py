"""GLM-4.5: `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

A string is written bare and any other value as JSON, so only the schema tells 1 from "1".
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from forerun.errors import OptionError
from forerun.text.lark import json_rule
from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats.base import Callables, Format
from forerun.text.tools.json_reader import copy_value, parse_json
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import (
    NAME_CHARACTER,
    SHAPING_KEYWORDS,
    compile_problem,
    resolve,
    standalone,
)

_KEY, _KEY_END = "<arg_key>", "</arg_key>"
_VALUE, _VALUE_END = "<arg_value>", "</arg_value>"
_CLOSER = "</tool_call>"
_NAME = re.compile(NAME_CHARACTER + "*")
_KEY_TEXT = re.compile("[^<]*")
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "$ref", "allOf", "anyOf", "oneOf"}
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Glm(Format):
    opener = "<tool_call>"
    inner_tags = (_KEY, _KEY_END, _VALUE, _VALUE_END, _CLOSER)

    def __init__(self, newline: str) -> None:
        self.between_blocks = self.after_thought = self._newline = newline

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.skip_space()
        name = yield from cursor.span(_NAME)
        if name not in reply.tools:
            return
        complete = yield from cursor.accept_after_space(_CLOSER)
        key = None if complete else (yield from _read_key(cursor))
        if key is None and not complete:
            return
        reply.start_call(name)
        reply.arguments("{")
        cursor.settle()
        root = reply.tools[name].schema
        separator = ""
        while key is not None:
            reply.arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            closed = yield from _read_value(cursor, reply, _property(root, key), root)
            cursor.settle()
            if not closed:
                return
            complete = yield from cursor.accept_after_space(_CLOSER)
            key = None if complete else (yield from _read_key(cursor))
        # Without the closer more arguments may have been meant, so the JSON is left open.
        if complete:
            reply.arguments("}")
            cursor.settle()

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        calls = one_of(
            f"{quote(name, self._newline)} "
            + self._arguments_rule(rules, name, schema, name in callables.strict)
            for name, schema in callables.schemas.items()
        )
        return f"{calls} {rules.tag(_CLOSER)}"

    def _arguments_rule(
        self, rules: Rules, name: str, root: Mapping[str, Any], strict: bool
    ) -> str:
        schema = resolve(root, root)
        required = schema.get("required", [])
        keys = list(dict.fromkeys([*schema.get("properties", {}), *required]))
        if strict and (SHAPING_KEYWORDS & schema.keys() or any("<" in key for key in keys)):
            raise OptionError(
                f"this model's calls can enforce only a plain list of properties for {name!r}",
                "tools",
            )
        if not keys and not strict and schema.get("additionalProperties") is not False:
            return self._pair_rule(rules, r"/[^<\n]+/", rules.text_through(_VALUE_END)) + "*"
        return " ".join(
            self._pair_rule(rules, quote(key), _value_rule(rules, _property(root, key), root))
            + ("" if key in required else "?")
            for key in keys
            # An optional property may be one that no value satisfies.
            if key in required or not compile_problem(standalone(_property(root, key), root))
        )

    def _pair_rule(self, rules: Rules, key: str, closed_value: str) -> str:
        newline = quote(self._newline)
        label = f"{rules.tag(_KEY)} {key} {rules.tag(_KEY_END)} {newline}"
        return rules.rule(f"{label} {rules.tag(_VALUE)} {closed_value} {newline}")


def _value_rule(rules: Rules, part: object, root: Mapping[str, Any]) -> str:
    schema = resolve(part, root)
    if not _is_bare(schema, root):
        return f"{rules.rule(json_rule(standalone(part, root)))} {rules.tag(_VALUE_END)}"
    if choices := _choices(schema):
        words = one_of(quote(choice) for choice in choices if choice) if any(choices) else ""
        return f"{words}{'?' if words and '' in choices else ''} {rules.tag(_VALUE_END)}"
    return rules.text_through(_VALUE_END)


def _read_key(cursor: Cursor) -> Reading[str | None]:
    if (yield from cursor.accept_after_space(_KEY)):
        key = yield from cursor.span(_KEY_TEXT)
        if (yield from cursor.accept(_KEY_END)) and (yield from cursor.accept_after_space(_VALUE)):
            return key
    return None


def _read_value(
    cursor: Cursor, reply: Reply, part: object, root: Mapping[str, Any]
) -> Reading[bool]:
    schema = resolve(part, root)
    if _is_bare(schema, root):
        reply.arguments('"')
        closed = yield from cursor.until(
            lambda text: reply.arguments(json.dumps(text, ensure_ascii=False)[1:-1]),
            _VALUE_END,
            due=True,
        )
        reply.arguments('"' if closed else "")
        return closed is not None

    types = _types(schema, root)
    pieces: list[str] = []
    if "string" not in types or (reply.constrained and part is not True):
        yield from copy_value(cursor, pieces.append)  # a string in it may hold the closing tag
    closed = yield from cursor.until(pieces.append, _VALUE_END, due=True)
    text = "".join(pieces)
    try:
        is_json = _TYPE_NAMES[type(parse_json(text))] in types | {"string"} or "string" not in types
    except ValueError:
        is_json = False
    reply.arguments(text if is_json or not closed else json.dumps(text, ensure_ascii=False))
    return closed is not None


def _property(root: Mapping[str, Any], key: str) -> object:
    schema = resolve(root, root)
    listed = schema.get("properties")
    if isinstance(listed, Mapping) and key in listed:
        return listed[key]
    return schema.get("additionalProperties") or True


def _is_bare(schema: Mapping[str, Any], root: Mapping[str, Any]) -> bool:
    """Whether the value is a string that needs no JSON grammar to keep it within its schema."""
    return _types(schema, root) == {"string"} and not _STRING_LIMITS & schema.keys()


def _choices(schema: Mapping[str, Any]) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []


def _types(schema: Mapping[str, Any], root: Mapping[str, Any], nested: bool = False) -> set[str]:
    """The JSON types that a schema allows, or more."""
    if choices := _choices(schema):
        return {_TYPE_NAMES.get(type(choice), "array") for choice in choices}
    if named := schema.get("type"):
        names = named if isinstance(named, list) else [named]
        return {"number" if name == "integer" else str(name) for name in names}
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(branches, list) and not nested:
        return {name for each in branches for name in _types(resolve(each, root), root, True)}
    return set(_TYPE_NAMES.values())
