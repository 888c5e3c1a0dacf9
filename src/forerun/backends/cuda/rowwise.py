"""Kernels that give each row programs of its own: norms, copies, arithmetic, and RoPE."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from forerun.backends.cuda.buffers import Rows, Value
from forerun.backends.cuda.gpu import Launch, launch

_SPAN = tl.constexpr(1024)  # of a row, for one program


class Rotated(NamedTuple):
    """A value whose RoPE is left to the kernel that next reads it."""

    x: Value
    turns: Value | None = None
    heads: int = 0
    head_dim: int = 1
    interleaved: bool = False


def norm(x: Value, weights: torch.Tensor, epsilon: float, out: torch.Tensor) -> Launch:
    """Each row of `weights` norms one leading head, and the rest of `x` is copied."""
    heads, size = weights.shape
    block = triton.next_power_of_2(size)
    return launch(
        _norm,
        (x.rows.bound, triton.cdiv(x.width, size)),
        *(x.data, weights, out, x.rows.live, epsilon),
        WIDTH=x.width,
        HEADS=heads,
        SIZE=size,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 16),
    )


def copy(
    source: torch.Tensor,
    target: torch.Tensor,
    rows: Rows,
    gather: torch.Tensor | None = None,
    scatter: torch.Tensor | None = None,
    column: int = 0,
) -> Launch:
    """Row i goes from `gather[i]`, where -1 gives zeros, to `scatter[i]`."""
    return launch(
        _copy,
        (rows.bound, triton.cdiv(source.shape[1], _SPAN.value)),
        *(source, target, gather, scatter, rows.live),
        WIDTH=source.shape[1],
        TARGET_WIDTH=target.shape[1],
        COLUMN=column,
    )


def scale_and_add(x: Value, factor: float, added: torch.Tensor | None, out: torch.Tensor) -> Launch:
    grid = x.rows.bound, triton.cdiv(x.width, _SPAN.value)
    arguments = x.data, added, out, x.rows.live, float(factor)
    return launch(_scale_and_add, grid, *arguments, WIDTH=x.width)


def geglu(x: torch.Tensor, out: Value) -> Launch:
    grid = out.rows.bound, triton.cdiv(out.width, _SPAN.value)
    return launch(_geglu, grid, x, out.data, out.rows.live, WIDTH=out.width)


def gate(x: torch.Tensor, gates: torch.Tensor, activation: str, out: Value) -> Launch:
    grid = out.rows.bound, triton.cdiv(out.width, _SPAN.value)
    sizes = {"WIDTH": out.width, "GATES": gates.shape[1]}
    return launch(_gate, grid, x, gates, out.data, out.rows.live, ACTIVATION=activation, **sizes)


def block_conv(
    x: torch.Tensor,
    corrections: torch.Tensor,
    weights: torch.Tensor,
    rows_in_slot: torch.Tensor,
    out: Value,
) -> Launch:
    return launch(
        _block_conv,
        (out.rows.bound, triton.cdiv(out.width, _SPAN.value)),
        *(x, corrections, weights, rows_in_slot, out.data, out.rows.live),
        WIDTH=out.width,
        TAPS=len(weights),
        GROUPS=corrections.shape[1] // len(weights),
    )


def copy_heads(
    source: torch.Tensor, start: int, out: Value, column: int, heads: int, width: int
) -> Launch:
    """`width` columns of each head, from `start` in the source's to `column` in the result's."""
    return launch(
        _copy_heads,
        (out.rows.bound, triton.cdiv(heads * width, _SPAN.value)),
        *(source, out.data, out.rows.live, start, column),
        HEADS=heads,
        WIDTH=width,
        SOURCE=source.shape[1] // heads,
        TARGET=out.width // heads,
    )


def soft_cap(x: torch.Tensor, cap: float, out: Value) -> Launch:
    grid = out.rows.bound, triton.cdiv(out.width, _SPAN.value)
    return launch(_soft_cap, grid, x, out.data, out.rows.live, float(cap), WIDTH=out.width)


def scale_by_position(
    x: torch.Tensor, positions: torch.Tensor, columns: int, beta: float, period: int, out: Value
) -> Launch:
    grid = out.rows.bound, triton.cdiv(out.width, _SPAN.value)
    arguments = x, positions, out.data, out.rows.live, float(beta)
    return launch(
        _scale_by_position, grid, *arguments, WIDTH=out.width, SCALED=columns, PERIOD=period
    )


def rotations(
    positions: torch.Tensor, frequencies: torch.Tensor, scale: float, out: Value
) -> Launch:
    return launch(
        _rotations,
        (out.rows.bound,),
        *(positions, frequencies, out.data, out.rows.live, float(scale)),
        PAIRS=len(frequencies),
        BLOCK=triton.next_power_of_2(len(frequencies)),
    )


def place(
    given: Rotated,
    leading: torch.Tensor | None,
    layer: torch.Tensor | None = None,
    entries: torch.Tensor | None = None,
) -> Launch:
    """Rotates a value. Keys and values go to a layer of the cache, and the rest to `leading`."""
    x, turns = given.x, given.turns
    keys = None if layer is None else layer[0]
    values = None if layer is None or len(layer) == 1 else layer[1]
    return launch(
        _place,
        (x.rows.bound, triton.cdiv(x.width, _SPAN.value)),
        *(x.data, turns.data if turns else None, leading, keys, values, entries, x.rows.live),
        WIDTH=x.width,
        KEY_WIDTH=0 if keys is None else keys[0].numel(),
        HEADS=given.heads,
        HEAD_DIM=given.head_dim,
        PAIRS=turns.width // 2 if turns else 0,
        INTERLEAVED=given.interleaved,
    )


@triton.jit
def _norm(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(live):
        return
    columns = head * SIZE + tl.arange(0, BLOCK)
    inside = (tl.arange(0, BLOCK) < SIZE) & (columns < WIDTH)
    values = tl.load(x + row * WIDTH + columns, inside, 0).to(tl.float32)
    if head < HEADS:
        gains = tl.load(weights + columns, inside, 0)
        values = values / tl.sqrt(tl.sum(values * values) / SIZE + epsilon) * gains
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), inside)


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    gather: tl.tensor,
    scatter: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    TARGET_WIDTH: tl.constexpr,
    COLUMN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live):
        return
    old, new = row, row
    if gather is not None:
        old = tl.load(gather + row).to(tl.int64)
    if scatter is not None:
        new = tl.load(scatter + row).to(tl.int64)
    columns = tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    values = tl.load(source + old * WIDTH + columns, columns < tl.where(old < 0, 0, WIDTH), 0)
    places = target + new * TARGET_WIDTH + COLUMN + columns
    tl.store(places, values.to(target.dtype.element_ty), columns < WIDTH)


@triton.jit
def _scale_and_add(
    x: tl.tensor,
    added: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live):
        return
    columns = tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    places, inside = row * WIDTH + columns, columns < WIDTH
    values = tl.load(x + places, inside, 0).to(tl.float32) * factor
    if added is not None:
        values += tl.load(added + places, inside, 0).to(tl.float32)
    tl.store(out + places, values, inside)


@triton.jit
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    inside = (columns < WIDTH) & (row < tl.load(live))
    factor = tl.load(gates + row * GATES + columns % GATES, inside, 0).to(tl.float32)
    if ACTIVATION != "none":
        factor = (factor if ACTIVATION == "silu" else 1) / (1 + tl.exp(-factor))
    values = tl.load(x + row * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values * factor, inside)


@triton.jit
def _block_conv(
    x: tl.tensor,
    corrections: tl.tensor,
    weights: tl.tensor,
    rows_in_slot: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    if row >= tl.load(live):
        return
    inside, earlier = columns < WIDTH, tl.load(rows_in_slot + row)
    sums = tl.zeros((_SPAN,), tl.float32)
    for tap in tl.static_range(TAPS):
        own = corrections + (row * TAPS + tap) * GROUPS + columns // (WIDTH // GROUPS)
        kernel = tl.load(weights + tap * WIDTH + columns, inside, 0) + tl.load(own, inside, 0)
        source = tl.load(x + (row - tap) * WIDTH + columns, inside & (earlier >= tap), 0)
        sums += kernel * source.to(tl.float32)
    tl.store(out + row * WIDTH + columns, sums, inside)


@triton.jit
def _copy_heads(
    source: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    row, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    inside, head = (places < HEADS * WIDTH) & (row < tl.load(live)), row * HEADS + places // WIDTH
    values = tl.load(source + head * SOURCE + start + places % WIDTH, inside, 0)
    tl.store(out + head * TARGET + column + places % WIDTH, values.to(tl.float32), inside)


@triton.jit
def _soft_cap(
    x: tl.tensor, out: tl.tensor, live: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    inside = (columns < WIDTH) & (row < tl.load(live))
    values = tl.load(x + row * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, cap * (2 / (1 + tl.exp(-2 * values / cap)) - 1), inside)


@triton.jit
def _scale_by_position(
    x: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    beta: tl.tensor,
    WIDTH: tl.constexpr,
    SCALED: tl.constexpr,
    PERIOD: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    if row >= tl.load(live):
        return
    factor = 1 + beta * tl.log((1 + tl.load(positions + row) // PERIOD).to(tl.float32))
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    tl.store(
        out + row * WIDTH + columns,
        tl.where(columns < SCALED, values * factor, values),
        columns < WIDTH,
    )


@triton.jit
def _geglu(x: tl.tensor, out: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live):
        return
    columns = tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    gates, inside = x + row * 2 * WIDTH + columns, columns < WIDTH
    gate = tl.load(gates, inside, 0).to(tl.float32)
    exponent = tl.minimum(-1.59576912 * (gate + 0.044715 * gate * gate * gate), 80.0)
    gated = gate / (1 + tl.exp(exponent)) * tl.load(gates + WIDTH, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, saturated(gated, out.dtype.element_ty), inside)


@triton.jit
def _rotations(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    scale: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, pairs = tl.program_id(0), tl.arange(0, BLOCK)
    if row >= tl.load(live):
        return
    # Rounded to float32 first, as it was when the models were trained.
    angles = tl.load(positions + row).to(tl.float32) * tl.load(
        frequencies + pairs, pairs < PAIRS, 0
    )
    places = out + row * 2 * PAIRS + pairs
    tl.store(places, tl.cos(angles.to(tl.float64)).to(tl.float32) * scale, pairs < PAIRS)
    tl.store(places + PAIRS, tl.sin(angles.to(tl.float64)).to(tl.float32) * scale, pairs < PAIRS)


@triton.jit
def saturated(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """An infinite value would spoil the earlier rows of its tile, which weigh it by zero."""
    if tl.float16 == TYPE:
        values = tl.minimum(tl.maximum(values, -65504.0), 65504.0)
    return values.to(TYPE)


@triton.jit
def _place(
    x: tl.tensor,
    turns: tl.tensor,
    leading: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    entries: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live):
        return
    columns = tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    own = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    if turns is not None:
        dimension = columns % HEAD_DIM
        turning = (columns < HEADS * HEAD_DIM) & (dimension < 2 * PAIRS)
        if INTERLEAVED:
            pair, is_second = dimension // 2, dimension % 2 == 1
            partners = columns + tl.where(is_second, -1, 1)
        else:
            pair, is_second = dimension % PAIRS, dimension >= PAIRS
            partners = columns + tl.where(is_second, -PAIRS, PAIRS)
        other = tl.load(x + row * WIDTH + partners, turning, 0).to(tl.float32)
        cosines = tl.load(turns + row * 2 * PAIRS + pair, turning, 1)
        sines = tl.load(turns + row * 2 * PAIRS + PAIRS + pair, turning, 0)
        own = own * cosines + tl.where(is_second, other, -other) * sines

    LEADING: tl.constexpr = WIDTH - (1 if values is None else 2) * KEY_WIDTH
    if leading is not None:
        narrowed = saturated(own, leading.dtype.element_ty)
        tl.store(leading + row * LEADING + columns, narrowed, columns < LEADING)
    if keys is not None:
        stored, offsets = saturated(own, keys.dtype.element_ty), columns - LEADING
        places = tl.load(entries + row).to(tl.int64) * KEY_WIDTH + offsets
        tl.store(keys + places, stored, (offsets >= 0) & (offsets < KEY_WIDTH))
        if values is not None:
            tl.store(
                values + places - KEY_WIDTH, stored, (offsets >= KEY_WIDTH) & (columns < WIDTH)
            )
