"""Drafts from an MTP or EAGLE-3 head."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from forerun.backends.contract import Backend, Floats, Logits
from forerun.batch import Slot, SlotTable
from forerun.models.heads import hints
from forerun.models.heads.head import StateHead
from forerun.models.heads.runner import MAX_HEAD_ROWS, HeadRunner
from forerun.models.runner import Runner
from forerun.pages import PAGE_TOKENS, PageTable, pages_for
from forerun.speculation.autoregressive import AutoregressiveProposer, DraftState
from forerun.speculation.proposer import Path, ProposerContext, SequenceView
from forerun.speculation.vocabulary import DraftVocabulary

_MAX_CACHED_EMBEDDINGS = 4096
_LOOKUP_BATCH = 128


class NgramFeatures:
    """Makes a trained head's hints for the rows of a draft."""

    def __init__(self, head: StateHead, centre: Floats, backend: Backend) -> None:
        self._centre, self._epsilon, self._backend = centre, head.target.epsilon, backend
        self._lookup = backend.record(lambda ops: ops.embed(head.output))
        self._directions: dict[int, Floats] = {}  # kept, so that few passes wait for a lookup

    def rows(self, tokens: Sequence[int], paths: Sequence[Path]) -> Floats:
        """Matches are sought in `tokens` alone, and not in the paths that follow them."""
        text = np.array(tokens[-hints.REACH :], np.int64)
        last = [*[-1] * hints.TAIL, *tokens[-hints.TAIL :]]
        tails = np.array([[*last, *path][-hints.TAIL :] for path in paths])
        votes = hints.vote(text, tails, np.full(len(paths), len(text) - 1))
        if not len(votes.rows):
            return np.zeros((len(paths), len(self._centre)), np.float32)
        ids, which = np.unique(votes.tokens, return_inverse=True)
        shares = np.zeros((len(paths), len(ids)), np.float32)
        np.add.at(shares, (votes.rows, which), votes.shares)
        # Not a matrix product, whose threads would compete with the engine's.
        rows: Floats = np.einsum("rt,tw->rw", shares, self._directions_of(ids.tolist()))
        return rows

    def _directions_of(self, ids: list[int]) -> Floats:
        known = self._directions
        if len(known) > _MAX_CACHED_EMBEDDINGS:
            known.clear()
        missing = [it for it in ids if it not in known]
        for first in range(0, len(missing), _LOOKUP_BATCH):
            some = missing[first : first + _LOOKUP_BATCH]
            table = SlotTable.of([Slot(some, 0, range(pages_for(len(some))), 0)])
            rows = self._lookup(self._backend.preprocess(table)).numpy() - self._centre
            rows /= np.sqrt(np.square(rows).mean(1, keepdims=True) + self._epsilon)
            known.update(zip(some, rows, strict=True))
        return np.array([known[it] for it in ids])


class HeadProposer(AutoregressiveProposer):
    """The target's passes keep the head's cache up to date, so it lacks only the newest token.
    Its own rows go past the reply's cached length, where the target then overwrites them, and
    on into pages that it borrows while it drafts."""

    runner: HeadRunner
    _max_rows = MAX_HEAD_ROWS

    def __init__(self, runner: HeadRunner, target: Runner, is_pruned: bool) -> None:
        head, size = runner.head, target.model.vocab_size
        super().__init__(
            runner,
            DraftVocabulary(
                head.output, size, size, not is_pruned, head.target_ids, head.common_ids
            ),
        )
        self.name = head.method
        centre = head.hint_centre
        self._features = None if centre is None else NgramFeatures(head, centre, runner.backend)
        self._max_len = target.max_len
        self._borrowed: list[tuple[PageTable, int]] = []  # each with the tokens of its own pages
        passed = target.head_bytes + self._vocabulary.matrix.bytes
        self.relative_size = passed / target.active_bytes

    @classmethod
    def load(cls, setup: ProposerContext) -> Self | None:
        target = setup.target
        if not isinstance(target.head, HeadRunner):
            return None
        return cls(target.head, target, setup.options.adaptive)

    def allocate(self, seqs: Sequence[SequenceView]) -> list[SequenceView]:
        for index, seq in enumerate(seqs):
            table = seq.copy_table()
            self._borrowed.append((table, len(table.pages) * PAGE_TOKENS))
            if seq not in self._states:
                self._states[seq] = DraftState(table)
            self._states[seq].table = table
            self._states[seq].drop_rows()
            self._states[seq].first_state = index * MAX_HEAD_ROWS
            self._vocabulary.note(seq)
        return list(seqs)

    def end_proposal(self) -> None:
        while self._borrowed:
            self.runner.kv.trim(*self._borrowed.pop())

    def _run(
        self, slots: Mapping[SequenceView, Slot], paths: Mapping[SequenceView, Sequence[Path]]
    ) -> Logits:
        if not self._features:
            return super()._run(slots, paths)
        hints = [self._features.rows(seq.tokens, paths[seq]) for seq in slots]
        return self.runner.run(list(slots.values()), np.concatenate(hints))
