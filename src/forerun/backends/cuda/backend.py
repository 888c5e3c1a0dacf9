"""The contract, on an NVIDIA GPU."""

from collections.abc import Callable

import torch
import triton

from forerun.backends.contract import Ops, RecurrentShape, Tensor
from forerun.backends.cuda import recurrent
from forerun.backends.cuda.gpu import Gpu, open_gpu
from forerun.backends.cuda.packing import CudaBatch, Packed, pack
from forerun.backends.cuda.passes import BOUNDS, CudaPass
from forerun.backends.cuda.tilings import Tilings
from forerun.backends.torch.matrix import OWN_TYPES
from forerun.backends.torch.memory import DeviceMemory
from forerun.backends.torch.storage import upload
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
        self._sliding: list[Packed] = []
        self._steps = torch.zeros(_TABLE_WORDS, dtype=torch.int32, device=gpu.device)

    @property
    def arithmetic(self) -> str:
        return f"{super().arithmetic}, triton {triton.__version__}"

    def recurrent_cache(
        self, shape: RecurrentShape, layers: int, states: int, log_rows: int
    ) -> recurrent.CudaRecurrentCache:
        with self.gpu.current():
            return recurrent.CudaRecurrentCache(self.gpu, shape, layers, states, log_rows)

    def preprocess(self, table: SlotTable) -> CudaBatch:
        with self.gpu.current():
            self._packed = pack(table, self._packed)
            self._make_room_for(len(table.sliding))
            for index, own in enumerate(table.sliding):
                self._sliding[index] = pack(own, self._sliding[index])
            if table.recurrence:
                words = upload(recurrent.flatten(table.recurrence), self.gpu.device)
                if len(words) > len(self._steps):
                    self._steps = words.new_empty(2 * len(words))
                self._steps[: len(words)] = words
        tokens, outputs = int(table.fed.sum()), int(table.outputs.sum())
        return CudaBatch(self._packed, tuple(self._sliding), self._steps, tokens, outputs)

    def record(self, forward: Callable[[Ops], Tensor]) -> CudaPass:
        tape = self._tape(forward)
        windows = [step.arguments[4] for step in tape.steps if step.name == "layer_attention"]
        self._make_room_for(max((it + 1 for it in windows if it is not None), default=0))
        recorded = CudaPass(self.gpu, self.tilings, tape)
        if self.gpu.is_real and any(step.name == "embed" for step in tape.steps):  # a whole model
            self._steps[0] = 0  # no slots
            recorded.warm_up(self.preprocess(SlotTable.of([])))
        return recorded

    def _make_room_for(self, windows: int) -> None:
        while len(self._sliding) < windows:
            self._sliding.append(Packed.with_room(_TABLE_WORDS, BOUNDS[-1], self.gpu.device))
