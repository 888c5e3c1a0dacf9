"""Attention over a cache whose unused entries hold NaN."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from forerun.backends.contract import Backend, Floats, Format, Ops, OptionalOps, Tensor
from forerun.batch import Slot, SlotTable
from forerun.conformance import reference_ops
from forerun.conformance.checking import close, noise, same
from forerun.models.cache_layout import KvSpec, LayerCache
from forerun.pages import PAGE_TOKENS, pages_for


class Case(NamedTuple):
    format: Format
    heads: int
    kv_heads: int
    head_dim: int
    cached: int  # before the rows that are checked
    window: int = 0
    first_seen: int = 0
    sliding: bool = False  # the window and the pages are those of `layer_attention`
    has_sinks: bool = False
    is_shared: bool = False  # the layer that attends is not the one that stores
    is_latent: bool = False


CASES = {
    "f16 cache": Case("f16", 8, 2, 128, 571),
    "f32 cache": Case("f32", 3, 1, 24, 121, first_seen=1),
    "window": Case("f16", 2, 2, 64, 250, window=70),
}
LAYER_CASES = {
    "sliding": Case("f16", 4, 1, 64, 250, window=70, sliding=True),
    "sinks, shared cache": Case("f16", 4, 2, 32, 121, has_sinks=True, is_shared=True),
}
INT8_CASES = {
    "int8 cache": Case("int8", 4, 2, 80, 121, window=70),
}
_TOLERANCES = {"f32": 1e-5, "f16": 5e-3, "int8": 4e-2}  # int8's reference is not quantized
LATENT = Case("f16", 3, 1, 296, 121, is_latent=True)
_ROWS = 12
_PARENTS = [-1, 0, 0, 2, 1, 2, 5, 3, 6, 8, 4, 9, 11, 12, 7, 13, 15, 16, 17]
_PATH = [0, 2, 5, 6, 8, 9, 11, 12, 13, 15, 16, 17]  # the tree's rows that hold the sequence


class _Rig:
    def __init__(self, backend: Backend, case: Case, pages: int) -> None:
        self._backend, self._case = backend, case
        self.cache = cache = backend.cache(
            KvSpec(case.kv_heads, case.head_dim, 0, case.is_latent).shape(2), case.format, pages
        )
        self.query_width, kv_width = (
            case.heads * case.head_dim,
            (2 - case.is_latent) * case.kv_heads * case.head_dim,
        )
        self.width, self.scale = self.query_width + kv_width, case.head_dim**-0.5
        layer = LayerCache(cache, 1, 1 if case.sliding else None)
        self.sinks = 4 + noise(case.heads) if case.has_sinks else None

        def attend(ops: Ops) -> Tensor:
            x = ops.input(self.width)
            if case.is_shared:
                layer.attend(ops, x, self.scale)
                x = cast(OptionalOps, ops).slice_heads(x, 1, 0, self.query_width)
            return layer.attend(ops, x, self.scale, not case.is_shared, self.sinks)

        self._attend = backend.record(attend)

        def store(ops: Ops) -> Tensor:
            ops.store(kv := ops.input(kv_width), cache, 1)
            return kv

        self._store = backend.record(store)

    def store(self, rows: Floats, pages: Sequence[int]) -> None:
        batch = self._backend.preprocess(SlotTable.of([Slot([0] * len(rows), 0, pages, 0)]))
        self._store(batch, np.ascontiguousarray(rows[:, self.query_width :]))

    def attend(self, rows: Floats, *slots: Slot, two_way: bool = False) -> Floats:
        table = SlotTable.of(slots, self._case.window, self._case.first_seen)
        if self._case.sliding:  # the full layers have other pages, and no window
            table = SlotTable.of([it._replace(pages=[0] * len(it.pages)) for it in slots])
            table = table.with_sliding([it.pages for it in slots], [3, self._case.window])
        batch = self._backend.preprocess(replace(table, two_way=two_way))
        return self._attend(batch, rows).numpy().copy()


def check_attention(backend: Backend, case: Case) -> float:
    """A chunk must match the reference. Single rows, a chain and a tree must have its bits."""
    cached, count = case.cached, pages_for(case.cached + len(_PARENTS))
    rig = _Rig(backend, case, count + 1)
    pages = np.random.default_rng(0).permutation(count).tolist()
    text = noise(cached + _ROWS, rig.width)
    own = text[cached:]

    def reset() -> None:
        rows = np.full((count * PAGE_TOKENS, rig.width), np.nan, np.float32)
        rows[case.first_seen : cached] = text[case.first_seen : cached]
        rig.store(rows, pages)

    def draft(parents: Sequence[int], done: int = 0, held: int = 0) -> Slot:
        return Slot([0] * len(parents), cached + done, pages, 0, parents, held)

    reset()
    found = rig.attend(own, Slot([0] * _ROWS, cached, pages, 0))
    stored = text[:, rig.query_width :].astype(np.float16 if case.format == "f16" else np.float32)
    keys, values = stored.reshape(len(text), -1, case.kv_heads, case.head_dim).swapaxes(0, 1)[
        [0, -1]
    ]
    expected = []
    for end, row in enumerate(own, cached + 1):
        seen = slice(max(case.first_seen, end - case.window if case.window else 0), end)
        query = row[: rig.query_width].reshape(case.heads, -1)
        expected.append(
            reference_ops.attention(query, keys[seen], values[seen], rig.scale, rig.sinks)
        )
    error = close("attention", found, expected, _TOLERANCES[case.format])

    reset()
    alone = [rig.attend(own[at : at + 1], draft([-1], at)) for at in range(7)]
    same("decoded rows and a chunk's", np.vstack(alone), found[:7])
    neighbour = Slot([0] * 23, 0, [count], 0)
    chain = rig.attend(np.vstack([text[:23], own[7:]]), neighbour, draft(range(-1, 4), 7))
    same("a chain's rows and a chunk's", chain[23:], found[7:])

    reset()
    nodes = noise(len(_PARENTS), rig.width, seed=1)
    nodes[_PATH] = own
    same("a tree's rows and a chunk's", rig.attend(nodes, draft(_PARENTS))[_PATH], found)
    reset()
    levels = (
        rig.attend(nodes[:9], draft(_PARENTS[:9])),
        rig.attend(nodes[9:], draft(_PARENTS, 0, 9)),
    )
    same("the rows of a tree in two passes and a chunk's", np.vstack(levels)[_PATH], found)

    def entries(columns: Sequence[int]) -> list[int]:
        places = (divmod(cached + column, PAGE_TOKENS) for column in columns)
        return [pages[page] * PAGE_TOKENS + offset for page, offset in places]

    rig.cache.copy(entries(_PATH[1:-1]), entries(range(1, _ROWS - 1)))
    same("a row after a kept path and a chunk's", rig.attend(own[-1:], draft([-1], 11)), found[-1:])
    return error


def check_two_way(backend: Backend) -> float:
    """A block of 40 rows crosses the end of a page, and of a tile of rows."""
    case, rows = Case("f32", 4, 2, 32, 250, window=70), 40
    count = pages_for(case.cached + rows)
    rig, block = _Rig(backend, case, count + 1), Slot([0] * rows, case.cached, range(count), 0)
    text = noise(case.cached + rows, rig.width)
    stored = np.full((count * PAGE_TOKENS, rig.width), np.nan, np.float32)
    stored[: case.cached], own = text[: case.cached], text[case.cached :]
    rig.store(stored, block.pages)
    found = rig.attend(own, block, two_way=True)
    both = rig.attend(np.vstack([text[:5], own]), Slot([0] * 5, 0, [count], 0), block, two_way=True)
    same("a block's bits in two batches", both[5:], found)
    keys, values = text[:, rig.query_width :].reshape(len(text), 2, 2, -1).swapaxes(0, 1)
    expected = [
        reference_ops.attention(
            row[: rig.query_width].reshape(case.heads, -1), keys[at:], values[at:], rig.scale, None
        )
        for at, row in enumerate(own, case.cached + 1 - case.window)
    ]
    return close("attention", found, expected, 1e-5)
