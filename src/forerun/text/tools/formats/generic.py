"""For templates that know no tools: we describe them, and write calls and results as plain text."""

import contextlib
import itertools
import json
from collections.abc import Sequence

from forerun.errors import PromptError
from forerun.text.roles import Turn
from forerun.text.tools.formats.base import Render
from forerun.text.tools.formats.hermes import CLOSER, Hermes
from forerun.text.tools.tool import Tool

# The wording and the example for each tool are what made SmolLM2-360M-Instruct call most often.
_HEADING = "You are an expert at function calling. You can call these functions:"
# Without this a small model repeats its call.
_AFTER_RESULTS = "Tell me in plain words what this result says, unless you need another function."


class Generic(Hermes):
    def prompt(
        self, render: Render, turns: list[Turn], tools: Sequence[Tool], must_call: Sequence[Tool]
    ) -> str:
        turns = self.adapt(turns)
        if not tools:
            return render(turns, None)
        instructions = self._instructions(tools, must_call)
        if turns[0]["role"] in ("system", "developer"):
            instructions = f"{turns[0]['content']}\n\n{instructions}"
            turns = turns[1:]
        # Some templates refuse a system message, and some leave it out.
        with contextlib.suppress(PromptError):
            prompt = render([{"role": "system", "content": instructions}, *turns], None)
            if _HEADING in prompt:
                return prompt
        if turns and turns[0]["role"] == "user":
            instructions = f"{instructions}\n\n{turns[0]['content']}"
            turns = turns[1:]
        return render([{"role": "user", "content": instructions}, *turns], None)

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        plain: list[Turn] = []
        for are_results, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
            if are_results:
                text = "\n".join([*map(_result, group), _AFTER_RESULTS])
                plain.append({"role": "user", "content": text})
                continue
            following = [self._with_calls_as_text(turn) for turn in group]
            # Many templates demand that roles alternate, and results stand as the user's turn.
            if plain and following[0]["role"] == "user":
                plain[-1]["content"] += "\n\n" + following.pop(0)["content"]
            plain += following
        return plain

    def _with_calls_as_text(self, turn: Turn) -> Turn:
        turn = dict(turn)
        calls = [self._tagged(_json(call["function"])) for call in turn.pop("tool_calls", ())]
        return turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))}

    def _tagged(self, call: str) -> str:
        return f"{self.opener}\n{call}\n{CLOSER}"

    def _instructions(self, tools: Sequence[Tool], must_call: Sequence[Tool]) -> str:
        choice = "Answer in plain words only if no function fits the question. Otherwise your"
        return "\n".join(
            [
                _HEADING,
                "<tools>",
                *(_json(tool.declaration()) for tool in tools),
                "</tools>",
                "",
                f"{'Your' if must_call else choice} output must be a function call, "
                "with the values filled in and no other text:",
                *(self._tagged(_blank_call(tool)) for tool in must_call or tools),
            ]
        )


def _blank_call(tool: Tool) -> str:
    """A call with a blank for each required parameter.

    A small model copies a sample number, or a blank without quotes, where it fills this one in.
    """
    required = tool.schema.get("required")
    keys = map(str, required) if isinstance(required, list) else ()
    return _json({"name": tool.name, "arguments": dict.fromkeys(keys, "...")})


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _result(turn: Turn) -> str:
    source = f" of {turn['name']}" if "name" in turn else ""
    return f"The result{source} is: {turn['content']}"
