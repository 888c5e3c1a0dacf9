"""The body of `/v1/chat/completions`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from forerun.server import limits
from forerun.server.conversation import AnyEffort, ConversationOptions, Function, Toolbox, ToolMode
from forerun.server.errors import ApiError
from forerun.server.fields import Fields, Many
from forerun.server.foreign import Unsupported
from forerun.server.options import ChoiceOptions, TextPart, TopLogprobs
from forerun.server.wire import Json
from forerun.text import Tokenizer
from forerun.text.tools import ChatPlan


class CalledFunction(Fields):
    hints = frozenset({"parsed_arguments"})

    name: str
    arguments: str | Json | None = None


class ToolCall(Fields):
    hints = frozenset({"index"})

    type: Literal["function"] | None = None
    id: str | None = None
    function: CalledFunction


class RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str


class Message(Fields):
    """Fields beyond these reach the chat template too."""

    hints = frozenset({"annotations", "parsed", "cache_control", "reasoning"})
    unsupported: ClassVar[Unsupported] = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart | RefusalPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None

    def as_turn(self) -> Json:
        turn = self.model_dump(exclude_none=True)
        if self.role == "assistant":
            turn.setdefault("content", self.refusal or "")
        if not self.tool_calls:  # templates test for the key, and then take the first call
            turn.pop("tool_calls", None)
        return turn


class ChatTool(Fields):
    hints = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Many[ChatTool]


class ChatToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


Messages = Annotated[Many[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
ChatTools = Annotated[Many[ChatTool], Field(max_length=limits.MAX_TOOLS)]


class ChatRequest(ChoiceOptions, ConversationOptions):
    unsupported: ClassVar[Unsupported] = {
        **ChoiceOptions.unsupported,
        **ConversationOptions.unsupported,
        "audio": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }
    prompt_field = "messages"

    messages: Messages
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: ChatTools | None = None
    tool_choice: ToolMode | ChatToolChoice | None = None
    reasoning_effort: AnyEffort = None
    verbosity: str | None = None
    return_token_drafters: bool | None = None

    def plan(self, tokenizer: Tokenizer) -> ChatPlan:
        turns = [message.as_turn() for message in self.messages]
        toolbox = toolbox_of(self.tools, self.tool_choice)
        effort = self.reasoning_effort
        return self.plan_turn(tokenizer, turns, toolbox, effort, verbosity=self.verbosity)

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None


def toolbox_of(given: list[ChatTool] | None, choice: ToolMode | ChatToolChoice | None) -> Toolbox:
    tools = [tool.function.as_tool() for tool in given or ()]
    match choice:
        case ChatToolChoice(type="function", function=Function(name=name)):
            return Toolbox.naming(tools, name)
        case ChatToolChoice(type="allowed_tools", allowed_tools=AllowedTools() as allowed):
            names = {tool.function.name for tool in allowed.tools}
            return Toolbox.allowing(tools, names, allowed.mode)
        case ChatToolChoice(type=missing):
            raise ApiError(f"tool_choice.{missing}: field required", f"tool_choice.{missing}")
        case mode:
            return Toolbox(tools, mode or "auto")
