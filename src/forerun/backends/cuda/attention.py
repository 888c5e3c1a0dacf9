"""Paged attention over chunks, chains and trees, with one order of sums for all three.

Keys fall into runs by absolute position, and the runs are dealt in turn to a fixed number of lanes.
Each lane has a softmax of its own, and the lanes are folded in order. A prompt has enough tiles of
rows to fill the GPU, so one program takes a tile through all its lanes. The few rows of a reply are
spread: each lane has a program, and a second kernel folds them. In a lane that holds part of a
draft, each node goes alone and gathers its ancestors into their places in a chain.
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

LANES = tl.constexpr(32)
SPREAD_ROWS = tl.constexpr(256)  # the first of a batch, which bounds the partial sums
_SPREAD_CHUNK = tl.constexpr(128)  # the longest that is spread
_RUN = tl.constexpr(256)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that keys that a row does not see change nothing
_LISTED = tl.constexpr(32)  # tokens at a time


class Jobs(NamedTuple):
    """The tiles of a batch and their lanes, which all layers share."""

    listed: torch.Tensor  # the first token * LANES + the lane, and the count of tokens
    length: torch.Tensor
    spread: torch.Tensor  # whether each token is. If not, its job has lane 0 and takes them all


class Partial(NamedTuple):
    """For each spread row, lane and head."""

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
    sinks: torch.Tensor | None,
    out: Value,
) -> Launch:
    _, _, kv_heads, head_dim = layer.shape
    group, dimensions = queries.width // head_dim // kv_heads, _padded(head_dim)
    _, rows = tile_shape(group, layer)
    step = 64 if dimensions <= 256 else 16  # wide heads would overflow shared memory
    stage_bytes = len(layer) * step * dimensions * query_dtype(layer).itemsize
    return launch(
        _attend,
        (triton.cdiv(2 * gpu.processors, kv_heads), kv_heads),
        *(queries.data, *_planes(layer), *_planes(sizes), *partial, sinks, out.data, *jobs),
        *(packed.table, packed.records, packed.mask_offsets, packed.ancestors, float(scale)),
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        DIMENSIONS=dimensions,
        TILE_ROWS=rows,
        STEP=step,
        num_warps=8 if rows * dimensions > 8192 else 4,  # so that the sums fit in registers
        # Of four stages, two fetch a draft's path and the pages, and two the keys and values.
        num_stages=4 if 3 * stage_bytes <= gpu.shared_bytes else 1,
    )


def merge(
    packed: Packed,
    jobs: Jobs,
    partial: Partial,
    head_dim: int,
    sinks: torch.Tensor | None,
    out: Value,
) -> Launch:
    heads, at_once = out.width // head_dim, 4
    return launch(
        _merge,
        (min(out.rows.bound, SPREAD_ROWS.value), triton.cdiv(heads, at_once)),
        *(*partial, sinks, packed.mask_offsets, jobs.spread, out.data, out.rows.live),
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
    spread: tl.tensor,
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
        is_spread = (token - row + fed <= SPREAD_ROWS) & (is_draft | (fed <= _SPREAD_CHUNK))
        tl.store(spread + token, is_spread.to(tl.int32), live & (lane == 0))
        first_run = cached // _RUN
        has_draft = ((lane - first_run) & (LANES - 1)) <= (end - 1) // _RUN - first_run
        alone = is_draft & (has_draft | ~is_spread)
        has_job = tl.where(is_spread, lane * _RUN < end, lane == 0)
        wanted = live & has_job & (alone | (row % TILE_TOKENS == 0))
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
def _fold(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    lane_top: tl.tensor,
    lane_total: tl.tensor,
    lane_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A side that has seen no key leaves the other's bits as they are."""
    new_top = tl.maximum(top, lane_top)
    old, new = _fading(top, new_top), _fading(lane_top, new_top)
    return new_top, total * old + lane_total * new, sums * old[:, None] + lane_sums * new[:, None]


@triton.jit
def _fading(top: tl.tensor, new_top: tl.tensor) -> tl.tensor:
    return tl.where(new_top == top, 1.0, tl.exp(top - new_top))


