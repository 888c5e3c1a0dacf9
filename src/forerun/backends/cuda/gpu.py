"""The GPU that kernels run on, or Triton's interpreter in its place."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from forerun.backends.torch import devices
from forerun.errors import DeviceError

_MIN_CAPABILITY = (8, 0)  # the first with bf16


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    settings: dict[str, Any]

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.settings)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> Launch:
    """A launch that has yet to run. Left free to fuse, the compiler could round rows unalike."""
    return Launch(kernel, grid, arguments, settings | {"enable_fp_fusion": False})


@dataclass(frozen=True, slots=True)
class Gpu:
    device: torch.device  # the processor, where kernels are interpreted
    name: str
    processors: int
    shared_bytes: int  # that one program may use
    compute_dtype: torch.dtype  # that quantized weights are multiplied in

    @property
    def is_real(self) -> bool:
        return self.device.type == "cuda"

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Triton launches on the calling thread's current device."""
        selected = torch.cuda.device(self.device) if self.is_real else contextlib.nullcontext()
        try:
            with selected, devices.memory_errors(self.device):
                yield
        except triton.OutOfResources as error:
            raise DeviceError(
                f"this model's shapes need more {error.name} than {self.name} has "
                f"({error.required} against {error.limit}); "
                "use a 16-bit KV cache, or device torch:cuda"
            ) from error

    def wait(self) -> None:
        if self.is_real:
            torch.cuda.current_stream(self.device).synchronize()

    def replayable(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Runs the launches once, which also compiles them, and then captures them as a graph."""

        def run() -> None:
            for each in launches:
                each()

        run()
        if not (self.is_real and launches):  # PyTorch warns of an empty graph
            return run
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device)
        capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with _no_collection(), capture:
            run()
        return graph.replay


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting a dropped engine destroys its graphs, which would ruin a capture under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def open_gpu(name: str) -> Gpu:
    if triton.knobs.runtime.interpret:
        from forerun.backends.cuda import interpreter

        interpreter.prepare()
        return Gpu(torch.device("cpu"), "triton-interpreter", 2, 1 << 17, torch.float16)
    device = devices.open_device(name)
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip or (found.major, found.minor) < _MIN_CAPABILITY:
        raise DeviceError(
            f"cuda needs an NVIDIA GPU of compute capability 8.0 or later, not {found.name}; "
            f"use torch:{name}"
        )
    try:
        # The first use of Triton's driver compiles it.
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    except Exception as error:  # it fails in the ways of a compiler
        reason = str(error).strip().partition("\n")[0]
        raise DeviceError(
            f"Triton cannot start ({reason}); install a C compiler and Python's headers"
        ) from error
    return Gpu(
        device,
        f"sm_{found.major}{found.minor}",
        found.multi_processor_count,
        limits["max_shared_mem"],
        torch.bfloat16,
    )
