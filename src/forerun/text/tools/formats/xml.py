"""Qwen3-Coder, Qwen3.5 and others, with a line for each tag and each value:

`<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`
"""

import re
from collections.abc import Mapping, Set
from typing import Any

from forerun.text.tools.cursor import Cursor, Reading, Sink
from forerun.text.tools.formats.base import Callables
from forerun.text.tools.formats.pairs import Pairs, escaping
from forerun.text.tools.formats.xml_values import VALUE_END, Value, lines_after_value
from forerun.text.tools.json_reader import drop_closer
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, containing, one_of, quote
from forerun.text.tools.tool import NAME_CHARACTER

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER = "<parameter="
_CLOSER = "</tool_call>"
_AFTER_VALUE = (_PARAMETER, _FUNCTION_END, _CLOSER)
_NAME = re.compile(NAME_CHARACTER + "*")
_GAP = r"/\n{1,2}/?"  # the templates differ in what they put between calls


class Xml(Pairs):
    opener = "<tool_call>"
    inner_opener = _FUNCTION  # Qwen3-Coder often leaves out the outer one
    inner_tags = (_FUNCTION, VALUE_END, *_AFTER_VALUE)
    key_text = re.compile(r"[^>\n]*")
    break_before_calls = True
    call_ends_thought = True

    def __init__(self, after_thought: str) -> None:
        self.after_thought = after_thought

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        if (yield from cursor.accept_after_space(_FUNCTION)):
            yield from self.read_inner(cursor, reply)

    def read_inner(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        name, earlier = (yield from cursor.span(_NAME)), reply.calls
        if name not in reply.tools or not (yield from cursor.accept(">")):
            return
        if (yield from self.read_pairs(cursor, reply, name)):
            yield from drop_closer(cursor, reply, _CLOSER)
        elif reply.calls > earlier and any(map(cursor.accept_cut_off, _AFTER_VALUE)):
            cursor.settle()

    def read_end(self, cursor: Cursor) -> Reading[bool]:
        closed = yield from cursor.accept_after_space(_FUNCTION_END)
        return closed or (yield from cursor.sees(_CLOSER))

    def read_key(self, cursor: Cursor) -> Reading[str | None]:
        if not (yield from cursor.accept(_PARAMETER)):
            return None
        key = yield from cursor.span(self.key_text)
        return key if (yield from cursor.accept(">")) else None

    def read_value(
        self, cursor: Cursor, reply: Reply, part: object, root: Mapping[str, Any], unused: Set[str]
    ) -> Reading[bool]:
        value = Value(part, root)
        if value.is_text(reply.constrained):
            reply.arguments('"')
            closed = yield from _copy_lines(cursor, escaping(reply.arguments), reply, unused)
            reply.arguments('"' if closed else "")
            return closed
        pieces: list[str] = []
        if closed := (yield from _copy_lines(cursor, pieces.append, reply, unused)):
            reply.arguments(value.as_json("".join(pieces), reply.constrained))
        return closed

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        newline = quote("\n")
        return f"{newline} {quote(_FUNCTION)} {self._inner_rule(rules, callables)}"

    def calls_rule(self, rules: Rules, callables: Callables) -> str:
        return f"{rules.tag(self.opener)} {self.opened_rule(rules, callables, mixed=False)}"

    def mixed_rule(self, rules: Rules, callables: Callables, not_starting: list[str]) -> str:
        no_inner = [containing(_FUNCTION), *not_starting]
        no_outer = [containing(self.opener), *not_starting]
        called = one_of(
            [
                f"{rules.text_through(self.opener, no_inner)} {self.block_rule(rules, callables)}",
                f"{rules.text_through(_FUNCTION, no_outer)} {self._inner_rule(rules, callables)}",
            ]
        )
        prose = rules.text_without(self.opener, no_inner)
        return f"{called}* {prose}" if callables.many else one_of([called, prose])

    def opened_rule(self, rules: Rules, callables: Callables, mixed: bool) -> str:
        block = self.block_rule(rules, callables)
        if mixed:
            return f"{block} {self.mixed_rule(rules, callables, [])}" if callables.many else block
        more = f"({_GAP} {rules.tag(self.opener)} {block})*" if callables.many else ""
        return f"{block} {more} {_GAP}"

    def pair_rule(self, rules: Rules, key: str, part: object, root: Mapping[str, Any]) -> str:
        return f"{quote(f'{_PARAMETER}{key}>')} {Value(part, root).rule(rules)}"

    def any_pairs_rule(self, rules: Rules) -> str:
        return rf"({quote(_PARAMETER)} /[^>\n]+>/ {Value(True, {}).rule(rules)})*"

    def _inner_rule(self, rules: Rules, callables: Callables) -> str:
        def body() -> str:
            newline = quote("\n")
            calls = one_of(
                f"{quote(name + '>')} {newline} {self.pairs_rule(rules, callables, name)}"
                for name in callables.schemas
            )
            return f"{calls} {quote(_FUNCTION_END)} {newline} {rules.tag(_CLOSER)}"

        return rules.once(_FUNCTION, body)  # it compiles the schema of each optional argument


class _Lines:
    """Passes a value on without the line break at either end, which belongs to the tags."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held: str | None = None  # None until the first text

    def write(self, text: str) -> None:
        if text:
            text = text.removeprefix("\n") if self._held is None else self._held + text
            self._held = "\n" if text.endswith("\n") else ""
            self._sink(text.removesuffix("\n"))


def _copy_lines(cursor: Cursor, sink: Sink, reply: Reply, unused: Set[str]) -> Reading[bool]:
    """Passes on a value's text. Nothing in it is escaped, so it may hold its own closing tag."""
    lines = _Lines(sink)
    stops = [] if reply.constrained else lines_after_value(unused)
    while found := (yield from cursor.until(lines.write, VALUE_END, "\n", due=True)):
        if found == "\n":
            lines.write(found)
        elif reply.constrained:  # the grammar ends a value where the tag ends a line
            if (yield from cursor.peek()) in ("\n", ""):
                return True
            lines.write(VALUE_END)
        else:
            space = yield from cursor.skip_space()
            for tag in _AFTER_VALUE:
                if (yield from cursor.sees(tag)) or cursor.accept_cut_off(tag):
                    return True
            lines.write(VALUE_END + space)
        for stop in stops if found == "\n" else ():
            if (yield from cursor.sees(stop)):
                return True
    return False
