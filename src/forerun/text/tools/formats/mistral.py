"""Mistral: `[TOOL_CALLS]` and a JSON array, or in newer models `[TOOL_CALLS]name[ARGS]{...}`."""

import re

from forerun.text.lark import json_rule
from forerun.text.roles import Turn
from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats.base import Callables, Format, call_object_rule, repeated
from forerun.text.tools.json_reader import read_arguments, read_call_list
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import NAME_CHARACTER

_CALL_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"
_WORD = re.compile(NAME_CHARACTER + "*")
_ID_RULE = "/[a-zA-Z0-9]{9}/"


class _Mistral(Format):
    opener = "[TOOL_CALLS]"

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """The templates demand ids of nine letters or digits.

        Numbering in order of appearance cannot collide, and keeps a growing chat's prefix cached.
        """
        numbers: dict[str, str] = {}

        def short(call_id: str) -> str:
            return numbers.setdefault(call_id, f"c{len(numbers):08}")

        adapted = [dict(turn) for turn in turns]
        for turn in adapted:
            if "tool_calls" in turn:
                turn["tool_calls"] = [
                    call | {"id": short(call["id"])} for call in turn["tool_calls"]
                ]
            if turn["role"] == "tool":
                turn["tool_call_id"] = short(turn["tool_call_id"])
        return adapted


class MistralArray(_Mistral):
    between_blocks = None

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from read_call_list(cursor, reply)

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        mark = quote('"')
        call_id = f"({quote(', ', quote('id'), ': ')} {mark} {_ID_RULE} {mark})?"
        call = call_object_rule(rules, callables, "arguments", call_id)
        return f'" "? "[" {repeated(call, ", ", callables.many)} "]"'


class MistralNamed(_Mistral):
    inner_tags = (_CALL_ID, _ARGUMENTS)
    between_blocks = ""

    def __init__(self, writes_ids: bool) -> None:
        self._writes_ids = writes_ids

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        yield from cursor.skip_space()
        name = yield from cursor.span(_WORD)
        if name in reply.tools:
            if (yield from cursor.accept(_CALL_ID)):
                yield from cursor.span(_WORD)
            yield from cursor.accept(_ARGUMENTS)
            yield from read_arguments(cursor, reply, name)

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        call_id = f"({rules.tag(_CALL_ID)} {_ID_RULE})?" if self._writes_ids else ""
        return one_of(
            f"{quote(name)} {call_id} {rules.tag(_ARGUMENTS)} {rules.rule(json_rule(schema))}"
            for name, schema in callables.schemas.items()
        )


class MistralThinking(MistralNamed):
    thought_tags = ("[THINK]", "[/THINK]")
    after_thought = ""

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """The templates take a past thought only as a part of the content."""
        adapted = super().adapt(turns)
        opening, closing = self.thought_tags
        for turn in adapted:
            if turn["role"] == "assistant" and (thought := turn.pop("reasoning_content", None)):
                turn["content"] = f"{opening}{thought}{closing}{turn['content']}"
        return adapted
