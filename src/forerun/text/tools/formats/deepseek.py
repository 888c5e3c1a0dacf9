"""DeepSeek-V3 and V3.1: one block of calls, each a name and a JSON object between tags."""

import json
import re
from collections.abc import Sequence

from forerun.text.lark import json_rule
from forerun.text.roles import Turn
from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats.base import Callables, Format, Render
from forerun.text.tools.history import calls_as_text
from forerun.text.tools.json_reader import drop_closer, read_arguments
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import NAME_CHARACTER, Tool


def _tag(words: str) -> str:
    """Spelled with full-width bars, and SentencePiece's sign for a space."""
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


OPENER, _CLOSER = _tag("tool calls begin"), _tag("tool calls end")
_CALL, _CALL_END, _SEPARATOR = _tag("tool call begin"), _tag("tool call end"), _tag("tool sep")
_KIND, _FENCE, _FENCE_END = "function", "```json", "```"
_NAME = re.compile(NAME_CHARACTER + "*")


class DeepSeek(Format):
    opener = OPENER
    inner_tags = (_CALL, _SEPARATOR, _CALL_END, _CLOSER)
    between_blocks = None

    def __init__(self, fenced: bool) -> None:
        """V3 and R1 have `fenced` arguments."""
        self._fenced = fenced
        self.after_thought = self._gap = "\n" if fenced else ""

    def prompt(
        self, render: Render, turns: list[Turn], tools: Sequence[Tool], must_call: Sequence[Tool]
    ) -> str:
        """The templates take no tools, and early ones drop tags from calls, so we write both."""
        turns = calls_as_text(turns, self._past_calls)
        if tools:
            given = [turns.pop(0)["content"]] if turns[0]["role"] in ("system", "developer") else []
            text = "\n\n".join([*given, self._instructions(tools)])
            turns.insert(0, {"role": "system", "content": text})
        return render(turns, None)

    def _past_calls(self, functions: list[Turn]) -> str:
        calls = [(it["name"], json.dumps(it["arguments"], ensure_ascii=False)) for it in functions]
        # The templates cut a message's text at this tag.
        return self._block(*calls).replace("</think>", r"<\/think>")

    def _block(self, *calls: tuple[str, str]) -> str:
        written = (
            f"{_CALL}{_KIND}{_SEPARATOR}{name}\n{_FENCE}\n{arguments}\n{_FENCE_END}{_CALL_END}"
            if self._fenced
            else f"{_CALL}{name}{_SEPARATOR}{arguments}{_CALL_END}"
            for name, arguments in calls
        )
        return OPENER + self._gap.join(written) + _CLOSER

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        if not (yield from cursor.accept_after_space(_CALL)):
            return
        while (yield from self._read_call(cursor, reply)):
            if self._fenced:
                yield from drop_closer(cursor, reply, _FENCE_END)
            yield from drop_closer(cursor, reply, _CALL_END)
            if not (yield from cursor.accept_after_space(_CALL)):
                yield from drop_closer(cursor, reply, _CLOSER)
                return

    def _read_call(self, cursor: Cursor, reply: Reply) -> Reading[bool]:
        if self._fenced and not (yield from cursor.accept(_KIND + _SEPARATOR)):
            return False
        name = yield from cursor.span(_NAME)
        lead = _FENCE if self._fenced else _SEPARATOR
        if name not in reply.tools or not (yield from cursor.accept_after_space(lead)):
            return False
        return (yield from read_arguments(cursor, reply, name))

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        separator = rules.tag(_SEPARATOR)
        ahead, between, after = "", separator, ""
        if self._fenced:
            ahead = f"{quote(_KIND)} {separator}"
            between, after = quote(f"\n{_FENCE}\n"), quote(f"\n{_FENCE_END}")
        named = one_of(
            f"{quote(name)} {between} {rules.rule(json_rule(schema))}"
            for name, schema in callables.schemas.items()
        )
        call = rules.rule(f"{rules.tag(_CALL)} {ahead} {named} {after} {rules.tag(_CALL_END)}")
        more = f"({quote(self._gap)} {call})*" if callables.many else ""
        return f"{call} {more} {rules.tag(_CLOSER)}"

    def _instructions(self, tools: Sequence[Tool]) -> str:
        described = [
            f"### {tool.name}\nDescription: {tool.description or ''}\n\n"
            f"Parameters: {json.dumps(tool.schema, ensure_ascii=False)}"
            for tool in tools
        ]
        usage = (
            "Call a tool as follows, with its name for NAME and a JSON object for ARGUMENTS. "
            f"Several calls share the outer tags.\n{self._block(('NAME', 'ARGUMENTS'))}"
        )
        return "\n\n".join(["## Tools", *described, usage])
