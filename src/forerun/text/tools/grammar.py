"""What a whole reply may consist of, on which its parser agrees, and that as a grammar."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from forerun import sandbox
from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError
from forerun.text.lark import rule_of
from forerun.text.tools.formats import Format, Framed
from forerun.text.tools.formats.base import Callables
from forerun.text.tools.rules import SPACES, Rules, containing, one_of, quote
from forerun.text.tools.tool import Tool, enforceable_schema


class Thinking(Enum):
    NONE = auto()
    POSSIBLE = auto()
    BEGUN = auto()  # the prompt ends inside the thought


@dataclass(frozen=True)
class Layout:
    format: Format
    thinking: Thinking
    tools: Mapping[str, Tool]  # those that can be called
    must_call: bool
    many_calls: bool
    exact_answer: bool  # an answer follows the caller's constraint, to the character
    continues: bool = False  # the reply goes on with a message, so its first space counts

    @property
    def is_plain(self) -> bool:
        """Whether the whole reply is content."""
        if isinstance(self.format, Framed):
            return False
        wrapped = self.format.answer_tags is not None and not self.exact_answer
        return not self.tools and self.thinking is Thinking.NONE and not wrapped

    @property
    def constrains_calls(self) -> bool:
        strict = any(tool.strict for tool in self.tools.values())
        demanding = self.must_call or self.exact_answer or strict or not self.many_calls
        return bool(self.tools) and demanding

    @property
    def call_ends_thought(self) -> bool:
        return bool(self.tools) and self.format.call_ends_thought

    @property
    def tags(self) -> list[str]:
        """The markup that the parser has to see."""
        is_marked = self.tools or isinstance(self.format, Framed)
        tags = [self.format.opener, *self.format.inner_tags] if is_marked else []
        if self.thinking is not Thinking.NONE:
            tags += self.format.thought_tags
        return [] if self.is_plain else [*tags, *(self.format.answer_tags or ())]


def reply_constraint(
    layout: Layout, output: StructuredOutputsParams | None, special_ids: Mapping[str, int]
) -> StructuredOutputsParams | None:
    """`special_ids` has those of the layout's tags that are special tokens."""
    if layout.is_plain or (output is None and not layout.constrains_calls):
        return output
    try:  # it compiles each tool's schema, to find how much of it can be enforced
        return sandbox.run(_constraint, layout, output, special_ids)
    except (sandbox.Exceeded, RecursionError) as error:
        cause = error if isinstance(error, sandbox.Exceeded) else "is nested too deeply"
        field = "tools" if layout.tools else "structured_outputs"
        raise OptionError(f"{field} cannot be enforced: a schema {cause}", field) from None


def _constraint(
    layout: Layout, output: StructuredOutputsParams | None, special_ids: Mapping[str, int]
) -> StructuredOutputsParams:
    rules = Rules(special_ids.get)
    callables = Callables(
        {name: enforceable_schema(tool) for name, tool in layout.tools.items()},
        frozenset(name for name, tool in layout.tools.items() if tool.strict),
        layout.many_calls,
    )
    if isinstance(layout.format, Framed):
        answer = None if output is None else rules.rule(rule_of(output))
        start = layout.format.reply_rule(rules, callables, answer, layout.must_call)
        return StructuredOutputsParams(grammar=rules.grammar(start))
    think = layout.format.thought_tags[0]
    mixed = output is None and not layout.must_call
    if mixed:
        # Free text must not swallow the start of a thought, which has rules of its own.
        reserved = [f"{SPACES} {quote(think)}"] if layout.thinking is Thinking.POSSIBLE else []
        gap, body = "", layout.format.mixed_rule(rules, callables, reserved)
    else:
        bodies = [layout.format.calls_rule(rules, callables)] if layout.tools else []
        if output is not None and not layout.must_call:
            bodies.append(_answer_rule(rules, layout, output))
        gap, body = quote(layout.format.after_thought), one_of(bodies)
        if layout.format.answer_tags:  # a tag follows, so no line break can be the answer's
            gap = r"/\n{1,2}/"
    start = body = rules.rule(body)
    newline = quote("\n")
    if layout.thinking is Thinking.NONE and layout.must_call and layout.format.break_before_calls:
        start = f"{newline}? {body}"
    if layout.thinking is not Thinking.NONE:
        start = _thought_rule(rules, layout, callables, f"{gap} {body}", mixed)
    if layout.thinking is Thinking.POSSIBLE:
        opening = f"{newline}? {rules.tag(think)}"
        if mixed and think not in special_ids:  # or free text would take the line break
            opening = one_of([rules.tag(think), rules.lazy(quote("\n" + think))])
        start = one_of([f"{opening} {quote(layout.format.thought_label)} {start}", body])
    return StructuredOutputsParams(grammar=rules.grammar(start))


def _thought_rule(
    rules: Rules, layout: Layout, callables: Callables, after: str, mixed: bool
) -> str:
    """A reply from inside its thought. `after` is what follows the closing tag."""
    think_end = layout.format.thought_tags[1]
    if not layout.call_ends_thought:
        return f"{rules.text_through(think_end)} {after}"
    opener = layout.format.opener
    calls = layout.format.opened_rule(rules, callables, mixed)
    return one_of(
        [
            f"{rules.text_through(think_end, [containing(opener)])} {after}",
            f"{rules.text_through(opener, [containing(think_end)])} {calls}",
        ]
    )


def _answer_rule(rules: Rules, layout: Layout, output: StructuredOutputsParams) -> str:
    answer = rules.rule(rule_of(output))
    if layout.format.answer_tags is None:
        return answer
    # The reply ends with the answer: a closing tag could not be told from a part of it.
    newline = quote("\n")
    return f"{rules.tag(layout.format.answer_tags[0])} {newline} {answer}"
