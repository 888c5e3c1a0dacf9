"""The contract, on an NVIDIA GPU."""

from collections.abc import Callable

import torch

from forerun.backends.contract import Ops, Tensor
from forerun.backends.cuda.gpu import Gpu, open_gpu
from forerun.backends.cuda.packing import CudaBatch, Packed, pack
from forerun.backends.cuda.passes import BOUNDS, CudaPass
from forerun.backends.cuda.tilings import Tilings
from forerun.backends.torch.matrix import OWN_TYPES
from forerun.backends.torch.memory import DeviceMemory
from forerun.batch import SlotTable

_TABLE_WORDS = 1 << 20  # to start with: 64 slots of half a million tokens


class CudaBackend(DeviceMemory):
    def __init__(self, device: str | Gpu) -> None:
        self.gpu = gpu = open_gpu(device) if isinstance(device, str) else device
        lacks_bf16 = gpu.compute_dtype != torch.bfloat16
        super().__init__(
            gpu.device, {**OWN_TYPES, "bf16": torch.float32} if lacks_bf16 else OWN_TYPES
        )
        self.isa = gpu.name
        self.tilings = Tilings(gpu)
        self._packed = Packed.with_room(_TABLE_WORDS, BOUNDS[-1], gpu.device)
        self._sliding = Packed.with_room(_TABLE_WORDS, BOUNDS[-1], gpu.device)

    def preprocess(self, table: SlotTable) -> CudaBatch:
        with self.gpu.current():
            self._packed = pack(table, self._packed)
            if table.sliding:
                self._sliding = pack(table.sliding, self._sliding)
        tokens, outputs = int(table.fed.sum()), int(table.outputs.sum())
        return CudaBatch(self._packed, self._sliding, tokens, outputs)

    def record(self, forward: Callable[[Ops], Tensor]) -> CudaPass:
        tape = self._tape(forward)
        recorded = CudaPass(self.gpu, self.tilings, tape)
        if self.gpu.is_real and any(step.name == "embed" for step in tape.steps):  # a whole model
            recorded.warm_up(self.preprocess(SlotTable.of([])))
        return recorded
