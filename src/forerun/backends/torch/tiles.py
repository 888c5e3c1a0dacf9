"""Sums over rows, always in one shape.

A library picks its kernel, and with it the order of a sum, by the shapes that it is given. So every
product and reduction here is given `TILE_ROWS` rows, padded with zeros, whatever the batch.
"""

from collections.abc import Callable
from functools import partial

import torch

from forerun.backends.contract import Glu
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
    x: torch.Tensor,
    matrix: DeviceMatrix,
    compute_dtype: torch.dtype,
    expert: int = 0,
    glu: Glu | None = None,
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
    return combine(y[:, ::2], y[:, 1::2], glu) if matrix.gated else y


def combine(gate: torch.Tensor, up: torch.Tensor, glu: Glu | None) -> torch.Tensor:
    """Written out, since PyTorch's own take a tensor's end through other code than the rest."""
    if glu is None:
        return gate / (1 + (-gate).exp()) * up
    if glu.kind == "gelu":
        return gate / (1 + (-1.59576912 * (gate + 0.044715 * gate * gate * gate)).exp()) * up
    gate = gate.clamp(max=glu.limit)
    return gate / (1 + (-glu.alpha * gate).exp()) * (up.clamp(-glu.limit, glu.limit) + 1)
