"""A linear layer's weights in a device's memory."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.contract import MXFP4_LEVELS, Floats, Format, Matrix
from forerun.backends.levels import Levels
from forerun.backends.torch.devices import memory_errors
from forerun.backends.torch.storage import upload

GROUP = 32
BITS: dict[Format, int] = {"int8": 8, "q8_0": 8, "int4": 4, "q4_1": 4, "q4_k": 4, "mxfp4": 4}
_CENTRED = ("q4_1", "q4_k")

_REACHES = (7.0, 7.4, 7.7, 8.0, 8.3, 8.6, 9.0)  # levels that a group's largest weight may take


FloatTypes = Mapping[Format, torch.dtype]
OWN_TYPES: FloatTypes = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Groups(NamedTuple):
    levels: torch.Tensor  # [rows, groups, GROUP], unsigned
    scales: torch.Tensor  # [rows, groups]
    centres: torch.Tensor | None = None


def quantize(rows: torch.Tensor, bits: int) -> Groups:
    """The weight of largest size goes near the lowest level, which has no positive twin."""
    zero = 1 << bits - 1
    values = torch.nn.functional.pad(rows.float(), (0, -rows.shape[1] % GROUP))
    values = values.view(len(rows), -1, GROUP)
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    extreme = torch.where(high > -low, high, low)

    def levels_for(scale: torch.Tensor) -> torch.Tensor:
        return (values * _reciprocal(scale)).round().clamp(-zero, zero - 1)

    best, best_fit = extreme / -zero, torch.zeros_like(extreme)
    for reach in _REACHES if bits == 4 else ():  # each refitted by weighted least squares
        levels = levels_for(extreme / -reach)
        weighted = levels * values.abs()
        cross = (weighted * values).sum(-1, keepdim=True)
        scale = cross * _reciprocal((weighted * levels).sum(-1, keepdim=True))
        best = torch.where(scale * cross > best_fit, scale, best)
        best_fit = torch.maximum(scale * cross, best_fit)
    scales = best.half()
    return Groups((levels_for(scales.float()) + zero).to(torch.uint8), scales[..., 0])


def from_gguf(rows: NDArray[np.uint8], format: Format) -> Groups:
    if format == "q4_k":
        return _from_q4_k(torch.tensor(rows).view(len(rows), -1, 144))
    if format == "mxfp4":
        exponents, codes = torch.tensor(rows).view(len(rows), -1, 17).split([1, 16], -1)
        return Groups(
            torch.cat([codes & 15, codes >> 4], -1), (exponents[..., 0] - 128.0).exp2().half()
        )
    blocks = torch.tensor(rows).view(len(rows), -1, 2 + GROUP * BITS[format] // 8)
    body = blocks[..., 2:]
    levels = body ^ 0x80 if BITS[format] == 8 else torch.cat([body & 15, body >> 4], -1)
    return Groups(levels, _halves(blocks[..., :2])[..., 0])


def from_levels(levels: Levels) -> Groups:
    """An offset is the weight of the lowest of 16 levels, and a centre that of the ninth."""
    scales, *offsets = torch.tensor(levels.factors).unbind(-1)
    codes = torch.tensor(levels.codes).view(*scales.shape, GROUP)
    return Groups(codes, scales.half(), *((8 * scales + it).half() for it in offsets))


def _from_q4_k(blocks: torch.Tensor) -> Groups:
    """Eight groups share two units, and have six bits of each: level * scale - minimum."""
    units = _halves(blocks[..., :4]).float()
    first, second, third = blocks[..., 4:16].split(4, -1)
    scales = units[..., :1] * torch.cat([first & 63, third & 15 | first >> 6 << 4], -1)
    minimums = units[..., 1:] * torch.cat([second & 63, third >> 4 | second >> 6 << 4], -1)
    pairs = blocks[..., 16:].unflatten(-1, (4, 1, GROUP))
    levels = torch.cat([pairs & 15, pairs >> 4], -2).view(len(blocks), -1, GROUP)
    return Groups(levels, scales.flatten(1).half(), (8 * scales - minimums).flatten(1).half())


def _halves(pairs: torch.Tensor) -> torch.Tensor:
    return pairs.contiguous().view(torch.float16)


def _reciprocal(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x == 0, x, 1 / x)


class DeviceMatrix:
    """A row for each output. Gated parts alternate, and experts lie one under another.

    Four-bit levels share a byte with their neighbour, the earlier one in the low half.
    """

    def __init__(
        self,
        device: torch.device,
        float_types: FloatTypes,
        format: Format,
        outputs: int,
        inputs: int,
        gated: bool = False,
        count: int = 1,
    ) -> None:
        self.format, self.outputs, self.inputs = format, outputs, inputs
        self.gated, self.count = gated, count
        self.rows = outputs * (2 if gated else 1)  # of one expert
        self.bits = BITS.get(format, 0)
        self.float_type = float_types.get(format)
        self.bias: torch.Tensor | None = None
        self._place = device, float_types
        groups = -(-inputs // GROUP)
        self._layout = [(inputs, self.float_type)] if self.float_type else []
        if self.bits:
            self._layout = [(groups * GROUP * self.bits // 8, torch.uint8)]
            self._layout += [(groups, torch.float16)] * (2 if format in _CENTRED else 1)
        self.bytes = count * self.rows * sum(size * type.itemsize for size, type in self._layout)

    @cached_property
    def planes(self) -> list[torch.Tensor]:
        """The floats or the levels, then any scales, then any centres."""
        rows, device = self.count * self.rows, self._place[0]
        with memory_errors(device):
            return self._arranged(
                torch.zeros(rows, size, dtype=it, device=device) for size, it in self._layout
            )

    def fill(self, part: int, first_row: int, rows: NDArray[Any]) -> bool:
        same_bits = torch.tensor(rows.view(f"i{rows.itemsize}"))  # NumPy has no bf16 of its own
        values = same_bits.view(getattr(torch, rows.dtype.name)).to(self._place[0])
        if not values.isfinite().all():
            return False
        if self.bits:
            return self._put_groups(part, first_row, quantize(values, self.bits))
        self.planes[0][self._span(part, first_row, len(rows))] = values
        return True

    def fill_blocks(self, part: int, first_row: int, rows: NDArray[np.uint8]) -> bool:
        return self._put_groups(part, first_row, from_gguf(rows, self.format))

    def fill_levels(self, part: int, first_row: int, levels: Levels) -> bool:
        return self._put_groups(part, first_row, from_levels(levels))

    def set_bias(self, part: int, bias: Floats) -> None:
        if self.bias is None:
            self.bias = torch.zeros(self.count * self.rows, device=self._place[0])
        self.bias[self._span(part, 0, len(bias))] = upload(bias, self._place[0])

    def blank(self, outputs: int) -> Self:
        return type(self)(*self._place, self.format, outputs, self.inputs)

    def copy_rows(self, first: int, source: Matrix, rows: Sequence[int], /) -> None:
        assert isinstance(source, DeviceMatrix)
        index = upload(np.array(rows, np.int64), self._place[0])
        for own, other in zip(self.planes, source.planes, strict=True):
            own[first : first + len(rows)] = other[index]

    def floats(self, rows: slice | torch.Tensor) -> torch.Tensor:
        """The weights that these rows stand for."""
        levels, *factors = (plane[rows] for plane in self.planes)
        if not self.bits:
            return levels
        if self.bits == 4:
            levels = torch.stack([levels & 15, levels >> 4], -1)
        levels = self._restored(levels.view(len(levels), -1, GROUP))
        if self.format == "mxfp4":
            weights = torch.tensor(MXFP4_LEVELS, dtype=torch.float32, device=levels.device)[
                levels.int()
            ]
        else:
            weights = levels.float().sub_(1 << self.bits - 1)
        weights.mul_(factors[0][..., None])
        for centres in factors[1:]:
            weights.add_(centres[..., None])
        return weights.flatten(1)[:, : self.inputs]

    def _arranged(self, planes: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return list(planes)

    def _repacked(self, levels: torch.Tensor) -> torch.Tensor:
        """Each group's levels, in the order that they are stored in."""
        return levels

    def _restored(self, levels: torch.Tensor) -> torch.Tensor:
        return levels

    def _put_groups(self, part: int, first_row: int, groups: Groups) -> bool:
        levels = self._repacked(groups.levels).flatten(1)
        if self.bits == 4:
            levels = levels[:, ::2] | levels[:, 1::2] << 4
        factors = [each for each in groups[1:] if each is not None]
        for plane, values in zip(self.planes, [levels, *factors], strict=False):
            plane[self._span(part, first_row, len(levels))] = values.to(plane.device)
        return all(each.isfinite().all() for each in factors)

    def _span(self, part: int, first_row: int, rows: int) -> slice:
        step = self.rows // self.outputs
        start = part // step * self.rows + part % step + first_row * step
        return slice(start, start + rows * step, step)
