"""The tiles that a product may use for a batch of a given size."""

import torch
import triton

from forerun.backends.cuda.gpu import Gpu
from forerun.backends.cuda.matmul import Tiling, can_spread, splits_of
from forerun.backends.torch.matrix import DeviceMatrix

MIN_ROWS = 16  # of a tensor core's tile, so a draft of this size rides with one row for free
EXPERT_ROWS = 32  # an expert gets few even in a prefill
_CANDIDATES = 4
_MAX_STAGES = 4

# Rows, outputs, inputs and warps. Hopper's instruction needs 64 outputs for each four warps, and a
# tile's scales are fetched ahead only if each thread has four bytes of them.
_SHAPES = {
    "f32": [(32, 64, 32, 4), (16, 64, 32, 4), (16, 16, 64, 4)],
    "16 bits": [
        *((256, 128, 64, 8), (128, 128, 64, 8), (128, 64, 64, 4), (64, 128, 64, 8)),
        *((rows, 64, inputs, 4) for rows in (64, 32, 16) for inputs in (128, 64, 256)),
    ],
    "quantized": [
        *((256, 128, 128, 8), (128, 128, 128, 8), (128, 64, 128, 4), (64, 128, 128, 8)),
        (64, 64, 128, 4),
        *((rows, 64, inputs, 4) for rows in (32, 16) for inputs in (256, 128)),
        *((32, 128, 128, 8), (16, 128, 128, 8)),
    ],
}


def reference(gpu: Gpu, matrix: DeviceMatrix, of_experts: bool) -> Tiling:
    """Its bits are the ones that every other tiling must give."""
    rows = EXPERT_ROWS if of_experts else MIN_ROWS
    return _staged(gpu, matrix, rows, 64, 128 if matrix.bits else 32 if _is_f32(matrix) else 64, 4)


def candidates(gpu: Gpu, matrix: DeviceMatrix, bound: int, of_experts: bool) -> list[Tiling]:
    """The largest tiles that still give nearly every multiprocessor a program come first."""
    kind = "quantized" if matrix.bits else "f32" if _is_f32(matrix) else "16 bits"
    found = []
    for shape in _SHAPES[kind]:
        tiling = _staged(gpu, matrix, *shape)
        is_sparse = _programs(matrix, bound, tiling) < 2 * gpu.processors
        tiling = tiling._replace(spread=is_sparse and not of_experts and can_spread(matrix, bound))
        fits = tiling.rows == EXPERT_ROWS if of_experts else tiling.rows <= bound
        if fits and tiling.stages > 2 - gpu.is_hopper and _fits_registers(gpu, matrix, tiling):
            found.append(tiling)

    def shortfall(tiling: Tiling) -> float:
        return max(0.9 * gpu.processors - _programs(matrix, bound, tiling), 0)

    return sorted(found, key=shortfall)[:_CANDIDATES]


def _is_f32(matrix: DeviceMatrix) -> bool:
    """No tensor core keeps all of its bits."""
    return matrix.float_type == torch.float32


def _programs(matrix: DeviceMatrix, bound: int, tiling: Tiling) -> int:
    tiles = triton.cdiv(bound, tiling.rows) * triton.cdiv(matrix.rows, tiling.outputs)
    return int(tiles) * (splits_of(matrix) if tiling.spread else matrix.count)


def _fits_registers(gpu: Gpu, matrix: DeviceMatrix, tiling: Tiling) -> bool:
    """A program that takes several splits holds two sets of sums."""
    sets = 1 if tiling.spread or splits_of(matrix) == 1 else 2
    sums = sets * tiling.rows * tiling.outputs // (32 * tiling.warps)
    if not matrix.bits:
        return sums <= 128
    return sums <= (128 if gpu.is_hopper and tiling.warps == 8 else 64)


def _staged(
    gpu: Gpu, matrix: DeviceMatrix, rows: int, outputs: int, inputs: int, warps: int
) -> Tiling:
    weight_bytes = matrix.bytes / (matrix.count * matrix.rows * matrix.inputs)
    stage_bytes = inputs * (rows * (4 if _is_f32(matrix) else 2) + outputs * min(weight_bytes, 4))
    stages = int(gpu.shared_bytes // stage_bytes) + (not gpu.is_hopper)  # one is in registers
    return Tiling(rows, outputs, inputs, warps, min(stages, _MAX_STAGES))
