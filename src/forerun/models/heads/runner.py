"""A loaded draft head. It lives in its target's pages."""

from collections.abc import Sequence

import numpy as np

from forerun.backends.contract import Backend, Floats, Links, Logits, Matrix, Ops, Tensor
from forerun.batch import Slot, SlotTable
from forerun.models.cache_manager import KVCacheManager
from forerun.models.heads.head import StateHead
from forerun.models.passes import PassRunner
from forerun.pages import PAGE_TOKENS, PageTable

MAX_HEAD_ROWS = 64  # of one reply's tree


class HeadRunner(PassRunner):
    """The table of states has a row for each page, which holds the target's state for the page's
    newest token, and then rows for the passes of one step.

    That is all that a head needs beyond its cache, so it has no catching up to do after a prefix
    hit, a preemption or a pause.
    """

    def __init__(
        self, head: StateHead, backend: Backend, kv: KVCacheManager, step_rows: int
    ) -> None:
        super().__init__(backend, kv)
        self.head = head
        head.use_cache(kv)
        self._page_rows = kv.pool.count
        self._states = kv.new_states(step_rows, head.target.hidden)
        kv.state_groups.append(self)

    def write_from_target(self, ops: Ops, target_states: Sequence[Tensor]) -> None:
        """The head's part of a target pass."""
        ops.remember(self.head.state(ops, target_states), self._states)
        self.head.store(ops, self._states)

    def set_lm_head(self, output: Matrix) -> None:
        def forward(ops: Ops) -> Tensor:
            state, final = self.head.forward(ops, ops.recall(self._states))
            ops.remember(state, self._states)
            return ops.linear(ops.output_rows(final), output)

        self.forward = self.backend.record(forward)

    def run(self, slots: Sequence[Slot], hints: Floats | None = None) -> Logits:
        return self._run(slots, self.links(slots), hints)

    def _table(self, slots: Sequence[Slot]) -> SlotTable:
        return self.head.slot_table(slots)

    def links(self, slots: Sequence[Slot]) -> Links:
        recalled: list[int] = []
        remembered: list[int] = []
        for slot in slots:
            first, count = self._page_rows + slot.first_state, len(slot.tokens)
            parents = slot.parents or range(-1, count - 1)
            before = slot.pages[(slot.cached - 1) // PAGE_TOKENS] if slot.cached else -1
            recalled += [before if at < 0 else first + at for at in parents[slot.held :]]
            remembered += range(first + slot.held, first + count)
        return Links(np.array(recalled, np.int32), np.array(remembered, np.int32))

    def commit(self, table: PageTable, first_state: int, rows: Sequence[int]) -> None:
        newest = {
            table.pages[place // PAGE_TOKENS]: self._page_rows + first_state + row
            for place, row in enumerate(rows, table.cached)
        }
        self._states.copy(list(newest.values()), list(newest))

    def fork(self, source: PageTable, table: PageTable) -> None:
        last = (source.cached - 1) // PAGE_TOKENS
        self._states.copy([source.pages[last]], [table.pages[last]])
