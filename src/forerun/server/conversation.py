"""What the conversational routes share: tools, the chat prompt, and reading the model's turn."""

from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field

from forerun.config.checks import brief
from forerun.config.defaults import THINKING_SWITCHES
from forerun.engine.request import InputProcessor, Request
from forerun.outputs import Delta
from forerun.server import body, foreign
from forerun.server.errors import ApiError
from forerun.server.fields import MEDIA, Fields
from forerun.server.foreign import Unsupported
from forerun.server.options import Options
from forerun.server.wire import Json
from forerun.text import Tokenizer
from forerun.text.tools import ChatPlan, Effort, Event, Reasoning, Tool, plan_chat

ToolMode = Literal["auto", "none", "required"]

UNSEEN = "[an image or a file, which this model cannot read]"

# Codex sends "disabled" for a mode of its own that sets no level, and not to turn thinking off.
_OTHER_EFFORTS = {"ultra": "max", **dict.fromkeys(("auto", "default", "disabled"))}

AnyEffort = Annotated[
    Effort | None,
    BeforeValidator(lambda it: _OTHER_EFFORTS.get(it, it) if isinstance(it, str) else it),
]


class MediaPart(BaseModel):
    """In a tool's result. A refusal would end the agent's work, so the model is told instead."""

    type: Annotated[str, Field(pattern=f"^{MEDIA.pattern}$")]


class Function(Fields):
    hints = frozenset({"cache_control"})

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class Toolbox(NamedTuple):
    tools: Sequence[Tool] = ()
    choice: ToolMode | Tool = "auto"

    @classmethod
    def naming(cls, tools: Sequence[Tool], name: str) -> "Toolbox":
        return cls(tools, cls.allowing(tools, [name], "required").tools[0])

    @classmethod
    def allowing(cls, tools: Sequence[Tool], names: Collection[str], mode: ToolMode) -> "Toolbox":
        if missing := set(names) - {tool.name for tool in tools}:
            message = f"tool_choice names {brief(min(missing))}, which is not among the tools"
            raise ApiError(message, "tool_choice")
        return cls([tool for tool in tools if tool.name in names], mode)


class ConversationOptions(Options):
    unsupported: ClassVar[Unsupported] = {**Options.unsupported, **foreign.IN_CONVERSATIONS}

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool | None = None

    def plan_turn(
        self,
        tokenizer: Tokenizer,
        messages: list[Json],
        toolbox: Toolbox,
        effort: Effort | None,
        **variables: Any,
    ) -> ChatPlan:
        """Those of `variables` that are not None go to the template."""
        given = {name: value for name, value in variables.items() if value is not None}
        own = self.chat_template_kwargs or {}
        if (thinks := self.thinks()) is not None and own.keys().isdisjoint(THINKING_SWITCHES):
            given |= dict.fromkeys(THINKING_SWITCHES, thinks)
        return plan_chat(
            tokenizer,
            messages,
            tools=toolbox.tools,
            tool_choice=toolbox.choice,
            parallel=self.calls_many(),
            output=self.output(),
            template_kwargs=given | own,
            effort=effort,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continues(),
        )

    def prepare_turn(self, processor: InputProcessor, plan: ChatPlan, **sampling: Any) -> Request:
        params = self.sampling(structured_outputs=plan.constraint, **sampling)
        prompt = {"prompt_token_ids": self.tokens(processor, plan.prompt)}
        return processor.prepare(prompt, params, plan.markers)

    def thinks(self) -> bool | None:
        return self.enable_thinking

    def calls_many(self) -> bool:
        return self.parallel_tool_calls is not False

    def continues(self) -> bool:
        return bool(self.continue_final_message)


class TurnReader:
    """Parses one choice a token at a time, so that nothing depends on how steps grouped them."""

    def __init__(self, plan: ChatPlan, options: ConversationOptions) -> None:
        self.reasoning_tokens = 0
        self._parser = plan.parser()
        self._hides_reasoning = options.include_reasoning is False
        self._tokens = 0

    def read(self, delta: Delta) -> Iterator[list[Event]]:
        """The events that each token releases."""
        for at, text in enumerate(delta.token_texts):
            self._tokens += 1
            events = self._parser.push(text)
            if delta.finish_reason and at + 1 == len(delta.token_ids):
                events = events + self._parser.finish()
            for event in events:
                if isinstance(event, Reasoning):
                    self.reasoning_tokens = self._tokens
            if self._hides_reasoning:
                events = [event for event in events if not isinstance(event, Reasoning)]
            yield events


def arguments_of(text: str) -> Json:
    """For an API that sends a call's arguments as an object. A broken call is quoted in one."""
    try:
        return body.parse(text.encode()) if text.strip() else {}
    except ApiError:
        return {"invalid_arguments": text}
