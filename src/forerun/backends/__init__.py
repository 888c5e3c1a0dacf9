"""A device is one backend behind one contract."""

from forerun.backends.contract import Backend
from forerun.backends.cpu.backend import CpuBackend
from forerun.config import EngineConfig


def open_backend(config: EngineConfig) -> Backend:
    return CpuBackend(config.threads)
