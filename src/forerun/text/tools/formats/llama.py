"""Llama 3: `{"name": ..., "parameters": ...}`, at the start of a reply or after a tag."""

from collections.abc import Iterable

from forerun.text.lark import json_rule
from forerun.text.roles import Turn
from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.formats.base import Callables, Format, call_object_rule, repeated
from forerun.text.tools.history import one_call_each
from forerun.text.tools.json_reader import read_call
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import SPACES, Rules, one_of, quote

_SEPARATOR = "; "


class Llama(Format):
    opener = "<|python_tag|>"
    between_blocks = None

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """The templates take one call in a message, and drop any text beside it."""
        adapted: list[Turn] = []
        for turn in turns:
            if "tool_calls" in turn:
                if turn["content"]:
                    adapted.append({"role": "assistant", "content": turn["content"]})
                turn = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
            adapted.append(turn)
        return one_call_each(adapted)

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        cursor.settle()  # the tag also precedes plain code, and is no part of that
        yield from self.read_unannounced(cursor, reply)

    def read_unannounced(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        while (yield from read_call(cursor, reply, tagged=False)):
            reply.prose.write(cursor.settle())
            if (yield from cursor.accept_after_space(";")):
                cursor.settle()

    def call_beginnings(self, names: Iterable[str]) -> list[str]:
        return [self.opener, *(f'{{"name": "{name}", "parameters"' for name in names)]

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        call = call_object_rule(rules, callables, "parameters")
        return repeated(call, _SEPARATOR, callables.many)

    def calls_rule(self, rules: Rules, callables: Callables) -> str:
        return f"{rules.tag(self.opener)}? {self.block_rule(rules, callables)}"

    def mixed_rule(self, rules: Rules, callables: Callables, not_starting: list[str]) -> str:
        """JSON is free text too, until it names a tool in the way that the parser looks for."""
        kind = _spaced('"type"', ":", '"function"', ",")
        head = rules.terminal(f"{_spaced('{')} ({kind})? {_spaced(quote('name'), ':')} {SPACES}")
        heads = {name: rules.terminal(f"{head} {quote(quote(name))}") for name in callables.schemas}
        label = quote(', "parameters": ')
        first = one_of(
            f"{heads[name]} {label} {rules.rule(json_rule(schema))} {quote('}')}"
            for name, schema in callables.schemas.items()
        )
        block = self.block_rule(rules, callables)
        excluded = [*not_starting, f"{head} {one_of(quote(quote(name)) for name in heads)}"]
        return one_of(
            [
                f"{first} ({quote(_SEPARATOR)} {block})?" if callables.many else first,
                f"{rules.text_through(self.opener, excluded)} {block}",
                rules.text_without(self.opener, excluded),
            ]
        )


def _spaced(*texts: str) -> str:
    return " ".join(f"{SPACES} {quote(text)}" for text in texts)
