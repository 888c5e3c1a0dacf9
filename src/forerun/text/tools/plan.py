"""Turns a chat request into a prompt, a constraint and a parser for the reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError
from forerun.text.tokenizer import Tokenizer
from forerun.text.tools.formats import Format, recognise
from forerun.text.tools.grammar import Layout, Thinking, reply_constraint
from forerun.text.tools.history import read_history
from forerun.text.tools.parser import ReplyParser
from forerun.text.tools.tool import Tool, check_tools

ToolChoice = Literal["auto", "none", "required"] | Tool
Effort = Literal["none", "low", "medium", "high"]

# Variables that the request's own fields set, and options of transformers that no template sees.
_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "custom_tools", "add_generation_prompt"}
    | {"chat_template", "continue_final_message", "tokenize"}
)


@dataclass(frozen=True)
class ChatPlan:
    prompt: str  # holds its special tokens already
    constraint: StructuredOutputsParams | None
    markers: frozenset[int]  # special tokens whose text the parser has to see
    layout: Layout

    def parser(self) -> ReplyParser:
        """A new parser, for one choice."""
        return ReplyParser(self.layout)


def plan_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Tool] = (),
    tool_choice: ToolChoice = "auto",
    parallel: bool = True,
    output: StructuredOutputsParams | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    effort: Effort | None = None,
) -> ChatPlan:
    """Plans the reply to `messages`, which are in the shape of OpenAI's chat API."""
    check_tools(tools)
    callable_tools = _choose(tools, tool_choice)
    must_call = tool_choice not in ("auto", "none")
    offered = tools if callable_tools else ()
    variables = dict(template_kwargs or {})
    if reserved := sorted(_RESERVED_VARIABLES & variables.keys()):
        raise OptionError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")

    turns = read_history(messages)
    source = tokenizer.template.source(with_tools=bool(offered))
    call_format = recognise(source, tokenizer.architecture)
    variables = dict(call_format.variables(_effort_variables(effort, source) | variables))

    def render(generation_prompt: bool) -> str:
        return call_format.prompt(
            lambda turns, declared: tokenizer.template.render(
                turns, variables | {"tools": declared, "add_generation_prompt": generation_prompt}
            ),
            turns,
            offered,
            callable_tools if must_call else (),
        )

    prompt = render(add_generation_prompt)
    thinking = _thinking(call_format, source, prompt, lambda: render(False))
    is_free = output is None and not must_call
    if thinking is Thinking.NONE and is_free and call_format.reopens_thought:
        thinking = Thinking.POSSIBLE
    layout = Layout(
        call_format,
        thinking,
        {tool.name: tool for tool in callable_tools},
        must_call=must_call,
        many_calls=parallel and not isinstance(tool_choice, Tool),
        exact_answer=output is not None,
    )
    ids = {tag: id for tag in layout.tags if (id := tokenizer.special_id(tag)) is not None}
    return ChatPlan(prompt, reply_constraint(layout, output, ids), frozenset(ids.values()), layout)


def _choose(tools: Sequence[Tool], choice: ToolChoice) -> Sequence[Tool]:
    if isinstance(choice, Tool):
        if named := [tool for tool in tools if tool.name == choice.name]:
            return named
        raise OptionError(f"tool_choice names {choice.name!r}, not one of the tools", "tool_choice")
    if choice not in ("auto", "none", "required"):
        raise OptionError("tool_choice must be auto, none, required or a tool", "tool_choice")
    if choice == "required" and not tools:
        raise OptionError("tool_choice requires a call, but there are no tools", "tool_choice")
    return () if choice == "none" else tools


def _effort_variables(effort: Effort | None, source: str) -> dict[str, Any]:
    if effort in (None, "medium"):  # OpenAI's default stands for the template's
        return {}
    if effort == "none":
        return {"enable_thinking": False}
    if "reasoning_effort" not in source:
        message = "this model's chat template has no levels of effort; use 'none' or 'medium'"
        raise OptionError(message, "reasoning_effort")
    return {"reasoning_effort": effort}


def _thinking(
    call_format: Format, source: str, prompt: str, conversation: Callable[[], str]
) -> Thinking:
    think, think_end = call_format.thought_tags
    if (think not in source and think_end not in source) or prompt.rstrip().endswith(think_end):
        return Thinking.NONE
    opened = prompt.rfind(think)
    if opened <= prompt.rfind(think_end):
        return Thinking.POSSIBLE
    # A template may write the first words of the thought, but a tag in a message opens none.
    if prompt.rstrip().endswith(think) or opened > conversation().rfind(think):
        return Thinking.BEGUN
    return Thinking.POSSIBLE
