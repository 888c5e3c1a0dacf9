"""The first part of a job: the held-out replies, and then the samples to train on."""

import dataclasses
import itertools
import random
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from forerun.config import EngineConfig, SpeculativeConfig
from forerun.engine.loading import load_engine
from forerun.errors import PromptError
from forerun.training import shards
from forerun.training.author import GREEDY, Author
from forerun.training.clock import Clock
from forerun.training.folder import Folder, TrainingError
from forerun.training.replies import MAX_ROWS, Conversation, RecordingRunner, Sample, converse

HELD_OUT = 48  # prompts
_FIRST_WAVE, _AT_ONCE = 4, 64
_WAVE_GROWTH = 3  # a wave that runs late is lost, and a few replies are a poor guide to its time
_SHARD_SECONDS = 60
_SHARD_BYTES = 256 << 20


class Gatherer:
    def __init__(self, config: EngineConfig, folder: Folder, clock: Clock) -> None:
        own = dataclasses.replace(
            config,
            speculative_config=SpeculativeConfig(method="naive"),  # a full batch gains nothing
            max_num_seqs=_AT_ONCE,
            max_num_batched_tokens=MAX_ROWS,
        )
        self._engine, self._processor = load_engine(own, runner_type=RecordingRunner)
        self._folder, self._clock = folder, clock
        self.answering_seconds = 0.0  # that the held-out replies took

    def tokenize(self, prompts: Mapping[str, Any]) -> list[Sequence[int]]:
        """All at once, so that a bad one is found before any time is spent."""
        tokenized: list[Sequence[int]] = []
        for place, prompt in prompts.items():
            try:
                tokenized.append(array("i", self._processor.prepare(prompt, GREEDY).prompt_ids))
            except PromptError as error:
                raise PromptError(f"{place}: {error}") from None
        return tokenized

    def held_out(self, prompts: Sequence[Sequence[int]], seconds: float) -> list[Sample]:
        """Greedy replies to as many of `prompts` as time allows, or to ones that the model writes.

        A reply's opening is far easier to guess than the rest, so a few whole replies are a fairer
        test than many that were cut short.
        """
        author, clock = Author(self._processor, "held out"), self._clock
        end, done, count = clock.spent + seconds, 0, _FIRST_WAVE
        prompts = random.Random(0).sample(prompts, len(prompts))  # a file may be sorted by kind
        replies: list[Sample] = []
        while (count := min(count, (len(prompts) or HELD_OUT) - done)) > 0:
            start = clock.spent
            wave = prompts[done : done + count] or self._ask(author, count, (start + end) / 2)
            answering = (author.answer(prompt, GREEDY) for prompt in wave)
            asked = clock.spent
            samples = list(self._converse(answering, lambda: clock.spent > end))
            if clock.spent <= end or not replies:
                self.answering_seconds += clock.spent - asked
                replies += [it for it in samples if len(it.tokens) - it.reply > 2]
            done += count
            fitting = 0.8 * (end - clock.spent) / max(clock.spent - start, 1e-6)
            count = int(count * min(fitting, _WAVE_GROWTH))
        if not replies:
            raise TrainingError("the model wrote no reply in the time that it had; raise --minutes")
        return replies

    def record(
        self,
        prompts: Sequence[Sequence[int]],
        end: float,
        max_bytes: float,
        note: Callable[[str], None],
    ) -> None:
        """Adds shards until the job has spent `end` seconds, or they take `max_bytes`."""
        stored = shards.find(self._folder)
        count, size = len(stored), sum(it.bytes for it in stored)
        tokens, author = sum(len(it.tokens) for it in stored), Author(self._processor, str(count))
        waiting: list[Sample] = []
        waiting_bytes, saved = 0, self._clock.spent

        def stop() -> bool:
            return self._clock.spent > end

        samples = self._converse(self._conversations(author, prompts, count), stop)
        for sample in itertools.chain(samples, [None]):
            if sample:
                if size + waiting_bytes + sample.states.nbytes > max_bytes:
                    if not size + waiting_bytes:
                        raise TrainingError("not one reply fits; raise --max-data-gb")
                    end = 0
                else:
                    waiting.append(sample)
                    waiting_bytes += sample.states.nbytes
            is_due = waiting_bytes > _SHARD_BYTES or self._clock.spent - saved > _SHARD_SECONDS
            if waiting and (is_due or not sample):
                shards.add(self._folder, waiting, self._clock.spent)
                size, tokens = size + waiting_bytes, tokens + sum(len(it.tokens) for it in waiting)
                waiting, waiting_bytes, saved = [], 0, self._clock.spent
                note(f"making data: {tokens:,} tokens in {size / 1e9:.2f} GB")

    def _ask(self, author: Author, count: int, end: float) -> list[list[int]]:
        asking = (author.ask() for _ in range(count))
        questions = self._converse(asking, lambda: self._clock.spent > end)
        return [author.as_prompt(it.tokens.tolist()) for it in questions]

    def _conversations(
        self, author: Author, prompts: Sequence[Sequence[int]], seed: int
    ) -> Iterator[Conversation]:
        chooser = random.Random(seed)
        while not prompts:
            yield author.invent()
        while True:
            for prompt in chooser.sample(prompts, len(prompts)):
                yield author.answer(prompt)

    def _converse(
        self, conversations: Iterator[Conversation], stop: Callable[[], bool]
    ) -> Iterator[Sample]:
        return converse(self._engine, self._processor, conversations, stop)
