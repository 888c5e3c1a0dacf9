"""GGUF's quantized types, each as a reader of its blocks into the levels of a layout."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Bytes, Floats, Format
from forerun.backends.levels import BLOCK, LAYOUTS, Levels

# A row for each block: its codes, its scales and any offsets, and any units.
Parts = tuple[Bytes, list[np.ndarray], list[np.ndarray]]


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each run of bytes holds as many fields in its lowest bits, then as many in its next."""
    runs = data.reshape(len(data), -1, 1, run)
    fields: Bytes = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields &= (1 << bits) - 1
    return fields.reshape(len(data), -1)


def _half(data: Bytes, at: int = 0) -> Floats:
    return data[:, at : at + 2].view(np.float16).astype(np.float32)


def _plain(data: Bytes, factors: int, fifth_bits: bool = False) -> Parts:
    codes = _fields(data[:, -16:], 4, 16)
    if fifth_bits:
        codes |= np.unpackbits(data[:, -20:-16], axis=1, bitorder="little") * np.uint8(16)
    return codes, [_half(data, 2 * at) for at in range(factors)], []


def _with_minimums(data: Bytes, fifth_bits: bool = False) -> Parts:
    """Q4_K and Q5_K. The last four groups' top bits lie above the first four's."""
    codes = _fields(data[:, -128:], 4, 32)
    if fifth_bits:
        codes |= _fields(data[:, 16:48], 1, 32) * np.uint8(16)
    early, late = data[:, 4:12], _fields(data[:, 12:16], 4, 4)
    sixes = np.dstack([it.reshape(-1, 2, 4) for it in (early & 63, late | early >> 6 << 4)])
    return codes, [sixes[:, 0], sixes[:, 1]], [_half(data), -_half(data, 2)]


def _q6_k(data: Bytes) -> Parts:
    codes = _fields(data[:, :128], 4, 64) | _fields(data[:, 128:192], 2, 32) * np.uint8(16)
    return codes, [data[:, 192:208].view(np.int8)], [_half(data, 208)]


def _q2_k(data: Bytes) -> Parts:
    factors = [data[:, :16] & 15, data[:, :16] >> 4]
    return _fields(data[:, 16:80], 2, 32), factors, [_half(data, 80), -_half(data, 82)]


def _q3_k(data: Bytes) -> Parts:
    codes = _fields(data[:, 32:96], 2, 32) | _fields(data[:, :32], 1, 32) * np.uint8(4)
    scales = (_fields(data[:, 96:104], 4, 8) | _fields(data[:, 104:108], 2, 4) << 4) - 32.0
    return codes, [scales, scales], [_half(data, 108), -4 * _half(data, 108)]


def _iq4_xs(data: Bytes) -> Parts:
    scales = (_fields(data[:, 4:8], 4, 1) | _fields(data[:, 2:4], 2, 1) << 4) - 32.0
    return _fields(data[:, 8:], 4, 16), [scales], [_half(data)]


def _dequantize(data: Bytes, name: str) -> Floats:
    import gguf  # slow to import

    with np.errstate(invalid="ignore", over="ignore"):  # the matrix refuses what is not finite
        return gguf.dequantize(data, gguf.GGMLQuantizationType[name.upper()])


def _evenly(data: Bytes, name: str, unit: np.ndarray, halves: np.ndarray, count: int) -> Parts:
    """For a type whose codebook has `count` values, evenly spaced about zero or nearly so, and
    whose scales are odd multiples of a unit."""
    scales, middle = 2 * halves.astype(np.float32) + 1, (count - 1) / 2
    weights = _dequantize(data, name).reshape(*scales.shape, -1)
    with np.errstate(all="ignore"):
        places = np.nan_to_num(weights / (scales * unit)[..., None] + middle)
    codes = places.round().clip(0, count - 1).astype(np.uint8)
    return codes.reshape(len(data), -1), [scales, scales], [unit, -middle * unit]


def _iq2(data: Bytes, name: str) -> Parts:
    """Its sizes of 8, 25 and 43 become 8.5, 25.5 and 42.5."""
    halves = data[:, 9::8] >> 4 if name == "iq2_xxs" else _fields(data[:, -8:], 4, 1)
    return _evenly(data, name, _half(data) * np.float32(17 / 8), halves, 6)


