"""The contract, on the native module."""

import os
import platform
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import (
    Bytes,
    CacheShape,
    Draw,
    Floats,
    Format,
    LatentShape,
    Links,
    Matrix,
    Ops,
    RecurrentShape,
    Tensor,
)
from forerun.backends.cpu import _native, limits, topology
from forerun.backends.levels import LAYOUTS, Levels
from forerun.batch import Batch, SlotTable
from forerun.errors import OptionError

_FORMAT_OF_DTYPE = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def choose_kernels() -> _native.Kernels:
    """The fastest that this machine runs, unless FORERUN_ISA names others."""
    supported = {kernels.name: kernels for kernels in _native.supported_kernels()}
    name = os.environ.get("FORERUN_ISA") or next(iter(supported))
    if name not in supported:
        raise OptionError(
            f"FORERUN_ISA is {name!r}, but this processor runs only {', '.join(supported)}",
            "FORERUN_ISA",
        )
    return supported[name]


def pack(table: SlotTable) -> _native.Batch:
    return _native.preprocess(
        table.fed,
        table.prefill,
        table.cached,
        outputs=table.outputs,
        held=table.held,
        input_ids=table.input_ids,
        draft_tokens=table.draft_tokens,
        draft_parents=table.draft_parents,
        pages=table.pages,
        window=table.window,
        first_seen=table.first_seen,
        two_way=table.two_way,
    )


class CpuMatrix(_native.Matrix):
    def __init__(
        self, cpu: _native.Cpu, format: Format, outputs: int, inputs: int, gated: bool, count: int
    ) -> None:
        super().__init__(cpu, _native.Format[format], outputs, inputs, gated, count)
        self._kind = cpu, format, inputs

    def blank(self, outputs: int) -> "CpuMatrix":
        cpu, format, inputs = self._kind
        return CpuMatrix(cpu, format, outputs, inputs, gated=False, count=1)

    def fill(self, part: int, first_row: int, rows: NDArray[Any]) -> bool:
        source = _native.Format[_FORMAT_OF_DTYPE[rows.dtype.name]]
        return self.fill_bytes(part, first_row, rows.view(np.uint8), source)

    def fill_levels(self, part: int, first_row: int, levels: Levels) -> bool:
        return self.fill_arrays(part, first_row, *levels)


_InMemory = _native.KvCache | _native.RecurrentCache | _native.States


def _read(self: _InMemory, index: int, /) -> Bytes:
    return self.bytes_of(index).copy()


def _write(self: _InMemory, index: int, data: Bytes, /) -> None:
    self.bytes_of(index)[:] = data


class CpuCache(_native.KvCache):
    read, write = _read, _write  # a native class can have no second base


class CpuRecurrentCache(_native.RecurrentCache):
    read, write = _read, _write


class CpuStates(_native.States):
    read, write = _read, _write


class CpuLogits:
    def __init__(
        self,
        kernels: _native.Kernels,
        values: Floats,
        experts_read: float = 0,
        cpu: _native.Cpu | None = None,  # whose threads share each row
    ) -> None:
        self.experts_read = experts_read
        self._kernels, self._values, self._cpu = kernels, values, cpu

    def draws(self, count: int, describe: Callable[[int], Draw]) -> Callable[[int], int]:
        return lambda index: self._draw(describe(index))

    def guesses(self, draws: Sequence[Draw], count: int) -> list[list[tuple[int, float]]]:
        kernels, cpu = self._kernels, self._cpu
        return [
            _native.guesses(
                kernels, self._adjusted(it), *it.filters, it.seed, it.position, count, cpu
            )
            for it in draws
        ]

    def spread(self, ids: NDArray[np.int64], size: int) -> "CpuLogits":
        values = np.full((len(self._values), size + 1), -np.inf, np.float32)
        for row, own in zip(values, self._values, strict=True):
            row[ids] = own
        return CpuLogits(self._kernels, values[:, :size], cpu=self._cpu)

    def foresee(self, rows: range, tokens: Sequence[int] | None, count: int) -> None:
        """Nothing is gained here by working ahead."""

    def logprobs(self, row: int, token: int, count: int) -> list[tuple[int, float, int]]:
        return _native.logprobs(self._kernels, self._values[row], token, count, self._cpu)

    def numpy(self) -> Floats:
        return self._values

    def _draw(self, draw: Draw) -> int:
        logits = self._adjusted(draw)
        return _native.draw(
            self._kernels, logits, *draw.filters, draw.seed, draw.position, self._cpu
        )

    def _adjusted(self, draw: Draw) -> Floats:
        logits: Floats = self._values[draw.row]
        if draw.adjustments is None:
            return logits
        return _native.adjust(self._kernels, logits, *draw.adjustments, self._cpu)


