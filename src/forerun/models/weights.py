"""Streams a checkpoint's tensors into a backend's matrices, a slab at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Backend, Floats, Format, Matrix
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint, StoredTensor

Quantization = Literal["int8", "int4"] | None
Progress = Callable[[int, int], None]

_SLAB_WEIGHTS = 8 << 20
_ROW_MULTIPLE = 32


@dataclass(frozen=True, slots=True)
class _Stack:
    """Tensors laid one under another, which fill one part of a matrix."""

    tensors: dict[str, StoredTensor]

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

    def read(self, start: int, stop: int, as_float32: bool) -> NDArray[Any]:
        pieces = []
        for tensor in self.tensors.values():
            if start < tensor.shape[0] and stop > 0:
                piece = tensor.read(max(start, 0), stop)
                pieces.append(piece.astype(np.float32, copy=False) if as_float32 else piece)
            start, stop = start - tensor.shape[0], stop - tensor.shape[0]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Weights:
    """A model first names its matrices, which then know their size. `load` fills them."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, quantization: Quantization
    ) -> None:
        self.bytes = 0
        self._checkpoint = checkpoint
        self._backend = backend
        self._quantization = quantization
        self._unfilled: list[tuple[Matrix, int, _Stack, bool]] = []

    def vector(self, name: str, size: int) -> Floats:
        values = self._checkpoint.tensor(name, (size,)).read(0, size).astype(np.float32)
        if not np.isfinite(values).all():
            raise self._not_finite(name)
        return values

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Matrix:
        """One matrix for several layers that take the same input."""
        return self._matrix([outputs], inputs, bias, self._quantization)

    def gated(self, gate: str, value: str, outputs: int, inputs: int, bias: bool) -> Matrix:
        return self._matrix([{gate: outputs}, {value: outputs}], inputs, bias, self._quantization)

    def vocabulary_tables(
        self, embedding: str, output: str, tokens: int, width: int, tied: bool
    ) -> tuple[Matrix, Matrix]:
        """The embedding and the output layer. Four bits cost these far more than other layers."""
        format: Quantization = "int8" if self._quantization else None
        table = self._matrix([{embedding: tokens}], width, False, format)
        # As in transformers, a stored output layer that differs overrules the flag.
        if tied and (
            f"{output}.weight" not in self._checkpoint
            or self._equal(embedding, output, tokens, width)
        ):
            return table, table
        return table, self._matrix([{output: tokens}], width, False, format)

    def load(self, on_progress: Progress | None = None) -> None:
        total, done = sum(stack.shape[0] * stack.shape[1] for _, _, stack, _ in self._unfilled), 0
        for matrix, part, stack, mixed_types in self._unfilled:
            for start, stop in stack.slabs():
                if not matrix.fill(part, start, stack.read(start, stop, mixed_types)):
                    raise self._not_finite(" or ".join(stack.tensors))
                done += (stop - start) * stack.shape[1]
                if on_progress:
                    on_progress(self.bytes * done // total, self.bytes)
        self._unfilled.clear()

    def _not_finite(self, name: str) -> ModelError:
        return ModelError(f"{self._checkpoint.files.name}: {name} holds a NaN or an infinity")

    def _stack(self, outputs: Mapping[str, int], inputs: int) -> _Stack:
        shapes = {f"{layer}.weight": (rows, inputs) for layer, rows in outputs.items()}
        return _Stack(
            {name: self._checkpoint.tensor(name, shape) for name, shape in shapes.items()}
        )

    def _matrix(
        self, parts: list[Mapping[str, int]], inputs: int, bias: bool, quantization: Quantization
    ) -> Matrix:
        stacks = [self._stack(outputs, inputs) for outputs in parts]
        stored, *others = {tensor.dtype for stack in stacks for tensor in stack.tensors.values()}
        format: Format = quantization or ("f32" if others else stored)
        matrix = self._backend.matrix(format, *stacks[0].shape, gated=len(parts) == 2)
        self.bytes += matrix.bytes
        for part, outputs in enumerate(parts):
            self._unfilled.append((matrix, part, stacks[part], bool(others)))
            if bias:
                biases = [self.vector(f"{layer}.bias", rows) for layer, rows in outputs.items()]
                matrix.set_bias(part, np.concatenate(biases))
        return matrix

    def _equal(self, first: str, second: str, rows: int, width: int) -> bool:
        one, other = self._stack({first: rows}, width), self._stack({second: rows}, width)
        return all(
            np.array_equal(one.read(*slab, True), other.read(*slab, True)) for slab in one.slabs()
        )
