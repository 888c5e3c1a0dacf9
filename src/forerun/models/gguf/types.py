"""GGUF's tensor types. The gguf package is slow to import, so it is asked only about new ones."""

import enum
import functools

import numpy as np


class Type(enum.IntEnum):
    """Each equals the package's member of that name."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    I32 = 26
    I64 = 27
    IQ1_M = 29
    BF16 = 30
    TQ1_0 = 34
    TQ2_0 = 35
    MXFP4 = 39


# By the weights in a block, the bytes of each type's.
_BLOCK_BYTES = {
    1: {"F32": 4, "F16": 2, "BF16": 2, "I32": 4, "I64": 8},
    32: {"Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "Q8_0": 34, "IQ4_NL": 18, "MXFP4": 17},
    256: {"Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "TQ1_0": 54, "TQ2_0": 66}
    | {"IQ1_S": 50, "IQ1_M": 56, "IQ2_XXS": 66, "IQ2_XS": 74, "IQ2_S": 82, "IQ3_XXS": 98}
    | {"IQ3_S": 110, "IQ4_XS": 136},
}
_BLOCKS = {
    Type[name].value: (weights, size)
    for weights, sizes in _BLOCK_BYTES.items()
    for name, size in sizes.items()
}
ID_TYPES = Type.I32, Type.I64
_PLAIN: dict[int, str] = {Type.F32: "<f4", Type.I32: "<i4", Type.I64: "<i8"}
# Layouts for ARM that llama.cpp has dropped, and that many repositories still hold.
_RETIRED_TYPES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
_NEWER_TYPES = {43: "F8_E4M3"}  # than the gguf package


@functools.cache
def readable_type(code: int) -> enum.IntEnum | None:
    """As a type of weights."""
    if code in _BLOCKS:
        return None if code in ID_TYPES else Type(code)
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(code)
        dequantize(np.zeros(block_of(kind)[1], np.uint8), kind)
    except (ValueError, NotImplementedError):
        return None
    return kind


def name_of(code: int) -> str:
    import gguf

    known = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    return (_RETIRED_TYPES | _NEWER_TYPES | known).get(code, f"of type {code}")


def block_of(kind: int) -> tuple[int, int]:
    """The weights in a block, and its bytes."""
    if kind in _BLOCKS:
        return _BLOCKS[kind]
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]


def dequantize(blocks: np.ndarray, kind: int) -> np.ndarray:
    if kind in _PLAIN:
        return blocks.view(_PLAIN[kind])
    import gguf

    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind))
