"""The engine's step. Plain decoding is a step with an empty draft."""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from forerun.engine.output import OutputProcessor
from forerun.engine.recovery import Recovery, as_request_error
from forerun.engine.request import Request
from forerun.engine.run_ahead import RunAhead
from forerun.engine.scheduler import Scheduler
from forerun.engine.sequence import Sequence, SequenceGroup
from forerun.engine.step import ScheduledSeq, Step
from forerun.errors import ForerunError
from forerun.models.passes import PassRunner
from forerun.models.runner import Runner
from forerun.outputs import Delta
from forerun.sampling.verify import Draft
from forerun.speculation.cost import BatchShape
from forerun.speculation.speculator import Speculator, Verified
from forerun.text import Tokenizer

_MASK_SECONDS = 0.002  # that a step waits for the masks of heavy grammars, before going without


class Event(NamedTuple):
    """A request's output from one step, or the error that has ended it alone."""

    request_id: int
    outcome: Delta | ForerunError

    @property
    def is_last(self) -> bool:
        return isinstance(self.outcome, ForerunError) or self.outcome.result is not None

    @property
    def delta(self) -> Delta:
        if isinstance(self.outcome, ForerunError):
            raise self.outcome
        return self.outcome


class Engine:
    """Plain data goes in (`add`, `abort`) and comes out (`step`). One thread at a time."""

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, scheduler: Scheduler, speculator: Speculator
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        # If set, a step's deltas may be made beside the next pass, and are then given to this.
        self.on_late_events: Callable[[list[Event]], None] | None = None
        self._late: list[tuple[int, Callable[[], Delta]]] = []
        self._tokenizer = tokenizer
        self._requests: dict[int, OutputProcessor] = {}
        self._recovery = Recovery(runner)
        self._ahead = RunAhead(runner)
        self._disk = runner.kv.disk

    @property
    def runners(self) -> list[PassRunner]:
        """The target's, and then any draft model's or head's."""
        return [self.runner, *self.speculator.runners]

    @property
    def has_work(self) -> bool:
        if self._disk and self._disk.saver.has_backlog:
            return True
        queued = self.scheduler.running or self.scheduler.waiting
        return bool(queued or self._late or self._recovery.is_broken)

    def add(self, request_id: int, request: Request, prompt_index: int = 0) -> None:
        group, now = SequenceGroup(request_id, request), self.speculator.clock()
        self._requests[request_id] = OutputProcessor(group, self._tokenizer, prompt_index, now)
        self.scheduler.add(group)

    def abort(self, request_id: int) -> None:
        if output := self._requests.pop(request_id, None):
            self._late = [it for it in self._late if it[0] != request_id]
            for seq in output.group.seqs:
                self._free_sequence(seq)

    def pause(self, request_id: int) -> None:
        if output := self._requests.get(request_id):
            self._ahead.drop()  # it may be resumed in other pages
            self.scheduler.pause(output.group)

    def resume(self, request_id: int) -> None:
        if output := self._requests.get(request_id):
            self.scheduler.resume(output.group)

    def step(self) -> list[Event]:
        """What this raises is no request's fault. Any but an interrupt is fatal to the engine."""
        with self._disk.in_step if self._disk else contextlib.nullcontext():
            return self._exchange() or self.finish(self.launch())

    def launch(self) -> Step:
        """Schedules, proposes and starts the pass. Call `finish` before any other method."""
        step = self._schedule()
        if step.chunks:
            with self._abandoned_on_error(step):
                if self._ahead.adopt(step):
                    self.speculator.sit_out()
                else:
                    self._propose(step)
                    step.logits = self.runner.run([it.slot for it in step.scheduled])
                step.declare_draws()
                self.speculator.foresee(step.logits)
                if self._ahead.is_possible and self._will_repeat(step):
                    self._ahead.launch(step)
        else:
            self._ahead.drop()
        return step

    def finish(self, step: Step) -> list[Event]:
        """Waits for the pass, verifies its drafts and commits."""
        step.request_errors |= self._give_late_events()
        if step.chunks and not step.error:
            with self._abandoned_on_error(step):
                step.verify()
        if step.error and not self._recovery.retry(step.chunks, step.error):
            return self._fail(
                step.request_errors | {step.chunks[0].seq.group.request_id: step.error}
            )
        if step.error or not step.chunks:
            return self._fail(step.request_errors)
        if not step.request_errors:  # or the step's time would say nothing of its rows
            self._observe(step)
        events = [event for it in step.scheduled for event in self._commit(step, it)]
        self.scheduler.record(step.num_tokens, self.speculator.clock() - step.start)
        return events + self._fail(step.request_errors)

    def close(self) -> None:
        """Writes what the disk has yet to get, and stops using it. Any thread may call, again."""
        if self._disk:
            self._disk.close()

    def audit(self) -> None:
        self.runner.kv.audit([seq.table for seq in self.scheduler.running])

    def _exchange(self) -> list[Event]:
        """Moves pages to and from the disk."""
        if not (errors := self._disk and self._disk.exchange()):
            return []
        failed = [seq for seq in self.scheduler.running if seq.table in errors]
        return self._fail({seq.group.request_id: errors[seq.table] for seq in failed})

    def _schedule(self) -> Step:
        start = self.speculator.clock()
        if self._recovery.is_broken:
            self._recovery.probe()
            return Step(start, [], 0)
        if chunks := self._recovery.next_retry():
            return Step(start, chunks, 0)
        constrained = [(it.constraint, it.tokens) for it in self.scheduler.running if it.constraint]
        if sent := [
            mask for constraint, tokens in constrained if (mask := constraint.request_mask(tokens))
        ]:
            concurrent.futures.wait(sent, _MASK_SECONDS)
        chunks = self.scheduler.schedule()
        if constrained and not chunks:
            time.sleep(_MASK_SECONDS)
        elif self._disk and not chunks:
            self._disk.wait()
        for seq, _, _ in chunks:
            self._requests[seq.group.request_id].note_scheduled(seq, start)
        return Step(start, chunks, self.scheduler.draft_budget)

    def _will_repeat(self, step: Step) -> bool:
        running = self.scheduler.running
        return len(step.chunks) == len(running) and not self.speculator.may_draft(running)

    def _propose(self, step: Step) -> None:
        """Gives each chunk its slot, with a draft that is cut to the pages that are left."""
        load = BatchShape.of((chunk.num_tokens, chunk.seq.table.cached) for chunk in step.chunks)
        decoding = [chunk.seq for chunk in step.chunks if chunk.seq.decoding]
        drafts = self.speculator.propose(decoding, load, step.draft_budget)
        for chunk in step.chunks:
            if draft := drafts.get(chunk.seq):
                rows = self.runner.kv.reserve_up_to(chunk.seq.table, len(draft.tokens))
                step.add(chunk, draft.truncated(rows))
            else:
                step.add(chunk, Draft.empty(chunk.seq.tokens[-1]))

    @contextlib.contextmanager
    def _abandoned_on_error(self, step: Step) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._ahead.drop()
            for seq, _, _ in step.chunks:
                self.runner.kv.trim(seq.table, len(seq.tokens))
            if not isinstance(error, Exception):
                raise
            step.error = error

    def _observe(self, step: Step) -> None:
        verified = [
            Verified(it.seq, it.draft, it.root_row, tuple(it.accepted[it.seq].tokens))
            for it in step.scheduled
            if it.slot.parents
        ]
        load = BatchShape.of((len(it.slot.tokens), it.slot.cached) for it in step.scheduled)
        self.speculator.observe(verified, step.logits, load, self.speculator.clock() - step.start)

    def _commit(self, step: Step, scheduled: ScheduledSeq) -> list[Event]:
        """A failure here ends only this request."""
        seq, request_id = scheduled.seq, scheduled.seq.group.request_id
        if request_id in step.request_errors:
            return []
        try:
            output, now = self._requests[request_id], self.speculator.clock()
            output.add_prompt_logprobs(step.logits, scheduled.logit_rows)
            known, deltas = len(seq.tokens), []
            for one, accepted in scheduled.accepted.items():
                if self._defers and (
                    late := output.append_ids(one, scheduled.draft, accepted, now)
                ):
                    self._late.append((request_id, late))
                else:
                    place = step.logits, scheduled.root_row
                    deltas.append(output.append(one, scheduled.draft, accepted, *place, now))
            fed, taken = range(len(scheduled.slot.tokens)), len(seq.tokens) - known
            kept = scheduled.accepted[seq].rows[:taken] if scheduled.slot.parents else fed
            self.runner.kv.commit(seq.table, seq.tokens, kept, scheduled.slot.first_state)
            for other in scheduled.accepted:
                if other is not seq and not other.finish_reason:
                    self.scheduler.fork(seq, other)
            if seq.finish_reason:
                self._free_sequence(seq)
        except Exception as error:
            step.request_errors[request_id] = error
            return []
        if deltas and deltas[-1].result:
            del self._requests[request_id]
        return [Event(request_id, delta) for delta in deltas]

    @property
    def _defers(self) -> bool:
        """Only where the host would otherwise keep a device waiting."""
        return bool(self.runner.feeds_draws and self.on_late_events) and not self._ahead.is_running

    def _give_late_events(self) -> dict[int, Exception]:
        """Returns the errors of requests whose deltas could not be made."""
        late, self._late, events, errors = self._late, [], [], {}
        for request_id, delta in late:
            try:
                events.append(Event(request_id, delta()))
            except Exception as error:
                errors[request_id] = error
        if events and self.on_late_events:
            self.on_late_events(events)
        return errors

    def _free_sequence(self, seq: Sequence) -> None:
        self.speculator.forget(seq)
        self.scheduler.finish(seq)
        if not (self.scheduler.running or self.scheduler.waiting):
            self.runner.kv.release_memory(evicts=False)

    def _fail(self, errors: dict[int, Exception]) -> list[Event]:
        if errors:  # what came before an error is heard before it
            errors = self._give_late_events() | errors
        for request_id in errors:
            self.abort(request_id)
        if not all(isinstance(error, ForerunError) for error in errors.values()):
            self._recovery.probe()
        return [Event(request_id, as_request_error(error)) for request_id, error in errors.items()]
