"""Hermes and Qwen, and ERNIE 4.5: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats.base import Callables, Format, call_object_rule
from forerun.text.tools.json_reader import drop_closer, read_call_list
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, quote

CLOSER = "</tool_call>"


class Hermes(Format):
    opener = "<tool_call>"
    inner_tags = (CLOSER,)

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        if (yield from read_call_list(cursor, reply)):
            yield from drop_closer(cursor, reply, CLOSER)

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        newline = quote("\n")
        call = call_object_rule(rules, callables, "arguments")
        return f"{newline} {call} {newline} {rules.tag(CLOSER)}"


class Ernie(Hermes):
    answer_tags = ("<response>", "</response>")

    def gap_rule(self) -> str:
        return r"/\n{1,3}/"