def _iq3_xxs(data: Bytes) -> Parts:
    """Its largest size, 62, becomes 60."""
    return _evenly(data, "iq3_xxs", 2 * _half(data), data[:, 69::4] >> 4, 16)


def _iq3_s(data: Bytes) -> Parts:
    return _evenly(data, "iq3_s", 2 * _half(data), _fields(data[:, -4:], 4, 1), 16)


def _iq1_s(data: Bytes) -> Parts:
    return _evenly(data, "iq1_s", _half(data) / 4, data[:, 35::2] >> 4 & 7, 10)


def _iq1_m(data: Bytes) -> Parts:
    """Four words each hold four scales, under a nibble of the unit."""
    words: NDArray[np.uint16] = data[:, -8:].view("<u2")
    unit = (words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(1, np.uint16, keepdims=True)
    halves = (words[..., None] >> np.arange(0, 12, 3) & 7).reshape(len(data), -1)
    return _evenly(data, "iq1_m", _half(unit.view(np.uint8)) / 4, halves, 10)


class Reader(NamedTuple):
    layout: Format
    read: Callable[[Bytes], Parts]
    exact: bool = True


# Q8_0, Q4_0 and MXFP4 need none, since backends take their blocks.
READERS = {
    "q4_1": Reader("q4_1", functools.partial(_plain, factors=2)),
    "q5_0": Reader("q5_0", functools.partial(_plain, factors=1, fifth_bits=True)),
    "q5_1": Reader("q5_1", functools.partial(_plain, factors=2, fifth_bits=True)),
    "iq4_nl": Reader("iq4_nl", functools.partial(_plain, factors=1)),
    "iq4_xs": Reader("iq4_xs", _iq4_xs),
    "q2_k": Reader("q2_k", _q2_k),
    "q3_k": Reader("q2_k", _q3_k),
    "q4_k": Reader("q4_k", _with_minimums),
    "q5_k": Reader("q5_k", functools.partial(_with_minimums, fifth_bits=True)),
    "q6_k": Reader("q6_k", _q6_k),
    "iq3_s": Reader("q4_k", _iq3_s, exact=False),
    "iq3_xxs": Reader("q4_k", _iq3_xxs, exact=False),
    "iq2_s": Reader("q2_k", functools.partial(_iq2, name="iq2_s"), exact=False),
    "iq2_xs": Reader("q2_k", functools.partial(_iq2, name="iq2_xs"), exact=False),
    "iq2_xxs": Reader("q4_k", functools.partial(_iq2, name="iq2_xxs"), exact=False),
    "iq1_m": Reader("q2_k", _iq1_m, exact=False),
    "iq1_s": Reader("q4_k", _iq1_s, exact=False),
}


@dataclass(frozen=True, slots=True)
class BlockTensor:
    shape: tuple[int, ...]
    dtype: str
    path: Path
    offset: int  # of its first byte in the file
    row_bytes: int
    order = None

    @property
    def layout(self) -> Format | None:
        return READERS[self.dtype].layout if self.dtype in READERS else None

    def read(self, start: int, stop: int) -> Bytes:
        """Each slab has a mapping of its own, so the file is never resident as a whole."""
        rows = range(self.shape[0])[start:stop]
        first, shape = self.offset + rows.start * self.row_bytes, (len(rows), self.row_bytes)
        return np.asarray(np.memmap(str(self.path), np.uint8, "r", first, shape))

    def levels(self, start: int, stop: int) -> Levels:
        layout, read, _ = READERS[self.dtype]
        rows = self.read(start, stop)
        blocks = self.shape[-1] // (BLOCK if LAYOUTS[layout].units else LAYOUTS[layout].span)
        codes, factors, units = read(rows.reshape(len(rows) * blocks, -1))

        def stacked(parts: list[np.ndarray]) -> Floats:
            return np.stack(parts, -1, dtype=np.float32).reshape(len(rows), -1, len(parts))

        return Levels(
            codes.reshape(len(rows), -1), stacked(factors), stacked(units) if units else None
        )

    def floats(self, start: int, stop: int) -> Floats:
        if (reader := READERS.get(self.dtype)) and reader.exact:
            return self.levels(start, stop).floats(LAYOUTS[reader.layout])
        return _dequantize(self.read(start, stop), self.dtype)
