"""What a draft model and a draft head share: a pruned vocabulary, and a pass for each level."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Logits, Matrix
from forerun.batch import Slot
from forerun.models.passes import PassRunner
from forerun.pages import PageTable
from forerun.speculation.proposer import Guess, Path, Proposer, SequenceView

_MIN_COMMON = 8192
_RECENT = 1024
_GUESSES = 4


class DraftVocabulary:
    """The common tokens, and rarer ones that the texts at hand have used.

    A BPE vocabulary is numbered roughly by frequency, so the common tokens are the low ids. The
    output layer is otherwise a fifth to a half of a small model's pass. On SmolLM2 a third of it
    loses 2 points of acceptance in 74.
    """

    def __init__(
        self,
        output: Matrix,
        scorable: int,
        target_size: int,
        whole: bool,
        own_ids: NDArray[np.int64] | None = None,
        common_ids: NDArray[np.int64] | None = None,
    ) -> None:
        """`scorable` is the drafter's vocabulary, which may be padded unlike the target's. A head
        gives `own_ids` if its output layer has only those, or `common_ids` if it counted them."""
        self._source = output
        self._target_size = target_size
        limit = min(scorable, target_size)
        common = np.arange(max(_MIN_COMMON, limit // 3)) if common_ids is None else common_ids
        self._is_rare = np.zeros(target_size, bool)
        self._columns: dict[int, int] = {}
        self._next = 0
        if own_ids is not None:
            self.matrix, self._ids = output, own_ids
        elif whole or len(common) + _RECENT >= limit:
            self.matrix, self._ids = output, np.minimum(np.arange(scorable), target_size)
        else:
            self.matrix = output.blank(len(common) + _RECENT)
            self.matrix.copy_rows(0, output, common.tolist())
            self._ids = np.concatenate([common, np.full(_RECENT, target_size)])
            self._is_rare[:limit], self._is_rare[common] = True, False

    def is_rare(self, token: int) -> bool:
        """Whether it is scored only once a text has used it."""
        return bool(self._is_rare[token])

    def add(self, tokens: Iterable[int]) -> None:
        """Each new token takes the place of the one that was added longest ago."""
        for token in tokens:
            if self._is_rare[token] and token not in self._columns:
                column = len(self._ids) - _RECENT + self._next
                self._next = (self._next + 1) % _RECENT
                self._columns.pop(int(self._ids[column]), None)
                self._ids[column], self._columns[token] = token, column
                self.matrix.copy_rows(column, self._source, [token])

    def in_target_ids(self, logits: Logits) -> Logits:
        return logits.spread(self._ids, self._target_size)


@dataclass(slots=True)
class DraftState:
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


class AutoregressiveProposer(Proposer):
    runner: PassRunner
    _max_rows: int  # of one tree
    _max_len: int

    def __init__(self, runner: PassRunner, vocabulary: DraftVocabulary) -> None:
        self.runner = runner
        self._vocabulary = vocabulary
        self._states: dict[SequenceView, DraftState] = {}
        runner.set_lm_head(vocabulary.matrix)

    def guess(
        self, wanted: Mapping[SequenceView, Sequence[Path]]
    ) -> dict[SequenceView, list[list[Guess]]]:
        slots = {seq: slot for seq, paths in wanted.items() if (slot := self._slot(seq, paths))}
        if not slots:
            return {}
        logits = self._vocabulary.in_target_ids(self._run(slots, wanted))
        guesses, first_row = {}, 0
        for seq, slot in slots.items():
            state, paths = self._states[seq], wanted[seq]
            state.tokens, state.parents = list(slot.tokens), list(slot.parents or ())
            state.row_of.update(
                zip(paths, range(len(slot.tokens) - len(paths), len(slot.tokens)), strict=True)
            )
            # The target's own noise, filters and penalties make the two agree most often.
            draws = [
                seq.sampler.draw_for(row, seq.seed, seq.tokens, path)
                for row, path in enumerate(paths, first_row)
            ]
            guesses[seq] = [self._own(state, each) for each in logits.guesses(draws, _GUESSES)]
            first_row += len(paths)
        return guesses

    def _note_tokens(self, seq: SequenceView) -> None:
        state = self._states[seq]
        new = seq.tokens[state.known :]
        self._vocabulary.add(new)
        state.used.update(new)
        state.known = len(seq.tokens)

    def _slot(self, seq: SequenceView, paths: Sequence[Path]) -> Slot | None:
        state = self._states[seq]
        table, row_of = state.table, dict(state.row_of)
        tokens, parents = list(state.tokens), list(state.parents)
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
        held, first_state = len(state.tokens), state.first_state
        return Slot(
            tokens, table.cached, table.pages, len(paths), parents, held, first_state, table
        )

    def _run(
        self, slots: Mapping[SequenceView, Slot], paths: Mapping[SequenceView, Sequence[Path]]
    ) -> Logits:
        return self.runner.run(list(slots.values()))

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        return list(tokens)

    def _own(self, state: DraftState, guesses: list[Guess]) -> list[Guess]:
        """The vocabulary is shared, and must not show a request which rare tokens another used."""
        is_rare = self._vocabulary.is_rare
        return [guess for guess in guesses if not is_rare(guess[0]) or guess[0] in state.used]
