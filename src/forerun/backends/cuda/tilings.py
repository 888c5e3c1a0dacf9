"""Which tiles a product uses for a batch of a given size."""

from collections.abc import Hashable

import torch
import triton

from forerun.backends.cuda.buffers import Rows, Value
from forerun.backends.cuda.gpu import Gpu
from forerun.backends.cuda.matmul import Tiling, product
from forerun.backends.torch.matrix import DeviceMatrix

MIN_ROWS = 16  # of a tensor core's tile, so a draft of this size rides with one row for free
_MAX_ROWS = 128
_EXPERT_ROWS = 32
_TILE_VALUES = 8192  # in one stage's tile of weights, and at most in its tile of inputs
_MAX_STAGES = 4


class Tilings:
    """Larger tiles may compile to other instructions, which need not round alike. So a tiling is
    used only once it has given the same bits as the smallest, on this GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._agrees: dict[Hashable, bool] = {}

    @property
    def refused(self) -> int:
        return list(self._agrees.values()).count(False)

    def of_experts(self, matrix: DeviceMatrix) -> Tiling:
        """An expert gets few rows even in a prefill, so one tiling serves."""
        return self._fitted(matrix, _EXPERT_ROWS, 64)

    def choose(
        self, x: Value, matrix: DeviceMatrix, adds: torch.dtype | None, out: Value
    ) -> Tiling:
        """`adds` is the type of the residual."""
        smallest, wanted = self.fastest(matrix, MIN_ROWS), self.fastest(matrix, x.rows.bound)
        shape = matrix.format, matrix.rows, matrix.inputs, matrix.gated, matrix.bias is None
        key = shape, x.data.dtype, adds, out.data.dtype, wanted
        if wanted != smallest and key not in self._agrees:
            given = self._noise(x.width, x.data.dtype)
            residual = self._noise(out.width, adds).data if adds else None
            results = [out.data.new_zeros(_MAX_ROWS, out.width) for _ in range(2)]
            for tiling, result in zip((smallest, wanted), results, strict=True):
                product(given, matrix, residual, result, self._gpu.compute_dtype, tiling)()
            self._agrees[key] = results[0].equal(results[1])
        return wanted if self._agrees.get(key) else smallest

    def fastest(self, matrix: DeviceMatrix, bound: int) -> Tiling:
        """The widest tiles that still give nearly every multiprocessor a program."""
        rows = min(bound, _EXPERT_ROWS if matrix.float_type == torch.float32 else _MAX_ROWS)
        for outputs in (128, 64) if rows > MIN_ROWS else (64,):
            programs = triton.cdiv(bound, rows) * triton.cdiv(matrix.rows, outputs)
            if programs >= 0.9 * self._gpu.processors:
                return self._fitted(matrix, rows, outputs)
        return self._fitted(matrix, rows, 32)

    def _fitted(self, matrix: DeviceMatrix, rows: int, outputs: int) -> Tiling:
        if matrix.float_type == torch.float32:  # no tensor core keeps all of its bits
            return Tiling(rows, outputs, 32, 4, 2)
        inputs = min(_TILE_VALUES // max(rows, outputs), triton.next_power_of_2(matrix.inputs))
        inputs = max(inputs, 32)
        stage_bytes = (4 * rows + 2 * outputs) * inputs  # the inputs may be in float32
        stages = max(2, min(_MAX_STAGES, self._gpu.shared_bytes // stage_bytes))
        return Tiling(rows, outputs, inputs, 8 if rows * outputs > _TILE_VALUES else 4, stages)

    def _noise(self, width: int, dtype: torch.dtype) -> Value:
        values = torch.randn(_MAX_ROWS, width, generator=torch.Generator().manual_seed(0))
        live = torch.tensor([_MAX_ROWS], dtype=torch.int32, device=self._gpu.device)
        return Value(values.to(self._gpu.device, dtype), Rows(_MAX_ROWS, _MAX_ROWS, live))
