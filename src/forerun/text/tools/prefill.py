"""A conversation whose last message the model is to go on with."""

from collections.abc import Callable

from forerun.errors import PromptError
from forerun.text.roles import Turn
from forerun.text.tools.formats import Format, Framed
from forerun.text.tools.grammar import Thinking

_END = "FORERUN_END_OF_MESSAGE"


def left_open(
    call_format: Format, turns: list[Turn], render: Callable[[list[Turn], bool], str]
) -> str:
    """The prompt up to the end of the last message's text, trimmed if the template trims it.
    `render` takes the messages, and whether to add the generation prompt."""
    *earlier, last = turns
    content: str = last["content"]
    if last["role"] not in ("assistant", "user"):
        raise PromptError("only an assistant's or a user's message can be continued")
    if "tool_calls" in last:
        raise PromptError("a message that has tool_calls cannot be continued")
    if earlier and _is_mid_thought(call_format, last):
        # Templates take a message for finished, and so drop its thought or put another ahead of it.
        prompt = render(earlier, True)
        for tag in reversed(call_format.thought_bounds[:2]):
            if prompt.rstrip().endswith(tag):
                prompt = prompt.rstrip().removesuffix(tag)
        return prompt + content.lstrip()
    written = render([*earlier, last | {"content": f"{content}{_END} "}], False)
    prompt, found, rest = written.rpartition(_END)
    if not found:
        raise PromptError("the chat template leaves out the message that is to be continued")
    if rest.startswith(" ") or not content.strip():  # any space that is left is the template's
        return prompt
    return prompt.removesuffix(content[len(content.rstrip()) :])


def thinking_after(call_format: Format, last: Turn, source: str, prompt: str) -> Thinking:
    """Where the `prompt` that `left_open` gave leaves the reply."""
    if last["role"] != "assistant" or isinstance(call_format, Framed):
        return Thinking.NONE
    (opening, closing), text = call_format.thought_tags, last["content"].strip()
    ahead = prompt.rstrip().removesuffix(text).rstrip()
    if _is_mid_thought(call_format, last) or (ahead.endswith(opening) and closing not in text):
        return Thinking.BEGUN
    has_thought = ahead.endswith((closing, *(call_format.answer_tags or ())))
    return Thinking.POSSIBLE if closing in source and not (text or has_thought) else Thinking.NONE


def _is_mid_thought(call_format: Format, turn: Turn) -> bool:
    opening, closing = call_format.thought_tags
    if turn["role"] != "assistant" or isinstance(call_format, Framed):
        return False
    return bool(turn["content"].lstrip().startswith(opening)) and closing not in turn["content"]
