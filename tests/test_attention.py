"""Paged attention against a slow twin, in a cache whose unused entries are NaN."""

import numpy as np
import pytest
from scipy import linalg

from forerun.backends.contract import CacheShape
from forerun.backends.cpu.backend import CpuBackend, pack
from forerun.batch import Slot, SlotTable
from forerun.pages import PAGE_TOKENS, PageTable

PAGES = 12


def as_int8(heads):
    turn, whole = np.eye(heads.shape[-1]), heads.shape[-1] // 32
    turn[: 32 * whole, : 32 * whole] = np.kron(np.eye(whole), linalg.hadamard(32) / 32**0.5)
    steps = np.abs(heads @ turn).max(-1, keepdims=True).astype(np.float16).astype(float) / 127
    return (heads @ turn / steps).round() * steps @ turn


class Layer:
    def __init__(self, backend, format, heads, kv_heads, head_dim, window=0, pages=PAGES):
        self.format, self.window = format, window
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.width = (heads + 2 * kv_heads) * head_dim
        self.cache = backend.cache(CacheShape(2, kv_heads, head_dim), format, pages)
        self.forward = backend.record(
            lambda ops: ops.attention(ops.input(self.width), self.cache, 1, 0.3)
        )
        self.pages = np.random.default_rng(0).permutation(pages).tolist()
        assert np.isnan(self.feed(np.full((pages * PAGE_TOKENS, self.width), np.nan), 0)).all()

    def rows(self, count, seed=0):
        return np.random.default_rng(seed).standard_normal((count, self.width), np.float32)

    def feed(self, rows, cached, parents=None, held=0):
        table = SlotTable.of(
            [Slot([0] * (held + len(rows)), cached, self.pages, 0, parents, held)], self.window
        )
        return self.forward(pack(table), rows.astype(np.float32)).numpy().copy()

    def twin(self, rows):
        heads = rows.reshape(len(rows), -1, self.head_dim)
        stored = heads[:, self.heads :].astype(np.float16 if self.format == "f16" else np.float32)
        if self.format == "int8":
            stored = as_int8(stored)
        keys, values = np.split(stored.astype(float).repeat(self.heads // self.kv_heads, 1), 2, 1)
        scores = 0.3 * np.einsum("qhd,khd->hqk", heads[:, : self.heads], keys)
        back = np.arange(len(rows))[:, None] - np.arange(len(rows))
        weights = np.exp(scores) * ((back >= 0) & (back < (self.window or np.inf)))
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), values)
        return mixed.reshape(len(rows), -1)


@pytest.fixture(
    params=[
        ("f16", 2, 2, 64),
        ("f32", 6, 2, 20),
        ("f16", 7, 1, 34, 45),
        ("f32", 1, 1, 2, 3),
        ("int8", 4, 2, 64),
        ("int8", 3, 1, 40, 45),
    ],
    ids=str,
)
def layer(request, backend):
    return Layer(backend, *request.param)


def test_a_prompt_matches_the_twin(layer):
    rows = layer.rows(261)
    np.testing.assert_allclose(layer.feed(rows, 0), layer.twin(rows), atol=1e-5)


@pytest.mark.parametrize("chunk", [1, 7, 33])
def test_chunks_give_the_same_bits(layer, chunk):
    rows = layer.rows(150)
    pieces = [layer.feed(rows[at : at + chunk], at) for at in range(0, 150, chunk)]
    assert np.array_equal(np.concatenate(pieces), layer.feed(rows, 0))


@pytest.mark.parametrize("cached", [1, 29, 32, 124, 127, 128])
def test_a_tree_node_has_the_bits_of_its_chain(layer, cached):
    chooser = np.random.default_rng(cached)
    parents = [-1] + [int(chooser.integers(max(0, row - 6), row)) for row in range(1, 40)]
    rows = layer.rows(40, seed=1)
    layer.feed(layer.rows(cached), 0)
    together = layer.feed(rows, cached, parents)
    layer.feed(layer.rows(40, seed=2), cached)
    levels = [
        layer.feed(rows[at : at + 5], cached, parents[: at + 5], at) for at in range(0, 40, 5)
    ]
    assert np.array_equal(np.concatenate(levels), together)
    for row in range(40):
        path = [row]
        while path[0]:
            path.insert(0, parents[path[0]])
        alone = layer.feed(rows[path], cached, range(-1, len(path) - 1))
        assert np.array_equal(alone[-1], together[row])


def test_copied_entries_attend_as_the_originals_did(layer):
    rows = layer.rows(50)
    expected = layer.feed(rows, 0)[-1]
    entries = PageTable(pages=layer.pages).entries
    layer.cache.copy(entries(range(49)), entries(range(107, 156)))
    layer.feed(layer.rows(50, seed=1), 0)
    layer.cache.copy(entries(range(107, 156)), entries(range(49)))
    assert np.array_equal(layer.feed(rows[49:], 49)[0], expected)


@pytest.mark.parametrize("shape", [("f16", 4, 1, 32), ("int8", 2, 2, 32, 700)], ids=str)
def test_a_long_context_has_the_same_bits_however_threads_share_it(every_isa, shape):
    found, parents = [], [-1, 0, 0, 2, 1, 3]
    for threads in (1, 2, 7):
        layer = Layer(CpuBackend(threads), *shape, pages=49)
        rows = layer.rows(1540)
        layer.feed(rows[:1533], 0)
        tree = layer.feed(rows[[1533, 0, 1534, 1535, 1, 1536]], 1533, parents)[[0, 2, 3, 5]]
        found += [tree, np.vstack([layer.feed(rows[at : at + 1], at) for at in range(1533, 1537)])]
    assert all(np.array_equal(it, layer.feed(rows[1500:], 1500)[33:37]) for it in found[:2])
    assert all(np.array_equal(it, found[0]) for it in found)
    np.testing.assert_allclose(found[0], layer.twin(rows)[1533:1537], atol=1e-5)


@pytest.mark.parametrize("format", ["f16", "int8"])
@pytest.mark.parametrize("size", [0, 1e-9, 1e6])
def test_values_beyond_f16_stay_finite(backend, format, size):
    layer = Layer(backend, format, 1, 1, 40)
    assert np.isfinite(layer.feed(layer.rows(3) * size, 0)).all()


def test_entries_outside_the_cache_are_refused(backend):
    layer = Layer(backend, "f16", 1, 1, 8)
    with pytest.raises(ValueError, match="outside the cache"):
        layer.cache.copy([0], [PAGES * PAGE_TOKENS])
    layer.pages = [PAGES]
    with pytest.raises(ValueError, match="outside the cache"):
        layer.feed(layer.rows(1), 0)
