"""A model that keeps its hidden states while the engine generates."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Links, Logits, Matrix, Ops, Tensor
from forerun.batch import Slot, SlotTable
from forerun.models.runner import Runner
from forerun.pages import PageTable, pages_for

MAX_ROWS = 512  # in one pass
MAX_TOKENS = 640  # in one recorded sequence


class RecordingRunner(Runner):
    """It records the requests whose `cache_salt` is a key of `states`, a row for each position.
    A row is the last state, normed but without the gains, which suits float16."""

    states: dict[str | None, NDArray[np.float16]]

    def score_with(self, output: Matrix) -> None:
        self.states = {}
        self.kv.state_groups.append(self)
        self.width = self.model.hidden
        table, ones = (
            self.backend.states(MAX_ROWS, self.width),
            np.ones((1, self.width), np.float32),
        )

        def forward(ops: Ops) -> Tensor:
            states = self.model.forward(ops, self.cache, every_row=True)
            ops.remember(ops.norm_heads(states[-2], ones, self.model.epsilon), table)
            return ops.linear(ops.output_rows(states[-1]), output)

        self.forward = self.backend.record(forward)
        self._read = self.backend.record(lambda ops: ops.recall(table))

    def run(self, slots: Sequence[Slot]) -> Logits:
        rows = np.arange(sum(len(slot.tokens) for slot in slots), dtype=np.int32)
        logits = self._run(slots, Links(rows, rows))
        every_row = Slot([0] * len(rows), 0, range(pages_for(len(rows))), 0)
        batch = self.backend.preprocess(SlotTable.of([every_row]))
        self._latest = self._read(batch, links=Links(rows, rows)).numpy()
        return logits

    def commit(self, table: PageTable, first_state: int, rows: Sequence[int]) -> None:
        if (own := self.states.get(table.salt)) is not None:
            own[table.cached :][: len(rows)] = self._latest[first_state:][list(rows)]

    def fork(self, source: PageTable, table: PageTable) -> None:
        """Recorded requests have one choice."""
