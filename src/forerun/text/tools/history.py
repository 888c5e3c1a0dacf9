"""Past calls and their results, from the shape of OpenAI's API to the one that templates take."""

from collections.abc import Callable
from typing import Any

from forerun.errors import PromptError
from forerun.text.chat import read_messages
from forerun.text.roles import Turn
from forerun.text.tools.json_reader import parse_json


def read_history(messages: object) -> list[Turn]:
    turns = read_messages(messages)
    names: dict[str, str] = {}
    for at, turn in enumerate(turns):
        where = f"messages[{at}]"
        # Templates test for the presence of the key, so an empty list must go.
        if calls := turn.pop("tool_calls", None):
            if turn["role"] != "assistant" or not isinstance(calls, list | tuple):
                raise PromptError(f"{where}.tool_calls must be a list in an assistant's message")
            turn["tool_calls"] = [
                _read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)
            ]
            names |= {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
        if turn["role"] == "tool":
            call_id = turn.setdefault("tool_call_id", "")
            if not isinstance(call_id, str):
                raise PromptError(f"{where}.tool_call_id must be a string")
            if call_id in names:
                turn.setdefault("name", names[call_id])
    return turns


def one_call_each(turns: list[Turn]) -> list[Turn]:
    """Gives each call a message just ahead of its result. The first to come keeps the rest."""
    adapted: list[Turn] = []
    waiting: dict[str, Turn] = {}
    beside: Turn = {}

    def write(*calls: Turn) -> None:
        for call in calls:
            adapted.append({"role": "assistant", "content": "", **beside, "tool_calls": [call]})
            beside.clear()

    for turn in turns:
        if turn["role"] != "tool":
            write(*waiting.values())
            waiting.clear()
        elif call := waiting.pop(turn["tool_call_id"], None):
            write(call)
        if "tool_calls" not in turn:
            adapted.append(turn)
            continue
        beside.update(turn)
        for each in turn["tool_calls"]:
            if same_id := waiting.pop(each["id"], None):
                write(same_id)
            waiting[each["id"]] = each
    write(*waiting.values())
    return adapted


def text_as_reasoning(turn: Turn) -> Turn:
    """For templates in which only a thought can stand ahead of a call."""
    if "tool_calls" not in turn or not turn["content"]:
        return turn
    turn = dict(turn)
    thoughts = [turn.pop(key, None) for key in ("reasoning_content", "thinking")]
    thought = next((f"{each}\n\n" for each in thoughts if each), "")
    return turn | {"content": "", "reasoning_content": thought + turn["content"]}


def calls_as_text(turns: list[Turn], write: Callable[[list[Turn]], str]) -> list[Turn]:
    """Ends each message that has calls with what `write` makes of their functions."""
    adapted = [dict(turn) for turn in turns]
    for turn in adapted:
        if calls := turn.pop("tool_calls", None):
            turn["content"] += write([call["function"] for call in calls])
    return adapted


def _read_call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}, **rest}:
            arguments = past_arguments(function.get("arguments"), where)
            return {
                "id": str(rest.get("id") or ""),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
    raise PromptError(f"{where} needs a function with a name")


def past_arguments(arguments: object, where: str) -> dict[str, Any]:
    if isinstance(arguments, dict):
        return arguments
    if not isinstance(arguments, str | None):
        raise PromptError(f"{where}.function.arguments must be a string of JSON")
    if arguments is None or arguments.strip() in ("", "null"):
        return {}
    try:
        parsed = parse_json(arguments)
    except ValueError:
        parsed = None
    # Agents send a broken call back with their complaint, and must not be stuck on a refusal.
    return parsed if isinstance(parsed, dict) else {"invalid_arguments": arguments}
