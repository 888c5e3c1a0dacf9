"""The formats that hold GGUF's blocks, on every instruction set, against the gguf package."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from forerun.backends.cpu import _native
from test_kernels import multiply, normal, run
from tiny_gguf import blocks

FORMATS = {Type.Q8_0: "q8_0", Type.Q4_0: "int4", Type.Q4_K: "q4_k"}
every_type = pytest.mark.parametrize("kind", FORMATS, ids=FORMATS.values())


def packed(backend, kind, *parts):
    shape = gguf.quants.quant_shape_from_byte_shape(parts[0].shape, kind)
    matrix = backend.matrix(FORMATS[kind], *shape, gated=len(parts) == 2)
    for part, data in enumerate(parts):
        for start in range(0, len(data), 32):
            assert matrix.fill_blocks(part, start, data[start : start + 32])
    return matrix


def as_stored(backend, matrix, rows):
    return run(backend, lambda ops: ops.embed(matrix), ids=list(range(rows)))


def assert_product(got, x, weights):
    """Only the inputs are rounded, each by at most 4/124 of the largest."""
    step = 0.05 * np.abs(x).max(1, keepdims=True)
    error = np.abs(got - x.astype(float) @ weights.T)
    assert np.all(error <= step * np.linalg.norm(weights, axis=1))


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0])
def test_q8_0_and_q4_0_are_stored_without_loss(backend, kind):
    data = blocks(normal(67, 96) * np.logspace(-6, 3, 67)[:, None], kind)
    data[:, 2:18] = np.random.default_rng(0).integers(0, 256, (67, 16))  # -128 too
    stored = as_stored(backend, packed(backend, kind, data), 67)
    assert np.array_equal(stored, gguf.dequantize(data, kind))


def test_q4_k_keeps_its_levels_and_minimums(backend):
    data = blocks(normal(67, 512), Type.Q4_K)
    stored = as_stored(backend, packed(backend, Type.Q4_K, data), 67).reshape(67, -1, 32)
    expected = gguf.dequantize(data, Type.Q4_K).reshape(67, -1, 32)
    # A group's scale and centre are each rounded to float16.
    assert np.all(np.abs(stored - expected).max(2) <= 1.5e-3 * np.abs(expected).max(2))


def test_q6_k_expands_to_the_same_floats(backend):
    data, weights = blocks(normal(5, 768), Type.Q6_K), np.empty((5, 768), np.float32)
    _native.expand_q6_k(backend.kernels, data, weights)
    assert np.array_equal(weights, gguf.dequantize(data, Type.Q6_K))
    with pytest.raises(ValueError, match="wrong shape"):
        _native.expand_q6_k(backend.kernels, data, weights[:4])


@every_type
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 256), (5, 33, 768), (53, 70, 256)])
def test_products_match_the_dequantized_weights(backend, kind, rows, outputs, inputs):
    data, x = blocks(normal(outputs, inputs, seed=1), kind), normal(rows, inputs) + 0.5
    weights = gguf.dequantize(data, kind).astype(float)
    got = multiply(backend, packed(backend, kind, data), x)
    assert_product(got, x, weights)
    if outputs > 1:
        assert np.linalg.norm(got - x @ weights.T) < 0.025 * np.linalg.norm(x @ weights.T)


@every_type
def test_a_gated_product(backend, kind):
    gate, up = (blocks(normal(45, 256, seed=seed) / 16, kind) for seed in (1, 2))
    x = normal(7, 256)
    gates, ups = (multiply(backend, packed(backend, kind, each), x) for each in (gate, up))
    got = multiply(backend, packed(backend, kind, gate, up), x)
    assert np.allclose(got, gates / (1 + np.exp(-gates)) * ups, rtol=1e-4, atol=1e-6)


@every_type
def test_a_row_has_the_same_bits_among_any_number_of_rows(backend, kind):
    matrix, x = packed(backend, kind, blocks(normal(70, 512), kind)), normal(61, 512)
    together = multiply(backend, matrix, x)
    for count in (1, 2, 3, 4, 5, 7, 8, 13, 32):
        assert np.array_equal(multiply(backend, matrix, x[-count:]), together[-count:])


@every_type
@pytest.mark.parametrize("levels", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_levels_overflow_no_integer_sum(backend, kind, levels):
    data = blocks(normal(16, 256), kind).reshape(16, -1, gguf.GGML_QUANT_SIZES[kind][1])
    data[..., 16 if kind == Type.Q4_K else 2 :] = levels
    data = data.reshape(16, -1)
    weights = gguf.dequantize(data, kind).astype(float)
    x = np.concatenate([np.sign(weights), np.ones((1, 256)), -np.ones((1, 256))]).astype(np.float32)
    error = multiply(backend, packed(backend, kind, data), x) - x @ weights.T
    # Equal inputs can all be rounded the same way, by up to 4/124.
    assert np.all(np.abs(error) <= 0.033 * np.abs(weights).sum(1))


@every_type
@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_scale_that_is_not_finite_is_reported(backend, kind, scale):
    data = blocks(normal(20, 256), kind)
    data[19, :2] = np.float16([scale]).view(np.uint8)
    assert not backend.matrix(FORMATS[kind], 20, 256).fill_blocks(0, 0, data)


@every_type
def test_rows_of_the_wrong_length_are_refused(backend, kind):
    with pytest.raises(ValueError):
        backend.matrix(FORMATS[kind], 20, 512).fill_blocks(0, 0, blocks(normal(20, 256), kind))
