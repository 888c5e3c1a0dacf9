"""The GPU that kernels run on, or Triton's interpreter in its place."""

import contextlib
import gc
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.testing

from forerun.backends.torch import devices
from forerun.errors import DeviceError

_MIN_CAPABILITY = (8, 0)  # the first with bf16
_CAPTURING = threading.Lock()  # PyTorch allows a process one capture at a time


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
    timer: Callable[[Launch], float] | None = None  # without one, nothing is tuned or self-tested

    @property
    def is_real(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_hopper(self) -> bool:
        return self.name == "sm_90"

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

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies on the host, which are whole once a later `mark` is reached."""
        return [
            torch.empty(it.shape, dtype=it.dtype, pin_memory=self.is_real).copy_(it, True)
            for it in tensors
        ]

    def mark(self) -> Callable[[], None]:
        """Gives a call that waits for the work so far, and for none that follows."""
        if not self.is_real:
            return lambda: None
        event: torch.Event = torch.cuda.current_stream(self.device).record_event()
        return event.synchronize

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
        with _CAPTURING, _no_collection(), capture:
            run()
        return partial(_replay, graph, launches)


def _replay(graph: torch.cuda.CUDAGraph, launches: Sequence[Launch]) -> None:
    """A graph has only addresses. Its launches keep the tensors alive."""
    graph.replay()


class Stopwatch:
    """Adds up the time that the GPU spends on work which the host does not wait for."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._seconds = gpu, 0.0
        self._laps: deque[tuple[torch.Event, torch.Event]] = deque()

    @property
    def seconds(self) -> float:
        """Of the laps that have ended."""
        self._collect()
        return self._seconds

    @contextlib.contextmanager
    def lap(self) -> Iterator[None]:
        if self._gpu.is_real:
            start = self._event()
            yield
            self._laps.append((start, self._event()))
            self._collect()
        else:
            begun = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - begun

    def _event(self) -> Any:
        stream = torch.cuda.current_stream(self._gpu.device)
        return stream.record_event(torch.cuda.Event(enable_timing=True))

    def _collect(self) -> None:
        while self._laps and self._laps[0][1].query():
            start, end = self._laps.popleft()
            self._seconds += start.elapsed_time(end) / 1e3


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
        _time_launch,
    )


def _time_launch(one: Launch) -> float:
    """With the GPU's cache emptied, as a pass leaves it for each matrix."""
    with _CAPTURING:  # since this waits for the whole device
        return float(triton.testing.do_bench(one, warmup=1, rep=5, return_mode="median")) / 1e3
