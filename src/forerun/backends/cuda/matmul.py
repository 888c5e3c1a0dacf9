"""Matrix products in every weight format, with the bias, the gate and the residual fused in.

The weights are a product's left side, so one instruction serves few rows and many. A matrix with
few outputs cannot fill the GPU, so its inputs are cut into splits that its shape fixes, and their
sums are added in order. Whether one program takes all the splits or each has its own then changes
no bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from forerun.backends.contract import Glu
from forerun.backends.cuda.buffers import Value
from forerun.backends.cuda.gpu import Launch, launch
from forerun.backends.cuda.weights import TYPES, format_of, load_span, load_weights, planes_of
from forerun.backends.torch.matrix import DeviceMatrix

MAX_TILE_INPUTS = 256
_FILLING_OUTPUTS = 16384  # in tiles of 64, two programs for each multiprocessor of a large GPU
_MAX_SPLITS = 16
_SHARED_SUMS = 1 << 22


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    spread: bool = False  # each split has a program of its own


class Meeting(NamedTuple):
    """Where the programs of a tile's splits leave their sums, for the last of them to add."""

    sums: torch.Tensor
    arrivals: torch.Tensor  # zeros between launches

    @classmethod
    def on(cls, device: torch.device) -> "Meeting":
        arrivals = torch.zeros(_SHARED_SUMS // 256, dtype=torch.int32, device=device)
        return cls(torch.empty(_SHARED_SUMS, device=device), arrivals)


class ExpertTiles(NamedTuple):
    """Tiles of picks that share an expert. Pick p is rank p % chosen of row p // chosen."""

    experts: torch.Tensor  # -1 for a tile that is not used
    picks: torch.Tensor  # [tiles, rows of a tile], padded with -1
    bound: int
    picks_per_input: int


def split_size(matrix: DeviceMatrix) -> int:
    """In inputs. Experts fill the GPU by their number."""
    wanted = min(triton.cdiv(_FILLING_OUTPUTS, matrix.rows), _MAX_SPLITS)
    splits = 1 if matrix.count > 1 else triton.next_power_of_2(wanted)
    return int(triton.cdiv(matrix.inputs, splits * MAX_TILE_INPUTS)) * MAX_TILE_INPUTS


def splits_of(matrix: DeviceMatrix) -> int:
    return int(triton.cdiv(matrix.inputs, split_size(matrix)))


def can_spread(matrix: DeviceMatrix, bound: int) -> bool:
    padded = triton.cdiv(matrix.rows, 128) * 128
    return 1 < splits_of(matrix) <= _SHARED_SUMS // (bound * padded)


def product(
    x: Value,
    matrix: DeviceMatrix,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    compute_dtype: torch.dtype,
    tiling: Tiling,
    meeting: Meeting,
    tiles: ExpertTiles | None = None,
    glu: Glu | None = None,
) -> Launch:
    """Quantized weights are multiplied in the type `compute_dtype`."""
    count = tiles.bound if tiles else triton.cdiv(x.rows.bound, tiling.rows)
    blocks = triton.cdiv(matrix.rows, tiling.outputs)
    return launch(
        _product,
        (count, blocks, splits_of(matrix) if tiling.spread else 1),  # neighbours share weights
        x.data,
        *planes_of(matrix),
        matrix.bias,
        residual,
        out,
        tiles.experts if tiles else x.rows.live,
        tiles.picks if tiles else None,
        *(meeting if tiling.spread else (None, None)),
        PICKS_PER_INPUT=tiles.picks_per_input if tiles else 0,
        # A mask takes registers, which large tiles lack. What dead rows hold reaches no live one.
        READS_ALL=not tiles and tiling.rows > 64 and x.rows.capacity % tiling.rows == 0,
        OUTPUTS=matrix.rows,
        **format_of(matrix),
        SPLIT=split_size(matrix),
        GATED=matrix.gated,
        GLU=glu.kind if glu else "silu",
        ALPHA=glu.alpha if glu else 0.0,
        LIMIT=glu.limit if glu else 0.0,
        TYPE=TYPES[matrix.float_type or compute_dtype],
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def embedding(ids: torch.Tensor, table: DeviceMatrix, out: Value) -> Launch:
    rows, inputs = 8, 256
    return launch(
        _embed,
        (triton.cdiv(out.rows.bound, rows), triton.cdiv(table.inputs, inputs)),
        ids,
        *planes_of(table),
        out.data,
        out.rows.live,
        **format_of(table),
        TILE_ROWS=rows,
        TILE_INPUTS=inputs,
    )


@triton.jit
def _product(
    x: tl.tensor,
    stored: tl.tensor,
    scales: tl.tensor,
    centres: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,  # the count of rows, or each tile's expert
    picks: tl.tensor,
    shared_sums: tl.tensor,
    arrivals: tl.tensor,
    PICKS_PER_INPUT: tl.constexpr,
    READS_ALL: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    MXFP4: tl.constexpr,
    RUN: tl.constexpr,
    SPLIT: tl.constexpr,
    GATED: tl.constexpr,
    GLU: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TYPE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    tile, block = tl.program_id(0), tl.program_id(1)
    rows = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    weight_rows = block * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    real = None if OUTPUTS % TILE_OUTPUTS == 0 else weight_rows < OUTPUTS
    if picks is not None:
        expert = tl.load(work + tile)
        if expert < 0:
            return
        rows = tl.load(picks + rows)
        live, sources = rows >= 0, rows // PICKS_PER_INPUT
        weight_rows += expert * OUTPUTS
    else:
        count = tl.load(work)
        if tile * TILE_ROWS >= count:
            return
        live, sources = rows < count, rows

    SPLITS: tl.constexpr = (INPUTS + SPLIT - 1) // SPLIT
    STEPS: tl.constexpr = (INPUTS + TILE_INPUTS - 1) // TILE_INPUTS
    EACH: tl.constexpr = SPLIT // TILE_INPUTS
    x_rows, wanted = x + sources.to(tl.int64) * INPUTS, None if READS_ALL else live
    sums = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for turn in range(SPLITS if arrivals is None else 1):
        first = (turn + tl.program_id(2)) * EACH
        own = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
        for step in range(first, tl.minimum(first + EACH, STEPS)):
            given = load_span(x_rows, wanted, step, TILE_INPUTS, INPUTS, 1).to(TYPE)
            weights = load_weights(
                stored, scales, centres, weight_rows, real, step,
                HEIGHT, INPUTS, BITS, MXFP4, RUN, TILE_INPUTS, TYPE, TYPE,
            )  # fmt: skip
            own = tl.dot(weights, tl.trans(given), own, input_precision="ieee")
        sums = sums + own if SPLITS > 1 and arrivals is None else own

    if arrivals is not None:
        SIZE: tl.constexpr = TILE_ROWS * TILE_OUTPUTS
        meeting = tile * tl.num_programs(1) + block
        shares = shared_sums + meeting * (SPLITS * SIZE) + tl.arange(0, TILE_OUTPUTS)[:, None]
        shares += tl.arange(0, TILE_ROWS)[None, :] * TILE_OUTPUTS
        tl.store(shares + tl.program_id(2) * SIZE, sums, live[None, :])
        tl.debug_barrier()  # one thread announces what they all have stored
        if tl.atomic_add(arrivals + meeting, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.store(arrivals + meeting, 0)
        sums = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
        for split in tl.static_range(SPLITS):
            sums += tl.load(shares + split * SIZE, live[None, :], 0, cache_modifier=".cg")

    sums = tl.trans(sums)
    if bias is not None:
        sums += tl.load(bias + tl.minimum(weight_rows, HEIGHT - 1))[None, :]
    PARTS: tl.constexpr = 2 if GATED else 1
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (TILE_ROWS, TILE_OUTPUTS // 2, 2)))
        if GLU == "clamped":
            gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
            steepened = ALPHA * gate
        elif GLU == "gelu":
            steepened = 1.59576912 * (gate + 0.044715 * gate * gate * gate)
        else:
            steepened = gate
        results = gate / (1 + tl.exp(-steepened)) * up
    else:
        results = sums
    columns = block * (TILE_OUTPUTS // PARTS) + tl.arange(0, TILE_OUTPUTS // PARTS)
    places = rows.to(tl.int64)[:, None] * (OUTPUTS // PARTS) + columns[None, :]
    inside = live[:, None] & (columns[None, :] < OUTPUTS // PARTS)
    if residual is not None:
        results += tl.load(residual + places, inside, 0).to(tl.float32)
    tl.store(out + places, results.to(out.dtype.element_ty), inside)


@triton.jit
def _embed(
    ids: tl.tensor,
    stored: tl.tensor,
    scales: tl.tensor,
    centres: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    MXFP4: tl.constexpr,
    RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    first, step, count = tl.program_id(0) * TILE_ROWS, tl.program_id(1), tl.load(live)
    if first >= count:
        return
    rows = first + tl.arange(0, TILE_ROWS)
    tokens = tl.load(ids + rows, rows < count, 0)
    weights = load_weights(
        stored, scales, centres, tokens, None, step,
        HEIGHT, INPUTS, BITS, MXFP4, RUN, TILE_INPUTS, tl.float16, tl.float32,
    )  # fmt: skip
    columns = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
    inside = (rows < count)[:, None] & (columns < INPUTS)[None, :]
    places = rows.to(tl.int64)[:, None] * INPUTS + columns[None, :]
    tl.store(out + places, weights, inside)
