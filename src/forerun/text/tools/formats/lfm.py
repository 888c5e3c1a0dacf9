"""LFM2: `<|tool_call_start|>[name(key="value"), ...]<|tool_call_end|>`, as in Python."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.text.lark import json_rule
from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats.base import Callables, repeated
from forerun.text.tools.formats.pairs import Pairs
from forerun.text.tools.history import Turn
from forerun.text.tools.json_reader import drop_closer
from forerun.text.tools.literals import literal_as_json, literal_rule
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import NAME_CHARACTER
from forerun.text.tools.values import branches_of

_CLOSER = "<|tool_call_end|>"
_SEPARATOR = ", "
_NAME = re.compile(NAME_CHARACTER + "*")
_SINGLE_QUOTED = r"""/'([^'\\\x00\r]|\\['"\\nrt])*'/"""
_PLAIN_IN_STRING = re.compile(r"""[^"'\\\n]*""")


class Lfm(Pairs):
    opener = "<|tool_call_start|>"
    inner_tags = (_CLOSER,)
    between_blocks = None
    after_thought = ""
    key_text = re.compile(r"[^\s=,()<]*")

    def __init__(self, writes_calls: bool) -> None:
        self._writes_calls = writes_calls

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """The older templates expect past calls in a message's text."""
        return turns if self._writes_calls else list(map(self._with_calls_as_text, turns))

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        more = yield from cursor.accept_after_space("[")
        while more:
            yield from cursor.skip_space()
            name = yield from cursor.span(_NAME)
            is_call = name in reply.tools and (yield from cursor.accept("("))
            if not (is_call and (yield from self.read_pairs(cursor, reply, name))):
                return
            if not (more := (yield from cursor.accept_after_space(","))):
                yield from drop_closer(cursor, reply, "]")
                yield from drop_closer(cursor, reply, _CLOSER)

    def read_end(self, cursor: Cursor) -> Reading[bool]:
        yield from cursor.accept_after_space(",")
        return (yield from cursor.accept_after_space(")"))

    def read_key(self, cursor: Cursor) -> Reading[str | None]:
        key = yield from cursor.span(self.key_text)
        return key if (yield from cursor.accept_after_space("=")) else None

    def read_value(
        self, cursor: Cursor, reply: Reply, part: object, root: Mapping[str, Any]
    ) -> Reading[bool]:
        pieces, depth = [], 0
        while (ahead := (yield from cursor.peek())) not in ("", "<"):  # that begins the closer
            if not depth and ahead in ",)":
                break
            depth = max(0, depth + (ahead in "[{(") - (ahead in "]})"))
            pieces.append((yield from _read_string(cursor)) if ahead in "\"'" else cursor.take())
        if closed := ahead in (",", ")"):
            text = "".join(pieces).strip()
            reply.arguments(literal_as_json(text) or json.dumps(text, ensure_ascii=False))
        return closed

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        call = rules.rule(
            one_of(
                f"{quote(name + '(')} {self.pairs_rule(rules, callables, name)} {quote(')')}"
                for name in callables.schemas
            )
        )
        return f'"[" {repeated(call, _SEPARATOR, callables.many)} "]" {rules.tag(_CLOSER)}'

    def pair_rule(self, rules: Rules, key: str, part: object, root: Mapping[str, Any]) -> str:
        values = [literal_rule(rules, part, root)]
        if any(branch.takes_any_string for branch in branches_of(part, root)):
            values.append(_SINGLE_QUOTED)
        return f"{quote(key + '=')} {one_of(values)}"

    def any_pairs_rule(self, rules: Rules) -> str:
        pair = rules.rule(f"/[A-Za-z0-9_]+=/ {rules.rule(json_rule({}))}")
        return f"({repeated(pair, _SEPARATOR, many=True)})?"

    def sequence_rule(self, rules: Rules, pairs: Sequence[tuple[str, bool]]) -> str:
        """Any pair up to the first required one may come first, and that has no comma ahead."""
        first = later = '""'
        for pair, is_required in reversed(pairs):
            first = rules.rule(f"{pair} {later}" + ("" if is_required else f" | {first}"))
            later = rules.rule(f"({quote(_SEPARATOR)} {pair}){'' if is_required else '?'} {later}")
        return first

    def _with_calls_as_text(self, turn: Turn) -> Turn:
        turn = dict(turn)
        if calls := [_written(**call["function"]) for call in turn.pop("tool_calls", ())]:
            turn["content"] += f"{self.opener}[{_SEPARATOR.join(calls)}]{_CLOSER}"
        return turn


def _written(name: str, arguments: Mapping[str, object]) -> str:
    pairs = (
        f"{key}={it if isinstance(it, bool | None) else json.dumps(it, ensure_ascii=False)}"
        for key, it in arguments.items()
    )
    return f"{name}({_SEPARATOR.join(pairs)})"


def _read_string(cursor: Cursor) -> Reading[str]:
    """A literal, with the escapes that models leave out as LFM2.5's templates do."""
    pieces = [mark := cursor.take()]
    while True:
        pieces.append((yield from cursor.span(_PLAIN_IN_STRING)))
        character = cursor.take()
        if character == "\\":
            yield from cursor.peek()
            pieces.append(character + cursor.take())
        elif character in (mark, ""):
            space = yield from cursor.skip_space()
            if (yield from cursor.peek()) in ("", *",:)]}"):
                return "".join(pieces) + character
            pieces.append("\\" + mark + space.replace("\n", r"\n"))  # the string goes on
        else:
            pieces.append(character.replace("\n", r"\n"))
