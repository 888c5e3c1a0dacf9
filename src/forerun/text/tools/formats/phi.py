"""Phi-4-mini: `<|tool_call|>[{"name": ..., "arguments": ...}]<|/tool_call|>`."""

import json
from collections.abc import Sequence

from forerun.text.roles import Turn
from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats.base import Callables, Format, Render, call_object_rule, repeated
from forerun.text.tools.history import calls_as_text
from forerun.text.tools.json_reader import drop_closer, read_call_list
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules
from forerun.text.tools.tool import Tool

_CLOSER = "<|/tool_call|>"
_SYSTEM = "You are a helpful assistant with some tools."


class Phi(Format):
    opener = "<|tool_call|>"
    inner_tags = (_CLOSER,)
    between_blocks = None

    def prompt(
        self, render: Render, turns: list[Turn], tools: Sequence[Tool], must_call: Sequence[Tool]
    ) -> str:
        """The template writes no calls, and takes the tools as a field of the system message."""
        turns = calls_as_text(turns, self._block)
        if tools:
            given = turns.pop(0) if turns[0]["role"] in ("system", "developer") else None
            declared = json.dumps([tool.declaration() for tool in tools], ensure_ascii=False)
            text = given["content"] if given else _SYSTEM
            turns.insert(0, {"role": "system", "content": text, "tools": declared})
        return render(turns, None)

    def _block(self, calls: list[Turn]) -> str:
        return self.opener + json.dumps(calls, ensure_ascii=False) + _CLOSER

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        if (yield from read_call_list(cursor, reply)):
            yield from drop_closer(cursor, reply, _CLOSER)

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        calls = repeated(call_object_rule(rules, callables, "arguments"), ", ", callables.many)
        return f'"[" {calls} "]" {rules.tag(_CLOSER)}'
