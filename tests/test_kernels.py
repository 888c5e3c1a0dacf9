"""Matrix and row kernels against slow twins in float64, on every instruction set."""

import ml_dtypes
import numpy as np
import pytest
from scipy import linalg

from forerun.backends.cpu.backend import CpuBackend
from forerun.batch import Slot, SlotTable
from forerun.pages import pages_for

FORMATS = ["f32", "f16", "bf16", "int8", "int4"]
STORED = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


def run(backend, forward, states=None, ids=None, cached=0):
    ids = ids or [0] * len(states)
    slot = Slot(ids, cached, range(pages_for(cached + len(ids))), len(ids))
    return backend.record(forward)(backend.preprocess(SlotTable.of([slot])), states).numpy()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def packed(backend, format, *parts):
    matrix = backend.matrix(format, *parts[0].shape, gated=len(parts) == 2)
    for part, weights in enumerate(parts):
        stored = weights.astype(STORED.get(format, np.float32))
        for start in range(0, len(stored), 32):
            assert matrix.fill(part, start, stored[start : start + 32])
    return matrix


def as_stored(backend, format, weights):
    matrix = packed(backend, format, weights)
    return run(backend, lambda ops: ops.embed(matrix), ids=list(range(len(weights)))).astype(float)


def multiply(backend, matrix, x):
    return run(backend, lambda ops: ops.linear(ops.input(x.shape[1]), matrix), x)


def assert_product(got, x, weights, format):
    # An input is off by at most half a step, and a step is at most 8/124 of the largest input.
    # Those errors are independent, and five deviations of their sum stay below this bound.
    step = np.abs(x).max(1, keepdims=True) * (0.05 if "int" in format else 2e-6)
    assert np.all(
        np.abs(got - x.astype(float) @ weights.T) <= step * np.linalg.norm(weights, axis=1)
    )


@pytest.mark.parametrize("format", ["f32", "f16", "bf16"])
def test_float_weights_are_stored_without_loss(backend, format):
    weights = normal(70, 45) * np.logspace(-9, 3, 45, dtype=np.float32)  # subnormal f16 too
    expected = weights.astype(STORED.get(format, np.float32)).astype(float)
    assert np.array_equal(as_stored(backend, format, weights), expected)


@pytest.mark.parametrize(("format", "levels"), [("int8", 127), ("int4", 8)])
def test_quantizing_is_as_close_as_plain_rounding(backend, format, levels):
    weights = normal(67, 96)
    weights[5] = 0
    stored = as_stored(backend, format, weights)
    step = np.abs(weights.reshape(67, 3, 32)).max(2) / levels
    assert np.mean((stored - weights) ** 2) < 1.05 * np.mean(step**2) / 12
    assert not stored[5].any()


def test_long_blocks_lose_less_to_outliers_than_plain_groups_of_32(backend):
    def plainly_rounded(values):
        groups = values.reshape(len(values), -1, 32).astype(float)
        step = np.abs(groups).max(2, keepdims=True) / 127
        return (np.rint(groups / step) * step).reshape(values.shape)

    weights, x = normal(64, 512, seed=1), normal(40, 512)
    x[:, 7::50] *= 30
    true = x.astype(float) @ weights.T
    error = np.linalg.norm(multiply(backend, packed(backend, "int8", weights), x) - true)
    assert error < np.linalg.norm(plainly_rounded(x) @ plainly_rounded(weights).T - true)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (1, 1, 1),
        (3, 17, 31),
        (5, 33, 65),
        (13, 100, 600),
        (101, 47, 96),
        (21, 35, 640),
        (31, 99, 768),
    ],
)
def test_products_match_the_twin(backend, format, rows, outputs, inputs):
    weights, x = normal(outputs, inputs, seed=1), normal(rows, inputs)
    got = multiply(backend, packed(backend, format, weights), x)
    assert_product(got, x, as_stored(backend, format, weights), format)
    if inputs > 1:
        error = np.linalg.norm(got - x @ weights.T) / np.linalg.norm(x @ weights.T)
        assert error < {"f32": 1e-6, "f16": 1e-3, "bf16": 4e-3, "int8": 0.02, "int4": 0.11}[format]


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_extreme_values_overflow_no_integer_sum(backend, format):
    signs = np.sign(normal(24, 128))
    signs[0], signs[1], signs[2, ::32] = 1, -1, -1
    signs[3], signs[3, ::32] = 1, -1.001  # all but one weight at the highest level
    x = np.concatenate([signs, signs * 1e20, signs * 1e-20, 0 * signs[:1]])
    weights = as_stored(backend, format, signs)
    error = multiply(backend, packed(backend, format, signs), x) - x.astype(float) @ weights.T
    # Equal inputs all round the same way, by up to 4/124. One overflow would add about 30.
    assert np.all(np.abs(error) <= np.abs(x).max(1, keepdims=True) * 128 * 4.1 / 124)


