"""Matrix products in every weight format, with the bias, the gate and the residual fused in.

One program sums an output over all its inputs in order. Splitting that sum would fill the GPU more
easily when rows are few, but narrow tiles of outputs fill it too, and keep one order for any batch.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from forerun.backends.contract import Glu
from forerun.backends.cuda.buffers import Value
from forerun.backends.cuda.gpu import Launch, launch
from forerun.backends.torch.matrix import GROUP, DeviceMatrix

_GROUP = tl.constexpr(GROUP)
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


class ExpertTiles(NamedTuple):
    """Tiles of picks that share an expert. Pick p is rank p % chosen of row p // chosen."""

    experts: torch.Tensor  # -1 for a tile that is not used
    picks: torch.Tensor  # [tiles, rows of a tile], padded with -1
    bound: int
    picks_per_input: int


def product(
    x: Value,
    matrix: DeviceMatrix,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    compute_dtype: torch.dtype,
    tiling: Tiling,
    tiles: ExpertTiles | None = None,
    glu: Glu | None = None,
) -> Launch:
    """Quantized weights are multiplied in the type `compute_dtype`."""
    count = tiles.bound if tiles else triton.cdiv(x.rows.bound, tiling.rows)
    return launch(
        _product,
        (count, triton.cdiv(matrix.rows, tiling.outputs)),  # neighbours share their weights
        x.data,
        *_planes(matrix),
        matrix.bias,
        residual,
        out,
        tiles.experts if tiles else x.rows.live,
        tiles.picks if tiles else None,
        PICKS_PER_INPUT=tiles.picks_per_input if tiles else 0,
        OUTPUTS=matrix.rows,
        INPUTS=matrix.inputs,
        BITS=matrix.bits,
        MXFP4=matrix.format == "mxfp4",
        GATED=matrix.gated,
        GLU=glu.kind if glu else "silu",
        ALPHA=glu.alpha if glu else 0.0,
        LIMIT=glu.limit if glu else 0.0,
        TYPE=_TYPES[matrix.float_type or compute_dtype],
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
        *_planes(table),
        out.data,
        out.rows.live,
        INPUTS=table.inputs,
        BITS=table.bits,
        MXFP4=table.format == "mxfp4",
        TILE_ROWS=rows,
        TILE_INPUTS=inputs,
    )


def _planes(matrix: DeviceMatrix) -> list[Any]:
    return [*matrix.planes, None, None][:3]


@triton.jit
def _span(
    plane: tl.tensor, rows: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """SIZE columns from `first` on, with zeros past the plane's width."""
    columns = first + tl.arange(0, SIZE)
    places = plane + rows[:, None] * WIDTH + columns[None, :]
    return tl.load(places) if WIDTH % SIZE == 0 else tl.load(places, columns[None, :] < WIDTH, 0)


@triton.jit
def _weights(
    stored: tl.tensor,
    scales: tl.tensor,
    centres: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    MXFP4: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """What the rows stand for, in the `step`-th stretch of SIZE inputs."""
    if BITS == 0:
        weights = _span(stored, rows, step * SIZE, SIZE, INPUTS)
    else:
        GROUPS: tl.constexpr = (INPUTS + _GROUP - 1) // _GROUP
        BYTES: tl.constexpr = SIZE * BITS // 8
        OWN: tl.constexpr = SIZE // _GROUP
        level = _span(stored, rows, step * BYTES, BYTES, GROUPS * _GROUP * BITS // 8).to(tl.int32)
        if BITS == 4:
            level = tl.join(level & 15, level >> 4)
        level = tl.reshape(level, (rows.shape[0], OWN, _GROUP))
        if MXFP4:  # a sign, two bits of exponent and one of mantissa
            size = tl.where(level & 4 == 0, level & 3, ((level & 1) + 2) << ((level >> 1 & 1) + 1))
            level = tl.where(level & 8 == 0, 16 + size, 16 - size)
        ZERO: tl.constexpr = 16 if MXFP4 else 2 ** (BITS - 1)
        # These bits are the float 2**23 + level, which spares the GPU's slow conversion unit.
        signed = (level | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
        grouped = signed * _span(scales, rows, step * OWN, OWN, GROUPS).to(tl.float32)[:, :, None]
        if centres is not None:
            grouped += _span(centres, rows, step * OWN, OWN, GROUPS).to(tl.float32)[:, :, None]
        weights = tl.reshape(grouped, (rows.shape[0], SIZE))
    return weights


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
    PICKS_PER_INPUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    MXFP4: tl.constexpr,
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
    weight_rows = tl.minimum(block * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS), OUTPUTS - 1)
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

    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    x_rows, wide_rows = x + sources.to(tl.int64)[:, None] * INPUTS, weight_rows.to(tl.int64)
    for step in range((INPUTS + TILE_INPUTS - 1) // TILE_INPUTS):
        inputs = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
        wanted = live[:, None]
        if INPUTS % TILE_INPUTS != 0:
            wanted = wanted & (inputs[None, :] < INPUTS)
        given = tl.load(x_rows + inputs[None, :], wanted, 0).to(TYPE)
        weights = _weights(
            stored, scales, centres, wide_rows, step, INPUTS, BITS, MXFP4, TILE_INPUTS
        )
        sums = tl.dot(given, tl.trans(weights.to(TYPE)), sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + weight_rows)[None, :]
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
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    MXFP4: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    first, step, count = tl.program_id(0) * TILE_ROWS, tl.program_id(1), tl.load(live)
    if first >= count:
        return
    rows = first + tl.arange(0, TILE_ROWS)
    tokens = tl.load(ids + rows, rows < count, 0).to(tl.int64)
    weights = _weights(stored, scales, centres, tokens, step, INPUTS, BITS, MXFP4, TILE_INPUTS)
    columns = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
    inside = (rows < count)[:, None] & (columns < INPUTS)[None, :]
    places = rows.to(tl.int64)[:, None] * INPUTS + columns[None, :]
    tl.store(out + places, weights.to(tl.float32), inside)
