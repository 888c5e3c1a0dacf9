"""Heads on their way into an int8 cache, and results on their way out. csrc's cache_entries.h
gives the reasons for its basis."""

import torch
import triton
import triton.language as tl

from forerun.backends.cuda.buffers import Value
from forerun.backends.cuda.gpu import Launch, launch
from forerun.backends.cuda.rowwise import saturated

_GROUP, _MIX_SCALE = tl.constexpr(32), tl.constexpr(32**-0.5)
_LEAST_SIZE = tl.constexpr(2.0**-14)


def turn(x: Value, head_dim: int, out: Value) -> Launch:
    """Takes the leading heads of `x` to the cache's basis, or back."""
    return _over_heads(x, 0, out.width // head_dim, head_dim, out.data, None, None, 0, 1)


def store(x: Value, layer: torch.Tensor, sizes: torch.Tensor, entries: torch.Tensor) -> Launch:
    """Quantizes the last heads of `x`, which are keys and then any values."""
    planes, count, heads, head_dim = layer.shape
    first = x.width - planes * heads * head_dim
    return _over_heads(x, first, planes * heads, head_dim, layer, sizes, entries, count, planes)


def _over_heads(
    x: Value,
    first: int,
    heads: int,
    head_dim: int,
    out: torch.Tensor,
    sizes: torch.Tensor | None,
    entries: torch.Tensor | None,
    count: int,
    planes: int,
) -> Launch:
    dimensions = max(_GROUP.value, triton.next_power_of_2(head_dim))
    at_once = max(1024 // dimensions, 1)
    return launch(
        _turn,
        (x.rows.bound, triton.cdiv(heads, at_once)),
        *(x.data, out, sizes, entries, x.rows.live, count),
        WIDTH=x.width,
        FIRST=first,
        HEADS=heads,
        PLANES=planes,
        AT_ONCE=at_once,
        HEAD_DIM=head_dim,
        DIMENSIONS=dimensions,
    )


@triton.jit
def _turn(
    x: tl.tensor,
    out: tl.tensor,
    sizes: tl.tensor,
    entries: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,  # of the entries in a plane
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    PLANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMENSIONS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(live):
        return
    heads = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    dimensions = tl.arange(0, DIMENSIONS)[None, :]
    inside = (heads < HEADS) & (dimensions < HEAD_DIM)
    own = tl.load(x + row * WIDTH + FIRST + heads * HEAD_DIM + dimensions, inside, 0).to(tl.float32)
    GROUPS: tl.constexpr = AT_ONCE * DIMENSIONS // _GROUP
    mixed = own
    for _ in tl.static_range(5):  # each round pairs neighbours, and moves the next bit into place
        even, odd = tl.split(tl.reshape(mixed, (GROUPS, _GROUP // 2, 2)))
        both = tl.permute(tl.join(even + odd, even - odd), (0, 2, 1))
        mixed = tl.reshape(both, (AT_ONCE, DIMENSIONS))
    own = tl.where(dimensions < HEAD_DIM // _GROUP * _GROUP, mixed * _MIX_SCALE, own)
    if sizes is None:
        places = (row * HEADS + heads) * HEAD_DIM + dimensions
        tl.store(out + places, saturated(own, out.dtype.element_ty), inside)
    else:
        EACH: tl.constexpr = HEADS // PLANES
        size = saturated(tl.maximum(tl.max(tl.abs(own), 1), _LEAST_SIZE), tl.float16)[:, None]
        levels = tl.clamp(tl.floor(own * (127 / size.to(tl.float32)) + 0.5), -127, 127)
        levels = tl.where(levels == levels, levels, 0)  # a NaN has no integer
        vectors = (
            (heads // EACH).to(tl.int64) * count + tl.load(entries + row)
        ) * EACH + heads % EACH
        tl.store(sizes + vectors, size, heads < HEADS)
        tl.store(out + vectors * HEAD_DIM + dimensions, levels.to(tl.int8), inside)
