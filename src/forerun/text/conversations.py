"""The keywords with which `LLM.chat` shapes a conversation's prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from forerun.config import StructuredOutputsParams
from forerun.config.checks import boolean, brief, items, refusal
from forerun.errors import OptionError
from forerun.text.tokenizer import Tokenizer
from forerun.text.tools import ChatPlan, Tool, plan_chat

_MAX_TOOLS = 1024


@dataclass(frozen=True)
class ChatOptions:
    tools: Sequence[Tool] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @classmethod
    def checked(cls, tools: Any, variables: Any, adds_prompt: Any, continues: Any) -> Self:
        listed = [] if tools is None else items("tools", tools, "tools", _MAX_TOOLS)
        if not isinstance(variables, Mapping | None):
            raise refusal("chat_template_kwargs", "a mapping", variables)
        return cls(
            tuple(_tool(at, each) for at, each in enumerate(listed)),
            variables or {},
            boolean("add_generation_prompt", adds_prompt),
            boolean("continue_final_message", continues),
        )

    def plan(
        self, tokenizer: Tokenizer, messages: Any, output: StructuredOutputsParams | None = None
    ) -> ChatPlan:
        return plan_chat(
            tokenizer,
            messages,
            tools=self.tools,
            output=output,
            template_kwargs=self.variables,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


def _tool(at: int, given: object) -> Tool:
    match given.get("function", given) if isinstance(given, Mapping) else None:
        case {"name": str(name), **rest}:
            description, parameters = rest.get("description"), rest.get("parameters")
            if isinstance(description, str | None) and isinstance(parameters, Mapping | None):
                return Tool(name, description, parameters)
    shape = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
    raise OptionError(f"tools[{at}] must be {shape}, not {brief(given)}", "tools")


def is_batch_of_conversations(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], list | tuple)
