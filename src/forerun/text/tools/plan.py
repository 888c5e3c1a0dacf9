"""Turns a chat request into a prompt, a constraint and a parser for the reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError
from forerun.text.tokenizer import Tokenizer
from forerun.text.tools.formats import recognise
from forerun.text.tools.grammar import THINK, THINK_END, Layout, Thinking, reply_constraint
from forerun.text.tools.history import read_history
from forerun.text.tools.parser import ReplyParser
from forerun.text.tools.tool import Tool, check_tools

ToolChoice = Literal["auto", "none", "required"] | Tool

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
    call_format = recognise(source)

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
    layout = Layout(
        call_format,
        _thinking(source, prompt, lambda: render(False)),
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


def _thinking(source: str, prompt: str, conversation: Callable[[], str]) -> Thinking:
    if (THINK not in source and THINK_END not in source) or prompt.rstrip().endswith(THINK_END):
        return Thinking.NONE
    opened = prompt.rfind(THINK)
    if opened <= prompt.rfind(THINK_END):
        return Thinking.POSSIBLE
    # A template may write the first words of the thought, but a tag in a message opens none.
    if prompt.rstrip().endswith(THINK) or opened > conversation().rfind(THINK):
        return Thinking.BEGUN
    return Thinking.POSSIBLE
