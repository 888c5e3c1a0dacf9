"""The body of `/v1/responses`, and the chat messages that it stands for."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from forerun.server import limits
from forerun.server.chat_request import RefusalPart
from forerun.server.conversation import ConversationOptions, Function, Toolbox, ToolMode
from forerun.server.errors import ApiError
from forerun.server.fields import Fields, Many
from forerun.server.options import Format, TokenCount, TopLogprobs
from forerun.server.wire import Json
from forerun.text.tools import Effort


class Part(Fields):
    hints = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class Item(Fields):
    hints = frozenset({"id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"})


class MessageItem(Item):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[Part | RefusalPart]


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Many[Part]


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Many[Part] | None = None


def _kind(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        _kind,
        custom_error_type="item_type",
        custom_error_message=(
            "its type should be 'message', 'function_call', 'function_call_output' or 'reasoning'"
        ),
    ),
]


class _Typed(Fields):
    """A base of its own puts `type` first, so that a built-in tool is refused for its type."""

    type: Literal["function"]


class FunctionTool(Function, _Typed):
    pass


class ResponseToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Many[FunctionTool] | None = None


class TextOptions(Fields):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"verbosity": ("medium",)}

    format: Format | None = None


class ReasoningOptions(Fields):
    hints = frozenset({"summary", "generate_summary"})
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "context": ("auto",),
        "mode": ("standard",),
    }

    effort: Effort | None = None


class ResponseRequest(ConversationOptions):
    # The limit on calls is for built-in tools alone.
    hints = ConversationOptions.hints | {"max_tool_calls", "storage_routing"}
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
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
    prompt_field = "input"

    input: str | Annotated[Many[InputItem], Field(max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    top_logprobs: TopLogprobs | None = None
    include: Many[str] | None = None
    metadata: Json | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: Annotated[Many[FunctionTool], Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: ToolMode | ResponseToolChoice | None = None

    def messages(self) -> list[Json]:
        turns: list[Json] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*turns, {"role": "user", "content": self.input}]
        for item in self.input:
            _add(turns, item)
        return turns

    def toolbox(self) -> Toolbox:
        tools = [tool.as_tool() for tool in self.tools or ()]
        match self.tool_choice:
            case ResponseToolChoice(type="function", name=str(name)):
                return Toolbox.naming(tools, name)
            case ResponseToolChoice(type="allowed_tools", tools=list(allowed), mode=mode):
                return Toolbox.allowing(tools, {tool.name for tool in allowed}, mode or "auto")
            case ResponseToolChoice(type=kind):
                field = "tool_choice.name" if kind == "function" else "tool_choice.tools"
                raise ApiError(f"{field}: field required", field)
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
        return "max_output_tokens" if option == "max_tokens" else super().field_of(option)


def _add(turns: list[Json], item: Item) -> None:
    """The reasoning, text and calls of one assistant's turn come as separate items."""
    match item:
        case MessageItem(role="assistant"):
            _assistant_turn(turns, "content")["content"] = _text(item.content)
        case MessageItem():
            turns.append({"role": item.role, "content": _text(item.content)})
        case ReasoningItem(content=[_, *_] as parts):
            turn = _assistant_turn(turns, "content", "reasoning_content", "tool_calls")
            turn["reasoning_content"] = _text(parts)
        case CallItem():
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            _assistant_turn(turns).setdefault("tool_calls", []).append(call)
        case CallOutputItem():
            output = _text(item.output)
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": output})


def _assistant_turn(turns: list[Json], *still_without: str) -> Json:
    if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, still_without)):
        turns.append({"role": "assistant", "content": ""})
    return turns[-1]


def _text(content: str | Sequence[Part | RefusalPart]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text if isinstance(part, Part) else part.refusal for part in content)
