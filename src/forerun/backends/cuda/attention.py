"""Paged attention over chunks, chains and trees, with one order of sums for all three.

Keys fall into blocks by absolute position, and the blocks are dealt in turn to a fixed number of
lanes. A program takes one lane for one tile of a slot's rows, and a second kernel merges the lanes.
That spreads even one decoding row over the GPU. In a lane that holds part of a draft, each node
goes alone and gathers its ancestors into the places that they would have in a chain.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from forerun.backends.cuda.buffers import Value
from forerun.backends.cuda.gpu import Gpu, Launch, launch
from forerun.backends.cuda.packing import (
    CACHED,
    FED,
    HELD,
    MAX_DEPTH,
    PAGE_TOKENS,
    PAGES,
    PREFILL,
    TWO_WAY,
    Packed,
)

LANES = tl.constexpr(8)
_KEYS = tl.constexpr(64)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a block that a row does not see changes nothing
_LISTED = tl.constexpr(128)  # tokens at a time


class Jobs(NamedTuple):
    """The (tile, lane) pairs of a batch, which all layers share."""

    listed: torch.Tensor  # the first token * LANES + the lane, and the count of tokens
    length: torch.Tensor


class Partial(NamedTuple):
    """For each row, lane and head."""

    sums: torch.Tensor
    tops: torch.Tensor
    totals: torch.Tensor


def query_dtype(layer: torch.Tensor) -> torch.dtype:
    """In which keys and values are multiplied too."""
    return torch.float16 if layer.dtype == torch.int8 else layer.dtype


def tile_shape(group: int, layer: torch.Tensor) -> tuple[int, int]:
    """A tile's tokens and its rows. The heads that share keys are rows of one tile."""
    is_small = query_dtype(layer).itemsize * layer.shape[-1] <= 256
    rows = max(64 if is_small else 16, triton.next_power_of_2(group))
    return rows // group, rows


def list_jobs(packed: Packed, tile_tokens: int, jobs: Jobs) -> Launch:
    fields = packed.table, packed.token_count, packed.records, packed.rows_in_slot
    return launch(_list_jobs, (1,), *fields, *jobs, TILE_TOKENS=tile_tokens)


def attend(
    gpu: Gpu,
    packed: Packed,
    jobs: Jobs,
    queries: Value,
    layer: torch.Tensor,
    sizes: torch.Tensor | None,
    scale: float,
    partial: Partial,
) -> Launch:
    _, _, kv_heads, head_dim = layer.shape
    group, dimensions = queries.width // head_dim // kv_heads, _padded(head_dim)
    step = _KEYS.value if dimensions <= 256 else 16  # wide heads would overflow shared memory
    stage_bytes = len(layer) * step * dimensions * query_dtype(layer).itemsize
    return launch(
        _attend,
        (triton.cdiv(2 * gpu.processors, kv_heads), kv_heads),
        *(queries.data, *_planes(layer), *_planes(sizes), *partial, *jobs),
        *(packed.table, packed.records, packed.mask_offsets, packed.ancestors, float(scale)),
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        DIMENSIONS=dimensions,
        TILE_ROWS=tile_shape(group, layer)[1],
        STEP=step,
        num_stages=2 if 3 * stage_bytes <= gpu.shared_bytes else 1,
    )


def merge(
    packed: Packed, partial: Partial, head_dim: int, sinks: torch.Tensor | None, out: Value
) -> Launch:
    heads, at_once = out.width // head_dim, 4
    return launch(
        _merge,
        (out.rows.bound, triton.cdiv(heads, at_once)),
        *(*partial, sinks, packed.mask_offsets, out.data, out.rows.live),
        HEADS=heads,
        AT_ONCE=at_once,
        HEAD_DIM=head_dim,
        DIMENSIONS=_padded(head_dim),
    )


def _planes(layer: torch.Tensor | None) -> list[torch.Tensor | None]:
    """The keys' and the values', or None for each that there is not."""
    return [*(() if layer is None else layer), None, None][:2]


def _padded(head_dim: int) -> int:
    return max(16, int(triton.next_power_of_2(head_dim)))


@triton.jit
def _list_jobs(
    table: tl.tensor,
    token_count: tl.tensor,
    records: tl.tensor,
    rows_in_slot: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    TILE_TOKENS: tl.constexpr,
) -> None:
    tokens = tl.load(token_count)
    done = tokens * 0
    for first in range(0, tokens * LANES, _LISTED * LANES):
        job = first + tl.arange(0, _LISTED * LANES)
        token, lane, live = job // LANES, job % LANES, job < tokens * LANES
        record = table + tl.load(records + token, live, 0)
        row, fed = tl.load(rows_in_slot + token, live, 0), tl.load(record + FED, live, 0)
        cached, is_draft = tl.load(record + CACHED, live, 0), tl.load(record + PREFILL, live) == 0
        size = tl.minimum(fed - row, TILE_TOKENS)
        sees_all = is_draft | (tl.load(table + TWO_WAY) != 0)
        end = cached + tl.where(sees_all, tl.load(record + HELD, live, 0) + fed, row + size)
        first_block = cached // _KEYS
        alone = is_draft & (
            ((lane - first_block) & (LANES - 1)) <= (end - 1) // _KEYS - first_block
        )
        wanted = live & (lane * _KEYS < end) & (alone | (row % TILE_TOKENS == 0))
        place = done + tl.cumsum(wanted.to(tl.int32), 0) - 1
        tl.store(listed + 2 * place, job, wanted)
        tl.store(listed + 2 * place + 1, tl.where(alone, 1, size), wanted)
        done += tl.sum(wanted.to(tl.int32))
    tl.store(count, done)


