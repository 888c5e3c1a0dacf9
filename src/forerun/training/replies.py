"""Runs conversations in large batches, and collects their tokens with the model's states."""

import dataclasses
import itertools
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Links, Logits, Matrix, Ops, Tensor
from forerun.batch import Slot, SlotTable
from forerun.config import SamplingParams
from forerun.engine.engine import Engine
from forerun.engine.request import InputProcessor
from forerun.models.runner import Runner
from forerun.pages import PageTable, pages_for

MAX_ROWS = 512  # in one pass
MAX_TOKENS = 640  # in one recorded sequence


class RecordingRunner(Runner):
    """It records the requests whose `cache_salt` is a key of `states`, a row for each position.
    A row is the last state, normed but without the gains, which suits float16."""

    states: dict[str | None, NDArray[np.float16]]

    def set_lm_head(self, output: Matrix) -> None:
        self.states = {}
        self.kv.state_groups.append(self)
        self.width = self.model.hidden
        table, ones = (
            self.backend.states(MAX_ROWS, self.width),
            np.ones((1, self.width), np.float32),
        )

        def forward(ops: Ops) -> Tensor:
            states = self.model.hidden_states(ops, self.kv.layers, every_row=True)
            ops.remember(ops.norm_heads(states[-2], ones, self.model.epsilon), table)
            return self.model.logits(ops, ops.output_rows(states[-1]), output)

        self.forward = self.backend.record(forward)
        self._read = self.backend.record(lambda ops: ops.recall(table))

    def run(self, slots: Sequence[Slot]) -> Logits:
        rows = np.arange(sum(len(slot.tokens) for slot in slots), dtype=np.int32)
        logits = self._run(slots, Links(rows, rows))
        every_row = Slot([0] * len(rows), 0, range(pages_for(len(rows))), 0)
        batch = self.backend.preprocess(SlotTable.of([every_row]))
        self._latest = self._read(batch, links=Links(rows, rows)).numpy()
        return logits

    def commit(self, table: PageTable, first_state: int, rows: Sequence[int]) -> None:
        if (own := self.states.get(table.salt)) is not None:
            own[table.cached :][: len(rows)] = self._latest[first_state:][list(rows)]

    def fork(self, source: PageTable, table: PageTable) -> None:
        """Recorded requests have one choice."""


class Sample(NamedTuple):
    tokens: NDArray[np.int32]
    states: NDArray[np.float16]  # for each token but the last
    written: int  # where the model's own text begins
    reply: int  # where its reply begins, or the length if it got no further than the user's turn


class Turn(NamedTuple):
    prompt: Sequence[int]
    params: SamplingParams
    is_last: bool


Conversation = Generator[Turn, list[int], None]  # which is sent each turn's tokens


class _Running:
    def __init__(self, conversation: Conversation, width: int) -> None:
        self.conversation = conversation
        self.salt = uuid.uuid4().hex  # its turns share pages with each other alone
        self.states = np.empty((MAX_TOKENS, width), np.float16)
        self.turn, self.written = next(conversation), MAX_TOKENS
        self.generated: list[int] = []

    def sample(self) -> Sample:
        prompt = self.turn.prompt
        tokens = np.array([*prompt, *self.generated], np.int32)
        reply = len(prompt) if self.turn.is_last else len(tokens)
        states = self.states[: len(tokens) - 1].copy()
        return Sample(tokens, states, min(self.written, len(prompt)), reply)


def converse(
    engine: Engine,
    processor: InputProcessor,
    conversations: Iterator[Conversation],
    stop: Callable[[], bool],
) -> Iterator[Sample]:
    """Once `stop` is true, the conversations that are under way are given as far as they got."""
    runner, ids = engine.runner, itertools.count()
    assert isinstance(runner, RecordingRunner)
    running: dict[int, _Running] = {}

    def begin(id: int, one: _Running) -> None:
        params = dataclasses.replace(one.turn.params, cache_salt=one.salt)
        engine.add(id, processor.prepare({"prompt_token_ids": list(one.turn.prompt)}, params))
        running[id], runner.states[one.salt] = one, one.states

    try:
        while not stop():
            room = engine.scheduler.max_sequences - len(running)
            for conversation in itertools.islice(conversations, room):
                begin(next(ids), _Running(conversation, runner.width))
            if not running:
                return
            for event in engine.step():
                one, delta = running[event.request_id], event.delta
                one.generated += delta.token_ids
                if delta.result and one.turn.is_last:
                    del running[event.request_id], runner.states[one.salt]
                    if len(one.generated) > 1:
                        yield one.sample()
                elif delta.result:
                    one.written = min(one.written, len(one.turn.prompt))
                    one.turn, one.generated = one.conversation.send(one.generated), []
                    begin(event.request_id, one)
        yield from (one.sample() for one in running.values() if len(one.generated) > 1)
    finally:
        for id in running:
            engine.abort(id)
        runner.states.clear()
