"""Chat with models whose thoughts are marked by tokens that plain text would hide."""

import dataclasses
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from forerun.config import SamplingParams
from forerun.outputs import Delta
from forerun.text import Tokenizer
from forerun.text.tools import Content, Event, Reasoning, plan_chat
from forerun.text.tools.formats import Format, Framed, recognise

if TYPE_CHECKING:
    from forerun.driver import Driver
    from forerun.engine.request import Request

_THINK, _THINK_END = Format.thought_tags


def has_channels(tokenizer: Tokenizer) -> bool:
    found = recognise(tokenizer.template.source(with_tools=False))
    return isinstance(found, Framed) or found.thought_tags != Format.thought_tags


class ChannelTurn:
    """Stands for the driver in one turn, and shows its first choice as other models write theirs.

    `answer` is that choice so far, without the thought.
    """

    def __init__(self, driver: "Driver") -> None:
        self.isa = driver.isa
        self.answer = ""
        self._driver = driver
        self._is_thinking = False

    def prepare(self, prompt: dict[str, Any], params: SamplingParams) -> "Request":
        processor = self._driver.processor
        plan = plan_chat(processor.tokenizer, prompt["messages"], output=params.structured_outputs)
        self._parser = plan.parser()
        return processor.prepare(
            {"prompt_token_ids": processor.encode(plan.prompt, False)},
            dataclasses.replace(params, structured_outputs=plan.constraint),
            plan.markers,
        )

    def run(self, requests: Iterable["Request"]) -> Generator[Delta, None, None]:
        with closing(self._driver.run(requests)) as deltas:
            for delta in deltas:
                if delta.index == 0 and delta.token_texts:
                    texts = [self._show(self._parser.push(text)) for text in delta.token_texts]
                    if delta.finish_reason:
                        texts[-1] += self._show(self._parser.finish())
                    delta = dataclasses.replace(delta, text="".join(texts), token_texts=texts)
                yield delta

    def _show(self, events: list[Event]) -> str:
        shown = ""
        for event in events:
            if isinstance(event, Content | Reasoning):
                is_thought = isinstance(event, Reasoning)
                if is_thought != self._is_thinking:
                    shown += f"{_THINK}\n" if is_thought else f"\n{_THINK_END}\n\n"
                self._is_thinking = is_thought
                self.answer += "" if is_thought else event.text
                shown += event.text
        return shown
