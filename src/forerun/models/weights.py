"""Streams a checkpoint's tensors into a backend's matrices, each in the format that suits it."""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Backend, Floats, Format, Matrix, Ops, Tensor
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.tensors import SelectedRows, StoredTensor

Quantization = Literal["int8", "int4"] | None
Progress = Callable[[int, int], None]

_FLOATS: dict[str, Format] = {"f32": "f32", "f16": "f16", "bf16": "bf16"}
_BLOCKS: dict[str, Format] = {"q8_0": "q8_0", "q4_0": "int4", "q4_k": "q4_k"}

_log = logging.getLogger("forerun")
_SLAB_WEIGHTS = 8 << 20
_ROW_MULTIPLE = 32


@dataclass(frozen=True, slots=True)
class Stack:
    """Stored tensors of one type, laid one under another and read a slab at a time."""

    tensors: dict[str, StoredTensor]

    @property
    def dtype(self) -> str:
        return next(iter(self.tensors.values())).dtype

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
                pieces.append((tensor.floats if as_float32 else tensor.read)(max(start, 0), stop))
            start, stop = start - tensor.shape[0], stop - tensor.shape[0]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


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
        self._backend = backend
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
        runs = itertools.groupby(
            outputs.items(), lambda one: self._stack(dict([one]), inputs).dtype
        )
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
            as_blocks = _BLOCKS.get(stack.dtype) == format or format == "mxfp4"
            as_stored = as_blocks or (stack.dtype in _FLOATS and format != "f32")
            fill = matrix.fill_blocks if as_blocks else matrix.fill
            for start, stop in stack.slabs():
                if not fill(part, start, stack.read(start, stop, not as_stored)):
                    raise self._not_finite(" or ".join(stack.tensors))
                done += (stop - start) * stack.shape[1]
                if on_progress:
                    on_progress(self.bytes * done // total, self.bytes)
        self._unfilled.clear()

    def _note_conversions(self) -> None:
        converted = {
            stack.dtype.upper()
            for _, format, _, stack in self._unfilled
            if format == "int8" and stack.dtype not in _FLOATS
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
        formats = {_format(stack.dtype, quantization) for stack in stacks}
        common: Format = "f32" if formats & _FLOATS.keys() else "int8"
        format = formats.pop() if len(formats) == 1 else common
        if keeps_mxfp4 and all(stack.dtype == "mxfp4" for stack in stacks):
            format = "mxfp4"
        count = len(parts) // (2 if gated else 1)
        matrix = self._backend.matrix(format, *stacks[0].shape, gated, count)
        self.bytes += matrix.bytes
        self.active_bytes += matrix.bytes
        for part, outputs in enumerate(parts):
            self._unfilled.append((matrix, format, part, stacks[part]))
            if bias:
                biases = [self.vector(f"{layer}.bias", rows) for layer, rows in outputs.items()]
                matrix.set_bias(part, np.concatenate(biases))
        return matrix

    def _equal(self, first: str, second: str, rows: int, width: int) -> bool:
        one, other = self._stack({first: rows}, width), self._stack({second: rows}, width)
        return all(
            np.array_equal(one.read(*slab, True), other.read(*slab, True)) for slab in one.slabs()
        )


def _format(stored: str, quantization: Quantization) -> Format:
    """A tensor that is already quantized is quantized again only to make it smaller."""
    if stored in _FLOATS:
        return quantization or _FLOATS[stored]
    format = _BLOCKS.get(stored, "int8")
    return "int4" if quantization == "int4" and format != "q4_k" else format
