"""Embedding, linear layers and experts."""

from typing import NamedTuple, cast

import ml_dtypes
import numpy as np

from forerun.backends.contract import (
    MXFP4_LEVELS,
    Backend,
    Floats,
    Format,
    Glu,
    Matrix,
    Ops,
    OptionalOps,
    Routing,
    Tensor,
)
from forerun.conformance import reference_ops
from forerun.conformance.checking import Array, chunk, close, noise, rowwise, same, steady

_FLOAT_TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "int8": ml_dtypes.bfloat16}


ROUTINGS = {
    "softmax": Routing(2, False, True, 1.0, 1, 1),
    "sigmoid in groups": Routing(3, True, False, 2.5, 3, 2),
}
_ROWS = 131  # past the largest tile
_OUTPUTS = 75


class Kind(NamedTuple):
    format: Format
    from_blocks: bool
    holding_error: float  # of the weights as held, beside those stored
    product_error: float  # beside the weights as held, which allows for rounded inputs


KINDS = {
    "f32": Kind("f32", False, 0, 1e-5),
    "f16": Kind("f16", False, 0, 3e-3),
    "bf16": Kind("bf16", False, 0, 2e-2),
    "int8": Kind("int8", False, 2e-2, 4e-2),
    "int4": Kind("int4", False, 0.14, 4e-2),
    "GGUF Q8_0": Kind("q8_0", True, 0, 4e-2),
    "GGUF Q4_0": Kind("int4", True, 0, 4e-2),
    "GGUF Q4_K": Kind("q4_k", True, 2e-3, 4e-2),
}
MXFP4 = Kind("mxfp4", True, 0, 4e-2)


class Stored(NamedTuple):
    rows: Array
    weights: Array  # that they stand for

    def fill(self, matrix: Matrix, part: int = 0) -> None:
        fill = matrix.fill_blocks if self.rows.dtype == np.uint8 else matrix.fill
        for first in range(0, len(self.rows), 64):
            same("finite weights and the verdict", fill(part, first, self.rows[first:][:64]), True)


