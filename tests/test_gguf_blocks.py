"""The layouts that hold GGUF's types, on every instruction set, against the gguf package."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from forerun.backends.levels import LAYOUTS, Levels
from forerun.models.gguf.blocks import READERS, BlockTensor
from test_kernels import multiply, normal, run
from test_kernels import packed as quantized
from tiny_gguf import blocks

FORMATS = {Type.Q8_0: "q8_0", Type.Q4_0: "int4", Type.Q4_K: "q4_k", Type.MXFP4: "mxfp4"}
READ = [Type[name.upper()] for name in READERS]
# One for each layout.
KINDS = list(
    ({READERS[it.name.lower()].layout: it for it in READ[::-1]} | {"q4_k": Type.Q4_K}).values()
)
KINDS += [Type.Q8_0, Type.Q4_0, Type.MXFP4]
# The error of each type whose codebook is only nearly even, over its weights' size.
UNEVEN = {Type.IQ2_XXS: 0.03, Type.IQ2_XS: 0.03, Type.IQ2_S: 0.03, Type.IQ3_XXS: 0.025}


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=[it.name for it in kinds])


every_type, as_blocks = each(KINDS), each([Type.Q8_0, Type.Q4_0, Type.Q4_K])
every_layout = pytest.mark.parametrize("format", LAYOUTS)


class InMemory(BlockTensor):
    def read(self, start, stop):
        return self.path[start:stop]


def tensor(data, kind):
    shape = gguf.quants.quant_shape_from_byte_shape(data.shape, kind)
    return InMemory(shape, kind.name.lower(), data, 0, data.shape[1])


def packed(backend, kind, *parts):
    first = tensor(parts[0], kind)
    matrix = backend.matrix(FORMATS.get(kind, first.layout), *first.shape, gated=len(parts) == 2)
    for part, data in enumerate(parts):
        for start in range(0, len(data), 32):
            if kind in FORMATS:
                assert matrix.fill_blocks(part, start, data[start : start + 32])
            else:
                assert matrix.fill_levels(part, start, tensor(data, kind).levels(start, start + 32))
    return matrix


def random_levels(format, rows, inputs):
    layout, random = LAYOUTS[format], np.random.default_rng(0)
    codes = random.integers(0, len(layout.grid), (rows, inputs), np.uint8)

    def halves(inputs_each):
        size = rows, -(-inputs // inputs_each), 1 + layout.offsets
        return random.uniform(-1, 1, size).astype(np.float16).astype(np.float32)

    if layout.units:
        return Levels(codes, np.floor(halves(layout.span) * 127.9), halves(256))
    return Levels(codes, halves(layout.span))


def filled(backend, format, levels):
    matrix = backend.matrix(format, *levels.codes.shape)
    assert matrix.fill_levels(0, 0, levels)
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


@each(READ)
def test_a_type_keeps_its_levels(backend, kind):
    data = blocks(normal(67, 512), kind)
    stored, expected = (
        as_stored(backend, packed(backend, kind, data), 67),
        gguf.dequantize(data, kind),
    )
    if READERS[kind.name.lower()].exact:
        assert np.array_equal(stored, expected)
    else:  # the offsets' unit is rounded to float16
        assert np.linalg.norm(stored - expected) < UNEVEN.get(kind, 1e-3) * np.linalg.norm(expected)


@each(READ)
def test_a_type_expands_to_the_same_floats(kind):
    data = blocks(normal(5, 768), kind)
    assert np.array_equal(tensor(data, kind).floats(1, 9), gguf.dequantize(data[1:], kind))


@each([it for it in READ if not it.name.startswith(("Q2", "Q3", "IQ1", "IQ2", "IQ3"))])
def test_a_type_of_four_bits_or_more_keeps_its_size(backend, kind):
    data = blocks(normal(32, 256), kind)
    assert data.nbytes <= packed(backend, kind, data).bytes < 1.03 * data.nbytes


@every_layout
@pytest.mark.parametrize("inputs", [32, 352, 1120])
def test_a_layout_holds_any_whole_groups(backend, format, inputs):
    levels, x = random_levels(format, 37, inputs), normal(30, inputs) + 0.5
    matrix, weights = filled(backend, format, levels), levels.floats(LAYOUTS[format])
    assert np.array_equal(as_stored(backend, matrix, 37), weights)
    assert_product(multiply(backend, matrix, x), x, weights.astype(float))
    pruned = matrix.blank(20)
    pruned.copy_rows(17, matrix, [36, 2])
    assert np.array_equal(
        as_stored(backend, pruned, 20), [*0 * weights[:17], *weights[[36, 2]], 0 * x[0]]
    )


@pytest.mark.parametrize("format", [it for it in LAYOUTS if not it.startswith(("mxfp4", "iq4"))])
@pytest.mark.parametrize("size", [1e-3, 1, 100])
def test_a_layout_quantizes_floats_as_well_as_its_bits_allow(backend, format, size):
    weights = normal(35, 333) * np.float32(size)
    weights[3] = 0
    stored = as_stored(backend, quantized(backend, format, weights), 35)
    assert np.linalg.norm(stored - weights) < 1.5 / len(LAYOUTS[format].grid) * np.linalg.norm(
        weights
    )
    assert not stored[3].any()


def test_columns_can_be_out_of_order(backend):
    levels, x = random_levels("q4_1", 20, 96), normal(9, 96)
    order = np.random.default_rng(0).permutation(96).astype(np.int32)
    plain, matrix = (filled(backend, "q4_1", levels) for _ in range(2))
    matrix.set_order(0, order)
    pruned = matrix.blank(20)
    pruned.copy_rows(0, matrix, range(20))
    for each in (matrix, pruned):
        assert np.array_equal(
            multiply(backend, each, x), multiply(backend, plain, x.take(order, 1))
        )
        assert np.array_equal(as_stored(backend, each, 20)[:, order], as_stored(backend, plain, 20))
    for wrong in (order[1:], order + 1, order // 2):
        with pytest.raises(ValueError, match="each input once"):
            matrix.set_order(0, wrong)


def test_a_matrix_adopts_packed_weights_and_never_writes_them(backend):
    levels, x = random_levels("q6_k", 40, 288), normal(3, 288)
    source, matrix = filled(backend, "q6_k", levels), backend.matrix("q6_k", 40, 288)
    expected = multiply(backend, source, x)
    with pytest.raises(ValueError, match="wrong size"):
        matrix.adopt(source.packed[64:])
    matrix.adopt(source.packed)
    del source
    assert np.array_equal(multiply(backend, matrix, x), expected)
    with pytest.raises(ValueError, match="adopted"):
        matrix.fill_levels(0, 0, levels)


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


@every_layout
@pytest.mark.parametrize("pick", [np.argmin, np.argmax])
def test_extreme_levels_overflow_no_integer_sum(backend, format, pick):
    levels = random_levels(format, 16, 256)
    levels.codes[:] = pick(LAYOUTS[format].grid)
    weights = levels.floats(LAYOUTS[format]).astype(float)
    x = np.concatenate([np.sign(weights), np.ones((1, 256)), -np.ones((1, 256))]).astype(np.float32)
    error = multiply(backend, filled(backend, format, levels), x) - x @ weights.T
    # Equal inputs can all be rounded the same way, by up to 4/124.
    assert np.all(np.abs(error) <= 0.033 * np.abs(weights).sum(1))


@as_blocks
@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_scale_that_is_not_finite_is_reported(backend, kind, scale):
    data = blocks(normal(20, 256), kind)
    data[19, :2] = np.float16([scale]).view(np.uint8)
    assert not backend.matrix(FORMATS[kind], 20, 256).fill_blocks(0, 0, data)


@as_blocks
def test_rows_of_the_wrong_length_are_refused(backend, kind):
    with pytest.raises(ValueError):
        backend.matrix(FORMATS[kind], 20, 512).fill_blocks(0, 0, blocks(normal(20, 256), kind))


@every_layout
def test_bad_levels_are_refused(backend, format):
    levels, matrix = random_levels(format, 20, 288), backend.matrix(format, 20, 288)
    for at in range(1, 2 + LAYOUTS[format].units):
        broken = [it if it is None else it.copy() for it in levels]
        broken[at][19, -1, -1] = np.nan
        assert not matrix.fill_levels(0, 0, Levels(*broken))
        broken[at] = broken[at][1:]
        with pytest.raises(ValueError, match="wrong shape"):
            matrix.fill_levels(0, 0, Levels(*broken))


@pytest.mark.parametrize("format", ["fit4", "q5_0", "fit6"])
def test_a_matrix_measures_its_inputs_and_fits_the_largest_best(backend, format):
    weights, x = normal(64, 300, seed=1), normal(50, 300)
    x[:, 5::32] *= 30
    plain, matrix = (quantized(backend, format, weights) for _ in range(2))
    matrix.measure_inputs()
    for rows in x[:7], x[7:]:
        multiply(backend, matrix, rows)
    squares = matrix.take_squares()
    assert np.allclose(squares, [(x**2).sum(0)], rtol=1e-5)
    matrix.set_importance(squares)
    assert matrix.fill(0, 0, weights)
    errors = [
        np.linalg.norm(x @ (as_stored(backend, it, 64) - weights).T) for it in (plain, matrix)
    ]
    assert errors[1] < 0.5 * errors[0]
