"""The body of `/v1/responses`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from forerun.server import limits
from forerun.server.conversation import AnyEffort, ConversationOptions, Toolbox, ToolMode
from forerun.server.errors import ApiError
from forerun.server.fields import Fields, Many
from forerun.server.foreign import Unsupported
from forerun.server.options import Format, TokenCount, TopLogprobs
from forerun.server.response_input import InputItem, ToolsItem, add_item
from forerun.server.response_tools import ResponseTool, Target, offered
from forerun.server.wire import Json
from forerun.text import Tokenizer
from forerun.text.roles import join_users
from forerun.text.tools import ChatPlan, Tool


class ResponseToolChoice(Fields):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Many[ResponseTool] | None = None


class TextOptions(Fields):
    format: Format | None = None
    verbosity: str | None = None


class ReasoningOptions(Fields):
    # The template decides which past thoughts the model sees.
    hints = frozenset({"summary", "generate_summary", "context"})
    unsupported: ClassVar[Unsupported] = {"mode": ("standard",)}

    effort: AnyEffort = None


class ResponseRequest(ConversationOptions):
    # The limit on calls is for built-in tools alone.
    hints = ConversationOptions.hints | {"max_tool_calls", "storage_routing", "client_metadata"}
    unsupported: ClassVar[Unsupported] = {
        **ConversationOptions.unsupported,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "logprobs": (False,),
        "max_completion_tokens": (),
        "max_tokens": (),
        "n": (1,),
        "previous_response_id": (),
        "prompt": (),
        "reasoning_effort": ("medium",),
        "response_format": (),
        "return_token_ids": (False,),
        "truncation": ("disabled",),
    }
    spellings: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **ConversationOptions.spellings,
        "max_tokens": ("max_output_tokens",),
    }
    prompt_field = "input"

    input: str | Annotated[Many[InputItem], Field(max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    top_logprobs: TopLogprobs | None = None
    include: Many[str] | None = None
    metadata: Json | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: Annotated[Many[ResponseTool], Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: ToolMode | ResponseToolChoice | None = None

    def plan(self, tokenizer: Tokenizer, tools: Sequence[Tool]) -> ChatPlan:
        turns = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            turns.append({"role": "user", "content": self.input})
        else:
            for at, item in enumerate(self.input):
                add_item(turns, item, at)
        if not tokenizer.template.takes("user", "user"):  # Codex sends its context as one
            turns = join_users(turns)
        effort = self.reasoning.effort if self.reasoning else None
        verbosity = self.text.verbosity if self.text else None
        return self.plan_turn(tokenizer, turns, self._toolbox(tools), effort, verbosity=verbosity)

    def offered(self) -> list[tuple[Target, Tool]]:
        """An item's tool replaces an earlier one of its name."""
        added = {it[1].name: it for item in self._tool_items() for it in offered(item.tools)}
        tools = [it for it in offered(self.tools or ()) if it[1].name not in added]
        if len(tools) + len(added) > limits.MAX_TOOLS:
            raise ApiError(f"tools: there are more than {limits.MAX_TOOLS} in all", "tools")
        return [*tools, *added.values()]

    def _toolbox(self, tools: Sequence[Tool]) -> Toolbox:
        match self.tool_choice:
            case ResponseToolChoice(type="allowed_tools", tools=list(allowed), mode=mode):
                names = {tool.name for _, tool in offered(allowed)}
                return Toolbox.allowing(tools, names, mode or "auto")
            case ResponseToolChoice(type="allowed_tools"):
                raise ApiError("tool_choice.tools: field required", "tool_choice.tools")
            case ResponseToolChoice(type=kind, name=str(name), namespace=namespace):
                return Toolbox.naming(tools, Target(kind, name, namespace).flat_name)
            case ResponseToolChoice():
                raise ApiError("tool_choice.name: field required", "tool_choice.name")
            case choice:
                return Toolbox(tools, choice or "auto")

    def alternatives(self) -> int | None:
        is_asked = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return (self.top_logprobs or 0) if is_asked else None

    def reply_format(self) -> tuple[str, Format | None]:
        return "text.format", self.text.format if self.text else None

    def field_of(self, option: str | None) -> str | None:
        if option == "reasoning_effort":
            return "reasoning.effort"
        return super().field_of(option)

    def may_need_a_grammar(self) -> bool:
        return super().may_need_a_grammar() or bool(self._tool_items())

    def _tool_items(self) -> list[ToolsItem]:
        items = () if isinstance(self.input, str) else self.input
        return [item for item in items if isinstance(item, ToolsItem)]
