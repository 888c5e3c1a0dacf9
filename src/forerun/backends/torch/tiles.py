"""Sums over rows, always in one shape.

A library picks its kernel, and with it the order of a sum, by the shapes that it is given. So every
product and reduction here is given `TILE_ROWS` rows, padded with zeros, whatever the batch.
"""

from collections.abc import Callable
from functools import partial

import torch

from forerun.backends.torch.matrix import DeviceMatrix

TILE_ROWS = 16
_SLAB_WEIGHTS = 4 << 20  # that are widened to floats at a time


def padded(x: torch.Tensor) -> torch.Tensor:
    tile = x.new_zeros(TILE_ROWS, *x.shape[1:])
    tile[: len(x)] = x
    return tile


def by_tiles(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return torch.cat([function(padded(tile)) for tile in x.split(TILE_ROWS)])[: len(x)]


def normalize(x: torch.Tensor, weights: torch.Tensor, epsilon: float) -> torch.Tensor:
    """An RMS norm over the last axis."""
    squares = by_tiles(lambda tile: (tile * tile).sum(-1, keepdim=True), x)
    return x / (squares / x.shape[-1] + epsilon).sqrt() * weights


def multiply(
    x: torch.Tensor, matrix: DeviceMatrix, compute_dtype: torch.dtype, expert: int = 0
) -> torch.Tensor:
    """Quantized weights are multiplied in the type `compute_dtype`."""
    x, parts = x.to(matrix.float_type or compute_dtype), []
    first, stop = expert * matrix.rows, (expert + 1) * matrix.rows
    step = max(1, _SLAB_WEIGHTS // matrix.inputs) if matrix.bits else matrix.rows
    for start in range(first, stop, step):
        weights = matrix.floats(slice(start, min(start + step, stop))).to(x.dtype)
        parts.append(by_tiles(partial(torch.nn.functional.linear, weight=weights), x))
    y = torch.cat(parts, 1).float()
    if matrix.bias is not None:
        y += matrix.bias[first:stop]
    if not matrix.gated:
        return y
    # PyTorch's own silu takes the end of a tensor through other code than the rest.
    gate, up = y[:, ::2], y[:, 1::2]
    return gate / (1 + (-gate).exp()) * up
