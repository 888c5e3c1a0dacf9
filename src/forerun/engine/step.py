"""One step's work, as a value that each stage adds to."""

from collections.abc import Callable
from dataclasses import dataclass, field

from forerun.backends.contract import Logits
from forerun.batch import Slot
from forerun.engine.scheduler import Chunk
from forerun.engine.sequence import Sequence
from forerun.errors import ForerunError
from forerun.sampling.verify import Accepted, Draft


@dataclass(slots=True)
class ScheduledSeq:
    """One sequence's part of a step."""

    seq: Sequence
    draft: Draft  # only the newest token, unless it is decoding
    slot: Slot
    rows: range  # of the logits
    # Neither has anything in mid-prompt. At the prompt's end, the whole group samples from its row.
    draws: dict[Sequence, Callable[[int], int]] = field(default_factory=dict)
    accepted: dict[Sequence, Accepted] = field(default_factory=dict)

    @property
    def root_row(self) -> int:
        return self.rows.stop - len(self.draft.tokens)


@dataclass(slots=True)
class Step:
    start: float
    chunks: list[Chunk]
    spare_rows: int  # for drafts
    scheduled: list[ScheduledSeq] = field(default_factory=list)
    rows: int = 0  # that the model is fed
    logits: Logits = field(init=False)
    failure: Exception | None = None  # of the step as a whole, which has then changed nothing
    errors: dict[int, Exception] = field(default_factory=dict)  # of single requests

    def add(self, chunk: Chunk, draft: Draft) -> None:
        seq, table = chunk.seq, chunk.seq.table
        if seq.decoding:
            tokens, outputs, parents = draft.tokens, len(draft.tokens), draft.parents
        else:
            tokens = seq.tokens[table.cached : table.cached + chunk.tokens]
            outputs, parents = chunk.outputs, None
        slot = Slot(tokens, table.cached, table.pages, outputs, parents, 0, self.rows)
        first = self.scheduled[-1].rows.stop if self.scheduled else 0
        self.scheduled.append(ScheduledSeq(seq, draft, slot, range(first, first + outputs)))
        self.rows += len(tokens)

    def declare_draws(self) -> None:
        """All of them before the first is read, so that a GPU copies them back at once."""
        for chunk, scheduled in zip(self.chunks, self.scheduled, strict=True):
            seq, request = scheduled.seq, scheduled.seq.group.request
            if (first := seq.group.first_unscored) is not None:
                tokens = request.prompt_ids[first + 1 : first + 1 + len(scheduled.rows)]
                top = request.params.prompt_logprobs or 0
                self.logits.foresee(scheduled.rows[: len(tokens)], tokens, top)
            if chunk.tokens == seq.uncached:
                for one in [seq] if seq.generated else seq.group.seqs:
                    scheduled.draws[one] = one.declare_draws(
                        scheduled.draft, self.logits, scheduled.root_row
                    )

    def verify(self) -> None:
        for scheduled in self.scheduled:
            try:
                scheduled.accepted = {
                    seq: seq.verify(scheduled.draft, it) for seq, it in scheduled.draws.items()
                }
            except ForerunError as error:
                self.errors[scheduled.seq.group.request_id] = error
