"""Streams a checkpoint's tensors into a backend's matrices, each in the format that suits it."""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from forerun.backends.contract import Backend, Floats, Format, LevelledMatrix, Matrix, Ops, Tensor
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
        self._backend = backend
        self._formats = Formats(backend)
        self._quantization = quantization
        # Four bits cost the embedding and the output layer far more than other layers.
        self._table_quantization: Quantization = "int8" if quantization else None
        self._unfilled: list[tuple[Matrix, Format, int, Stack]] = []
        self.parts: dict[str, StoredTensor] = {}  # of fused tensors, under names of their own

    def vector(self, name: str, size: int) -> Floats:
        return self._floats(name, (size,))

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
        runs = itertools.groupby(outputs.items(), lambda one: self._stack(dict([one]), inputs).kind)
        parts, quantization = [dict(run) for _, run in runs], None if exact else self._quantization
        return Linear(tuple(self._matrix([run], inputs, quantization, bias) for run in parts))

    def exact(self, layer: str, outputs: int, inputs: int) -> Matrix:
        """Never quantized further."""
        return self._matrix([{layer: outputs}], inputs, None)

    def per_head(self, layers: Sequence[str], outputs: int, inputs: int) -> Matrix:
        return self._matrix(
            [{layer: outputs} for layer in layers], inputs, self._table_quantization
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
        return self._matrix([{layer: tokens}], width, self._table_quantization)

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
        self._note_conversions()
        total, done = sum(stack.shape[0] * stack.shape[1] for *_, stack in self._unfilled), 0
        for matrix, format, part, stack in self._unfilled:
            keeps_levels = self._formats.keeps_levels(stack, format)
            for start, stop in stack.slabs():
                if not stack.fill(matrix, format, keeps_levels, part, start, stop):
                    raise self._not_finite(" or ".join(stack.tensors))
                done += (stop - start) * stack.shape[1]
                if on_progress:
                    on_progress(self.bytes * done // total, self.bytes)
        self._unfilled.clear()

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
    ) -> Matrix:
        stacks = [self._stack(outputs, inputs) for outputs in parts]
        each = 2 if gated else 1
        format = self._formats.choose(stacks, each, quantization, keeps_mxfp4)
        matrix = self._backend.matrix(format, *stacks[0].shape, gated, len(parts) // each)
        self.bytes += matrix.bytes
        self.active_bytes += matrix.bytes
        self.matrices.append(matrix)
        self.recipe.append([format, stacks[0].shape, gated, [list(it.tensors) for it in stacks]])
        for part, outputs in enumerate(parts):
            self._unfilled.append((matrix, format, part, stacks[part]))
            order = stacks[part].order
            if order is not None and self._formats.keeps_levels(stacks[part], format):
                cast(LevelledMatrix, matrix).set_order(part // each, order)
            if bias:
                biases = [self.vector(f"{layer}.bias", rows) for layer, rows in outputs.items()]
                matrix.set_bias(part, np.concatenate(biases))
        return matrix

    def _equal(self, first: str, second: str, rows: int, width: int) -> bool:
        one, other = self._stack({first: rows}, width), self._stack({second: rows}, width)
        return all(np.array_equal(one.floats(*slab), other.floats(*slab)) for slab in one.slabs())
