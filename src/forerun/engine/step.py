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
    logit_rows: range
    # Both are empty until the last prefill chunk, from whose last row the whole group samples.
    draws: dict[Sequence, Callable[[int], int]] = field(default_factory=dict)
    accepted: dict[Sequence, Accepted] = field(default_factory=dict)

    @property
    def root_row(self) -> int:
        return self.logit_rows.stop - len(self.draft.tokens)


@dataclass(slots=True)
class Step:
    start: float
    chunks: list[Chunk]
    draft_budget: int  # in tokens
    scheduled: list[ScheduledSeq] = field(default_factory=list)
    num_tokens: int = 0
    logits: Logits = field(init=False)
    error: Exception | None = None  # of the step as a whole, which has then changed nothing
    request_errors: dict[int, Exception] = field(default_factory=dict)

    def add(self, chunk: Chunk, draft: Draft, first_row: int | None = None) -> None:
        """Its logits follow the last chunk's, unless `first_row` says where they are."""
        seq, table = chunk.seq, chunk.seq.table
        if seq.decoding:
            tokens, outputs, parents = draft.tokens, len(draft.tokens), draft.parents
        else:
            tokens = seq.tokens[table.cached : table.cached + chunk.num_tokens]
            outputs, parents = chunk.num_logits, None
        slot = Slot(tokens, table.cached, table.pages, outputs, parents, 0, self.num_tokens, table)
        first = self.scheduled[-1].logit_rows.stop if self.scheduled else 0
        first = first if first_row is None else first_row
        self.scheduled.append(ScheduledSeq(seq, draft, slot, range(first, first + outputs)))
        self.num_tokens += len(tokens)

    def declare_draws(self) -> None:
        """All of them before the first is read, so that a GPU copies them back at once."""
        for chunk, scheduled in zip(self.chunks, self.scheduled, strict=True):
            seq, request = scheduled.seq, scheduled.seq.group.request
            if (first := seq.group.next_logprob_position) is not None:
                tokens = request.prompt_ids[first + 1 : first + 1 + len(scheduled.logit_rows)]
                top = request.params.prompt_logprobs or 0
                self.logits.foresee(scheduled.logit_rows[: len(tokens)], tokens, top)
            if chunk.num_tokens == seq.uncached:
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
                self.request_errors[scheduled.seq.group.request_id] = error
