"""Makes a trained head's hints for the rows of a draft."""

from collections.abc import Sequence

import numpy as np

from forerun.backends.contract import Backend, Floats
from forerun.batch import Slot, SlotTable
from forerun.models.heads import hints
from forerun.models.heads.head import Head
from forerun.pages import pages_for
from forerun.speculation.proposer import Path

_MAX_KEPT = 4096
_AT_ONCE = 128


class NgramFeatures:
    def __init__(self, head: Head, centre: Floats, backend: Backend) -> None:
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
        if len(known) > _MAX_KEPT:
            known.clear()
        missing = [it for it in ids if it not in known]
        for first in range(0, len(missing), _AT_ONCE):
            some = missing[first : first + _AT_ONCE]
            table = SlotTable.of([Slot(some, 0, range(pages_for(len(some))), 0)])
            rows = self._lookup(self._backend.preprocess(table)).numpy() - self._centre
            rows /= np.sqrt(np.square(rows).mean(1, keepdims=True) + self._epsilon)
            known.update(zip(some, rows, strict=True))
        return np.array([known[it] for it in ids])
