"""Streams a checkpoint's tensors into a backend's matrices, each in the format that suits it."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from forerun.backends.contract import (
    Backend,
    Floats,
    Format,
    LevelledMatrix,
    Matrix,
    Ops,
    Tensor,
    WeighingMatrix,
)
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.formats import Formats
from forerun.models.formats import Quantization as Quantization
from forerun.models.stack import Stack
from forerun.models.tensors import FLOAT_TYPES, SelectedRows, StoredTensor

Progress = Callable[[int, int], None]

_log = logging.getLogger("forerun")


class Linear(NamedTuple):
    """Matrices side by side: one, unless its layers are stored in different types."""

    matrices: tuple[Matrix, ...]

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return functools.reduce(ops.join, [ops.linear(x, one, residual) for one in self.matrices])

    def beside(self, other: "Linear") -> "Linear":
        return Linear(self.matrices + other.matrices)


class _Part(NamedTuple):
    matrix: Matrix
    format: Format
    part: int
    stack: Stack


class Weights:
    """A model first names its matrices, which then know their size. `load` fills them."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, quantization: Quantization
    ) -> None:
        self.checkpoint = checkpoint
        self.bytes = 0
        self.active_bytes = 0  # that a pass of one row reads
        self.expert_bytes = 0  # of one expert in every layer
        self.matrices: list[Matrix] = []
        self.recipe: list[Any] = []  # of each matrix: its format and shape, and its parts' tensors
        self.splits: list[Any] = []  # how fused tensors were taken apart
        # Runs the loaded model on typical text, and reports the share that is done.
        self.rehearse: Callable[[Callable[[float], None]], None] | None = None
        self._backend = backend
        self._formats = Formats(backend, checkpoint.integer("num_hidden_layers", 1))
        self._quantization = quantization
        self._unfilled: list[_Part] = []
        self.parts: dict[str, StoredTensor] = {}  # of fused tensors, under names of their own

    def vector(self, name: str, size: int) -> Floats:
        return self._floats(name, (size,))

    def array(self, name: str, *shape: int) -> Floats:
        return self._floats(name, shape)

    def convolution(self, layer: str, channels: int, taps: int, bias: bool = False) -> Floats:
        """As `short_conv` takes it."""
        weights = self._floats(f"{layer}.weight", (channels, 1, taps))[:, 0].T
        biases = self.vector(f"{layer}.bias", channels) if bias else np.zeros(channels, np.float32)
        return np.ascontiguousarray(np.vstack([weights, biases]))

    def split(
        self,
        layer: str,
        parts: Mapping[str, Sequence[int]],
        inputs: int,
        groups: int = 1,
        bias: bool = False,
    ) -> None:
        """Makes layers of a fused one's rows. Each of its `groups` has runs of the sizes given, in
        order. A part takes its first run from every group, and then its next."""
        self.splits.append([layer, list(parts.items()), groups])
        total = groups * sum(map(sum, parts.values()))
        stored = {"weight": self.checkpoint.tensor(f"{layer}.weight", (total, inputs))}
        if bias:
            stored["bias"] = self.checkpoint.tensor(f"{layer}.bias", (total,))
        rest = np.arange(total).reshape(groups, -1)
        for part, sizes in parts.items():
            *runs, rest = np.split(rest, np.cumsum(sizes), axis=1)
            for suffix, tensor in stored.items():
                self.parts[f"{part}.{suffix}"] = SelectedRows(tensor, np.concatenate(runs, None))

    def linear(
        self, outputs: Mapping[str, int], inputs: int, bias: bool = False, exact: bool = False
    ) -> Linear:
        """For several layers that take the same input."""
        quantization = None if exact else self._quantization

        def kind(layer: tuple[str, int]) -> tuple[object, Format]:
            stack = self._stack(dict([layer]), inputs)
            return stack.kind, self._formats.choose([stack], 1, quantization)

        # Each layer's own format, since a stack of them has another shape.
        runs = [(dict(run), it) for (_, it), run in itertools.groupby(outputs.items(), kind)]
        return Linear(tuple(self._matrix([run], inputs, None, bias, format=it) for run, it in runs))

    def exact(self, layer: str, outputs: int, inputs: int) -> Matrix:
        """Never quantized further."""
        return self._matrix([{layer: outputs}], inputs, None)

    def per_head(self, layers: Sequence[str], outputs: int, inputs: int) -> Matrix:
        return self._matrix(
            [{layer: outputs} for layer in layers], inputs, "int8" if self._quantization else None
        )

    def gated(
        self,
        mlps: Sequence[str],
        outputs: int,
        inputs: int,
        bias: bool = False,
        keeps_mxfp4: bool = False,
    ) -> Matrix:
        parts = [{mlp + name: outputs} for mlp in mlps for name in ("gate_proj", "up_proj")]
        return self._matrix(parts, inputs, self._quantization, bias, True, keeps_mxfp4)

    def experts(
        self,
        mlps: Sequence[str],
        chosen: int,
        width: int,
        hidden: int,
        bias: bool = False,
        keeps_mxfp4: bool = False,
    ) -> tuple[Matrix, Matrix]:
        """Only a model that needs `mixture` can count on a backend to hold MXFP4."""
        gate_up = self.gated(mlps, width, hidden, bias, keeps_mxfp4)
        downs = [{mlp + "down_proj": hidden} for mlp in mlps]
        down = self._matrix(downs, width, self._quantization, bias, False, keeps_mxfp4)
        each = (gate_up.bytes + down.bytes) // len(mlps)
        self.expert_bytes += each
        self.active_bytes -= each * (len(mlps) - chosen)
        return gate_up, down

    def output(self, layer: str, tokens: int, width: int) -> Matrix:
        format = self._formats.for_table(self._stack({layer: tokens}, width), self._quantization)
        return self._matrix([{layer: tokens}], width, None, format=format)

    def embedding(self, layer: str, tokens: int, width: int) -> Matrix:
        table = self.output(layer, tokens, width)
        self.active_bytes -= table.bytes
        return table

    def vocabulary_tables(
        self, embedding: str, output: str, tokens: int, width: int, tied: bool
    ) -> tuple[Matrix, Matrix]:
        # As in transformers, a stored output layer that differs overrules the flag.
        if tied and (
            f"{output}.weight" not in self.checkpoint
            or self._equal(embedding, output, tokens, width)
        ):
            table = self.output(embedding, tokens, width)
            return table, table
        return self.embedding(embedding, tokens, width), self.output(output, tokens, width)

    def load(self, on_progress: Progress | None = None) -> None:
        """With a rehearsal, matrices that weigh their inputs are filled again after it."""
        self._note_conversions()
        weighed = [it for it in self._unfilled if self._formats.is_weighed(it.stack, it.format)]
        again = weighed if self.rehearse else []
        matrices = [cast(WeighingMatrix, it) for it in dict.fromkeys(it.matrix for it in again)]
        first, second = (
            sum(math.prod(it.stack.shape) for it in own) for own in (self._unfilled, again)
        )

        def report(done: float) -> None:
            """Fitting a weight, and its share of the rehearsal, each take three times as long."""
            if on_progress:
                on_progress(int(self.bytes * done) // (first + 6 * second), self.bytes)

        for matrix in matrices:
            matrix.measure_inputs()
        self._fill(self._unfilled, report)
        if self.rehearse and again:
            self.rehearse(lambda share: report(first + 3 * second * share))
            for matrix in matrices:
                matrix.set_importance(_importance(matrix.take_squares()))
            self._fill(again, lambda done: report(first + 3 * (second + done)))
            for matrix in matrices:
                matrix.set_importance(None)
        self._unfilled.clear()

    def _fill(self, parts: Sequence[_Part], on_weights: Callable[[float], None]) -> None:
        done = 0
        for matrix, format, part, stack in parts:
            keeps_levels = self._formats.keeps_levels(stack, format)
            for start, stop in stack.slabs():
                if not stack.fill(matrix, format, keeps_levels, part, start, stop):
                    raise self._not_finite(" or ".join(stack.tensors))
                on_weights(done := done + (stop - start) * stack.shape[1])

    def _note_conversions(self) -> None:
        converted = {
            stack.dtype.upper()
            for _, format, _, stack in self._unfilled
            if format == "int8" and stack.dtype not in FLOAT_TYPES
        } - self.checkpoint.converted_types
        if converted:
            self.checkpoint.converted_types |= converted
            types = " and ".join(sorted(converted))
            _log.warning("%s: its %s tensors load as int8", self.checkpoint.name, types)

    def _tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        return self.parts.get(name) or self.checkpoint.tensor(name, shape)

    def _floats(self, name: str, shape: tuple[int, ...]) -> Floats:
        values = self._tensor(name, shape).floats(0, shape[0]).reshape(shape).copy()
        if not np.isfinite(values).all():
            raise self._not_finite(name)
        return values

    def _not_finite(self, name: str) -> ModelError:
        return ModelError(f"{self.checkpoint.name}: {name} holds a NaN or an infinity")

    def _stack(self, outputs: Mapping[str, int], inputs: int) -> Stack:
        shapes = {f"{layer}.weight": (rows, inputs) for layer, rows in outputs.items()}
        return Stack({name: self._tensor(name, shape) for name, shape in shapes.items()})

    def _matrix(
        self,
        parts: Sequence[Mapping[str, int]],
        inputs: int,
        quantization: Quantization,
        bias: bool = False,
        gated: bool = False,
        keeps_mxfp4: bool = False,
        format: Format | None = None,
    ) -> Matrix:
        stacks = [self._stack(outputs, inputs) for outputs in parts]
        each = 2 if gated else 1
        format = format or self._formats.choose(stacks, each, quantization, keeps_mxfp4)
        matrix = self._backend.matrix(format, *stacks[0].shape, gated, len(parts) // each)
        self.bytes += matrix.bytes
        self.active_bytes += matrix.bytes
        self.matrices.append(matrix)
        self.recipe.append([format, stacks[0].shape, gated, [list(it.tensors) for it in stacks]])
        for part, outputs in enumerate(parts):
            self._unfilled.append(_Part(matrix, format, part, stacks[part]))
            order = stacks[part].order
            if order is not None and self._formats.keeps_levels(stacks[part], format):
                cast(LevelledMatrix, matrix).set_order(part // each, order)
            if bias:
                biases = [self.vector(f"{layer}.bias", rows) for layer, rows in outputs.items()]
                matrix.set_bias(part, np.concatenate(biases))
        return matrix

    def _equal(self, first: str, second: str, rows: int, width: int) -> bool:
        one, other = self._stack({first: rows}, width), self._stack({second: rows}, width)
        return all(one.equals(other, *slab) for slab in one.slabs())


def _importance(squares: Floats) -> Floats | None:
    """An expert that met few tokens leans on the others, and no input counts for nothing."""
    size = squares.mean(dtype=np.float64)
    if not 0 < size < np.inf:  # an embedding has no inputs
        return None
    return np.asarray((squares + squares.mean(0) / 4) / size + 1e-3, np.float32)
