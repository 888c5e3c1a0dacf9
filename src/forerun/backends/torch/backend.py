"""The contract, on any device that PyTorch has. The host packs the batch and draws the tokens."""

import logging
from collections.abc import Callable
from functools import partial
from statistics import fmean

import torch

from forerun.backends.contract import Floats, Links, Ops, Pass, RecurrentShape, Tensor
from forerun.backends.cpu.backend import CpuLogits, choose_kernels
from forerun.backends.tape import Tape
from forerun.backends.torch import devices
from forerun.backends.torch.attention import TorchBatch
from forerun.backends.torch.batch_invariance import batch_variant_operations
from forerun.backends.torch.matrix import OWN_TYPES
from forerun.backends.torch.memory import DeviceMemory
from forerun.backends.torch.ops import TorchOps
from forerun.backends.torch.recurrent import DeviceRecurrentCache
from forerun.batch import Batch, SlotTable


class TorchBackend(DeviceMemory):
    """Processors multiply in float32, which most do fastest, and other devices in 16 bits."""

    def __init__(self, name: str, threads: int | None = None, halves: bool | None = None) -> None:
        device = devices.open_device(name)
        halves = device.type != "cpu" if halves is None else halves
        super().__init__(device, OWN_TYPES if halves else dict.fromkeys(OWN_TYPES, torch.float32))
        self.isa = f"torch:{device.type}"
        self._compute_dtype = torch.bfloat16 if halves else torch.float32
        self._kernels = choose_kernels()
        self._unsteady: set[str] = set()
        if threads:
            torch.set_num_threads(threads)

    def recurrent_cache(
        self, shape: RecurrentShape, layers: int, states: int, log_rows: int
    ) -> DeviceRecurrentCache:
        with devices.memory_errors(self.device):
            return DeviceRecurrentCache(self.device, shape, layers, states, log_rows)

    def preprocess(self, table: SlotTable) -> TorchBatch:
        return TorchBatch(table, self.device)

    def record(self, forward: Callable[[Ops], Tensor]) -> Pass:
        tape = self._tape(forward)
        if (
            unsteady := batch_variant_operations(tape, self.device, self._compute_dtype)
            - self._unsteady
        ):
            self._unsteady |= unsteady
            logging.getLogger("forerun").warning(
                "%s is not exact here: the results of %s depend on the batch or the threads, "
                "so a reply can change with speculation or load",
                self.isa,
                " and ".join(sorted(unsteady)),
            )
        return partial(self._run, tape)

    def _run(
        self, tape: Tape, batch: Batch, rows: Floats | None = None, links: Links | None = None
    ) -> CpuLogits:
        assert isinstance(batch, TorchBatch)
        with devices.memory_errors(self.device):
            ops = TorchOps(self.device, self._compute_dtype, batch, rows, links)
            values = tape.play(ops).contiguous().cpu().numpy()
        return CpuLogits(self._kernels, values, fmean(ops.experts_read or [0]))
