"""The stored tensors that only GGUF has."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from forerun.backends.cpu.backend import expand_q6_k
from forerun.models.checkpoint import StoredTensor


@dataclass(frozen=True, slots=True)
class BlockTensor:
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType
    path: Path
    offset: int  # of its first byte in the file

    @property
    def dtype(self) -> str:
        return self.type.name.lower()

    def read(self, start: int, stop: int) -> np.ndarray:
        """Each slab has a mapping of its own, so the file is never resident as a whole."""
        rows = range(self.shape[0])[start:stop]
        _, row_bytes = gguf.quant_shape_to_byte_shape(self.shape, self.type)
        first = self.offset + rows.start * row_bytes
        return np.asarray(np.memmap(str(self.path), np.uint8, "r", first, (len(rows), row_bytes)))

    def floats(self, start: int, stop: int) -> np.ndarray:
        if self.type == gguf.GGMLQuantizationType.Q6_K:  # common, and slow in the gguf package
            return expand_q6_k(self.read(start, stop), self.shape[-1])
        with np.errstate(invalid="ignore", over="ignore"):  # the matrix refuses what is not finite
            return gguf.dequantize(self.read(start, stop), self.type)


@dataclass(frozen=True, slots=True)
class Deinterleaved:
    """Llama's queries or keys. GGUF interleaves the two halves of each head, which RoPE pairs."""

    stored: StoredTensor
    head_dim: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> str:
        return self.stored.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._gather(self.stored.read, start, stop)

    def floats(self, start: int, stop: int) -> np.ndarray:
        return self._gather(self.stored.floats, start, stop)

    def _gather(self, read: Callable[[int, int], np.ndarray], start: int, stop: int) -> np.ndarray:
        heads, within = np.divmod(np.arange(start, min(stop, self.shape[0])), self.head_dim)
        half, pair = np.divmod(within, self.head_dim // 2)
        rows = heads * self.head_dim + 2 * pair + half
        first = int(rows.min())
        return np.asarray(read(first, int(rows.max()) + 1)[rows - first])
