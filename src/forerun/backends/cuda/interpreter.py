"""Triton's interpreter, made to stand in for a GPU."""

import logging
from functools import cache
from typing import Any

import numpy as np
from triton.runtime import interpreter


@cache
def prepare() -> None:
    """Its products go through a BLAS that rounds a row by its place in the tile, which no tensor
    core does. Summing in float64 takes that away, and leaves the order of the kernels' own sums."""
    logging.getLogger("forerun").warning(
        "TRITON_INTERPRET is set, so the CUDA kernels run on the processor, very slowly"
    )
    interpreter.InterpreterBuilder.create_dot = _dot


def _dot(builder: Any, left: Any, right: Any, sums: Any, *precision: Any) -> Any:
    matmul = left.data.astype(np.float64) @ right.data.astype(np.float64)
    return interpreter.TensorHandle(matmul.astype(np.float32) + sums.data, sums.dtype.scalar)
