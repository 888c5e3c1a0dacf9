"""A loaded block drafter. It lives in its target's pages."""

from collections.abc import Sequence
from typing import cast

from forerun.backends.contract import Backend, Logits, Matrix, Ops, OptionalOps, Tensor
from forerun.batch import Slot, SlotTable
from forerun.models.cache_manager import KVCacheManager
from forerun.models.heads.blocks.head import BlockHead
from forerun.models.passes import PassRunner


class BlockRunner(PassRunner):
    """A row of its result has the logits, and then any gates of its transitions."""

    def __init__(self, head: BlockHead, backend: Backend, kv: KVCacheManager) -> None:
        super().__init__(backend, kv)
        self.head = head
        head.use_cache(kv)

    def write_from_target(self, ops: Ops, target_states: Sequence[Tensor]) -> None:
        self.head.store(ops, target_states)

    def set_lm_head(self, output: Matrix) -> None:
        config, transitions = self.head.config, self.head.transitions

        def forward(ops: Ops) -> Tensor:
            logits = ops.linear(final := self.head.forward(ops), output)
            if config.logit_scale != 1:
                logits = cast(OptionalOps, ops).scale(logits, config.logit_scale)
            if config.logit_cap:
                logits = cast(OptionalOps, ops).soft_cap(logits, config.logit_cap)
            gates = transitions and transitions.gates
            return ops.join(logits, gates(ops, final)) if gates else logits

        self.forward = self.backend.record(forward)

    def run(self, slots: Sequence[Slot]) -> Logits:
        return self._run(slots, None)

    def _table(self, slots: Sequence[Slot]) -> SlotTable:
        return self.head.slot_table(slots)
