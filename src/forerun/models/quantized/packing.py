"""Small integers in 32-bit words."""

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Bytes

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of a word's values, in order


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: NDArray[np.int32], bits: int, count: int) -> Bytes:
    """The first `count` values of each row. They start at its lowest bit, and leave no gaps."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        pairs = data.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        data = pairs.view(np.uint8)
    elif bits != 8:
        starts = np.arange(count) * bits
        pairs = data.astype(np.uint16)
        pairs[:, :-1] |= pairs[:, 1:] << 8  # a value may end in the next byte
        shifted = pairs.take(starts // 8, 1) >> (starts % 8).astype(np.uint16)
        data = shifted.astype(np.uint8) & np.uint8(2**bits - 1)
    return data[:, :count]


def awq_columns(words: NDArray[np.int32], start: int, stop: int) -> Bytes:
    """As rows. A word has eight columns of four bits, with the even ones first."""
    own = np.ascontiguousarray(words[:, start // 8 : -(-stop // 8)].T)
    values = np.empty((len(own), 8, len(words)), np.uint8)
    for index, shift in enumerate(_AWQ_SHIFTS):
        np.right_shift(own, shift, out=values[:, index], casting="unsafe")
    values &= 15
    return values.reshape(-1, len(words))[start % 8 :][: stop - start]
