"""One part of a matrix as it is stored, and the ways that it gets into a backend's matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Format, LevelledMatrix, Matrix
from forerun.backends.levels import Levels
from forerun.models.tensors import FLOAT_TYPES, LevelledTensor, StoredTensor, layout_of, order_of

# The GGUF types whose blocks a matrix takes as they are.
BLOCK_FORMATS: dict[str, Format] = {
    "q8_0": "q8_0",
    "q4_0": "int4",
    "q4_k": "q4_k",
    "mxfp4": "mxfp4",
}

_SLAB_WEIGHTS = 8 << 20
_ROW_MULTIPLE = 32


@dataclass(frozen=True, slots=True)
class Stack:
    """Stored tensors of one kind, laid one under another and read a slab at a time."""

    tensors: dict[str, StoredTensor]

    @property
    def _first(self) -> StoredTensor:
        return next(iter(self.tensors.values()))

    @property
    def dtype(self) -> str:
        return self._first.dtype

    @property
    def layout(self) -> Format | None:
        return BLOCK_FORMATS.get(self.dtype) or layout_of(self._first)

    @property
    def order(self) -> NDArray[np.int32] | None:
        return order_of(self._first)

    @property
    def kind(self) -> tuple[str, Format | None, bytes | None]:
        return self.dtype, self.layout, None if self.order is None else self.order.tobytes()

    @property
    def shape(self) -> tuple[int, int]:
        shapes = [tensor.shape for tensor in self.tensors.values()]
        return sum(shape[0] for shape in shapes), shapes[0][1]

    def slabs(self) -> list[tuple[int, int]]:
        """Cut at the tensors' edges where they allow it, so that a slab needs no copy."""
        rows, width = self.shape
        step = max(1, _SLAB_WEIGHTS // width // _ROW_MULTIPLE) * _ROW_MULTIPLE
        edges = np.cumsum([tensor.shape[0] for tensor in self.tensors.values()]).tolist()
        cuts = sorted(
            {*range(0, rows, step), *(at for at in edges if at % _ROW_MULTIPLE == 0), rows}
        )
        return list(pairwise(cuts))

    def floats(self, start: int, stop: int) -> NDArray[Any]:
        return self._joined(start, stop, lambda tensor: tensor.floats)

    def equals(self, other: "Stack", start: int, stop: int) -> bool:
        """Even a start from the weight cache asks, so equal bits spare it the floats."""
        if self.dtype == other.dtype and self.dtype in FLOAT_TYPES:
            own, others = (it._joined(start, stop, lambda it: it.read) for it in (self, other))
            if np.array_equal(own.view(np.uint16), others.view(np.uint16)):
                return True
        return np.array_equal(self.floats(start, stop), other.floats(start, stop))

    def fill(
        self, matrix: Matrix, format: Format, keeps_levels: bool, part: int, start: int, stop: int
    ) -> bool:
        if format == BLOCK_FORMATS.get(self.dtype):
            return matrix.fill_blocks(part, start, self._joined(start, stop, lambda it: it.read))
        if keeps_levels:
            return cast(LevelledMatrix, matrix).fill_levels(part, start, self._levels(start, stop))
        if self.dtype in FLOAT_TYPES and format != "f32":
            return matrix.fill(part, start, self._joined(start, stop, lambda it: it.read))
        return matrix.fill(part, start, self.floats(start, stop))

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[StoredTensor, int, int]]:
        for tensor in self.tensors.values():
            if start < tensor.shape[0] and stop > 0:
                yield tensor, max(start, 0), stop
            start, stop = start - tensor.shape[0], stop - tensor.shape[0]

    def _joined(
        self, start: int, stop: int, how: Callable[[StoredTensor], Callable[[int, int], np.ndarray]]
    ) -> NDArray[Any]:
        pieces = [how(tensor)(*rows) for tensor, *rows in self._pieces(start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _levels(self, start: int, stop: int) -> Levels:
        pieces = [cast(LevelledTensor, it).levels(*rows) for it, *rows in self._pieces(start, stop)]
        if len(pieces) == 1:
            return pieces[0]
        arrays = zip(*pieces, strict=True)
        return Levels(*(np.concatenate(each) for each in arrays if each[0] is not None))
