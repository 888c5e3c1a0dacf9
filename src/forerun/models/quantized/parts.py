"""The stored tensors that together make one quantized matrix."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError

_TYPES: dict[str, Any] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": ml_dtypes.float8_e8m0fnu,  # as writers without that type store its powers of two
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}


@dataclass(frozen=True, slots=True)
class Part:
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    path: Path
    offset: int

    def mapped(self) -> NDArray[Any]:
        """The mapping ends with the array, so what was read does not stay resident."""
        return np.asarray(
            np.memmap(str(self.path), _TYPES[self.dtype], "r", self.offset, self.shape)
        )

    def whole(self) -> NDArray[Any]:
        """Sooner than a mapping, for a small one."""
        count = math.prod(self.shape)
        flat = np.fromfile(self.path, _TYPES[self.dtype], count, offset=self.offset)
        return flat.reshape(self.shape)

    def item(self, index: int) -> Self:
        size = math.prod(self.shape[1:]) * np.dtype(_TYPES[self.dtype]).itemsize
        return replace(self, shape=self.shape[1:], offset=self.offset + index * size)


@dataclass(frozen=True, slots=True)
class Parts:
    """Those of one layer, by what follows its prefix."""

    model: str
    prefix: str
    lookup: Callable[[str], Part | None]  # by whole name
    shape: tuple[int, int]  # of the matrix
    expert: tuple[int, int] | None = None  # its index and their count, if each part stacks them

    def find(self, suffix: str, *types: str) -> Part | None:
        part = self.lookup(self.prefix + suffix)
        if part and types and part.dtype not in types:
            raise self.error(suffix, f"is {part.dtype}, and not {' or '.join(types)}")
        if part and self.expert:
            index, count = self.expert
            if part.shape[:1] != (count,) or index >= count:
                raise self.misshapen(suffix, part)
            return part.item(index)
        return part

    def need(self, suffix: str, *types: str, shape: tuple[int, ...] | None = None) -> Part:
        if (part := self.find(suffix, *types)) is None:
            raise ModelError(f"{self.model}: the checkpoint has no tensor {self.prefix}{suffix}")
        if shape is not None and part.shape != shape:
            raise self.misshapen(suffix, part)
        return part

    def misshapen(self, suffix: str, part: Part) -> ModelError:
        return self.error(suffix, f"has shape {part.shape}, which does not fit config.json")

    def error(self, suffix: str, reason: str) -> ModelError:
        return ModelError(f"{self.model}: tensor {self.prefix}{suffix} {reason}")