@triton.jit
def _entries(
    plane: tl.tensor,
    sizes: tl.tensor,
    vectors: tl.tensor,
    used: tl.tensor,
    dimensions: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    inside = used[:, None] & (dimensions < HEAD_DIM)[None, :]
    entries = tl.load(plane + vectors * HEAD_DIM + dimensions[None, :], inside, 0)
    if sizes is not None:
        scales = tl.load(sizes + vectors, used[:, None], 0).to(tl.float32) * (1 / 127)
        entries = (entries.to(tl.float32) * scales).to(tl.float16)
    return entries


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_sizes: tl.tensor,
    value_sizes: tl.tensor,
    all_sums: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    table: tl.tensor,
    records: tl.tensor,
    mask_offsets: tl.tensor,
    ancestors: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMENSIONS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,  # keys of a block that are taken at a time
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head, rows, dimensions = tl.program_id(1), tl.arange(0, TILE_ROWS), tl.arange(0, DIMENSIONS)
    heads, real = kv_head * GROUP + rows % GROUP, (dimensions < HEAD_DIM)[None, :]
    for index in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        job = tl.load(listed + 2 * index)
        first, lane = job // LANES, job % LANES
        live = rows // GROUP < tl.load(listed + 2 * index + 1)
        tokens = (first + rows // GROUP).to(tl.int64)
        starts = tl.load(mask_offsets + 2 * tokens, live, 2**30)
        ends = tl.load(mask_offsets + 2 * tokens + 1, live, 0)
        start, end = tl.min(starts), tl.max(ends)
        record = table + tl.load(records + first)
        pages = table + tl.load(record + PAGES)
        draft_start = tl.where(tl.load(record + PREFILL) == 0, tl.load(record + CACHED), end)
        own = ((tokens * HEADS + heads) * HEAD_DIM)[:, None] + dimensions[None, :]
        tile = tl.load(queries + own, live[:, None] & real, 0)

        top = tl.full((TILE_ROWS,), _NO_SCORE, tl.float32)
        total = tl.zeros((TILE_ROWS,), tl.float32)
        sums = tl.zeros((TILE_ROWS, DIMENSIONS), tl.float32)
        first_block = start // _KEYS + ((lane - start // _KEYS) & (LANES - 1))
        STEPS: tl.constexpr = _KEYS // STEP
        for step in range(tl.cdiv(tl.maximum(tl.cdiv(end, _KEYS) - first_block, 0), LANES) * STEPS):
            turn = step // STEPS
            block = first_block + turn * LANES
            positions = block * _KEYS + (step - turn * STEPS) * STEP + tl.arange(0, STEP)
            used, depths = (positions >= start) & (positions < end), positions - draft_start
            columns = tl.load(ancestors + first * MAX_DEPTH + depths, used & (depths >= 0), 0)
            places = tl.where(depths >= 0, draft_start + columns, positions)
            page = tl.load(pages + places // PAGE_TOKENS, used, 0).to(tl.int64)
            entries = page * PAGE_TOKENS + places % PAGE_TOKENS
            vectors = (entries * KV_HEADS + kv_head)[:, None]
            block_keys = _entries(keys, key_sizes, vectors, used, dimensions, HEAD_DIM)
            if values is None:  # a latent cache
                block_values = block_keys
            else:
                block_values = _entries(values, value_sizes, vectors, used, dimensions, HEAD_DIM)

            scores = tl.dot(tile, tl.trans(block_keys), input_precision="ieee") * scale
            seen = (positions[None, :] >= starts[:, None]) & (positions[None, :] < ends[:, None])
            scores = tl.where(seen, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            fading = tl.where(new_top == top, 1.0, tl.exp(top - new_top))
            weights = tl.exp(scores - new_top[:, None])
            total, top = total * fading + tl.sum(weights, 1), new_top
            sums *= fading[:, None]
            sums = tl.dot(weights.to(tile.dtype), block_values, sums, input_precision="ieee")

        parts = (tokens * LANES + lane) * HEADS + heads
        tl.store(tops + parts, top, live)
        tl.store(totals + parts, total, live)
        spread = (parts * HEAD_DIM)[:, None] + dimensions[None, :]
        tl.store(all_sums + spread, sums, live[:, None] & real)


@triton.jit
def _merge(
    all_sums: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    mask_offsets: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMENSIONS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live):
        return
    lanes, dimensions = tl.arange(0, LANES), tl.arange(0, DIMENSIONS)
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    filled = (lanes * _KEYS < tl.load(mask_offsets + 2 * row + 1))[:, None] & (heads < HEADS)[
        None, :
    ]
    parts = (row * LANES + lanes[:, None]) * HEADS + heads[None, :]
    top = tl.load(tops + parts, filled, _NO_SCORE)
    highest = tl.max(top, 0)
    if sinks is not None:
        sink = tl.load(sinks + heads, heads < HEADS, 0)
        highest = tl.maximum(highest, sink)
    shares = tl.exp(top - highest[None, :])
    total = tl.sum(tl.load(totals + parts, filled, 0) * shares, 0)
    if sinks is not None:
        total += tl.exp(sink - highest)
    spread = parts[:, :, None] * HEAD_DIM + dimensions[None, None, :]
    sums = tl.load(
        all_sums + spread, filled[:, :, None] & (dimensions < HEAD_DIM)[None, None, :], 0
    )
    attended = tl.sum(sums * shares[:, :, None], 0) / tl.where(total > 0, total, 1.0)[:, None]
    places = ((row * HEADS + heads) * HEAD_DIM)[:, None] + dimensions[None, :]
    inside = (heads < HEADS)[:, None] & (dimensions < HEAD_DIM)[None, :]
    tl.store(out + places, attended.to(out.dtype.element_ty), inside)
