"""A stored tensor with an adapter's changes, computed a slab at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from forerun.models.tensors import FLOAT_TYPES, NUMPY_TYPES, StoredTensor

_DOUBLE_BITS = 53
_BLOCK_ROWS = 32  # so that each step finds the last one's result in the cache
# OpenBLAS keeps a product of this many terms on one thread. Its threads would wait for each other
# after every block, which on a busy machine made the merge 25 times as slow.
_TILE_TERMS = 1 << 18
_NORM_ROWS = 1024


@dataclass(frozen=True, slots=True)
class Update:
    """`scale * left @ right`, and then DoRA's magnitudes (arXiv 2402.09353), if it has any."""

    left: StoredTensor
    right: StoredTensor
    scale: float
    magnitudes: StoredTensor | None = None
    by_column: bool = False  # whether a magnitude is a column's, as in an embedding

    def with_rows(self, rows: NDArray[np.intp]) -> Self:
        left = Picked(self.left, rows, slice(None))
        magnitudes = self.magnitudes and Picked(self.magnitudes, rows, None)
        return replace(self, left=left, magnitudes=magnitudes)

    def with_columns(self, columns: NDArray[np.intp]) -> Self:
        return replace(self, right=Picked(self.right, slice(None), columns))


@dataclass(frozen=True, slots=True)
class Picked:
    """Some rows and columns of an adapter's tensor. A vector has None for its columns."""

    stored: StoredTensor
    rows: slice | NDArray[np.intp]
    columns: slice | NDArray[np.intp] | None
    dtype = "f32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._pick(np.broadcast_to(False, self.stored.shape)).shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.floats(start, stop)

    def floats(self, start: int, stop: int) -> np.ndarray:
        whole = self.stored.read(0, self.stored.shape[0])
        return self._pick(whole)[start:stop].astype(np.float32)

    def _pick(self, whole: np.ndarray) -> np.ndarray:
        return whole[self.rows] if self.columns is None else whole[self.rows][:, self.columns]


class _Changed:
    """Floats keep their type, as when peft merges. Any other type becomes one that no layout has,
    so that it is quantized again."""

    def __init__(self, base: StoredTensor, dtype: str | None = None) -> None:
        self._base, self.shape = base, base.shape
        dtype = dtype or base.dtype
        is_kept = dtype in FLOAT_TYPES or dtype.startswith("merged ")
        self.dtype = dtype if is_kept else f"merged {dtype}"

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = range(self.shape[0])[start:stop]
        out = np.empty((len(rows), *self.shape[1:]), NUMPY_TYPES.get(self.dtype, np.float32))
        with np.errstate(all="ignore"):  # the matrix refuses what is not finite
            self._fill(out, rows)
        return out

    def floats(self, start: int, stop: int) -> np.ndarray:
        return self.read(start, stop).astype(np.float32, copy=False)

    def _fill(self, out: np.ndarray, rows: range) -> None:
        out[:] = self._base.floats(rows.start, rows.stop)


class Converted(_Changed):
    """A tensor that was saved whole, in the type of the one that it replaces."""


class Shifted(_Changed):
    """A bias, with that of the adapter's second matrix."""

    def __init__(self, base: StoredTensor, shift: StoredTensor, scale: float) -> None:
        super().__init__(base)
        self._shift, self._scale = shift, scale

    def _fill(self, out: np.ndarray, rows: range) -> None:
        slab = rows.start, rows.stop
        out[:] = self._base.floats(*slab) + self._scale * self._shift.floats(*slab)


class WithRows(_Changed):
    """A table with new rows for a few tokens."""

    def __init__(self, base: StoredTensor, ids: list[int], new: StoredTensor) -> None:
        super().__init__(base)
        self._ids, self._new = np.array(ids, np.intp), new

    def _fill(self, out: np.ndarray, rows: range) -> None:
        super()._fill(out, rows)
        is_here = (rows.start <= self._ids) & (self._ids < rows.stop)
        out[self._ids[is_here] - rows.start] = self._new.floats(0, len(self._ids))[is_here]


class Merged(_Changed):
    def __init__(self, base: StoredTensor, update: Update) -> None:
        super().__init__(base)
        self._update = update

    def _fill(self, out: np.ndarray, rows: range) -> None:
        update = self._update
        stored = update.magnitudes
        magnitudes = stored.floats(0, stored.shape[0]) if stored else None
        for at, block in self._sums(rows):
            if magnitudes is not None and update.by_column:
                block *= magnitudes / self._column_norms
            elif magnitudes is not None:
                own = magnitudes[rows.start : rows.stop][at]
                block *= (own / np.sqrt(np.square(block).sum(1, np.float64)))[:, None]
            out[at] = block

    @cached_property
    def _column_norms(self) -> np.ndarray:
        squares, every_row = np.zeros(self.shape[1]), range(self.shape[0])
        for first in every_row[::_NORM_ROWS]:
            for _, block in self._sums(every_row[first : first + _NORM_ROWS]):
                squares += np.square(block).sum(0, np.float64)
        return np.sqrt(squares)

    def _sums(self, rows: range) -> Iterator[tuple[slice, np.ndarray]]:
        """Blocks of these rows with the product added, and where each lies among them.

        BLAS adds in an order that depends on its threads and on the block. Factors are therefore
        rounded until every partial sum is exact in float64, which leaves them about 24 bits.
        """
        update, slab = self._update, (rows.start, rows.stop)
        rank = update.right.shape[0]
        bits = (_DOUBLE_BITS - (rank - 1).bit_length()) // 2
        left = _on_grid(update.left.floats(*slab).astype(np.float64) * update.scale, bits, 1)
        right = _on_grid(update.right.floats(0, rank).astype(np.float64), bits, 0)
        base = (self._base.read if self.dtype in FLOAT_TYPES else self._base.floats)(*slab)
        width = self.shape[1]
        tile = min(width, max(8, _TILE_TERMS // _BLOCK_ROWS // rank))
        tiles = np.pad(right, [(0, 0), (0, -width % tile)]).reshape(rank, -1, tile).swapaxes(0, 1)
        room = np.empty((_BLOCK_ROWS, len(tiles), tile))
        for first in range(0, len(rows), _BLOCK_ROWS):
            at, products = slice(first, first + _BLOCK_ROWS), room[: len(rows) - first]
            np.matmul(left[at], tiles, out=products.swapaxes(0, 1))
            block = products.reshape(len(products), -1)[:, :width].astype(np.float32)
            block += base[at].astype(np.float32, copy=False)
            yield at, block


def _on_grid(values: np.ndarray, bits: int, axis: int) -> np.ndarray:
    """Each line along `axis` becomes integers of this many bits, times one power of two."""
    _, exponents = np.frexp(np.abs(values).max(axis, keepdims=True))
    unit = np.ldexp(1.0, exponents - bits)
    return np.asarray(np.rint(values / unit) * unit)
