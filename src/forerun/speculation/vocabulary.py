"""The tokens that a drafter scores."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Draw, Logits, Matrix
from forerun.speculation.proposer import Guess, SequenceView

_MIN_COMMON = 8192
_RECENT = 1024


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
        self._columns: OrderedDict[int, int] = OrderedDict()
        self._texts: dict[SequenceView, tuple[int, set[int]]] = {}  # tokens noted, and which
        self.ids: NDArray[np.int64]  # of the matrix's rows; `target_size` for none
        if own_ids is not None:
            self.matrix, self.ids = output, own_ids
        elif whole or len(common) + _RECENT >= limit:
            self.matrix, self.ids = output, np.minimum(np.arange(scorable), target_size)
        else:
            self._is_rare[:limit], self._is_rare[common] = True, False
            recent = np.flatnonzero(self._is_rare)[:_RECENT]  # a blank row's zero could win
            self._columns.update((it, at) for at, it in enumerate(recent.tolist(), len(common)))
            self.ids = np.concatenate([common, recent])
            self.matrix = output.blank(len(self.ids))
            self.matrix.copy_rows(0, output, self.ids.tolist())

    def own(self, guesses: list[Guess], seq: SequenceView) -> list[Guess]:
        """It is shared, and must not show a request which rare tokens another used."""
        used = self._texts[seq][1]
        return [it for it in guesses if not self._is_rare[it[0]] or it[0] in used]

    def forget(self, seq: SequenceView) -> None:
        self._texts.pop(seq, None)

    def note(self, seq: SequenceView) -> None:
        """Each of its new tokens takes the place of the one that was used longest ago."""
        known, used = self._texts.get(seq) or (0, set())
        self._texts[seq] = len(seq.tokens), used
        used.update(new := seq.tokens[known:])
        for token in new:
            if not self._is_rare[token]:
                continue
            if token not in self._columns:
                _, column = self._columns.popitem(last=False)
                self.ids[column], self._columns[token] = token, column
                self.matrix.copy_rows(column, self._source, [token])
            self._columns.move_to_end(token)

    def guesses(self, logits: Logits, draws: Sequence[Draw], count: int) -> list[list[Guess]]:
        """Noise and penalties go by the target's ids. Without them, the rows need no spreading."""
        if any(it.filters.temperature or it.adjustments for it in draws):
            return self.in_target_ids(logits).guesses(draws, count)
        id_of, size = self.ids.item, self._target_size
        return [
            [(id_of(column), chance) for column, chance in row if id_of(column) < size]
            for row in logits.guesses(draws, count)
        ]

    def in_target_ids(self, logits: Logits) -> Logits:
        return logits.spread(self.ids, self._target_size)
