"""What chat and the Responses API share: tools, the chat prompt, and reading the model's turn."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from forerun.config.checks import brief
from forerun.engine.request import InputProcessor, Request
from forerun.outputs import Delta
from forerun.server.errors import ApiError
from forerun.server.fields import Fields
from forerun.server.options import Options
from forerun.server.wire import Json
from forerun.text.tools import ChatPlan, Effort, Event, Reasoning, Tool, plan_chat

ToolMode = Literal["auto", "none", "required"]

CHAT_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
}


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
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Options.unsupported,
        **CHAT_UNSUPPORTED,
    }

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None

    def prepare_turn(
        self,
        processor: InputProcessor,
        messages: list[Json],
        toolbox: Toolbox,
        effort: Effort | None,
        **sampling: Any,
    ) -> tuple[Request, ChatPlan]:
        plan = plan_chat(
            processor.tokenizer,
            messages,
            tools=toolbox.tools,
            tool_choice=toolbox.choice,
            parallel=self.parallel_tool_calls is not False,
            output=self.output(),
            template_kwargs=self.chat_template_kwargs,
            effort=effort,
            add_generation_prompt=self.add_generation_prompt is not False,
        )
        params = self.sampling(structured_outputs=plan.constraint, **sampling)
        prompt = {"prompt_token_ids": processor.encode(plan.prompt, False)}
        return processor.prepare(prompt, params, plan.markers), plan


class TurnReader:
    """Parses one choice a token at a time, so that nothing depends on how steps grouped them."""

    def __init__(self, plan: ChatPlan) -> None:
        self.reasoning_tokens = 0
        self._parser = plan.parser()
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
            yield events
