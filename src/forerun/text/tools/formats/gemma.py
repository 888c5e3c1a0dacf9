"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`."""

import json
import re

from forerun.text.roles import Turn
from forerun.text.tools.cursor import Cursor, Reading, Sink
from forerun.text.tools.formats.base import Callables, Format
from forerun.text.tools.formats.gemma_values import BARE_KEY, QUOTE, Values
from forerun.text.tools.formats.pairs import escaping
from forerun.text.tools.history import text_as_reasoning
from forerun.text.tools.json_reader import copy_value, drop_closer
from forerun.text.tools.literals import literal_as_json
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import NAME_CHARACTER

_CALL, _CLOSER = "call:", "<tool_call|>"
_NAME = re.compile(NAME_CHARACTER + "*")
_SCALAR = re.compile(r"[\w.+-]*")


class Gemma(Format):
    opener = "<|tool_call>"
    inner_tags = (QUOTE, _CLOSER)
    between_blocks = after_thought = ""
    thought_tags = ("<|channel>", "<channel|>")
    thought_label = "thought"
    reopens_thought = True

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """The template writes text beside a call after the result, and ends the turn there."""
        return list(map(text_as_reasoning, turns))

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        if not (yield from cursor.accept_after_space(_CALL)):
            return
        name = yield from cursor.span(_NAME)
        if name not in reply.tools or not (yield from cursor.accept_after_space("{")):
            return
        reply.start_call(name)
        reply.arguments("{")
        if (yield from _copy_members(cursor, reply.arguments)):
            cursor.settle()
            yield from drop_closer(cursor, reply, _CLOSER)
        else:  # the rest of a broken call is no content
            if (yield from cursor.before(lambda text: None, _CLOSER, self.opener)) == _CLOSER:
                cursor.take(len(_CLOSER))
            cursor.settle()

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        calls = one_of(
            f"{quote(name)} {Values(rules, name, schema).rule(schema)}"
            for name, schema in callables.schemas.items()
        )
        return f"{quote(_CALL)} {calls} {rules.tag(_CLOSER)}"


def _copy_members(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Passes on the rest of an open object as JSON, which it also reads. True if it closed."""
    closers, is_first = ["}"], True
    while closers:
        separated = is_first or (yield from cursor.accept_after_space(","))
        if (yield from cursor.accept_after_space(closers[-1])):
            sink(closers.pop())
            is_first = False
            continue
        if not separated:
            return False
        sink("" if is_first else ", ")
        if closers[-1] == "}" and not (yield from _copy_key(cursor, sink)):
            return False
        yield from cursor.skip_space()
        ahead = yield from cursor.peek()
        if is_first := ahead in ("{", "["):
            closers.append("}" if ahead == "{" else "]")
            sink(cursor.take())
        elif ahead in ("<", '"'):
            if not (yield from _copy_string(cursor, sink)):
                return False
        else:
            word = yield from cursor.span(_SCALAR)
            if not word or not (yield from cursor.peek()):
                return False
            sink(literal_as_json(word) or json.dumps(word, ensure_ascii=False))
    return True


def _copy_key(cursor: Cursor, sink: Sink) -> Reading[bool]:
    if (yield from cursor.peek()) in ("<", '"'):
        if not (yield from _copy_string(cursor, sink)):
            return False
    elif (key := (yield from cursor.span(BARE_KEY))) and (yield from cursor.peek()):
        sink(json.dumps(key.strip(), ensure_ascii=False))
    else:
        return False
    found = yield from cursor.accept_after_space(":")
    sink(": " if found else "")
    return found


def _copy_string(cursor: Cursor, sink: Sink) -> Reading[bool]:
    if not (yield from cursor.accept(QUOTE)):
        return (yield from cursor.sees('"')) and (yield from copy_value(cursor, sink))
    sink('"')
    closed = yield from cursor.until(escaping(sink), QUOTE, due=True)
    sink('"' if closed else "")
    return closed is not None
