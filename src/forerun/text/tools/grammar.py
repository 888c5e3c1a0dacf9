"""The grammar of a whole reply: a thought, then an answer or calls."""

from collections.abc import Mapping

from forerun import sandbox
from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError
from forerun.text.lark import rule_of
from forerun.text.tools.formats.base import Callables
from forerun.text.tools.layout import THINK, THINK_END, Layout, Thinking
from forerun.text.tools.rules import SPACES, Rules, one_of, quote
from forerun.text.tools.schemas import enforceable_schema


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
    if output is None and not layout.must_call:
        # Free text must not swallow the start of a thought, in which calls do not count.
        reserved = [f"{SPACES} {quote(THINK)}"] if layout.thinking is Thinking.POSSIBLE else []
        gap, body = "", layout.format.mixed_rule(rules, callables, reserved)
    else:
        bodies = [layout.format.calls_rule(rules, callables)] if layout.tools else []
        if output is not None and not layout.must_call:
            bodies.append(_answer_rule(rules, layout, output))
        gap, body = quote(layout.format.after_thought), one_of(bodies)
    start = f"{_thought_rule(rules, layout.thinking, gap)} {body}"
    return StructuredOutputsParams(grammar=rules.grammar(start))


def _thought_rule(rules: Rules, thinking: Thinking, gap: str) -> str:
    if thinking is Thinking.NONE:
        return ""
    rest = f"{rules.text_through(THINK_END)} {gap}"
    newline = quote("\n")
    return rest if thinking is Thinking.BEGUN else f"({newline}? {rules.tag(THINK)} {rest})?"


def _answer_rule(rules: Rules, layout: Layout, output: StructuredOutputsParams) -> str:
    answer = rules.rule(rule_of(output))
    if layout.format.answer_tags is None:
        return answer
    # The reply ends with the answer: a closing tag could not be told from a part of it.
    newline = quote("\n")
    return f"{rules.tag(layout.format.answer_tags[0])} {newline} {answer}"