@pytest.mark.parametrize("width", [128, 256])
def test_values_that_are_extreme_once_mixed_overflow_no_integer_sum(backend, width):
    """Each row meets itself, which makes every run's sum as large as its lengths allow."""
    sizes = np.random.default_rng(0).uniform(0.5, 1, (40, width))
    mixed = np.sign(normal(40, width)) * sizes
    mixed[0], mixed[1] = 1, -1
    for row in range(2, 34):  # fewer in each run, down to two neighbours and to one
        mixed[row] = np.abs(mixed[row]) * (np.arange(width) % 32 < row - 1) * (-1) ** (row // 3)
    rows = (mixed @ linalg.hadamard(width) / width**0.5).astype(np.float32)
    for weight_size, input_size in (1, 1), (1e-5, 1e20), (1e4, 1e-25):
        weights, x = rows * np.float32(weight_size), np.concatenate([rows, -rows]) * input_size
        stored = as_stored(backend, "int8", weights)
        error = multiply(backend, packed(backend, "int8", weights), x) - x.astype(float) @ stored.T
        lengths = np.outer(*(np.linalg.norm(it.astype(float), axis=1) for it in (x, stored)))
        assert np.all(np.abs(error) <= 0.02 * lengths)


@pytest.mark.parametrize(
    ("format", "width"), [*((it, 555) for it in FORMATS), ("int8", 1408), ("int8", 9472)]
)
def test_a_row_does_not_depend_on_its_company(backend, format, width):
    weights, x = normal(75, width, seed=1), normal(110, width)
    x[::7] *= 1000
    matrix = packed(backend, format, weights)
    together = multiply(backend, matrix, x)
    for count in range(1, 15):
        assert np.array_equal(
            multiply(backend, matrix, x[count:][:count]), together[count:][:count]
        )
    other = CpuBackend(threads=5)
    assert np.array_equal(multiply(other, packed(other, format, weights), x), together)


@pytest.mark.parametrize("format", FORMATS)
def test_bias_gate_and_residual(backend, format):
    gate, value, x, biases = (
        normal(43, 43, seed=1),
        normal(43, 43, seed=2),
        normal(6, 43),
        normal(2, 43),
    )
    x[0] *= 100  # far into both of the activation's tails
    g, v = (multiply(backend, packed(backend, format, w), x).astype(float) for w in (gate, value))
    g, v = g + biases[0], v + biases[1]
    matrix = packed(backend, format, gate, value)
    for part in (0, 1):
        matrix.set_bias(part, biases[part])
    got = run(backend, lambda ops: ops.linear(state := ops.input(43), matrix, state), x)
    np.testing.assert_allclose(got, x + g * np.exp(-np.logaddexp(0, -g)) * v, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("format", "width"), [*((it, 45) for it in FORMATS), ("int8", 256)])
def test_copied_rows_keep_their_bits(backend, format, width):
    source, x = packed(backend, format, normal(70, width, seed=1)), normal(3, width)
    rows = np.random.default_rng(0).integers(0, 70, 50).tolist()
    copy = source.blank(50)
    copy.copy_rows(0, source, range(50))
    copy.copy_rows(0, source, rows)
    assert np.array_equal(multiply(backend, copy, x), multiply(backend, source, x)[:, rows])
    for first, bad in ((1, rows), (0, [70]), (-1, [0])):
        with pytest.raises(ValueError, match="outside"):
            copy.copy_rows(first, source, bad)


@pytest.mark.parametrize("width", [1, 7, 64, 1001])
def test_rms_norm(backend, width):
    x, weight = normal(20, width), normal(width)
    x[0] = 0
    got = run(backend, lambda ops: ops.rms_norm(ops.input(width), weight, 1e-5), x)
    expected = x / np.sqrt(np.mean(x.astype(float) ** 2, 1, keepdims=True) + 1e-5) * weight
    np.testing.assert_allclose(got, expected, rtol=2e-6)


@pytest.mark.parametrize("head_dim", [2, 20, 64])
def test_rope(backend, head_dim):
    x, frequencies = normal(5, 3 * head_dim), np.abs(normal(head_dim // 2))

    def forward(ops):
        return ops.rope(
            ops.input(3 * head_dim), ops.rotations(frequencies, 1.25), 2, head_dim, False
        )

    heads = x.reshape(5, 3, 2, -1).astype(float)
    angles = np.arange(9000, 9005, dtype=np.float32)[:, None, None] * frequencies
    turned = (heads[:, :2, 0] + 1j * heads[:, :2, 1]) * 1.25 * np.exp(1j * angles.astype(float))
    heads[:, :2] = np.stack([turned.real, turned.imag], 2)
    np.testing.assert_allclose(
        run(backend, forward, x, cached=9000), heads.reshape(5, -1), atol=2e-6
    )


@pytest.mark.parametrize("format", ["f16", "int8", "int4"])
@pytest.mark.parametrize("is_ordered", [False, True])
def test_many_threads_share_a_wide_row_and_change_nothing(every_isa, format, is_ordered):
    found, width = [], 10 * 1024 + 128
    for backend in CpuBackend(1), CpuBackend(9):
        matrix = packed(backend, format, normal(170, width))
        if is_ordered:
            matrix.set_order(0, np.random.default_rng(0).permutation(width).astype(np.int32))
        found.append([multiply(backend, matrix, normal(rows, width)) for rows in (1, 4, 7)])
    assert all(map(np.array_equal, *found))


@pytest.mark.parametrize("format", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2048), (32, 2880), (70, 256), (512, 1024)])
def test_a_router_in_pieces_is_whole_on_any_threads(every_isa, format, outputs, inputs):
    weights, x, bias = normal(outputs, inputs, seed=1), normal(100, inputs), normal(outputs)
    found = []
    for backend, rows in (CpuBackend(1), 100), (CpuBackend(9), 1), (CpuBackend(3), 13):
        matrix = packed(backend, format, weights)
        matrix.set_bias(0, bias)

        def forward(ops, matrix=matrix):
            state = ops.input(inputs)
            return ops.linear(state, matrix, ops.slice_heads(state, 1, 0, outputs))

        found.append(run(backend, forward, x[:rows]))
    expected = x @ as_stored(backend, format, weights).T + bias + x[:, :outputs]
    np.testing.assert_allclose(found[0], expected, atol=2e-4)
    assert all(np.array_equal(it, found[0][: len(it)]) for it in found)


def test_nothing_unchecked_reaches_a_kernel():
    backend = CpuBackend(1)
    matrix = packed(backend, "f32", normal(8, 8))
    for cause, misuse in {
        "vocabulary": lambda: run(backend, lambda ops: ops.embed(matrix), ids=[8]),
        "wrong width": lambda: multiply(backend, matrix, normal(2, 9)),
        "wrong size": lambda: run(backend, lambda ops: ops.input(9), normal(2, 8)),
        "no such value": lambda: backend.record(lambda ops: ops.linear(3, matrix)),
        "another backend": lambda: multiply(CpuBackend(1), matrix, normal(2, 8)),
        "outside the matrix": lambda: matrix.fill(0, 32, normal(8, 8)),
        "wrong shape": lambda: matrix.fill(0, 0, normal(8, 7)),
        "wrong length": lambda: matrix.set_bias(0, normal(7)),
        "out of range": lambda: backend.matrix("int8", -1, 8),
    }.items():
        with pytest.raises(ValueError, match=cause):
            misuse()
