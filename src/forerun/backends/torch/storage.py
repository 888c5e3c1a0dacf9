"""The KV cache and the kept states, in a device's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.contract import Bytes, CacheShape, Format, LatentShape
from forerun.pages import PAGE_TOKENS

_CACHE_TYPES = {"f32": torch.float32, "f16": torch.float16}


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Only a copy from pinned memory lets the host go on while a GPU is still busy."""
    if device.type == "cuda":
        return torch.tensor(array).pin_memory().to(device, non_blocking=True)
    return torch.tensor(array).to(device)


def bytes_of(*views: torch.Tensor) -> Bytes:
    """A copy on the host, of one after another."""
    return torch.cat([view.flatten() for view in views]).cpu().numpy().view(np.uint8)


def set_bytes(data: Bytes, *views: torch.Tensor) -> None:
    """The inverse of `bytes_of`."""
    values = torch.from_numpy(data).view(views[0].dtype).to(views[0].device)
    for view, own in zip(views, values.split([it.numel() for it in views]), strict=True):
        view.copy_(own.view(view.shape))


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

    def read(self, page: int, /) -> Bytes:
        return bytes_of(self.entries.narrow(2, page * PAGE_TOKENS, PAGE_TOKENS))

    def write(self, page: int, data: Bytes, /) -> None:
        set_bytes(data, self.entries.narrow(2, page * PAGE_TOKENS, PAGE_TOKENS))


class DeviceStates:
    def __init__(self, device: torch.device, rows: int, width: int) -> None:
        self.rows = torch.zeros(rows, width, device=device)

    def copy(self, sources: Sequence[int], targets: Sequence[int], /) -> None:
        old, new = upload(np.array([sources, targets], np.int64), self.rows.device)
        self.rows.index_copy_(0, new, self.rows.index_select(0, old))

    def read(self, row: int, /) -> Bytes:
        return bytes_of(self.rows[row])

    def write(self, row: int, data: Bytes, /) -> None:
        set_bytes(data, self.rows[row])
