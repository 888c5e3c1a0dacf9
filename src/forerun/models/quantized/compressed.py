"""The integer weights of compressed-tensors: packed along the inputs, or one in each byte."""

import numpy as np

from forerun.backends.contract import Bytes, Floats
from forerun.models.quantized.integers import IntegerTensor
from forerun.models.quantized.packing import unpack, words_for
from forerun.models.quantized.parts import Part, Parts
from forerun.models.quantized.scales import BlockScales
from forerun.models.quantized.schemes import Scheme

_POINTS = "weight_zero_point"


class CompressedTensor(IntegerTensor):
    """A packed value counts from the lowest level, and a byte is signed."""

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        rows, inputs = parts.shape
        if packed := parts.find("weight_packed", "I32"):
            fitting = [it for it in scheme.bits if packed.shape == (rows, words_for(inputs, it))]
            if not fitting:
                raise parts.misshapen("weight_packed", packed)
            self._stored, bits = packed, fitting[0]
        else:
            self._stored, bits = parts.need("weight", "I8", shape=parts.shape), 8
        self._scales = BlockScales.of(parts, "weight_scale", scheme)
        self._points = self._find_points(parts, scheme, bits)
        super().__init__(parts, bits, self._scales.block[1], not self._points, "weight_g_idx")

    def codes(self, start: int, stop: int) -> Bytes:
        stored = self._stored.mapped()[start:stop]
        if self._stored.dtype == "I8":
            return stored.view(np.uint8) ^ np.uint8(128)
        return unpack(stored, self.bits, self.shape[1])

    def scales(self, start: int, stop: int) -> Floats:
        return self._scales.read(start, stop)

    def zero_points(self, start: int, stop: int) -> Bytes:
        assert self._points
        stored, grid = self._points.whole(), self._scales.part.shape
        if self._points.dtype == "I32":  # packed along the rows
            points = unpack(stored.T, self.bits, grid[0]).T
        else:
            points = stored.reshape(grid).view(np.uint8) + np.uint8(1 << self.bits - 1)
        return self._scales.by_row(points, start, stop)

    def _find_points(self, parts: Parts, scheme: Scheme, bits: int) -> Part | None:
        if not scheme.may_have_zero_points or (scheme.may_be_symmetric and not parts.find(_POINTS)):
            return None
        points, (rows, groups) = parts.need(_POINTS, "I32", "I8"), self._scales.part.shape
        if points.dtype == "I32":
            fits = points.shape == (words_for(rows, bits), groups)
        else:
            fits = points.shape == (rows, groups) or (groups == 1 and points.shape == (rows,))
        if not fits:
            raise parts.misshapen(_POINTS, points)
        return points
