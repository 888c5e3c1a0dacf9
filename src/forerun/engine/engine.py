"""The one loop. Plain decoding is a step with an empty draft."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from forerun.backends.contract import Logits
from forerun.batch import Slot
from forerun.engine.choice import Choice, Job
from forerun.engine.request import Request
from forerun.engine.scheduler import Chunk, Scheduler
from forerun.models.runner import Runner
from forerun.outputs import Delta
from forerun.sampling.verify import Draft, Walk
from forerun.speculation.cost import Load
from forerun.speculation.drafter import Reply
from forerun.speculation.speculator import Speculator
from forerun.text import Tokenizer


class _Verdict(NamedTuple):
    """What a pass gave one slot."""

    choice: Choice
    slot: Slot
    rows: range  # of the logits
    walks: dict[Choice, Walk]  # none in mid-prompt, and one for each choice at the prompt's end


class Engine:
    """Plain data goes in (`add`, `abort`) and comes out (`step`). One thread at a time."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        scheduler: Scheduler,
        speculator: Speculator,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        self.in_pass = False  # while it is, an exception leaves every request as it was
        self._tokenizer = tokenizer
        self._clock = clock
        self._jobs: dict[int, Job] = {}

    def add(self, id: int, request: Request) -> None:
        """`id` comes back as the `prompt_index` of the request's deltas."""
        job = self._jobs[id] = Job(id, request, self._tokenizer, self._clock())
        self.scheduler.waiting.append(job.choices[0])  # the others fork from it

    def abort(self, id: int) -> None:
        if job := self._jobs.pop(id, None):
            for choice in job.choices:
                self._retire(choice)

    def step(self) -> list[Delta]:
        start = self._clock()
        chunks = self.scheduler.schedule()
        if not chunks:
            return []
        self._note_starts(chunks, start)
        drafts = self._propose(chunks)
        slots = [self._slot(chunk, drafts) for chunk in chunks]
        try:
            logits = self._forward(slots)
            verdicts = self._verify(chunks, slots, logits)
        except BaseException:
            for chunk in chunks:
                self.runner.pool.trim(chunk.choice.table, len(chunk.choice.tokens))
            raise
        self.speculator.observe(
            {choice: walk.tokens for verdict in verdicts for choice, walk in verdict.walks.items()},
            _load([(len(slot.tokens), slot.cached) for slot in slots]),
            self._clock() - start,
        )
        return [delta for verdict in verdicts for delta in self._commit(verdict, logits)]

    def audit(self) -> None:
        self.runner.pool.audit(choice.table for choice in self.scheduler.running)

    def _note_starts(self, chunks: Sequence[Chunk], now: float) -> None:
        for choice, _, _ in chunks:
            if not choice.job.started:
                choice.job.started = True
                choice.job.metrics.queue_time = now - choice.job.submitted
                choice.job.metrics.cached_tokens = choice.table.cached

    def _propose(self, chunks: Sequence[Chunk]) -> Mapping[Reply, Draft]:
        load = _load([(chunk.tokens, chunk.choice.table.cached) for chunk in chunks])
        decoding = [chunk.choice for chunk in chunks if chunk.choice.decoding]
        return self.speculator.propose(decoding, load, self.scheduler.max_tokens - load.rows)

    def _slot(self, chunk: Chunk, drafts: Mapping[Reply, Draft]) -> Slot:
        choice, table = chunk.choice, chunk.choice.table
        if not choice.decoding:
            tokens = choice.tokens[table.cached : table.cached + chunk.tokens]
            return Slot(tokens, table.cached, table.pages, chunk.outputs)
        draft = drafts.get(choice) or Draft.empty(choice.tokens[-1])
        rows = self.runner.pool.grow_towards(table, table.cached + len(draft.tokens)) - table.cached
        return Slot(draft.tokens[:rows], table.cached, table.pages, rows, draft.parents[:rows])

    def _forward(self, slots: Sequence[Slot]) -> Logits:
        try:
            self.in_pass = True
            return self.runner.run(slots)
        finally:
            self.in_pass = False

    def _verify(
        self, chunks: Sequence[Chunk], slots: Sequence[Slot], logits: Logits
    ) -> list[_Verdict]:
        verdicts = []
        rows = range(0)
        for (choice, tokens, _), slot in zip(chunks, slots, strict=True):
            rows = range(rows.stop, rows.stop + slot.outputs)
            walks = {}
            if tokens == choice.uncached:
                draft = (
                    Draft(slot.tokens, slot.parents)
                    if slot.parents
                    else Draft.empty(slot.tokens[-1])
                )
                for drawer in [choice] if choice.generated else choice.job.choices:
                    walks[drawer] = drawer.walk(draft, logits, rows.stop - len(draft.tokens))
            verdicts.append(_Verdict(choice, slot, rows, walks))
        return verdicts

    def _commit(self, verdict: _Verdict, logits: Logits) -> list[Delta]:
        choice, slot, rows, walks = verdict
        job, now = choice.job, self._clock()
        if job.first_unscored is not None:
            job.score_prompt(logits, rows)
        tree_rows = len(slot.parents) if slot.parents else 1
        job.metrics.drafted += tree_rows - 1
        deltas = [
            one.commit(walk, logits, rows.stop - tree_rows, now) for one, walk in walks.items()
        ]

        fed = len(slot.tokens)
        if slot.parents:
            fed = len(deltas[0].token_ids)
            self.runner.line_up(choice.table, walks[choice].rows[:fed])
        self.runner.pool.advance(choice.table, choice.tokens, slot.cached + fed)

        for other in walks:
            if other is not choice and not other.finish_reason:
                self._fork(choice, other)
        if choice.finish_reason:
            self._retire(choice)
        if deltas and deltas[-1].result:
            del self._jobs[job.id]
        return deltas

    def _fork(self, source: Choice, choice: Choice) -> None:
        if self.scheduler.has_room and self.runner.fork(
            source.table, choice.table, len(choice.tokens)
        ):
            self.scheduler.running.append(choice)
        else:
            self.scheduler.waiting.appendleft(choice)

    def _retire(self, choice: Choice) -> None:
        self.scheduler.remove(choice)
        self.speculator.forget(choice)


def _load(slots: Sequence[tuple[int, int]]) -> Load:
    """From each slot's rows and cached length."""
    return Load(
        rows=sum(rows for rows, _ in slots),
        keys=sum(cached for _, cached in slots),
        pairs=sum(rows * (cached + rows // 2) for rows, cached in slots),
    )
