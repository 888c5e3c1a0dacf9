"""Scales that are stored as the weights are, with one for each block of them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Floats
from forerun.models.quantized.parts import Part, Parts
from forerun.models.quantized.schemes import Block, Scheme

SCALE_TYPES = "F32", "F16", "BF16", "F8_E8M0", "U8"


@dataclass(frozen=True, slots=True)
class BlockScales:
    """The last blocks of the rows and of the inputs may be cut short."""

    part: Part  # [blocks of rows, blocks of inputs]
    block: Block

    @classmethod
    def of(cls, parts: Parts, suffix: str, scheme: Scheme) -> Self:
        part, (rows, inputs) = parts.need(suffix, *SCALE_TYPES), parts.shape
        # Writers add and drop axes of one.
        stored = [size for size in part.shape if size != 1]
        for height, width in [(rows, inputs), (1, inputs), *scheme.blocks]:
            block = min(height, rows), min(width, inputs)
            grid = math.ceil(rows / block[0]), math.ceil(inputs / block[1])
            is_other_way = len(part.shape) == 2 and part.shape != grid
            if stored == [size for size in grid if size != 1] and not is_other_way:
                return cls(replace(part, shape=grid), block)
        raise parts.misshapen(suffix, part)

    def read(self, start: int, stop: int) -> Floats:
        return self.by_row(self.part.mapped(), start, stop).astype(np.float32)

    def by_row(self, grid: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
        return grid.take(np.arange(start, stop) // self.block[0], 0)


def apply(operation: np.ufunc, weights: Floats, values: NDArray[Any], span: int) -> None:
    """In place, with a value for each `span` of a row."""
    whole = weights.shape[1] // span
    body = weights[:, : whole * span].reshape(len(weights), whole, span)
    rest = weights[:, whole * span :]
    with np.errstate(invalid="ignore", over="ignore"):  # a matrix refuses what is not finite
        operation(body, values[:, :whole, None], out=body)
        operation(rest, values[:, -1:], out=rest)
