"""The KV cache and the kept states, in a device's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.contract import CacheShape, Format, LatentShape
from forerun.pages import PAGE_TOKENS

_CACHE_TYPES = {"f32": torch.float32, "f16": torch.float16}


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Only a copy from pinned memory lets the host go on while a GPU is still busy."""
    if device.type == "cuda":
        return torch.tensor(array).pin_memory().to(device, non_blocking=True)
    return torch.tensor(array).to(device)


def _planes(shape: CacheShape) -> int:
    """The keys are the first and the values the last."""
    return 1 if isinstance(shape, LatentShape) else 2


def page_bytes(shape: CacheShape, format: Format) -> int:
    values = _planes(shape) * shape.layers * PAGE_TOKENS * shape.heads * shape.head_dim
    return values * _CACHE_TYPES[format].itemsize


class DeviceCache:
    """Entries start as whatever the memory held, so nothing may read one before it is stored."""

    def __init__(self, device: torch.device, shape: CacheShape, format: Format, pages: int) -> None:
        self.shape = shape
        size = (shape.layers, _planes(shape), pages * PAGE_TOKENS, shape.heads, shape.head_dim)
        self.entries = torch.empty(size, dtype=_CACHE_TYPES[format], device=device)

    def copy(self, sources: Sequence[int], targets: Sequence[int], /) -> None:
        old, new = upload(np.array([sources, targets], np.int64), self.entries.device)
        self.entries.index_copy_(2, new, self.entries.index_select(2, old))


class DeviceStates:
    def __init__(self, device: torch.device, rows: int, width: int) -> None:
        self.rows = torch.zeros(rows, width, device=device)

    def copy(self, sources: Sequence[int], targets: Sequence[int], /) -> None:
        old, new = upload(np.array([sources, targets], np.int64), self.rows.device)
        self.rows.index_copy_(0, new, self.rows.index_select(0, old))
