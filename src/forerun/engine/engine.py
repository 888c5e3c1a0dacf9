"""The one loop. Plain decoding is a step with an empty draft."""

import concurrent.futures
import time
from collections.abc import Sequence
from typing import NamedTuple

from forerun.backends.contract import Logits
from forerun.batch import Slot
from forerun.engine.choice import Choice, Job
from forerun.engine.recovery import Recovery, blame
from forerun.engine.request import Request
from forerun.engine.scheduler import Chunk, Scheduler
from forerun.errors import ForerunError
from forerun.models.passes import PassRunner
from forerun.models.runner import Runner
from forerun.outputs import Delta
from forerun.sampling.verify import Draft, Walk
from forerun.speculation.cost import Load
from forerun.speculation.speculator import Speculator, Verified
from forerun.text import Tokenizer

_MASK_SECONDS = 0.002  # that a step waits for the masks of heavy grammars, before going without


class Failure(NamedTuple):
    """A request that cannot go on. It has been aborted, and the others are unharmed."""

    prompt_index: int
    error: ForerunError


def delta_of(event: Delta | Failure) -> Delta:
    if isinstance(event, Failure):
        raise event.error
    return event


class _Verdict(NamedTuple):
    """What a pass gave one slot."""

    choice: Choice
    slot: Slot
    draft: Draft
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
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        self.last_rows = 0  # in the latest step
        self._tokenizer = tokenizer
        self._jobs: dict[int, Job] = {}
        self._paused: dict[int, list[Choice]] = {}
        self._recovery = Recovery(runner)

    @property
    def runners(self) -> list[PassRunner]:
        """The target's, and then any draft model's or head's."""
        return [self.runner, *self.speculator.runners]

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._recovery.is_broken)

    def add(self, id: int, request: Request) -> None:
        """`id` comes back as the `prompt_index` of the request's deltas."""
        job = self._jobs[id] = Job(id, request, self._tokenizer, self.speculator.clock())
        starting = job.choices if request.earlier else job.choices[:1]  # the others fork from it
        self.scheduler.waiting.extend(choice for choice in starting if not choice.finish_reason)

    def abort(self, id: int) -> None:
        if job := self._jobs.pop(id, None):
            for choice in job.choices:
                self._retire(choice)
        self._paused.pop(id, None)

    def pause(self, id: int) -> None:
        """The request gives up its slots and pages until it is resumed, as if preempted."""
        if id in self._jobs and id not in self._paused:
            choices = self._jobs[id].choices
            self._paused[id] = [choice for choice in choices if self.scheduler.remove(choice)]

    def resume(self, id: int) -> None:
        self.scheduler.waiting.extendleft(reversed(self._paused.pop(id, [])))

    def step(self) -> list[Delta | Failure]:
        """What this raises is no request's fault, and unless it is an interrupt, the end."""
        self.last_rows, start = 0, self.speculator.clock()
        chunks, spare_rows = self._schedule()
        if not chunks:
            return []
        self._note_starts(chunks, start)
        try:
            drafts = self._propose(chunks, spare_rows)
            slots = self._slots(chunks, drafts)
            logits = self.runner.run(slots)
            verdicts, errors = self._verify(chunks, slots, drafts, logits)
        except BaseException as error:
            for chunk in chunks:
                self.runner.pool.trim(chunk.choice.table, len(chunk.choice.tokens))
            if not isinstance(error, Exception):
                raise
            is_retried = self._recovery.retry(chunks, error)
            return [] if is_retried else self._fail({chunks[0].choice.job.id: error})
        self.last_rows = sum(len(slot.tokens) for slot in slots)
        if not errors:  # or the step's time would say nothing of its rows
            self._observe(verdicts, logits, start)
        return self._commit_all(verdicts, logits, errors) + self._fail(errors)

    def audit(self) -> None:
        self.runner.pool.audit(choice.table for choice in self.scheduler.running)
        if self.speculator.model:
            self.speculator.model.audit()

    def _schedule(self) -> tuple[list[Chunk], int]:
        """The step's chunks, and the rows that they leave for drafts."""
        if self._recovery.is_broken:
            self._recovery.probe()
            return [], 0
        if chunks := self._recovery.next_retry():
            return chunks, 0
        constrained = [(it.constraint, it.tokens) for it in self.scheduler.running if it.constraint]
        if sent := [mask for constraint, tokens in constrained if (mask := constraint.ask(tokens))]:
            concurrent.futures.wait(sent, _MASK_SECONDS)
        chunks = self.scheduler.schedule()
        if constrained and not chunks:
            time.sleep(_MASK_SECONDS)
        return chunks, self.scheduler.spare_rows

    def _note_starts(self, chunks: Sequence[Chunk], now: float) -> None:
        for choice, _, _ in chunks:
            if not choice.job.started:
                choice.job.started = True
                choice.job.metrics.queue_time = now - choice.job.submitted
                choice.job.metrics.cached_tokens = min(choice.table.cached, choice.prompt_length)

    def _propose(self, chunks: Sequence[Chunk], spare_rows: int) -> list[Draft]:
        """A draft for each chunk, cut to the pages that are left. A prompt's is empty."""
        load = Load.of((chunk.tokens, chunk.choice.table.cached) for chunk in chunks)
        decoding = [chunk.choice for chunk in chunks if chunk.choice.decoding]
        proposed = self.speculator.propose(decoding, load, spare_rows)
        drafts = []
        for choice, _, _ in chunks:
            draft, table = proposed.get(choice) or Draft.empty(choice.tokens[-1]), choice.table
            room = self.runner.pool.grow_towards(table, table.cached + len(draft.tokens))
            drafts.append(draft.head(room - table.cached))
        return drafts

    def _slots(self, chunks: Sequence[Chunk], drafts: Sequence[Draft]) -> list[Slot]:
        slots, rows = [], 0
        for (choice, count, outputs), draft in zip(chunks, drafts, strict=True):
            table = choice.table
            if choice.decoding:
                tokens, outputs, parents = draft.tokens, len(draft.tokens), draft.parents
            else:
                tokens, parents = choice.tokens[table.cached : table.cached + count], None
            slots.append(Slot(tokens, table.cached, table.pages, outputs, parents, 0, rows))
            rows += len(tokens)
        return slots

    def _verify(
        self,
        chunks: Sequence[Chunk],
        slots: Sequence[Slot],
        drafts: Sequence[Draft],
        logits: Logits,
    ) -> tuple[list[_Verdict], dict[int, Exception]]:
        asked, rows = [], range(0)
        for (choice, tokens, _), slot, draft in zip(chunks, slots, drafts, strict=True):
            rows = range(rows.stop, rows.stop + slot.outputs)
            choice.job.foresee_prompt(logits, rows)
            drawers = [choice] if choice.generated else choice.job.choices
            draws = {
                drawer: drawer.ask(draft, logits, rows.stop - len(draft.tokens))
                for drawer in (drawers if tokens == choice.uncached else [])
            }
            asked.append((choice, slot, draft, rows, draws))
        # Only now is a draw needed, so a GPU copies all of them back at once.
        verdicts: list[_Verdict] = []
        errors: dict[int, Exception] = {}  # by request
        for choice, slot, draft, rows, draws in asked:
            try:
                walks = {drawer: drawer.walk(draft, own) for drawer, own in draws.items()}
                verdicts.append(_Verdict(choice, slot, draft, rows, walks))
            except ForerunError as error:
                errors[choice.job.id] = error
        return verdicts, errors

    def _observe(self, verdicts: Sequence[_Verdict], logits: Logits, start: float) -> None:
        checked = [
            Verified(choice, draft, rows.start, tuple(walks[choice].tokens))
            for choice, slot, draft, rows, walks in verdicts
            if slot.parents
        ]
        load = Load.of((len(verdict.slot.tokens), verdict.slot.cached) for verdict in verdicts)
        self.speculator.observe(checked, logits, load, self.speculator.clock() - start)

    def _commit_all(
        self, verdicts: Sequence[_Verdict], logits: Logits, errors: dict[int, Exception]
    ) -> list[Delta | Failure]:
        """A commit that fails leaves its own request torn, and adds it to `errors`."""
        deltas: list[Delta | Failure] = []
        for verdict in verdicts:
            if verdict.choice.job.id not in errors:
                try:
                    deltas += self._commit(verdict, logits)
                except Exception as error:
                    errors[verdict.choice.job.id] = error
        return deltas

    def _commit(self, verdict: _Verdict, logits: Logits) -> list[Delta]:
        choice, slot, draft, rows, walks = verdict
        job, now = choice.job, self.speculator.clock()
        if job.first_unscored is not None:
            job.score_prompt(logits, rows)
        first_row = rows.stop - len(draft.tokens)
        deltas = [one.commit(draft, walk, logits, first_row, now) for one, walk in walks.items()]

        kept: Sequence[int] = range(len(slot.tokens))
        if slot.parents:
            kept = walks[choice].rows[: len(deltas[0].token_ids)]
        self.runner.keep(choice.table, slot, kept)
        self.runner.pool.advance(choice.table, choice.tokens, slot.cached + len(kept))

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

    def _fail(self, errors: dict[int, Exception]) -> list[Delta | Failure]:
        for id in errors:
            self.abort(id)
        if not all(isinstance(error, ForerunError) for error in errors.values()):
            self._recovery.probe()
        return [Failure(id, blame(error)) for id, error in errors.items()]

    def _retire(self, choice: Choice) -> None:
        self.scheduler.remove(choice)
        if choice.constraint:
            choice.constraint.close()
        self.speculator.forget(choice)
