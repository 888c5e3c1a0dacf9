"""Stored tensors, read a slab of rows at a time, and views of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Format
from forerun.backends.levels import Levels

FLOAT_TYPES = ("f32", "f16", "bf16")
NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "u8": np.dtype(np.uint8),
}


class StoredTensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str:
        """f32, f16, bf16, or a quantized type's name in lower case."""

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` as stored: floats, or the bytes of a GGUF type's blocks."""

    def floats(self, start: int, stop: int) -> np.ndarray:
        """The same rows in float32."""


class LevelledTensor(StoredTensor, Protocol):
    """A quantized matrix that a layout can hold as it is. This is all that a reader must give."""

    @property
    def layout(self) -> Format: ...

    @property
    def order(self) -> NDArray[np.int32] | None:
        """The input that each column of the levels belongs to, if they are out of order."""

    def levels(self, start: int, stop: int) -> Levels: ...


def layout_of(tensor: StoredTensor) -> Format | None:
    return getattr(tensor, "layout", None)


def order_of(tensor: StoredTensor) -> NDArray[np.int32] | None:
    return getattr(tensor, "order", None)


@dataclass(frozen=True, slots=True)
class FloatTensor:
    shape: tuple[int, ...]
    dtype: str
    path: Path
    offset: int  # of its first byte in the file

    def floats(self, start: int, stop: int) -> np.ndarray:
        return self.read(start, stop).astype(np.float32, copy=False)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, clipped like a slice. Read-only, contiguous and aligned.

        Each slab has a mapping of its own, which ends with the array. The safetensors library
        either keeps the whole file resident (mmap) or reads a whole tensor for each slice (pread).
        """
        rows = range(self.shape[0])[start:stop]
        shape = (len(rows), *self.shape[1:])
        dtype = NUMPY_TYPES[self.dtype]
        if not rows:
            return np.empty(shape, dtype)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        first = self.offset + rows.start * row_bytes
        # Given a Path, numpy would resolve its links for every slab.
        slab = np.asarray(np.memmap(str(self.path), dtype, "r", first, shape))
        return slab if first % dtype.itemsize == 0 else slab.copy()  # older files are not padded


@dataclass(frozen=True, slots=True)
class SelectedRows:
    """Some rows of a stored tensor, in any order."""

    stored: StoredTensor
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.stored.shape[1:]

    @property
    def dtype(self) -> str:
        return self.stored.dtype

    @property
    def layout(self) -> Format | None:
        return layout_of(self.stored)

    @property
    def order(self) -> NDArray[np.int32] | None:
        return order_of(self.stored)

    def levels(self, start: int, stop: int) -> Levels:
        rows = self.rows[start:stop]
        first = int(rows.min())
        levels = cast(LevelledTensor, self.stored).levels(first, int(rows.max()) + 1)
        return levels.rows(rows - first)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._gather(self.stored.read, self.rows[start:stop])

    def floats(self, start: int, stop: int) -> np.ndarray:
        return self._gather(self.stored.floats, self.rows[start:stop])

    def _gather(self, read: Callable[[int, int], np.ndarray], rows: np.ndarray) -> np.ndarray:
        first = int(rows.min())
        return np.asarray(read(first, int(rows.max()) + 1)[rows - first])


@dataclass(frozen=True, slots=True)
class Transposed:
    """A small matrix of floats. A quantized one is widened, since its blocks run the other way."""

    stored: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    @property
    def dtype(self) -> str:
        return self.stored.dtype if self.stored.dtype in FLOAT_TYPES else "f32"

    def read(self, start: int, stop: int) -> np.ndarray:
        read = self.stored.read if self.dtype == self.stored.dtype else self.stored.floats
        return np.ascontiguousarray(read(0, self.stored.shape[0]).T[start:stop])

    def floats(self, start: int, stop: int) -> np.ndarray:
        return self.read(start, stop).astype(np.float32, copy=False)
