"""Routing rows to experts, grouping them into tiles, and adding the results up, all on the GPU."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from forerun.backends.contract import Routing
from forerun.backends.cuda.buffers import Rows, Value
from forerun.backends.cuda.gpu import Launch, launch
from forerun.backends.cuda.matmul import ExpertTiles

_LOWEST = tl.constexpr(-3e38)  # above an expert that is closed or already taken
_SPAN = tl.constexpr(1024)


class Picks(NamedTuple):
    """[rows, chosen], the best first."""

    experts: torch.Tensor
    weights: torch.Tensor


def max_tiles(picks: int, experts: int, tile_rows: int) -> int:
    return min(picks, experts + picks // tile_rows)


def route(
    scores: Value, routing: Routing, bias: torch.Tensor, scales: torch.Tensor | None, picks: Picks
) -> Launch:
    size = scores.width // routing.groups
    return launch(
        _route,
        (scores.rows.bound,),
        *(scores.data, bias, scales, *picks, scores.rows.live, float(routing.scale)),
        CHOSEN=routing.chosen,
        SIGMOID=routing.sigmoid,
        NORMALIZE=routing.normalize,
        GROUPS=routing.groups,
        CHOSEN_GROUPS=routing.chosen_groups,
        SIZE=size,
        GROUP_BLOCK=triton.next_power_of_2(routing.groups),
        SIZE_BLOCK=triton.next_power_of_2(size),
        num_warps=1,
    )


def group(
    picked: torch.Tensor, rows: Rows, count: int, tiles: ExpertTiles, read: torch.Tensor
) -> Launch:
    """Also writes to `read` how many experts were picked."""
    return launch(
        _group,
        (tiles.bound,),
        *(picked, rows.live, tiles.experts, tiles.picks, read),
        CHOSEN=picked.shape[1],
        BINS=max(32, triton.next_power_of_2(count + 1)),
        TILE_ROWS=tiles.picks.shape[1],
    )


def combine(results: torch.Tensor, picks: Picks, residual: Value, out: torch.Tensor) -> Launch:
    return launch(
        _combine,
        (residual.rows.bound, triton.cdiv(residual.width, _SPAN.value)),
        *(results, picks.weights, residual.data, out, residual.rows.live),
        WIDTH=residual.width,
        CHOSEN=picks.weights.shape[1],
    )


@triton.jit
def _first_best(ranks: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(ranks == tl.max(ranks), numbers, 2**30))


@triton.jit
def _route(
    scores: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    picked: tl.tensor,
    weights: tl.tensor,
    live: tl.tensor,
    scale: tl.tensor,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(live):
        return
    groups, members = tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
    real = (groups < GROUPS)[:, None] & (members < SIZE)
    experts = tl.where(real, groups[:, None] * SIZE + members, -1)
    own = tl.load(scores + row * GROUPS * SIZE + experts, real, -float("inf")).to(tl.float32)
    if SIGMOID:
        probabilities = 1 / (1 + tl.exp(-own))
    else:
        probabilities = tl.exp(own - tl.max(own))
        probabilities = probabilities / tl.sum(probabilities)
    ranks = probabilities + tl.load(bias + experts, real, 0)
    ranks = tl.where(real, tl.where(ranks > _LOWEST, ranks, _LOWEST), -float("inf"))  # NaN too

    if CHOSEN_GROUPS < GROUPS:
        totals = tl.max(ranks, 1)
        if SIZE > 1:
            best = tl.min(tl.where(ranks == totals[:, None], members, SIZE_BLOCK), 1)
            totals += tl.max(tl.where(members == best[:, None], -float("inf"), ranks), 1)
        totals = tl.where(groups < GROUPS, tl.maximum(totals, _LOWEST), -float("inf"))
        for _ in range(CHOSEN_GROUPS):
            totals = tl.where(groups == _first_best(totals, groups), -float("inf"), totals)
        ranks = tl.where((totals == -float("inf"))[:, None], ranks, -float("inf"))

    order = tl.full((GROUP_BLOCK, SIZE_BLOCK), -1, tl.int32)
    for rank in range(CHOSEN):
        is_next = experts == _first_best(ranks, experts)
        order, ranks = tl.where(is_next, rank, order), tl.where(is_next, -float("inf"), ranks)
    if NORMALIZE:
        probabilities = probabilities / tl.maximum(
            tl.sum(tl.where(order >= 0, probabilities, 0)), 1e-12
        )
    if scales is not None:
        probabilities *= tl.load(scales + experts, real, 0)
    tl.store(picked + row * CHOSEN + order, experts, order >= 0)
    tl.store(weights + row * CHOSEN + order, probabilities * scale, order >= 0)


@triton.jit
def _group(
    picked: tl.tensor,
    live: tl.tensor,
    tile_experts: tl.tensor,
    tile_picks: tl.tensor,
    read: tl.tensor,
    CHOSEN: tl.constexpr,
    BINS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Each tile's program counts all the picks for itself, so none waits for another."""
    tile, total, bins = tl.program_id(0), tl.load(live) * CHOSEN, tl.arange(0, BINS)
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(0, total, _SPAN):
        picks = first + tl.arange(0, _SPAN)
        counts += tl.histogram(tl.load(picked + picks, picks < total, BINS - 1), BINS)
    counts = tl.where(bins < BINS - 1, counts, 0)
    if tile == 0:
        tl.store(read, tl.sum((counts > 0).to(tl.int32)))
    tiles = (counts + TILE_ROWS - 1) // TILE_ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    tl.store(tile_experts + tile, tl.where(expert < BINS, expert, -1))
    if expert == BINS:
        return

    filled = (tl.sum(tl.where(earlier, tiles, 0)) - tile) * TILE_ROWS  # less those of earlier tiles
    for first in range(0, total, _SPAN):
        picks = first + tl.arange(0, _SPAN)
        is_own = tl.load(picked + picks, picks < total, -1) == expert
        places = filled + tl.cumsum(is_own.to(tl.int32), 0) - 1
        inside = is_own & (places >= 0) & (places < TILE_ROWS)
        tl.store(tile_picks + tile * TILE_ROWS + places, picks, inside)
        filled += tl.sum(is_own.to(tl.int32))
    rest = tl.arange(0, TILE_ROWS)
    tl.store(tile_picks + tile * TILE_ROWS + rest, -1, rest >= filled)


@triton.jit
def _combine(
    results: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live):
        return
    columns = tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    sums = tl.load(residual + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    for rank in tl.static_range(CHOSEN):  # in the order of the row's own ranking
        pick = row * CHOSEN + rank
        sums += tl.load(weights + pick) * tl.load(
            results + pick * WIDTH + columns, columns < WIDTH, 0
        )
    tl.store(out + row * WIDTH + columns, sums, columns < WIDTH)
