"""What a draft model and a draft head share: a pass for each level of the tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.contract import Draw, Logits
from forerun.batch import Slot
from forerun.models.passes import DRAFTING_ROWS, PassRunner
from forerun.pages import PageTable
from forerun.speculation.proposer import Guess, Path, Proposer, SequenceView
from forerun.speculation.vocabulary import DraftVocabulary

_GUESSES = 4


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
        slots, room = {}, DRAFTING_ROWS
        for seq, paths in wanted.items():
            if slot := self._slot(seq, paths, room):
                slots[seq], room = slot, room - len(slot.tokens) + slot.held
        if not slots:
            return {}
        logits = self._run(slots, wanted)
        draws: list[Draw] = []
        for seq, slot in slots.items():
            state, paths = self._states[seq], wanted[seq]
            state.tokens, state.parents = list(slot.tokens), list(slot.parents or ())
            state.row_of.update(
                zip(paths, range(len(slot.tokens) - len(paths), len(slot.tokens)), strict=True)
            )
            # The target's own noise, filters and penalties make the two agree most often.
            draws += [
                seq.sampler.draw_for(row, seq.seed, seq.tokens, path)
                for row, path in enumerate(paths, len(draws))
            ]
        found = iter(self._vocabulary.guesses(logits, draws, _GUESSES))
        return {seq: [self._vocabulary.own(next(found), seq) for _ in wanted[seq]] for seq in slots}

    def forget(self, seq: SequenceView) -> None:
        self._states.pop(seq, None)
        self._vocabulary.forget(seq)

    def _slot(self, seq: SequenceView, paths: Sequence[Path], room: int) -> Slot | None:
        state = self._states[seq]
        table, row_of = state.table, dict(state.row_of)
        tokens, parents = list(state.tokens), list(state.parents)
        for path in paths:
            new = path[-1:] or seq.tokens[table.cached :]
            parents += [row_of[path[:-1]]] if path else range(-1, len(new) - 1)
            tokens += self._embeddable(new)
            row_of[path] = len(tokens) - 1
        fits = (
            len(tokens) <= min(self._max_rows, len(state.tokens) + room)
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
