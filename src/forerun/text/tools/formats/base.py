"""What every format has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.text.lark import json_rule
from forerun.text.roles import Turn
from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import Tool

Render = Callable[[list[Turn], list[dict[str, Any]] | None], str]


@dataclass(frozen=True)
class Callables:
    """The calls that a grammar allows."""

    schemas: Mapping[str, Mapping[str, Any]]
    strict: frozenset[str]
    many: bool


class Format(ABC):
    """Calls come in blocks. Each begins with `opener`, and holds one call or a list of them."""

    opener: str
    inner_opener: str | None = None  # follows `opener`, and begins a call without it too
    inner_tags: tuple[str, ...] = ()
    between_blocks: str | None = "\n"  # None where one block holds all the calls
    thought_tags = ("<think>", "</think>")
    thought_label = ""  # follows the opening tag, and is no part of the thought
    reopens_thought = False  # the model may open one though the prompt has closed it
    after_thought = "\n\n"
    break_before_calls = False  # even where the prompt has closed the thought
    call_ends_thought = False  # otherwise a call in a thought is a part of it
    answer_tags: tuple[str, str] | None = None  # around the text of an answer
    later_thought = ""  # what opens a thought in mid-reply, where there can be several

    def prompt(
        self, render: Render, turns: list[Turn], tools: Sequence[Tool], must_call: Sequence[Tool]
    ) -> str:
        declared = [{"type": "function", "function": tool.declaration()} for tool in tools]
        return render(self.adapt(turns), declared or None)

    @property
    def thought_bounds(self) -> tuple[str, ...]:
        """What opens a thought, what closes it, and whatever else ends it."""
        opening, closing = self.thought_tags
        # The opener alone may be only spoken of.
        inner = self.inner_opener or ""
        calls = [f"{self.opener}\n{inner}", inner] if self.call_ends_thought else []
        return opening + self.thought_label, closing, *calls

    def variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """What the template gets for the variables of a request."""
        return given

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """Meets what the family's templates demand of a conversation."""
        return turns

    @abstractmethod
    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        """Reads what follows the opener. Text that it takes and does not settle is content."""

    def read_inner(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        """Reads what follows the inner opener, in the formats that have one."""
        yield from ()

    def read_unannounced(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        """Reads calls that begin a reply with no opener, in the formats that have such."""
        yield from ()

    def call_beginnings(self, names: Iterable[str]) -> list[str]:
        """How a reply that follows `calls_rule` can begin."""
        return [self.opener]

    @abstractmethod
    def block_rule(self, rules: Rules, callables: Callables) -> str:
        """The grammar of what follows the opener."""

    def calls_rule(self, rules: Rules, callables: Callables) -> str:
        """The grammar of a reply that is all calls."""
        block = f"{rules.tag(self.opener)} {rules.rule(self.block_rule(rules, callables))}"
        if self.between_blocks is None:
            return block
        gap = self.gap_rule()
        calls = f"{block} ({gap} {block})*" if callables.many else block
        # A line break after the last call must not commit the model to another.
        return f"{calls} {gap}?" if gap else calls

    def gap_rule(self) -> str:
        """The grammar of what stands between blocks."""
        return quote(self.between_blocks or "")

    def mixed_rule(self, rules: Rules, callables: Callables, not_starting: list[str]) -> str:
        """The grammar of free text in which every call that the parser would find is valid."""
        prose = rules.text_without(self.opener, not_starting)
        block = rules.rule(self.block_rule(rules, callables))
        called = f"{rules.text_through(self.opener, not_starting)} {block}"
        return f"({called})* {prose}" if callables.many else one_of([called, prose])

    def opened_rule(self, rules: Rules, callables: Callables, mixed: bool) -> str:
        """What follows the first opener in `mixed_rule` or `calls_rule`, if `call_ends_thought`."""
        raise NotImplementedError


class Framed(Format):
    """Thoughts, calls and answers all come in frames, so the format handles the whole reply."""

    @abstractmethod
    def read_reply(self, cursor: Cursor, reply: Reply, exact: bool) -> Reading[None]:
        """An `exact` answer runs to the end of the text, whatever it holds."""

    @abstractmethod
    def reply_rule(
        self, rules: Rules, callables: Callables, answer: str | None, must_call: bool
    ) -> str:
        """`answer` is the rule of a structured output."""

    def read_block(self, cursor: Cursor, reply: Reply) -> Reading[None]:
        raise NotImplementedError

    def block_rule(self, rules: Rules, callables: Callables) -> str:
        raise NotImplementedError


def repeated(item: str, separator: str, many: bool) -> str:
    return f"{item} ({quote(separator)} {item})*" if many else item


def call_object_rule(rules: Rules, callables: Callables, key: str, extra: str = "") -> str:
    """The grammar of `{"name": ..., key: ...}`."""
    # The key is lazy: from there on the text is a call, even if it could also be an answer.
    label = f"{quote(', ')} {rules.lazy(quote(quote(key)))} {quote(': ')}"
    named = one_of(
        f"{quote(quote(name))} {label} {rules.rule(json_rule(schema))}"
        for name, schema in callables.schemas.items()
    )
    return rules.rule(f"{quote('{', quote('name'), ': ')} {named} {extra} {quote('}')}")