def random_weights(kind: Kind, outputs: int, inputs: int, seed: int) -> Stored:
    if not kind.from_blocks:
        dtype = _FLOAT_TYPES.get(kind.format, np.float32)
        rows = (noise(outputs, inputs, seed=seed) / inputs**0.5).astype(dtype)
        return Stored(rows, rows.astype(np.float64))
    generator = np.random.default_rng(seed)
    if kind.format == "q4_k":
        blocks, weights = _q4_k(generator, outputs * inputs // 256)
    elif kind.format == "mxfp4":
        codes = generator.integers(0, 16, (outputs * inputs // 32, 32), np.uint8)
        exponents = generator.integers(119, 123, (len(codes), 1), np.uint8)
        blocks = np.hstack([exponents, codes[:, :16] | codes[:, 16:] << 4])
        weights = np.array(MXFP4_LEVELS)[codes] * 2.0 ** (exponents - 128.0)
    else:
        zero = 128 if kind.format == "q8_0" else 8
        levels = generator.integers(0, 2 * zero, (outputs * inputs // 32, 32), np.uint8)
        scales = (generator.uniform(-0.2, 0.2, (len(levels), 1)) / zero).astype(np.float16)
        body = levels ^ 128 if zero == 128 else levels[:, :16] | levels[:, 16:] << 4
        blocks, weights = np.hstack([scales.view(np.uint8), body]), (levels - float(zero)) * scales
    return Stored(blocks.reshape(outputs, -1), weights.reshape(outputs, inputs))


def _q4_k(generator: np.random.Generator, count: int) -> tuple[Array, Array]:
    units = (generator.uniform(0.5, 1, (count, 2)) * [3e-4, 2e-3]).astype(np.float16)
    sixes = generator.integers(0, 64, (count, 2, 8), np.uint8)  # the scales, then the minimums
    levels = generator.integers(0, 16, (count, 8, 32), np.uint8)
    early, late = sixes[..., :4], sixes[..., 4:]
    parts = [
        units.view(np.uint8),
        early | late >> 4 << 6,
        late[:, 0] & 15 | late[:, 1] << 4,
        levels[:, ::2] | levels[:, 1::2] << 4,
    ]
    factors = (units.astype(np.float64)[..., None] * sixes)[..., None]
    return np.hstack([it.reshape(count, -1) for it in parts]), levels * factors[:, 0] - factors[
        :, 1
    ]


def check_linear(backend: Backend, kind: Kind) -> float:
    """A gated layer with biases feeds a plain one with a residual, which is also an embedding."""
    width = 256 if kind.from_blocks else 139  # in whole blocks, or in no whole groups
    gates, ups = (random_weights(kind, width, width, seed) for seed in (1, 2))
    gated, biases = backend.matrix(kind.format, width, width, True), noise(2, width)
    for part, stored in enumerate([gates, ups]):
        stored.fill(gated, part)
        gated.set_bias(part, biases[part])
    down = random_weights(kind, _OUTPUTS, width, 3)
    table, x = _filled(backend, kind, down), noise(_ROWS, width)
    held = _read(backend, table, _OUTPUTS)
    close("the embedding", held, down.weights, kind.holding_error)

    def forward(ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.linear(x, gated), table, ops.linear(x, table))

    found = steady(rowwise(backend, forward, width), x)
    parts = (x @ _held(backend, kind, it).T + biases[at] for at, it in enumerate([gates, ups]))
    error = close("linear", found, (reference_ops.gate(*parts) + x) @ held.T, kind.product_error)

    pruned = table.blank(_OUTPUTS)
    pruned.copy_rows(33, table, [70, 2])
    expected = np.zeros_like(held)
    expected[33:35] = held[[70, 2]]
    same("copied rows and their sources", _read(backend, pruned, _OUTPUTS), expected)
    if not kind.from_blocks:
        down.rows[5, 7] = np.inf
        same("an infinite weight and the verdict", pruned.fill(0, 0, down.rows), False)
    return error


def check_experts(backend: Backend, kind: Kind, routing: Routing, glu: Glu | None = None) -> float:
    """With `glu` they are a `mixture`, and have biases and scales."""
    count, (hidden, width) = 9, (64, 32) if kind.from_blocks else (40, 48)
    gate_up = backend.matrix(kind.format, width, hidden, True, count)
    down = backend.matrix(kind.format, hidden, width, False, count)
    inner = random_weights(kind, 2 * count * width, hidden, 1)
    outer = random_weights(kind, count * hidden, width, 2)
    biases = [noise(2 * count, width) * bool(glu), noise(count, hidden) * bool(glu)]
    scales = np.exp(noise(count, seed=1) * bool(glu))
    for matrix, stored, own in zip((gate_up, down), (inner, outer), biases, strict=True):
        for part, rows in enumerate(np.split(stored.rows, len(own))):
            stored._replace(rows=rows).fill(matrix, part)
            if glu:
                matrix.set_bias(part, own[part])
    router = backend.matrix("f32", count, hidden)
    router.fill(0, 0, np.eye(count, hidden, dtype=np.float32))
    bias, x = noise(count) * np.float32(0.1), noise(70, hidden)
    x[0, :count], bias[:2] = 0, 0.5  # a tie, and experts with more rows than a tile

    def forward(ops: Ops, x: Tensor) -> Tensor:
        arguments = x, ops.linear(x, router), routing, bias, gate_up, down, x
        return (
            cast(OptionalOps, ops).mixture(*arguments, glu, scales)
            if glu
            else ops.experts(*arguments)
        )

    recorded, read = backend.record(lambda ops: forward(ops, ops.input(hidden))), []

    def run(rows: Floats) -> Floats:
        result = recorded(chunk(backend, [0] * len(rows)), np.ascontiguousarray(rows))
        read.append(result.experts_read)
        return result.numpy().copy()

    found = steady(run, x)
    firsts = _held(backend, kind, inner).reshape(count, 2, width, hidden)
    seconds = _held(backend, kind, outer).reshape(count, hidden, width)
    picks = [reference_ops.route(row[:count], routing, bias) for row in x]

    def expert(at: int, row: Array) -> Array:
        gate, up = firsts[at] @ row + biases[0][2 * at :][:2]
        result: Array = seconds[at] @ reference_ops.gate(gate, up, glu) + biases[1][at]
        return result * float(scales[at])

    expected = [
        sum(weight * expert(at, row) for at, weight in own.items())
        for row, own in zip(x, picks, strict=True)
    ]
    same("the counts of experts read", read[:2], [len(set().union(*picks)), routing.chosen])
    return close("experts", found - x, np.array(expected), 2 * kind.product_error)


def check_heads(backend: Backend) -> float:
    """Slices each head, takes it through a matrix of its own, and joins it to the rest."""
    kind, heads, x = KINDS["int8"], 3, noise(37, 3 * 50)
    matrix, stored = (
        backend.matrix(kind.format, 20, 41, False, heads),
        random_weights(kind, heads * 20, 41, 1),
    )
    for head, rows in enumerate(np.split(stored.rows, heads)):
        stored._replace(rows=rows).fill(matrix, head)

    def forward(ops: Ops, x: Tensor) -> Tensor:
        ops = cast(OptionalOps, ops)
        projected = ops.linear_heads(ops.slice_heads(x, heads, 9, 41), matrix)
        return ops.join_heads(ops.slice_heads(x, heads, 0, 9), projected, heads)

    found = steady(rowwise(backend, forward, x.shape[1]), x).reshape(len(x), heads, -1)
    given, held = x.reshape(len(x), heads, -1), _held(backend, kind, stored).reshape(heads, 20, -1)
    same("sliced and joined columns", found[..., :9], given[..., :9])
    return close(
        "heads", found[..., 9:], np.einsum("rhi,hoi->rho", given[..., 9:], held), kind.product_error
    )


def _filled(backend: Backend, kind: Kind, stored: Stored) -> Matrix:
    matrix = backend.matrix(kind.format, *stored.weights.shape)
    stored.fill(matrix)
    return matrix


def _read(backend: Backend, table: Matrix, rows: int) -> Array:
    recorded = backend.record(lambda ops: ops.embed(table))
    return recorded(chunk(backend, range(rows))).numpy().astype(np.float64)


def _held(backend: Backend, kind: Kind, stored: Stored) -> Array:
    """What the backend makes of these weights, which it may quantize in its own way."""
    return _read(backend, _filled(backend, kind, stored), len(stored.rows))
