"""How many experts a pass reads, by its rows."""

import numpy as np
from numpy.typing import NDArray

_LEARNING_RATE = 0.1
_LONG_PASS = 2.3  # picks for each expert, at which random routing reads 90% of them


class ActiveExperts:
    """Each further row brings in a share of the experts that are still unread.

    It starts from random routing. But neighbouring tokens choose alike, which short passes show,
    and a text leaves some experts unused, which long passes show. The two are learned apart, so
    that a prompt does not make drafts look cheap.
    """

    def __init__(self, count: int, chosen: int, share_of_pass: float) -> None:
        self.share_of_pass = share_of_pass  # of one expert in every layer, in a one-row pass
        self._count, self._chosen = count, chosen
        self._slope = chosen * (1 - chosen / count)  # new experts for each of the first rows
        self._ceiling = float(max(count - chosen, 1))

    def extra(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """The experts that a layer is expected to read beyond those of one row."""
        return -self._ceiling * np.expm1(-self._slope / self._ceiling * np.maximum(rows - 1, 0))

    def observe(self, rows: int, read: float) -> float:
        """Takes a pass's true count, and returns it as `extra` would."""
        extra = max(read - self._chosen, 0.0)
        change = _LEARNING_RATE * (extra - float(self.extra(np.array(float(rows)))))
        if (rows - 1) * self._chosen > _LONG_PASS * self._count:
            self._ceiling = max(min(self._ceiling + change, self._count - self._chosen), 1.0)
        elif rows > 1:
            self._slope = max(self._slope + change / (rows - 1), 0.0)
        return extra
