"""The part of the contract that only holds tensors."""

from collections.abc import Callable
from functools import partial

import torch

from forerun.backends.contract import CacheShape, Format, Ops, Tensor
from forerun.backends.tape import Tape
from forerun.backends.torch import devices, storage
from forerun.backends.torch.matrix import DeviceMatrix, FloatTypes


class DeviceMemory:
    layouts = frozenset({"int4", "q8_0", "q4_1"})
    reorders_inputs, quantizes_caches = False, True
    _matrix_type = DeviceMatrix

    def __init__(self, device: torch.device, float_types: FloatTypes) -> None:
        self.device = device
        self._float_types, self._share = float_types, 1.0

    @property
    def arithmetic(self) -> str:
        model = devices.model_of(self.device)
        return f"torch {torch.__version__} on {model} in {self._float_types}"

    def free_memory(self) -> int:
        return devices.free_memory(self.device, self._share)

    def limit_memory(self, share: float) -> None:
        self._share = share

    def matrix(
        self, format: Format, outputs: int, inputs: int, gated: bool = False, count: int = 1
    ) -> DeviceMatrix:
        shape = outputs, inputs, gated, count
        return self._matrix_type(self.device, self._float_types, format, *shape)

    def states(self, rows: int, width: int) -> storage.DeviceStates:
        with devices.memory_errors(self.device):
            return storage.DeviceStates(self.device, rows, width)

    def page_bytes(self, shape: CacheShape, format: Format) -> int:
        return storage.page_bytes(shape, format)

    def cache(self, shape: CacheShape, format: Format, pages: int) -> storage.DeviceCache:
        with devices.memory_errors(self.device):
            return storage.DeviceCache(self.device, shape, format, pages)

    def _tape(self, forward: Callable[[Ops], Tensor]) -> Tape:
        return Tape(forward, partial(storage.upload, device=self.device))
