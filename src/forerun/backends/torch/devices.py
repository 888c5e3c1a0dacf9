"""Opens a PyTorch device, and asks after its memory."""

import contextlib
import importlib
from collections.abc import Iterator

import torch

from forerun.backends.cpu import limits
from forerun.errors import DeviceError, InsufficientMemoryError

_WORKING_BYTES = 1536 << 20  # a usual pass, the scratch of attention and draws, and graphs
_NEEDS = {
    "cuda": "an NVIDIA GPU with its driver, and a CUDA build of PyTorch",
    "xpu": "an Intel GPU with its driver, and an XPU build of PyTorch",
    "mps": "a Mac with Apple silicon, and PyTorch for macOS",
    "npu": "an Ascend NPU with CANN, and the package torch-npu",
}


def open_device(name: str) -> torch.device:
    kind = name.partition(":")[0]
    if kind == "npu":
        with contextlib.suppress(ImportError):
            importlib.import_module("torch_npu")  # which registers the device
    module = getattr(torch, kind, None)
    if not (hasattr(module, "is_available") and module.is_available()):  # type: ignore[union-attr]
        needs = _NEEDS.get(kind, "the package that adds it to PyTorch")
        raise DeviceError(f"PyTorch {torch.__version__} finds no {kind} device; it needs {needs}")
    try:
        return torch.zeros(1, device=name).device  # with its index filled in
    except (RuntimeError, AssertionError) as error:
        raise DeviceError(f"cannot use {name}: {_first_line(error)}") from error


def model_of(device: torch.device) -> str:
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability()
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(name_of(device)) if name_of else device.type


def free_memory(device: torch.device, share: float = 1.0) -> int:
    """Within a share of all its memory, and less the room that passes work in."""
    module = torch.get_device_module(device)
    if device.type == "mps":
        free = share * module.recommended_max_memory() - module.driver_allocated_memory()
        free = min(free, limits.free_memory())
    elif hasattr(module, "mem_get_info"):
        module.empty_cache()
        free, total = module.mem_get_info(device)
        if share < 1:
            free = min(free, share * total - module.memory_reserved(device))
    else:
        free = share * limits.free_memory()
    return max(0, int(free) - _WORKING_BYTES * (device.type != "cpu"))


@contextlib.contextmanager
def memory_errors(device: torch.device) -> Iterator[None]:
    """Another program can take a device's memory at any time."""
    try:
        yield
    except RuntimeError as error:  # MPS, Triton and CUDA's own calls have no type for it
        if not (isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)):
            raise
        raise InsufficientMemoryError(f"{device}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return ". ".join(str(error).strip().partition("\n")[0].split(". ")[:3])
