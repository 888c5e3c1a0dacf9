"""How weights lie in a GPU's memory, and how a kernel widens them.

A thread gives a tensor core a run of neighbouring inputs, two in a register, and its next run lies
four runs on. Levels are stored so that one word holds just one thread's pairs, with a level in each
half. A mask then makes two floats at once, with no conversion and no exchange between threads.
"""

from collections.abc import Iterable
from typing import cast

import torch
import triton
import triton.language as tl

from forerun.backends.torch.matrix import GROUP, DeviceMatrix

_GROUP = tl.constexpr(GROUP)
_BF16_UNIT, _F16_UNIT = tl.constexpr(64), tl.constexpr(512)  # no float of the type scales them to 1
TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class CudaMatrix(DeviceMatrix):
    run = 4  # as Triton has it for mma.sync

    def _arranged(self, planes: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """The factors of one group lie side by side for all rows, so that a tile's are one load."""
        stored, *factors = planes
        return [stored, *(it.view(it.shape[::-1]).T for it in factors)]

    def _repacked(self, levels: torch.Tensor) -> torch.Tensor:
        parts = levels.reshape(-1, 32 // self.bits // self.run, 4, self.run // 2, 2)
        return parts.permute(0, 2, 4, 1, 3).reshape(levels.shape)

    def _restored(self, levels: torch.Tensor) -> torch.Tensor:
        parts = levels.reshape(-1, 4, 2, 32 // self.bits // self.run, self.run // 2)
        return parts.permute(0, 3, 1, 4, 2).reshape(levels.shape)


class HopperMatrix(CudaMatrix):
    run = 2  # for wgmma


def planes_of(matrix: DeviceMatrix) -> list[torch.Tensor | None]:
    """The floats or the words of levels, the scales and the centres."""
    stored, *factors = matrix.planes
    return [stored.view(torch.int32) if matrix.bits else stored, *factors, None, None][:3]


def format_of(matrix: DeviceMatrix) -> dict[str, int | bool]:
    return {
        "HEIGHT": matrix.count * matrix.rows,
        "INPUTS": matrix.inputs,
        "BITS": matrix.bits,
        "MXFP4": matrix.format == "mxfp4",
        "RUN": cast(CudaMatrix, matrix).run,
    }


@triton.jit
def _load(places: tl.tensor, real_rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Either mask may be None."""
    if real_rows is None and inside is None:
        loaded = tl.load(places)
    elif real_rows is None:
        loaded = tl.load(places, inside[None, :], 0)
    elif inside is None:
        loaded = tl.load(places, real_rows[:, None], 0)
    else:
        loaded = tl.load(places, real_rows[:, None] & inside[None, :], 0)
    return loaded


@triton.jit
def load_span(
    rows: tl.tensor,
    real_rows: tl.tensor,
    step: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """The `step`-th SIZE columns of the rows at these addresses, with zeros past their width."""
    columns = step * SIZE + tl.arange(0, SIZE)
    places = rows[:, None] + columns[None, :] * STRIDE
    return _load(places, real_rows, None if WIDTH % SIZE == 0 else columns < WIDTH)


@triton.jit
def _halves(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return tl.join(low.to(TYPE, bitcast=True), high.to(TYPE, bitcast=True))


@triton.jit
def _pair(
    words: tl.tensor,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    MXFP4: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """The signed level at bit SHIFT of each half of a word, exactly, over its type's unit.

    A half whose upper byte is zero is a tiny float in proportion to its lower byte.
    """
    BRAIN: tl.constexpr = tl.bfloat16 == TYPE
    LARGEST: tl.constexpr = 2.0**127 if BRAIN else 2.0**15
    UNIT: tl.constexpr = _BF16_UNIT if BRAIN else _F16_UNIT
    if MXFP4:  # a float already, once its sign and its three bits are in their places
        words >>= SHIFT
        bits = (words & 0x70007) << (6 if BRAIN else 9) | (words & 0x80008) << 12
        pair = _halves(bits, TYPE) * tl.full((), LARGEST / UNIT, TYPE)
    else:
        bits = (words >> SHIFT // 8 * 8) & (0x10001 * (2**BITS - 1) << SHIFT % 8)
        factor = tl.full((), LARGEST / 2 ** (SHIFT % 8), TYPE)
        pair = tl.fma(_halves(bits, TYPE), factor, tl.full((), -(2 ** (BITS - 1)) / UNIT, TYPE))
    return pair


@triton.jit
def _levels(
    words: tl.tensor, BITS: tl.constexpr, MXFP4: tl.constexpr, RUN: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """[rows, groups, GROUP], in the order of the inputs."""
    ROWS: tl.constexpr = words.shape[0]
    words = tl.reshape(words, (ROWS, words.shape[1] // 4, 4))
    pairs = tl.join(_pair(words, 0, BITS, MXFP4, TYPE), _pair(words, 8, BITS, MXFP4, TYPE))
    if BITS == 4:
        odd = tl.join(_pair(words, 4, BITS, MXFP4, TYPE), _pair(words, 12, BITS, MXFP4, TYPE))
        ordered = tl.permute(
            tl.join(pairs, odd), (0, 1, 4, 5, 2, 3) if RUN == 2 else (0, 1, 4, 2, 5, 3)
        )
    else:
        ordered = tl.permute(pairs, (0, 1, 4, 2, 3) if RUN == 2 else (0, 1, 2, 4, 3))
    return tl.reshape(ordered, (ROWS, words.shape[1] * 4 // BITS, _GROUP))


@triton.jit
def load_weights(
    stored: tl.tensor,
    scales: tl.tensor,
    centres: tl.tensor,
    rows: tl.tensor,
    real_rows: tl.tensor,
    step: tl.tensor,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    MXFP4: tl.constexpr,
    RUN: tl.constexpr,
    SIZE: tl.constexpr,
    LEVEL: tl.constexpr,  # a 16-bit type
    TYPE: tl.constexpr,
) -> tl.tensor:
    """What the rows stand for, in the `step`-th stretch of SIZE inputs."""
    wide_rows = rows.to(tl.int64)
    if BITS == 0:
        weights = load_span(stored + wide_rows * INPUTS, real_rows, step, SIZE, INPUTS, 1).to(TYPE)
    else:
        GROUPS: tl.constexpr = (INPUTS + _GROUP - 1) // _GROUP
        OWN: tl.constexpr = SIZE // _GROUP
        words = load_span(
            stored + wide_rows * (GROUPS * BITS), real_rows, step, OWN * BITS, GROUPS * BITS, 1
        )
        levels = _levels(words, BITS, MXFP4, RUN, LEVEL).to(TYPE)
        scale = load_span(scales + rows, real_rows, step, OWN, GROUPS, HEIGHT).to(tl.float32)
        scale = (scale * (_BF16_UNIT if tl.bfloat16 == LEVEL else _F16_UNIT)).to(TYPE)[:, :, None]
        if centres is None:
            grouped = levels * scale
        else:
            centre = load_span(centres + rows, real_rows, step, OWN, GROUPS, HEIGHT).to(TYPE)
            grouped = tl.fma(levels, scale, centre[:, :, None])
        weights = tl.reshape(grouped, (rows.shape[0], SIZE))
    return weights
