"""A drafter that grows a tree a pass at a time: a draft model or a head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.contract import Logits
from forerun.batch import Slot
from forerun.models.passes import PassRunner
from forerun.pages import PageTable
from forerun.speculation.draft_vocabulary import DraftVocabulary
from forerun.speculation.proposer import Guess, Path, Proposer, SequenceView

MAX_PREFIX = 16  # uncached tokens that may ride along with a draft's first pass
_GUESSES = 4


@dataclass(slots=True)
class Progress:
    """How far the drafter has got with one reply."""

    table: PageTable
    # The rows that lie past the cached length: the reply's uncached tokens, then draft nodes.
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    row_of: dict[Path, int] = field(default_factory=dict)
    first_state: int = 0
    known: int = 0  # the reply's length when those rows were begun
    used: set[int] = field(default_factory=set)

    def drop_rows(self) -> None:
        self.tokens, self.parents, self.row_of = [], [], {}


class ModelProposer(Proposer, ABC):
    """Its state is derived from each reply's tokens whenever it is next needed, so the engine may
    accept, reject, preempt or skip without telling it."""

    reads_prompts: bool  # or else the target's passes fill its cache, and it never falls behind
    chunk_tokens = 0  # the most that it reads in one step
    _max_rows: int  # of one tree
    _max_len: int

    def __init__(self, runner: PassRunner, vocabulary: DraftVocabulary) -> None:
        self.runner = runner
        self._vocabulary = vocabulary
        self._progress: dict[SequenceView, Progress] = {}
        runner.score_with(vocabulary.matrix)

    @abstractmethod
    def uncomputed(self, seq: SequenceView) -> int | None:
        """The reply's tokens that it has yet to read; None if it cannot hold them."""

    @abstractmethod
    def make_room(self, seqs: Sequence[SequenceView]) -> list[SequenceView]:
        """Begins a step. Gives the replies that it can guess for, once it has read them."""

    @abstractmethod
    def read(self, seq: SequenceView, count: int, scored: int = 0) -> list[bool]:
        """Reads `count` uncomputed tokens, short of the last. For the final `scored` of them,
        tells whether it would have guessed the token that came next."""

    def guess(
        self, wanted: Mapping[SequenceView, Sequence[Path]]
    ) -> dict[SequenceView, list[list[Guess]]]:
        """What follows each path, in one pass. A path's parent comes before it, in this call or an
        earlier one of this step. A reply whose tree has no more room is left out."""
        slots = {seq: slot for seq, paths in wanted.items() if (slot := self._slot(seq, paths))}
        if not slots:
            return {}
        logits = self._vocabulary.in_target_ids(self._run(slots, wanted))
        guesses, first_row = {}, 0
        for seq, slot in slots.items():
            progress, paths = self._progress[seq], wanted[seq]
            progress.tokens, progress.parents = list(slot.tokens), list(slot.parents or ())
            progress.row_of.update(
                zip(paths, range(len(slot.tokens) - len(paths), len(slot.tokens)), strict=True)
            )
            # The target's own noise, filters and penalties make the two agree most often.
            draws = [
                seq.sampler.describe(row, seq.seed, seq.tokens, path)
                for row, path in enumerate(paths, first_row)
            ]
            guesses[seq] = [self._own(progress, each) for each in logits.guesses(draws, _GUESSES)]
            first_row += len(paths)
        return guesses

    def _note_tokens(self, seq: SequenceView) -> None:
        progress = self._progress[seq]
        new = seq.tokens[progress.known :]
        self._vocabulary.add(new)
        progress.used.update(new)
        progress.known = len(seq.tokens)

    def _slot(self, seq: SequenceView, paths: Sequence[Path]) -> Slot | None:
        progress = self._progress[seq]
        table, row_of = progress.table, dict(progress.row_of)
        tokens, parents = list(progress.tokens), list(progress.parents)
        for path in paths:
            new = path[-1:] or seq.tokens[table.cached :]
            parents += [row_of[path[:-1]]] if path else range(-1, len(new) - 1)
            tokens += self._embeddable(new)
            row_of[path] = len(tokens) - 1
        fits = (
            len(tokens) <= self._max_rows
            and len(seq.tokens) + max(map(len, paths)) <= self._max_len
        )
        if not (fits and self.runner.kv.reserve(table, len(tokens))):
            return None
        held, first_state = len(progress.tokens), progress.first_state
        return Slot(tokens, table.cached, table.pages, len(paths), parents, held, first_state)

    def _run(
        self, slots: Mapping[SequenceView, Slot], paths: Mapping[SequenceView, Sequence[Path]]
    ) -> Logits:
        return self.runner.run(list(slots.values()))

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        return list(tokens)

    def _own(self, progress: Progress, guesses: list[Guess]) -> list[Guess]:
        """The vocabulary is shared, and must not show a request which rare tokens another used."""
        is_rare = self._vocabulary.is_rare
        return [guess for guess in guesses if not is_rare(guess[0]) or guess[0] in progress.used]
