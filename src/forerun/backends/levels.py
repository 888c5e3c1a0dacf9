"""Quantized weights between a file's reader and a backend's packer, and the layouts for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

GROUP = 32  # a row of levels is whole groups
BLOCK = 256  # inputs that share their units
# A weight is its level times 2 ** (exponent - 128).
MXFP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Layout(NamedTuple):
    """weight = grid[code] * scale + offset, where `span` inputs share a scale and an offset.

    Those two are float16. With `units`, they are signed bytes that multiply a float16.
    """

    grid: Sequence[int]
    span: int = GROUP
    offsets: bool = False
    units: bool = False

    @property
    def bits(self) -> float:
        """For each weight."""
        factor = 8 / self.span + 16 / BLOCK if self.units else 16 / self.span
        return (len(self.grid) - 1).bit_length() + (1 + self.offsets) * factor


# Named after the GGUF types that they hold exactly; int4 is Q4_0. The last two are for weights that
# Forerun fits itself, and multiply faster than iq4_xs and q6_k.
LAYOUTS = {
    "int4": Layout(range(-8, 8)),
    "q5_0": Layout(range(-16, 16)),
    "q8_0": Layout(range(-128, 128)),
    "q4_1": Layout(range(16), offsets=True),
    "q5_1": Layout(range(32), offsets=True),
    "mxfp4": Layout(MXFP4_LEVELS),
    "iq4_nl": Layout(IQ4_LEVELS),
    "iq4_xs": Layout(IQ4_LEVELS, units=True),
    "q2_k": Layout(range(16), span=16, offsets=True, units=True),
    "q4_k": Layout(range(16), offsets=True, units=True),
    "q5_k": Layout(range(32), offsets=True, units=True),
    "q6_k": Layout(range(-32, 32), span=16, units=True),
    "fit4": Layout((-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28), units=True),
    "fit6": Layout(range(-32, 32), units=True),
}


class Levels(NamedTuple):
    """Rows in a layout's terms, in contiguous arrays."""

    codes: NDArray[np.uint8]  # [rows, inputs]
    factors: NDArray[np.float32]  # [rows, spans, 1 or 2]: the scale, and any offset
    units: NDArray[np.float32] | None = None  # [rows, blocks, 1 or 2]

    def rows(self, index: NDArray[np.integer] | slice) -> "Levels":
        units = None if self.units is None else self.units[index]
        return Levels(self.codes[index], self.factors[index], units)

    def floats(self, layout: Layout) -> NDArray[np.float32]:
        grid, factors = layout.grid, self.factors
        codes = self.codes.reshape(*factors.shape[:2], -1)
        if isinstance(grid, range):
            weights = codes + np.float32(grid.start)
        else:
            weights = np.array(grid, np.float32)[codes]
        with np.errstate(invalid="ignore", over="ignore"):  # a matrix refuses what is not finite
            if self.units is not None:
                factors = (
                    factors * self.units.repeat(BLOCK // layout.span, 1)[:, : factors.shape[1]]
                )
            weights *= factors[..., :1]
            if layout.offsets:
                weights += factors[..., 1:]
        return weights.reshape(self.codes.shape)
