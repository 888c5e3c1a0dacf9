"""What a model and a draft head have in common once they are loaded."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from forerun.backends.contract import Backend, Floats, Links, Logits, Matrix, Pass
from forerun.batch import Slot, SlotTable
from forerun.models.cache_manager import KVCacheManager


class PassRunner(ABC):
    forward: Pass

    def __init__(self, backend: Backend, kv: KVCacheManager) -> None:
        self.backend = backend
        self.kv = kv
        self.seconds = 0.0  # spent in passes
        self.in_pass = False  # while it is, an exception leaves every sequence as it was

    @abstractmethod
    def set_lm_head(self, output: Matrix) -> None:
        """From now on, the logits' columns are the rows of `output`."""

    @abstractmethod
    def run(self, slots: Sequence[Slot]) -> Logits: ...

    def _run(
        self, slots: Sequence[Slot], links: Links | None, rows: Floats | None = None
    ) -> Logits:
        batch = self.backend.preprocess(self._table(slots))
        start = time.perf_counter()
        try:
            self.in_pass = True
            return self.forward(batch, rows, links)
        finally:
            self.in_pass = False
            self.seconds += time.perf_counter() - start

    def _table(self, slots: Sequence[Slot]) -> SlotTable:
        return self.kv.slot_table(slots)
