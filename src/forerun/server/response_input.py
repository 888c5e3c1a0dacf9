"""The items of a response's input, and the chat messages that they stand for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from forerun.server.chat_request import RefusalPart
from forerun.server.conversation import UNSEEN, MediaPart
from forerun.server.errors import ApiError
from forerun.server.fields import Fields, Many, Skipped, by_type
from forerun.server.response_tools import BUILT_IN, SEARCH, ResponseTool, Target, offered
from forerun.server.wire import Json


class Part(Fields):
    hints = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class Item(Fields):
    hints = frozenset(
        {"id", "status", "phase", "summary", "encrypted_content", "parsed_arguments", "execution"}
    )


class MessageItem(Item):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[Part | RefusalPart]


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(Item):
    """Codex also sends named outputs that answer no call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: str | Many[Part | MediaPart]


class SealedPart(Fields):
    """What another agent wrote. Only OpenAI's service would have encrypted it."""

    type: Literal["encrypted_content"]
    text: str = Field(alias="encrypted_content")


class AgentItem(Item):
    hints = Item.hints | {"author", "recipient"}

    type: Literal["agent_message"]
    content: Many[Part | SealedPart]


class SearchItem(Item):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: str | Json | None = None


class ToolsItem(Item):
    """Tools that join the request's own. They are offered from the start, as templates need."""

    hints = Item.hints | {"role"}

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: Many[ResponseTool]


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Many[Part] | None = None


if TYPE_CHECKING:
    InputItem = Item | Skipped
else:
    InputItem = by_type(
        "message",
        BUILT_IN,
        message=MessageItem,
        agent_message=AgentItem,
        reasoning=ReasoningItem,
        function_call=CallItem,
        function_call_output=CallOutputItem,
        custom_tool_call=CustomCallItem,
        custom_tool_call_output=CallOutputItem,
        tool_search_call=SearchItem,
        tool_search_output=ToolsItem,
        additional_tools=ToolsItem,
    )


def add_item(turns: list[Json], item: Item | Skipped, at: int) -> None:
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
            name = Target(item.type, item.name, item.namespace).flat_name
            _add_call(turns, item.call_id, name, item.arguments)
        case CustomCallItem():
            name = Target(item.type, item.name, item.namespace).flat_name
            _add_call(turns, item.call_id, name, {"input": item.input})
        case SearchItem(call_id=str(id)):
            _add_call(turns, id, SEARCH, item.arguments)
        case ToolsItem(call_id=str(id)):
            names = ", ".join(tool.name for _, tool in offered(item.tools))
            output = f"These tools can now be called: {names}" if names else "No tool was found."
            turns.append({"role": "tool", "tool_call_id": id, "content": output})
        case CallOutputItem(call_id=str(id)):
            turns.append({"role": "tool", "tool_call_id": id, "content": _text(item.output)})
        case CallOutputItem(name=str(name)):  # templates refuse a result that has no call
            turns.append({"role": "user", "content": f"{name}:\n{_text(item.output)}"})
        case CallOutputItem():
            raise ApiError(f"input[{at}].call_id: field required", f"input[{at}].call_id")
        case AgentItem():
            turns.append({"role": "user", "content": _text(item.content)})


def _add_call(turns: list[Json], id: str, name: str, arguments: str | Json | None) -> None:
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    _assistant_turn(turns).setdefault("tool_calls", []).append(call)


def _assistant_turn(turns: list[Json], *still_without: str) -> Json:
    if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, still_without)):
        turns.append({"role": "assistant", "content": ""})
    return turns[-1]


def _text(content: str | Sequence[Part | SealedPart | RefusalPart | MediaPart]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(map(_said, content))


def _said(part: Part | SealedPart | RefusalPart | MediaPart) -> str:
    if isinstance(part, MediaPart):
        return UNSEEN
    return part.refusal if isinstance(part, RefusalPart) else part.text