@triton.jit
def _normalized(
    top: tl.tensor, total: tl.tensor, sums: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        _, total, sums = _fold(top, total, sums, tl.load(sinks + heads), 1.0, 0.0)
    return sums * (1 / tl.where(total > 0, total, 1.0))[:, None]


@triton.jit
def _cache_entries(
    pages: tl.tensor,
    ancestors: tl.tensor,
    positions: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    draft_start: tl.tensor,
) -> tl.tensor:
    used, depths = (positions >= start) & (positions < end), positions - draft_start
    columns = tl.load(ancestors + depths, used & (depths >= 0), 0)
    places = tl.where(depths >= 0, draft_start + columns, positions)
    return tl.load(pages + places // PAGE_TOKENS, used, 0) * PAGE_TOKENS + places % PAGE_TOKENS


@triton.jit
def _positions(first_run: tl.tensor, step: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Of a lane's keys, in a step."""
    STEPS: tl.constexpr = _RUN // STEP
    turn = step // STEPS
    return (first_run + turn * LANES) * _RUN + (step - turn * STEPS) * STEP + tl.arange(0, STEP)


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
    sinks: tl.tensor,
    out: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    spread: tl.tensor,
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
    STEP: tl.constexpr,  # keys at a time
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head, rows, dimensions = tl.program_id(1), tl.arange(0, TILE_ROWS), tl.arange(0, DIMENSIONS)
    heads, real = kv_head * GROUP + rows % GROUP, (dimensions < HEAD_DIM)[None, :]
    for index in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        job = tl.load(listed + 2 * index)
        first, own_lane = job // LANES, job % LANES
        is_spread = tl.load(spread + first) != 0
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
        path, last_run = ancestors + first * MAX_DEPTH, (end - 1) // _RUN
        STEPS: tl.constexpr = _RUN // STEP
        for lane in range(
            own_lane, tl.where(is_spread, own_lane, tl.minimum(last_run, LANES - 1)) + 1
        ):
            first_run = start // _RUN + ((lane - start // _RUN) & (LANES - 1))
            runs = tl.cdiv(tl.maximum(last_run + 1 - first_run, 0), LANES)
            is_last = ((last_run - lane) & (LANES - 1)) == 0
            steps = runs * STEPS - tl.where(is_last, STEPS - 1 - (end - 1) % _RUN // STEP, 0)
            lane_top = tl.full((TILE_ROWS,), _NO_SCORE, tl.float32)
            lane_total = tl.zeros((TILE_ROWS,), tl.float32)
            lane_sums = tl.zeros((TILE_ROWS, DIMENSIONS), tl.float32)
            for step in range(steps):
                positions = _positions(first_run, step, STEP)
                used = (positions >= start) & (positions < end)
                entries = _cache_entries(pages, path, positions, start, end, draft_start)
                vectors = (entries.to(tl.int64) * KV_HEADS + kv_head)[:, None]
                own_keys = _entries(keys, key_sizes, vectors, used, dimensions, HEAD_DIM)
                if values is None:  # a latent cache
                    own_values = own_keys
                else:
                    own_values = _entries(values, value_sizes, vectors, used, dimensions, HEAD_DIM)

                scores = tl.dot(tile, tl.trans(own_keys), input_precision="ieee") * scale
                seen = (positions[None, :] >= starts[:, None]) & (
                    positions[None, :] < ends[:, None]
                )
                scores = tl.where(seen, scores, -float("inf"))
                new_top = tl.maximum(lane_top, tl.max(scores, 1))
                fading, weights = _fading(lane_top, new_top), tl.exp(scores - new_top[:, None])
                lane_total, lane_top = lane_total * fading + tl.sum(weights, 1), new_top
                lane_sums *= fading[:, None]
                lane_sums = tl.dot(
                    weights.to(tile.dtype), own_values, lane_sums, input_precision="ieee"
                )
            top, total, sums = _fold(top, total, sums, lane_top, lane_total, lane_sums)

        if is_spread:
            parts = (tokens * LANES + own_lane) * HEADS + heads
            tl.store(tops + parts, top, live)
            tl.store(totals + parts, total, live)
            places = (parts * HEAD_DIM)[:, None] + dimensions[None, :]
            tl.store(all_sums + places, sums, live[:, None] & real)
        else:
            attended = _normalized(top, total, sums, sinks, heads)
            tl.store(out + own, attended.to(out.dtype.element_ty), live[:, None] & real)


@triton.jit
def _merge(
    all_sums: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    mask_offsets: tl.tensor,
    spread: tl.tensor,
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
    if tl.load(spread + row) == 0:
        return
    dimensions = tl.arange(0, DIMENSIONS)
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    inside = (heads < HEADS)[:, None] & (dimensions < HEAD_DIM)[None, :]
    heads = tl.minimum(heads, HEADS - 1)
    top = tl.full((AT_ONCE,), _NO_SCORE, tl.float32)
    total, sums = tl.zeros((AT_ONCE,), tl.float32), tl.zeros((AT_ONCE, DIMENSIONS), tl.float32)
    lanes = tl.minimum(tl.cdiv(tl.load(mask_offsets + 2 * row + 1), _RUN), LANES)
    for lane in tl.range(lanes, num_stages=4):
        parts = (row * LANES + lane) * HEADS + heads
        own = tl.load(all_sums + (parts * HEAD_DIM)[:, None] + dimensions[None, :], inside, 0)
        top, total, sums = _fold(
            top, total, sums, tl.load(tops + parts), tl.load(totals + parts), own
        )
    attended = _normalized(top, total, sums, sinks, heads)
    places = ((row * HEADS + heads) * HEAD_DIM)[:, None] + dimensions[None, :]
    tl.store(out + places, attended.to(out.dtype.element_ty), inside)
