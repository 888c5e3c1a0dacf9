"""The content blocks of Anthropic's Messages API, and the chat messages that they stand for."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from forerun.server.conversation import UNSEEN, MediaPart
from forerun.server.errors import ApiError
from forerun.server.fields import Fields, Many, Skipped, by_type
from forerun.server.wire import Json
from forerun.text.chat import ONLY_TEXT
from forerun.text.tools import Tool

# It differs in every request of Claude Code, so no prompt would find its prefix in the cache.
_BILLING = "x-anthropic-billing-header"
_BUILT_IN_TOOL = r"\w+_20\d{6}$|mcp_toolset|tool_search_tool"
_BUILT_IN_BLOCK = r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result"


class Block(Fields):
    hints = frozenset({"cache_control", "citations", "caller", "signature", "parsed_output"})


class TextBlock(Block):
    type: Literal["text"]
    text: str


class Source(Fields):
    hints = frozenset({"media_type", "url", "file_id"})

    type: str
    data: str | None = None
    content: str | Many[TextBlock] | None = None


class Document(Block):
    type: Literal["document"]
    source: Source
    title: str | None = None
    context: str | None = None

    def body(self) -> str | None:
        """None unless it is text."""
        if self.source.type == "content":
            return text_of(self.source.content or "")
        return self.source.data if self.source.type == "text" else None


class SearchResult(Block):
    type: Literal["search_result"]
    source: str
    title: str
    content: Many[TextBlock]


class ToolReference(Block):
    type: Literal["tool_reference"]
    tool_name: str


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str


class ToolUse(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[TextBlock | Document | SearchResult | ToolReference | MediaPart] | None = (
        None
    )
    is_error: bool | None = None


class MessagesTool(Fields):
    hints = frozenset(
        {"cache_control", "defer_loading", "eager_input_streaming", "allowed_callers"}
    )

    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, bool(self.strict))


class ChangedTool(Fields):
    type: str
    name: str | None = None
    definition: MessagesTool | None = None


class ToolChange(Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


if TYPE_CHECKING:
    AnyBlock = Block | Skipped
    AnyTool = MessagesTool | Skipped
else:
    AnyBlock = by_type(
        "text",
        _BUILT_IN_BLOCK,
        text=TextBlock,
        thinking=ThinkingBlock,
        tool_use=ToolUse,
        tool_result=ToolResult,
        document=Document,
        search_result=SearchResult,
        tool_addition=ToolChange,
        tool_removal=ToolChange,
    )
    AnyTool = by_type("custom", _BUILT_IN_TOOL, custom=MessagesTool)


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Many[AnyBlock]

    @property
    def blocks(self) -> Sequence[AnyBlock]:
        return blocks_of(self.content)


def blocks_of(content: str | Sequence[AnyBlock]) -> Sequence[AnyBlock]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


def check_blocks(message: Turn, where: str) -> None:
    for at, block in enumerate(message.blocks):
        field = f"{where}[{at}]"
        owner = {ToolResult: "user", ToolUse: "assistant", ThinkingBlock: "assistant"}
        if (role := owner.get(type(block), message.role)) != message.role:
            raise ApiError(f"{field}: this block belongs in a message with the role {role}", field)
        if isinstance(block, Document) and block.body() is None:
            raise ApiError(f"{field}: {ONLY_TEXT}", field)


def turns_of(role: str, blocks: Sequence[AnyBlock]) -> Iterator[Json]:
    """Results come first, since templates expect them right after their calls."""
    results = [block for block in blocks if isinstance(block, ToolResult)]
    for result in results:
        said = "Error: " * bool(result.is_error) + text_of(result.content or "")
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": said}
    if role == "system":
        blocks = list(map(_without_billing, blocks))
    turn: Json = {"role": role, "content": text_of(blocks)}
    if thoughts := [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]:
        turn["reasoning_content"] = "\n".join(thoughts)
    if calls := [block for block in blocks if isinstance(block, ToolUse)]:
        turn["tool_calls"] = [
            {"id": it.id, "function": {"name": it.name, "arguments": it.input}} for it in calls
        ]
    if turn["content"] or not (results or role == "system"):
        yield turn


def _without_billing(block: AnyBlock) -> AnyBlock:
    if isinstance(block, TextBlock) and block.text.startswith(_BILLING):
        return TextBlock(type="text", text=block.text.partition("\n")[2])
    return block


def text_of(content: str | Sequence[AnyBlock | MediaPart]) -> str:
    return content if isinstance(content, str) else "\n".join(filter(None, map(_said, content)))


def _said(block: AnyBlock | MediaPart) -> str:
    match block:
        case TextBlock():
            return block.text
        case Document():
            body = block.body()
            parts = block.title, block.context, UNSEEN if body is None else body
            return "\n".join(filter(None, parts))
        case SearchResult():
            return f"{block.title} ({block.source})\n{text_of(block.content)}"
        case ToolReference():
            return block.tool_name
        case MediaPart():
            return UNSEEN
    return ""
