"""Eight-bit floats, with a scale for the tensor, for each row or for each block."""

import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from forerun.backends.contract import Floats
from forerun.models.quantized.parts import Part, Parts
from forerun.models.quantized.scales import SCALE_TYPES, BlockScales, apply
from forerun.models.quantized.schemes import Scheme

FP8_TYPES = "F8_E4M3", "F8_E5M2"
_CHUNK_WEIGHTS = 1 << 16  # NumPy widens indices to eight bytes, and these stay in the cache


@dataclass(frozen=True, slots=True)
class Fp8Tensor:
    shape: tuple[int, ...]
    codes: Part
    scales: BlockScales
    dtype = "fp8"

    @classmethod
    def of(cls, parts: Parts, weight: str, scheme: Scheme) -> Self:
        """Both names are of a factor: DeepSeek's is the inverse of the one that quantized."""
        inverse = f"{weight}_scale_inv"
        name = inverse if parts.find(inverse, *SCALE_TYPES) else f"{weight}_scale"
        scales = BlockScales.of(parts, name, scheme)
        return cls(parts.shape, parts.need(weight, *FP8_TYPES, shape=parts.shape), scales)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.codes.mapped()[start:stop]

    def floats(self, start: int, stop: int) -> Floats:
        stored = self.read(start, stop)
        codes, table = stored.view(np.uint8), _table(stored.dtype)
        scales = self.scales.read(start, start + len(codes))
        weights, step = np.empty(codes.shape, np.float32), _CHUNK_WEIGHTS // self.shape[1] + 1
        for first in range(0, len(codes), step):
            rows = slice(first, first + step)
            table.take(codes[rows], out=weights[rows], mode="wrap")  # which needs no buffer
            apply(np.multiply, weights[rows], scales[rows], self.scales.block[1])
        return weights


@functools.cache
def _table(dtype: np.dtype[Any]) -> Floats:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
