"""The body of Anthropic's `/v1/messages`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from forerun.server import limits
from forerun.server.conversation import AnyEffort, ConversationOptions, Toolbox
from forerun.server.errors import ApiError
from forerun.server.fields import Fields, Many
from forerun.server.message_blocks import (
    AnyBlock,
    AnyTool,
    MessagesTool,
    TextBlock,
    ToolChange,
    Turn,
    blocks_of,
    check_blocks,
    text_of,
    turns_of,
)
from forerun.server.options import Format, TokenCount
from forerun.server.wire import Json
from forerun.text import Tokenizer
from forerun.text.roles import join_users
from forerun.text.tools import ChatPlan


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Fields):
    hints = frozenset({"display"})  # nothing is stored, so a thought must go to the client

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class OutputConfig(Fields):
    effort: AnyEffort = None
    format: Format | None = None


class MessagesRequest(ConversationOptions):
    hints = ConversationOptions.hints | {"cache_control", "context_management", "inference_geo"}
    spellings: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **ConversationOptions.spellings,
        "stop": ("stop_sequences", "stop"),
    }
    prompt_field = "messages"

    messages: Annotated[Many[Turn], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | Many[TextBlock] | None = None
    max_tokens: TokenCount | None = None
    stop_sequences: Many[str] | None = None
    tools: Annotated[Many[AnyTool], Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None

    def plan(self, tokenizer: Tokenizer) -> ChatPlan:
        effort = self.output_config.effort if self.output_config else None
        effort = "none" if self.thinks() is False else effort
        return self.plan_turn(tokenizer, self._turns(), self._toolbox(), effort)

    def thinks(self) -> bool | None:
        return self.thinking.type in ("enabled", "adaptive") if self.thinking else super().thinks()

    def continues(self) -> bool:
        role, blocks = self._runs()[-1]
        return role == "assistant" and bool(text_of(blocks))

    def calls_many(self) -> bool:
        return not (self.tool_choice and self.tool_choice.disable_parallel_tool_use)

    def value_of(self, option: str) -> object:
        budget = self.thinking.budget_tokens if self.thinking else None
        if option == "thinking_token_budget" and budget is not None:
            return budget
        return super().value_of(option)

    def reply_format(self) -> tuple[str, Format | None]:
        if self.output_format:
            return "output_format", self.output_format
        return "output_config.format", self.output_config.format if self.output_config else None

    def _turns(self) -> list[Json]:
        turns = list(turns_of("system", blocks_of(self.system or "")))
        for at, message in enumerate(self.messages):
            check_blocks(message, f"messages[{at}].content")
        for role, blocks in self._runs():
            turns += turns_of(role, blocks)
        if self.messages[-1].role == "assistant" and not self.continues():
            if "tool_calls" in turns[-1]:
                raise ApiError("messages: a tool_use needs its tool_result after it", "messages")
            turns.pop()  # an empty prefill
        if len(turns) > limits.MAX_MESSAGES:
            most = f"{limits.MAX_MESSAGES} messages and tool results"
            raise ApiError(f"messages: there are more than {most}", "messages")
        return join_users(turns)

    def _runs(self) -> list[tuple[str, Sequence[AnyBlock]]]:
        """Each role with its blocks. The assistant's messages in a row are one turn."""
        runs: list[tuple[str, Sequence[AnyBlock]]] = []
        for role, run in itertools.groupby(self.messages, lambda message: message.role):
            if role == "assistant":
                runs.append((role, [block for message in run for block in message.blocks]))
            else:
                runs += [(role, message.blocks) for message in run]
        return runs

    def _toolbox(self) -> Toolbox:
        own = [tool for tool in self.tools or () if isinstance(tool, MessagesTool)]
        blocks = (block for message in self.messages for block in message.blocks)
        changes = [block for block in blocks if isinstance(block, ToolChange)]
        added = {
            it.tool.definition.name: it.tool.definition for it in changes if it.tool.definition
        }
        last = {(it.tool.definition or it.tool).name: it.type for it in changes}
        known = [*(tool for tool in own if tool.name not in added), *added.values()]
        tools = [tool.as_tool() for tool in known if last.get(tool.name) != "tool_removal"]
        if len(tools) > limits.MAX_TOOLS:
            raise ApiError(f"tools: there are more than {limits.MAX_TOOLS} in all", "tools")
        match self.tool_choice:
            case MessagesToolChoice(type="tool", name=name):
                return Toolbox.naming(tools, name or "")
            case MessagesToolChoice(type="any"):
                return Toolbox(tools, "required")
            case MessagesToolChoice(type="none"):
                return Toolbox(tools, "none")
        return Toolbox(tools)
