"""The contract, on an NVIDIA GPU."""

import weakref
from collections.abc import Callable, Sequence

import torch
import triton

from forerun.backends.contract import Matrix, Ops, PassLimits, RecurrentShape, Tensor
from forerun.backends.cuda import recurrent, tuning
from forerun.backends.cuda.first_run import check_once
from forerun.backends.cuda.gpu import Gpu, open_gpu
from forerun.backends.cuda.packing import CudaBatch, Packed, pack, table_words
from forerun.backends.cuda.passes import CudaPass, Size, bound_of, sizes_up_to
from forerun.backends.cuda.questions import Asker
from forerun.backends.cuda.weights import CudaMatrix, HopperMatrix
from forerun.backends.torch.matrix import OWN_TYPES, DeviceMatrix
from forerun.backends.torch.memory import DeviceMemory
from forerun.backends.torch.storage import upload_into
from forerun.batch import MAX_DRAFT_ROWS, SlotTable

_FIRST_WORDS, _FIRST_TOKENS = 1 << 16, 512  # until limits are given, tables grow from this size
_LIVE_COPIES = 4  # of a row of any one width, in a pass
_USUAL_BYTES = 768 << 20  # for passes, of the working room that any device keeps
_MAX_CHOSEN = 10  # experts for a row, in any published model


class CudaBackend(DeviceMemory):
    feeds_draws = True

    def __init__(self, device: str | Gpu) -> None:
        self.gpu = gpu = open_gpu(device) if isinstance(device, str) else device
        lacks_bf16 = gpu.compute_dtype != torch.bfloat16
        super().__init__(
            gpu.device, {**OWN_TYPES, "bf16": torch.float32} if lacks_bf16 else OWN_TYPES
        )
        self.isa = gpu.name
        self._matrix_type = HopperMatrix if gpu.is_hopper else CudaMatrix
        self._passes: weakref.WeakKeyDictionary[CudaPass, None] = weakref.WeakKeyDictionary()
        self._reserved = 0
        with gpu.current():
            self.tuner, self._asker = tuning.Tuner(gpu), Asker(gpu)
            self._packed = Packed.with_room(_FIRST_WORDS, _FIRST_TOKENS, gpu.device)
            self._sliding: list[Packed] = []
            self._steps = torch.zeros(_FIRST_WORDS, dtype=torch.int32, device=gpu.device)
        if gpu.timer:
            check_once(self, gpu)
        self.tuner.allow(tuning.SECONDS)

    @property
    def arithmetic(self) -> str:
        return f"{super().arithmetic}, triton {triton.__version__}"

    def free_memory(self) -> int:
        return max(0, super().free_memory() - max(0, self._reserved - _USUAL_BYTES))

    def reserve(self, matrices: Sequence[Matrix], output: Matrix, limits: PassLimits) -> None:
        """An estimate, since a pass cannot be planned before its cache is sized."""
        assert isinstance(output, DeviceMatrix)
        widths = {(1, output.inputs)}
        for it in matrices:
            assert isinstance(it, DeviceMatrix)
            if (it.outputs, it.inputs) != (output.outputs, output.inputs):
                widths |= {(min(it.count, _MAX_CHOSEN), size) for size in (it.inputs, it.outputs)}
        tokens, outputs = _largest(limits)
        row = _LIVE_COPIES * sum(count * width for count, width in widths)
        self._reserved += 4 * (tokens * row + 2 * outputs * output.outputs)

    def warm_up(self, limits: PassLimits, on_progress: Callable[[int, int], None]) -> None:
        largest, device = _largest(limits), self.gpu.device
        words = table_words(min(limits.slots, limits.tokens), limits.tokens, limits.context)
        with self.gpu.current():
            self._packed, *self._sliding = (
                Packed.with_room(words, largest.tokens, device)
                for _ in range(1 + len(self._sliding))
            )
            # A row of a draft may replay all its ancestors, in steps of four words.
            self._steps = self._steps.new_zeros(4 * (MAX_DRAFT_ROWS + 1) * largest.tokens)
        empty = self.preprocess(SlotTable.of([]))
        work = [(it, size) for size in sizes_up_to(largest) for it in self._passes]
        for done, (recorded, size) in enumerate(work):
            on_progress(done, len(work))
            recorded.warm_up(size, largest, empty)
        on_progress(len(work), len(work))
        self._reserved = 0

    def recurrent_cache(
        self, shape: RecurrentShape, layers: int, states: int, log_rows: int
    ) -> recurrent.CudaRecurrentCache:
        with self.gpu.current():
            return recurrent.CudaRecurrentCache(self.gpu, shape, layers, states, log_rows)

    def preprocess(self, table: SlotTable) -> CudaBatch:
        with self.gpu.current():
            self._packed = pack(table, self._packed, self._asker.drawn)
            self._make_room_for(len(table.sliding))
            for index, own in enumerate(table.sliding):
                self._sliding[index] = pack(own, self._sliding[index], self._asker.drawn)
            if table.recurrence:
                words = recurrent.flatten(table.recurrence)
                if len(words) > len(self._steps):
                    self._steps = self._steps.new_empty(2 * len(words))
                upload_into(self._steps, words)
        tokens, outputs = int(table.fed.sum()), int(table.outputs.sum())
        return CudaBatch(self._packed, tuple(self._sliding), self._steps, tokens, outputs)

    def record(self, forward: Callable[[Ops], Tensor]) -> CudaPass:
        tape = self._tape(forward)
        windows = [step.arguments[4] for step in tape.steps if step.name == "layer_attention"]
        self._make_room_for(max((it + 1 for it in windows if it is not None), default=0))
        recorded = CudaPass(self.gpu, self.tuner, self._asker, tape)
        self._passes[recorded] = None
        return recorded

    def _make_room_for(self, windows: int) -> None:
        while len(self._sliding) < windows:
            self._sliding.append(Packed.with_room(_FIRST_WORDS, _FIRST_TOKENS, self.gpu.device))


def _largest(limits: PassLimits) -> Size:
    return Size(bound_of(limits.tokens), bound_of(limits.outputs))
