"""gpt-oss's Harmony. A reply is a row of messages, and each one's header says what it is."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.text.lark import json_rule
from forerun.text.roles import Turn
from forerun.text.tools.cursor import Cursor, Reading, Sink
from forerun.text.tools.formats.base import Callables, Framed, Render
from forerun.text.tools.history import one_call_each, text_as_reasoning
from forerun.text.tools.json_reader import read_arguments
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, containing, one_of, quote
from forerun.text.tools.tool import NAME_CHARACTER, Tool

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END = "<|message|>", "<|end|>"
_CLOSERS = (_END, "<|call|>", "<|return|>")
_TAGS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_CLOSERS)
_TO, _NAMESPACE = " to=", "functions."
_RECIPIENT = re.compile(rf"\bto=({NAME_CHARACTER}+)")
_CHANNEL_NAME = re.compile(re.escape(_CHANNEL) + r"\s*(analysis|commentary|final)")
_PARAGRAPH = "\n\n"
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Harmony(Framed):
    opener = _CHANNEL
    inner_tags = _TAGS
    later_thought = f"{_START}assistant{_CHANNEL}analysis{_MESSAGE}"

    def prompt(
        self, render: Render, turns: list[Turn], tools: Sequence[Tool], must_call: Sequence[Tool]
    ) -> str:
        return super().prompt(render, turns, list(map(_with_text_defaults, tools)), must_call)

    def variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The model always thinks, and knows three levels of effort."""
        is_off = given.get("enable_thinking") is False
        effort = given.get("reasoning_effort", "none" if is_off else None)
        level = _NEAREST_EFFORT.get(str(effort))
        return {**given, "reasoning_effort": level} if level else given

    @property
    def thought_bounds(self) -> tuple[str, ...]:
        return f"{_CHANNEL}analysis{_MESSAGE}", _END, _START, _CHANNEL

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """The template writes only the first instructions, and one call of a message."""
        roles = ("system", "developer")
        texts = [turn["content"] for turn in turns if turn["role"] in roles]
        first = [{"role": "system", "content": _PARAGRAPH.join(texts)}] if texts else []
        others = [text_as_reasoning(turn) for turn in turns if turn["role"] not in roles]
        return first + one_call_each(others)

    def read_reply(self, cursor: Cursor, reply: Reply, exact: bool) -> Reading[None]:
        has_spoken, gap = False, ""

        def say(text: str) -> None:
            nonlocal has_spoken, gap
            if text:
                reply.content(gap + text)
                has_spoken, gap = True, ""

        while (yield from cursor.peek()):
            gap = _PARAGRAPH if has_spoken else ""
            header, has_body = yield from _read_header(cursor)
            named = _CHANNEL_NAME.search(header)
            channel = named[1] if named else None
            if not has_body:
                if named and channel == "final":  # an answer whose header was never closed
                    say(header[named.end() :].partition("<|")[0].strip())
            elif name := _called(header, reply):
                cursor.settle()
                if (yield from read_arguments(cursor, reply, name)):
                    yield from _read_body(cursor, lambda text: None)
                elif (yield from cursor.peek()):  # it is broken, not just cut off
                    say(cursor.settle())
                    yield from _read_body(cursor, say)
            elif channel == "analysis":
                if exact or reply.constrained:  # a grammar ends a thought at one tag alone
                    yield from cursor.until(reply.thought.write, _END, due=True)
                else:
                    yield from _read_body(cursor, reply.thought.write)
                reply.thought.write(_PARAGRAPH)
            elif exact:
                yield from cursor.until(say)
            else:
                yield from _read_body(cursor, say)

    def reply_rule(
        self, rules: Rules, callables: Callables, answer: str | None, must_call: bool
    ) -> str:
        channel, message = rules.tag(_CHANNEL), rules.tag(_MESSAGE)
        markup = [containing(_MESSAGE)]  # without which no text can pass for a call or an answer
        aside = f"{message} {rules.text_through(_END, markup)}"
        aside = rules.rule(f"{aside} {rules.tag(_START)} {quote('assistant')}")
        kind = one_of([quote(" json"), f"{quote(' ')}? {rules.tag(_CONSTRAIN)} {quote('json')}"])
        body = rules.rule(f"{kind}? {message}")
        commentary = f"{channel} {quote('commentary')}"
        ahead, endings = f"({channel} {quote('analysis')} {aside})?", []
        for name, schema in callables.schemas.items():
            # The template puts the recipient ahead of the channel, and the model after it.
            to = quote(_TO + _NAMESPACE, name)
            header = one_of([f"{to} {commentary}", f"{commentary} {to}"])
            endings.append(f"{header} {body} {rules.rule(json_rule(schema))}")
        if not must_call:
            if answer is None:
                ahead += f" ({commentary} {aside})?"
                answer = rules.text_without(_END, markup)
            endings.append(f"{channel} {quote('final')} {body} {answer}")
        # A call ends the turn, so there is never a second.
        return f"{ahead} {one_of(endings)}"


def _with_text_defaults(tool: Tool) -> Tool:
    """The template fails on the default of an `enum` or a `oneOf`, unless it is a string."""
    if not isinstance(listed := tool.schema.get("properties"), Mapping):
        return tool
    texts = {
        key: {**part, "default": json.dumps(part["default"], ensure_ascii=False)}
        for key, part in listed.items()
        if isinstance(part, Mapping) and (part.get("enum") or part.get("oneOf"))
        if not isinstance(part.get("default", ""), str)
    }
    return dataclasses.replace(tool, parameters=tool.schema | {"properties": {**listed, **texts}})


def _read_header(cursor: Cursor) -> Reading[tuple[str, bool]]:
    """The header, and whether a body follows. Text that begins with no header is a body."""
    for beginning in (_START, _CHANNEL, _CONSTRAIN, _TO):
        if (yield from cursor.sees(beginning)):
            pieces: list[str] = []
            end = yield from cursor.until(pieces.append, _MESSAGE, *_CLOSERS, due=True)
            return "".join(pieces), end == _MESSAGE
        if cursor.accept_cut_off(beginning):
            return "", False
    return "", True


def _read_body(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Reads through a closing tag, or up to the next header if the model leaves that out."""
    while (tag := (yield from cursor.before(sink, *_TAGS))) not in (None, _START, _CHANNEL):
        cursor.take(len(tag or ""))
        if tag in _CLOSERS:
            break


def _called(header: str, reply: Reply) -> str | None:
    recipient = match[1] if (match := _RECIPIENT.search(header)) else ""
    names = (recipient.removeprefix(_NAMESPACE), recipient)
    return next((name for name in names if name in reply.tools), None)
