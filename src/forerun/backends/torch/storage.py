"""The KV cache and the kept states, in a device's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.contract import Bytes, CacheShape, Format, LatentShape
from forerun.pages import PAGE_TOKENS

_CACHE_TYPES = {"f32": torch.float32, "f16": torch.float16, "int8": torch.int8}


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Only a copy from pinned memory lets the host go on while a GPU is still busy."""
    if device.type == "cuda":
        return torch.tensor(array).pin_memory().to(device, non_blocking=True)
    return torch.tensor(array).to(device)


def upload_into(target: torch.Tensor, array: NDArray[Any]) -> None:
    """Over its leading rows."""
    values = torch.tensor(array)
    target[: len(values)].copy_(
        values.pin_memory() if target.is_cuda else values, non_blocking=True
    )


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
    vectors = _planes(shape) * shape.layers * PAGE_TOKENS * shape.heads
    return vectors * (shape.head_dim * _CACHE_TYPES[format].itemsize + 2 * (format == "int8"))


class DeviceCache:
    """Entries start as whatever the memory held, so nothing may read one before it is stored."""

    def __init__(self, device: torch.device, shape: CacheShape, format: Format, pages: int) -> None:
        self.shape = shape
        size = (shape.layers, _planes(shape), pages * PAGE_TOKENS, shape.heads)
        self.entries = torch.empty(*size, shape.head_dim, dtype=_CACHE_TYPES[format], device=device)
        self._parts = [self.entries]
        if format == "int8":
            self._parts.append(torch.empty(*size, 1, dtype=torch.float16, device=device))

    def sizes(self, layer: int) -> torch.Tensor | None:
        """In int8, the value of level 127 in each key and each value."""
        return self._parts[1][layer] if len(self._parts) > 1 else None

    def copy(self, sources: Sequence[int], targets: Sequence[int], /) -> None:
        old, new = upload(np.array([sources, targets], np.int64), self.entries.device)
        for part in self._parts:
            part.index_copy_(2, new, part.index_select(2, old))

    def read(self, page: int, /) -> Bytes:
        return bytes_of(*self._page(page))

    def write(self, page: int, data: Bytes, /) -> None:
        set_bytes(data, *self._page(page))

    def _page(self, page: int) -> list[torch.Tensor]:
        own = (part.narrow(2, page * PAGE_TOKENS, PAGE_TOKENS) for part in self._parts)
        return [it.view(self.entries.dtype) for it in own]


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
