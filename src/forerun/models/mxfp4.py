"""MXFP4 as transformers stores it: 32 four-bit floats, a pair to a byte, share a power of two."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from forerun.backends.contract import MXFP4_LEVELS
from forerun.models.checkpoint import Checkpoint
from forerun.models.tensors import StoredTensor

_BLOCK = 32


@dataclass(frozen=True, slots=True)
class Mxfp4Tensor:
    shape: tuple[int, ...]
    codes: StoredTensor
    exponents: StoredTensor
    dtype = "mxfp4"

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, name: str, count: int, index: int, shape: tuple[int, int]
    ) -> Self:
        """One of the `count` matrices that lie in two tensors."""
        checkpoint.require(shape[1] % _BLOCK == 0, f"{name} is not in whole blocks of {_BLOCK}")
        blocks = shape[0], shape[1] // _BLOCK
        codes = checkpoint.one_of(
            f"{name}_blocks", count, index, (*blocks, _BLOCK // 2), of_bytes=True
        )
        return cls(
            shape, codes, checkpoint.one_of(f"{name}_scales", count, index, blocks, of_bytes=True)
        )

    def read(self, start: int, stop: int) -> np.ndarray:
        """As GGUF has it: the exponent, and bytes that pair the two halves of a block."""
        halves = self.codes.read(start, stop).view("<u8")
        first, second = halves[..., :1], halves[..., 1:]
        low = np.uint64(0x0F0F0F0F0F0F0F0F)
        blocks = np.empty((*halves.shape[:2], 1 + _BLOCK // 2), np.uint8)
        blocks[..., 0] = self.exponents.read(start, stop)
        blocks[..., 1::2] = (first & low | (second & low) << 4).view(np.uint8)
        blocks[..., 2::2] = (first >> 4 & low | second & ~low).view(np.uint8)
        return blocks.reshape(len(blocks), -1)

    def floats(self, start: int, stop: int) -> np.ndarray:
        pairs, exponents = self.codes.read(start, stop), self.exponents.read(start, stop)
        levels = np.array(MXFP4_LEVELS, np.float32)[np.stack([pairs & 15, pairs >> 4], -1)]
        weights: np.ndarray = np.ldexp(levels, exponents.astype(np.int32)[..., None, None] - 128)
        return weights.reshape(len(weights), -1)
