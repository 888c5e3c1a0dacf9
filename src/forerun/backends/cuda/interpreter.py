"""Triton's interpreter, made to stand in for a GPU."""

import logging
from functools import cache
from typing import Any

import numpy as np
from triton.runtime import interpreter


@cache
def prepare() -> None:
    """Its products go through a BLAS that rounds a row by its place in the tile, which no tensor
    core does. This one adds 16 products at a time, as they do, and sums those 16 in float64."""
    logging.getLogger("forerun").warning(
        "TRITON_INTERPRET is set, so the CUDA kernels run on the processor, very slowly"
    )
    interpreter.InterpreterBuilder.create_dot = _dot


def _dot(builder: Any, left: Any, right: Any, sums: Any, *precision: Any) -> Any:
    rows, inputs = left.data.shape
    lefts = left.data.astype(np.float64).reshape(rows, inputs // 16, 16).swapaxes(0, 1)
    total = sums.data
    for part in lefts @ right.data.astype(np.float64).reshape(len(lefts), 16, -1):
        total = total + part.astype(np.float32)
    return interpreter.TensorHandle(total, sums.dtype.scalar)
