"""Replies whose thoughts are marked by special tokens, as text like other models' replies."""

import dataclasses
import re
from collections import defaultdict

from forerun.config import StructuredOutputsParams
from forerun.outputs import Delta
from forerun.text.chat import read_messages
from forerun.text.conversations import ChatOptions
from forerun.text.tokenizer import Tokenizer
from forerun.text.tools import ChatPlan, Content, Event, Reasoning
from forerun.text.tools.formats import Format, Framed, recognise

_OPENING, _CLOSING = "<think>\n", "\n</think>\n\n"
# Older architectures can carry such a template too, and programs rely on their text as it is.
_ARCHITECTURES = re.compile("gpt_?oss|gemma4|mi(ni)?stral3")


def plan_channels(
    tokenizer: Tokenizer,
    messages: object,
    output: StructuredOutputsParams | None,
    options: ChatOptions,
) -> ChatPlan | None:
    """None unless the model needs `ChannelText`."""
    if not _ARCHITECTURES.search(tokenizer.architecture):
        return None
    found = recognise(tokenizer.template.source(with_tools=False))
    if not isinstance(found, Framed) and found.thought_tags == Format.thought_tags:
        return None
    turns = read_messages(messages)
    for turn in turns:
        if turn["role"] == "assistant" and turn["content"].startswith(_OPENING):
            # Some templates refuse an empty answer, so a thought that was cut off stands in.
            thought, _, answer = turn["content"].removeprefix(_OPENING).partition(_CLOSING)
            turn["content"] = answer or thought
    return options.plan(tokenizer, turns, output)


class ChannelText:
    """Rewrites one request's deltas, with each thought in `<think>` tags."""

    def __init__(self, plan: ChatPlan) -> None:
        self._choices: dict[int, _Choice] = defaultdict(lambda: _Choice(plan))

    def __call__(self, delta: Delta) -> Delta:
        choice, result = self._choices[delta.index], delta.result
        texts = [choice.show(choice.parser.push(text)) for text in delta.token_texts]
        if delta.finish_reason and texts:
            texts[-1] += choice.show(choice.parser.finish())
        choice.pieces += texts
        if result:
            outputs = [
                dataclasses.replace(output, text="".join(self._choices[output.index].pieces))
                for output in result.outputs
            ]
            result = dataclasses.replace(result, outputs=outputs)
        return dataclasses.replace(delta, text="".join(texts), token_texts=texts, result=result)


class _Choice:
    def __init__(self, plan: ChatPlan) -> None:
        self.parser = plan.parser()
        self.pieces: list[str] = []
        # A structured output is the whole text, as it is from any other model.
        self._shows_thought = not plan.layout.exact_answer
        self._is_thinking = False

    def show(self, events: list[Event]) -> str:
        shown = ""
        for event in events:
            if isinstance(event, Content) or (isinstance(event, Reasoning) and self._shows_thought):
                is_thought = isinstance(event, Reasoning)
                if is_thought != self._is_thinking:
                    shown += _OPENING if is_thought else _CLOSING
                self._is_thinking = is_thought
                shown += event.text
        return shown
