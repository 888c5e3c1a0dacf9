"""Starts the next pass before this one's tokens are back, where a device can feed them itself.

The host then verifies, detokenizes, answers and schedules beside that pass. Its rows lie past the
committed length, as a draft's do, so it can be dropped at any time. Drafts grow from the tokens, so
this is for steps that have none.
"""

import contextlib
from typing import NamedTuple, cast

from forerun.backends.contract import MAX_FED_DRAWS, Logits, QueuedLogits
from forerun.batch import Slot
from forerun.engine.sequence import Sequence
from forerun.engine.step import ScheduledSeq, Step
from forerun.models.runner import Runner
from forerun.sampling.verify import Draft


class _Pass(NamedTuple):
    logits: Logits
    rows: dict[Sequence, int]
    number: int  # among its runner's, which a probe or another engine may also use


class RunAhead:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._pass: _Pass | None = None

    @property
    def is_possible(self) -> bool:
        """A head's and a recurrent layer's next rows need the commit of these."""
        runner = self._runner
        return runner.feeds_draws and not (runner.head or runner.kv.states)

    def launch(self, step: Step) -> None:
        """For the step after this one, whose draws are declared."""
        if len(step.scheduled) > MAX_FED_DRAWS or not all(map(_is_plain, step.scheduled)):
            return
        going_on = {
            it.seq: number
            for number, it in enumerate(step.scheduled)
            if len(it.seq.tokens) + 1 < it.seq.length_limit
        }
        if not (going_on and all(self._runner.kv.reserve_pages(it.table, 2) for it in going_on)):
            return
        cast(QueuedLogits, step.logits).send()
        slots = [
            Slot([-1 - number], seq.table.cached + 1, seq.table.pages, 1, [-1], table=seq.table)
            for seq, number in going_on.items()
        ]
        with contextlib.suppress(Exception):  # the step that it stands for will meet the cause
            rows = {seq: row for row, seq in enumerate(going_on)}
            self._pass = _Pass(self._runner.run(slots), rows, self._runner.passes)

    def adopt(self, step: Step) -> bool:
        """Makes the pass that is under way this step's. Its other chunks wait for the next."""
        if not self._pass:
            return False
        (logits, rows, number), self._pass = self._pass, None
        chunks = [it for it in step.chunks if it.seq in rows]
        if number != self._runner.passes or not chunks:
            return False
        step.chunks, step.logits = chunks, logits
        for chunk in chunks:
            step.add(chunk, Draft.empty(chunk.seq.tokens[-1]), rows[chunk.seq])
        return True

    @property
    def is_running(self) -> bool:
        return self._pass is not None

    def drop(self) -> None:
        self._pass = None


def _is_plain(scheduled: ScheduledSeq) -> bool:
    """Listed logprobs are read after the next pass has overwritten the logits."""
    seq = scheduled.seq
    is_one_row = seq.decoding and len(scheduled.draft.tokens) == 1
    return is_one_row and not (seq.constraint or seq.params.logprob_token_ids)