class CpuPass:
    def __init__(
        self, kernels: _native.Kernels, cpu: _native.Cpu, program: _native.Program
    ) -> None:
        self.program = program
        self._kernels, self._cpu = kernels, cpu
        self._results: Floats = np.empty((0, 0), np.float32)

    def __call__(
        self, batch: Batch, rows: Floats | None = None, links: Links | None = None
    ) -> CpuLogits:
        assert isinstance(batch, _native.Batch)
        count, width = self.program.result_shape(batch)
        if len(self._results) < max(count, 1):
            self._results = np.empty((max(count, 1), width), np.float32)
        results = self._results[:count]
        hears_signals = threading.current_thread() is threading.main_thread()
        recalled, remembered = links or (None, None)
        experts_read = self.program.run(batch, results, rows, recalled, remembered, hears_signals)
        return CpuLogits(self._kernels, results, experts_read, self._cpu)


class CpuBackend:
    layouts = frozenset(LAYOUTS)
    reorders_inputs = weighs_inputs = quantizes_caches = True

    def __init__(self, threads: int | None = None) -> None:
        self.kernels = choose_kernels()
        self.isa = self.kernels.name
        threads = threads or limits.usable_cores()
        try:
            self._cpu = _native.Cpu(self.kernels, threads, topology.seats_for(threads))
        except RuntimeError as error:
            raise OptionError(f"cannot start {threads} threads: {error}", "threads") from None

    @property
    def arithmetic(self) -> str:
        """RoPE's sines come from the C library."""
        return platform.mac_ver()[0] or " ".join(platform.libc_ver())

    @property
    def fine_int8(self) -> Format:
        """Without VNNI, int8's long blocks give up precision for speed."""
        return "q8_0" if self.isa in ("avx2", "avx512bw") else "int8"

    def free_memory(self) -> int:
        return limits.free_memory()

    def matrix(
        self, format: Format, outputs: int, inputs: int, gated: bool = False, count: int = 1
    ) -> Matrix:
        return CpuMatrix(self._cpu, format, outputs, inputs, gated, count)

    def states(self, rows: int, width: int) -> CpuStates:
        return CpuStates(rows, width)

    def page_bytes(self, shape: CacheShape, format: Format) -> int:
        return _native.KvCache.page_bytes(
            _native.Format[format],
            shape.layers,
            shape.heads,
            shape.head_dim,
            isinstance(shape, LatentShape),
        )

    def cache(self, shape: CacheShape, format: Format, pages: int) -> CpuCache:
        return CpuCache(
            self._cpu,
            _native.Format[format],
            shape.layers,
            shape.heads,
            shape.head_dim,
            pages,
            isinstance(shape, LatentShape),
        )

    def recurrent_cache(
        self, shape: RecurrentShape, layers: int, states: int, log_rows: int
    ) -> CpuRecurrentCache:
        return CpuRecurrentCache(self._cpu, shape, layers, states, log_rows)

    def preprocess(self, table: SlotTable) -> _native.Batch:
        batch = pack(table)
        for sliding in table.sliding:
            batch.add_sliding(pack(sliding))
        if table.recurrence:
            batch.set_recurrence(*table.recurrence)
        return batch

    def record(self, forward: Callable[[Ops], Tensor]) -> CpuPass:
        program = _native.Program(self._cpu)
        # The program takes only this backend's matrices and caches, and checks that it got them.
        program.finish(forward(cast(Ops, program)))
        return CpuPass(self.kernels, self._cpu, program)
