"""What a model and a draft head have in common once they are loaded."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from forerun.backends.contract import Backend, Floats, Links, Logits, Matrix, Pass, PassLimits
from forerun.batch import Slot, SlotTable
from forerun.config import EngineConfig
from forerun.models.cache_manager import KVCacheManager

DRAFTING_ROWS = 512  # in one pass of a drafter, which bounds its logits
SCORED_ROWS = 128  # a row of logits is as wide as the vocabulary, so prompt logprobs come in slices
_ROWS_IN_A_CROWD = 3  # for each reply, beyond which drafts only compete for arithmetic


def pass_limits(config: EngineConfig, max_len: int) -> PassLimits:
    """For a model and its drafter together."""
    tokens, slots = max(config.max_num_batched_tokens, DRAFTING_ROWS), config.max_num_seqs
    outputs = max(slots * _ROWS_IN_A_CROWD + SCORED_ROWS, DRAFTING_ROWS)
    return PassLimits(tokens, min(tokens, outputs), slots, max_len)


class PassRunner(ABC):
    forward: Pass

    def __init__(self, backend: Backend, kv: KVCacheManager) -> None:
        self.backend = backend
        self.kv = kv
        self.passes = 0  # that were begun. Each overwrites the last one's logits
        self._seconds = 0.0
        self.in_pass = False  # while it is, an exception leaves every sequence as it was

    @property
    def seconds(self) -> float:
        """Spent in passes."""
        return getattr(self.forward, "seconds", self._seconds)

    @property
    def feeds_draws(self) -> bool:
        return getattr(self.backend, "feeds_draws", False)

    @abstractmethod
    def set_lm_head(self, output: Matrix) -> None:
        """From now on, the logits' columns are the rows of `output`."""

    @abstractmethod
    def run(self, slots: Sequence[Slot]) -> Logits: ...

    def _run(
        self, slots: Sequence[Slot], links: Links | None, rows: Floats | None = None
    ) -> Logits:
        self.passes += 1
        batch = self.backend.preprocess(self._table(slots))
        start = time.perf_counter()
        try:
            self.in_pass = True
            return self.forward(batch, rows, links)
        finally:
            self.in_pass = False
            self._seconds += time.perf_counter() - start

    def _table(self, slots: Sequence[Slot]) -> SlotTable:
        return self.kv.slot_table(slots)
