"""Turns a chat request into a prompt, a constraint and a parser for the reply."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from forerun.config import StructuredOutputsParams
from forerun.config.defaults import THINKING_SWITCHES
from forerun.errors import OptionError, PromptError
from forerun.text.roles import Turn
from forerun.text.tokenizer import Tokenizer
from forerun.text.tools.formats import Format, Framed, recognise
from forerun.text.tools.formats.generic import Generic
from forerun.text.tools.grammar import Layout, Thinking, reply_constraint
from forerun.text.tools.history import read_history
from forerun.text.tools.parser import ReplyParser
from forerun.text.tools.prefill import left_open, thinking_after
from forerun.text.tools.tool import Tool, check_tools

ToolChoice = Literal["auto", "none", "required"] | Tool
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Variables that the request's own fields set, and options of transformers that no template sees.
_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "custom_tools", "add_generation_prompt"}
    | {"chat_template", "continue_final_message", "tokenize"}
)
# What templates call the level of effort.
_LEVELS = ("reasoning_effort", "thinking_effort", "reasoning_strength")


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
    continue_final_message: bool = False,
) -> ChatPlan:
    """Plans the reply to `messages`, which are in the shape of OpenAI's chat API."""
    check_tools(tools)
    callable_tools = _choose(tools, tool_choice)
    must_call = tool_choice not in ("auto", "none")
    offered = tools if callable_tools else ()
    variables = dict(template_kwargs or {})
    if reserved := sorted(_RESERVED_VARIABLES & variables.keys()):
        raise OptionError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
    defaults = _overruled(tokenizer.template.default_kwargs, variables)

    turns = read_history(messages)
    source = tokenizer.template.source(with_tools=bool(offered))
    call_format = recognise(source, tokenizer.architecture)

    def render(turns: list[Turn], level: Effort | None, generation_prompt: bool) -> str:
        given = {**defaults, **_effort_variables(effort, level, variables)}
        own = {**call_format.variables(given), "add_generation_prompt": generation_prompt}
        return call_format.prompt(
            lambda turns, declared: tokenizer.template.render(turns, own | {"tools": declared}),
            turns,
            offered,
            callable_tools if must_call else (),
        )

    def text(level: Effort | None) -> str:
        def whole(turns: list[Turn]) -> str:
            if continue_final_message:
                return left_open(call_format, turns, lambda turns, ask: render(turns, level, ask))
            return render(turns, level, add_generation_prompt)

        return tokenizer.chat_text(turns, whole)

    has_levels = any(name in source for name in _LEVELS)
    level, prompt = _at_nearest_level(effort if has_levels else None, text)
    if continue_final_message:
        thinking = thinking_after(call_format, turns[-1], source, prompt)
        if thinking is Thinking.NONE:  # the prompt ends within the answer, and any frame of it
            if must_call:
                message = "an answer that is already begun cannot be made a call"
                raise OptionError(message, "tool_choice")
            if isinstance(call_format, Framed):
                call_format, callable_tools = Generic(), ()
            elif call_format.answer_tags and output is not None:
                call_format = Generic()
    else:
        thinking = _thinking(call_format, source, prompt, lambda: render(turns, level, False))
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
        continues=continue_final_message,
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


def _overruled(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A request's switch for thinking replaces the default under each of its names."""
    own = [given[name] for name in THINKING_SWITCHES if name in given]
    return {
        name: own[0] if own and name in THINKING_SWITCHES else value
        for name, value in defaults.items()
    }


def _effort_variables(
    effort: Effort | None, level: Effort | None, given: dict[str, Any]
) -> dict[str, Any]:
    """Adds to those `given`, which win under any name. OpenAI's default, medium, leaves it to the
    template whether to think."""
    switch = None if effort in (None, "medium") else effort != "none"
    variables: dict[str, Any] = {}
    for names, value in (THINKING_SWITCHES, switch), (_LEVELS, level):
        if value is not None:
            chosen = next((given[name] for name in names if name in given), value)
            variables |= dict.fromkeys(names, chosen)
    return variables | given


def _at_nearest_level(
    effort: Effort | None, text: Callable[[Effort | None], str]
) -> tuple[Effort | None, str]:
    """Some templates raise at a level of effort that they lack."""
    try:
        return effort, text(effort)
    except PromptError:
        if effort is None:
            raise
    levels, fallback = get_args(Effort), text(None)
    for level in sorted(levels[1:], key=lambda it: abs(levels.index(it) - levels.index(effort))):
        with contextlib.suppress(PromptError):
            return level, text(level)
    return None, fallback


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
