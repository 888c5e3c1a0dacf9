"""LFM2: `<|tool_call_start|>[name(key="value"), ...]<|tool_call_end|>`, as in Python."""

import json
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

from forerun.text.lark import json_rule
from forerun.text.roles import Turn
from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats.base import Callables, repeated
from forerun.text.tools.formats.lfm_strings import CLOSER, argument_ending, item_ending, read_string
from forerun.text.tools.formats.pairs import Pairs
from forerun.text.tools.json_reader import drop_closer
from forerun.text.tools.literals import CONSTANTS, literal_as_json, literal_rule
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import NAME_CHARACTER
from forerun.text.tools.values import Branch, branches_of

_SEPARATOR = ", "
_NAME = re.compile(NAME_CHARACTER + "*")
_SINGLE_QUOTED = r"""/'([^'\\\x00\r]|\\['"\\nrt])*'/"""


class Lfm(Pairs):
    opener = "<|tool_call_start|>"
    inner_tags = (CLOSER,)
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
            more = yield from cursor.accept_after_space(",")
            yield from cursor.skip_space()
            if not more or (yield from cursor.peek()) in ("]", "<", ""):
                more = False
                cursor.settle()
                yield from drop_closer(cursor, reply, "]")
                yield from drop_closer(cursor, reply, CLOSER)

    def read_end(self, cursor: Cursor) -> Reading[bool]:
        yield from cursor.accept_after_space(",")
        return (yield from cursor.accept_after_space(")"))

    def read_key(self, cursor: Cursor) -> Reading[str | None]:
        key = yield from cursor.span(self.key_text)
        return key if (yield from cursor.accept_after_space("=")) else None

    def read_value(
        self, cursor: Cursor, reply: Reply, part: object, root: Mapping[str, Any], unused: Set[str]
    ) -> Reading[bool]:
        pieces, depth = [], 0
        while (ahead := (yield from cursor.peek())) not in ("", "<"):  # that begins the closer
            if not depth and ahead in ",)":
                break
            depth = max(0, depth + (ahead in "[{(") - (ahead in "]})"))
            if ahead not in "\"'":
                pieces.append(cursor.take())
                continue
            ends = item_ending if depth else argument_ending(unused, reply.tools)
            string = yield from read_string(cursor, None if reply.constrained else ends)
            if string is None:
                return False
            pieces.append(json.dumps(string, ensure_ascii=False))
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
        return f'"[" {repeated(call, _SEPARATOR, callables.many)} "]" {rules.tag(CLOSER)}'

    def pair_rule(self, rules: Rules, key: str, part: object, root: Mapping[str, Any]) -> str:
        values = [literal_rule(rules, part, root)]
        for branch in branches_of(part, root):
            values += _python_strings(branch)
            items = [it for each in branches_of(branch.items, root) for it in _python_items(each)]
            if items:  # one lexeme, which parts from JSON's list at its second character
                item = rules.terminal(one_of(items))
                values.append(rules.terminal(f'"[" {repeated(item, _SEPARATOR, True)} "]"'))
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
            turn["content"] += f"{self.opener}[{_SEPARATOR.join(calls)}]{CLOSER}"
        return turn


def _written(name: str, arguments: Mapping[str, object]) -> str:
    pairs = (
        f"{key}={it if isinstance(it, bool | None) else json.dumps(it, ensure_ascii=False)}"
        for key, it in arguments.items()
    )
    return f"{name}({_SEPARATOR.join(pairs)})"


def _python_strings(branch: Branch) -> list[str]:
    """Terminals for the strings of a plain branch, in single quotes."""
    if branch.takes_any_string:
        return [_SINGLE_QUOTED]
    strings = [it for it in branch.choices or () if isinstance(it, str) and branch.is_plain]
    return [quote("'" + re.sub(r"(['\\])", r"\\\1", it) + "'") for it in strings]


def _python_items(branch: Branch) -> list[str]:
    allowed = CONSTANTS if branch.choices is None else branch.choices
    constants = [it for it in allowed if isinstance(it, bool | None) and branch.admits(it)]
    return _python_strings(branch) + [quote(str(it)) for it in constants if branch.is_plain]
