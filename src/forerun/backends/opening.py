"""From the name of a device to its backend. Only the one that is asked for gets imported."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from forerun.backends.contract import Backend, Ops, Tensor
from forerun.backends.cpu.backend import CpuBackend
from forerun.config.checks import suggestion
from forerun.errors import DeviceError, ForerunError, OptionError, needing_extra, one_line

_ENTRY_POINTS = "forerun.backends"
_THROUGH_TORCH = ("xpu", "mps", "npu")
_DEVICES = Path("/dev")


def open_backend(device: str, threads: int | None = None) -> Backend:
    kind, _, rest = device.partition(":")
    if device in ("auto", "cpu"):
        return CpuBackend(threads)
    if kind == "cuda":
        with needing_extra("cuda", f"device {device}", DeviceError):
            from forerun.backends.cuda.backend import CudaBackend
        return CudaBackend(device)
    if kind == "torch" and rest:
        return _through_torch(device, rest, threads)

    from importlib.metadata import entry_points

    # Several makers call their device an XPU or an NPU, so an installed backend goes first.
    points = entry_points(group=_ENTRY_POINTS)
    for point in points.select(name=kind):
        with _outside(point.value, device):
            factory: Callable[[str, int | None], Backend] = point.load()
            return factory(device, threads)
    if kind in _THROUGH_TORCH:
        return _through_torch(device, device, threads)
    known = ["auto", "cpu", "cuda", *_THROUGH_TORCH, "torch:cpu", *sorted(points.names)]
    hint = suggestion(device, known) or "; another needs its maker's backend package installed"
    raise OptionError(f"device must be one of {', '.join(known)}, not {device!r}{hint}", "device")


def has_nvidia_gpu() -> bool:
    """Told from the driver's files, since importing torch takes seconds."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(_DEVICES.glob("nvidia[0-9]*"))


def _through_torch(device: str, torch_name: str, threads: int | None) -> Backend:
    with needing_extra("torch", f"device {device}", DeviceError):
        from forerun.backends.torch.backend import TorchBackend
    return TorchBackend(torch_name, threads)


@contextlib.contextmanager
def _outside(source: str, device: str) -> Iterator[None]:
    try:
        yield
    except ForerunError:
        raise
    except Exception as error:  # another package can raise anything
        reason = f"{type(error).__name__}: {one_line(error)}"
        raise DeviceError(f"{source} cannot open {device}: {reason}") from error


def missing_operations(backend: Backend, names: Collection[str]) -> list[str]:
    """Those of these optional operations that it lacks."""
    missing: list[str] = []

    def inspect(ops: Ops) -> Tensor:
        missing.extend(name for name in names if not hasattr(ops, name))
        return ops.input(1)

    if names:
        backend.record(inspect)
    return missing
