"""One step's work, as a value that each stage adds to."""

from collections.abc import Callable
from dataclasses import dataclass, field

from forerun.backends.contract import Logits
from forerun.batch import Slot
from forerun.engine.scheduler import Chunk
from forerun.engine.sequence import Sequence
from forerun.errors import ForerunError
from forerun.sampling.verify import Draft, Walk


@dataclass(slots=True)
class Entry:
    """One sequence's part of a step."""

    seq: Sequence
    draft: Draft  # only the newest token, unless it is decoding
    slot: Slot
    rows: range  # of the logits
    # Neither has anything in mid-prompt. At the prompt's end, the whole group samples from its row.
    samples: dict[Sequence, Callable[[int], int]] = field(default_factory=dict)
    walks: dict[Sequence, Walk] = field(default_factory=dict)

    @property
    def root_row(self) -> int:
        return self.rows.stop - len(self.draft.tokens)


@dataclass(slots=True)
class Step:
    start: float
    chunks: list[Chunk]
    spare_rows: int  # for drafts
    entries: list[Entry] = field(default_factory=list)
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
        first = self.entries[-1].rows.stop if self.entries else 0
        self.entries.append(Entry(seq, draft, slot, range(first, first + outputs)))
        self.rows += len(tokens)

    def declare_samples(self) -> None:
        """All of them before the first is read, so that a GPU copies them back at once."""
        for chunk, entry in zip(self.chunks, self.entries, strict=True):
            seq, request = entry.seq, entry.seq.group.request
            if (first := seq.group.first_unscored) is not None:
                tokens = request.prompt_ids[first + 1 : first + 1 + len(entry.rows)]
                top = request.params.prompt_logprobs or 0
                self.logits.foresee(entry.rows[: len(tokens)], tokens, top)
            if chunk.tokens == seq.uncached:
                for one in [seq] if seq.generated else seq.group.seqs:
                    entry.samples[one] = one.ask(entry.draft, self.logits, entry.root_row)

    def verify(self) -> None:
        for entry in self.entries:
            try:
                entry.walks = {seq: seq.walk(entry.draft, it) for seq, it in entry.samples.items()}
            except ForerunError as error:
                self.errors[entry.seq.group.request_id] = error
