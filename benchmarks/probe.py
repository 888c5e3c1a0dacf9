"""Measurements below the public API: single passes, raw logits, and the machine's limits."""

import ctypes
import itertools
import mmap
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from forerun import LLM
from forerun.batch import Slot
from forerun.pages import PAGE_TOKENS, PageTable

_READ_BYTES = 1 << 30  # far beyond any cache
_CHUNK = 512


class Probe:
    def __init__(self, model: str, quantization: str | None, threads: int, **options: Any) -> None:
        self.llm = LLM(
            model,
            quantization=quantization,
            threads=threads,
            speculative_config={"method": "naive"},
            enable_prefix_caching=False,
            **options,
        )
        self.isa = self.llm.isa
        self._runner = runner = self.llm._driver.engine.runner
        self.weight_bytes = runner.weight_bytes
        model, layout = runner.model, runner.kv.layout
        # A prompt's tokens skip the vocabulary, and the last layer once it has their keys.
        *others, _ = model._stack
        shape = model.attention
        self.prefill_products = sum(layer.weight_count for layer in others) + shape.weight_count
        self.prefill_products -= model.hidden * shape.heads * shape.head_dim
        self.kv_bytes_per_token = (layout.page_bytes + layout.sliding_page_bytes) // PAGE_TOKENS
        self._tables: dict[int, PageTable] = {}

    def step_seconds(self, rows: int, context: int) -> float:
        """One whole pass over a chain, with logits for every row."""
        table, kv = self._table_at(context), self._runner.kv
        assert kv.reserve(table, rows)
        chain = range(-1, rows - 1)
        return self._time(Slot(_tokens(rows), context, table.pages, rows, chain, table=table))

    def commit_seconds(self, parents: Sequence[int], kept: Sequence[int], context: int) -> float:
        """A pass over a tree and the commit of its kept rows, on a fork of a cached context."""
        kv, table, ids = self._runner.kv, PageTable(), _tokens(context + 1 + len(parents))
        assert kv.fork(self._table_at(context), table, len(ids))
        for shape, rows in (([-1], [0]), (parents, kept)):  # the first gives it a state of its own
            start = time.perf_counter()
            assert kv.reserve(table, len(shape))
            tokens = _tokens(len(shape))
            self._runner.run(
                [Slot(tokens, table.cached, table.pages, len(shape), shape, table=table)]
            )
            kv.commit(table, ids, rows)
        seconds = time.perf_counter() - start
        kv.free(table)
        return seconds

    def prefill_seconds(self, tokens: int) -> float:
        table, kv = PageTable(), self._runner.kv
        ids = _tokens(tokens)
        assert kv.allocate(table, ids)
        seconds = self._time(kv.chunk_slot(table, ids, 1))
        kv.free(table)
        return seconds

    def task_seconds(self, rows: int, context: int) -> list[tuple[float, list[float]]]:
        """For a chunk with no logits: each job's serial time, and that of each of its tasks."""
        table, cpu = self._table_at(context), self._runner.backend._cpu
        assert self._runner.kv.reserve_pages(table, rows)
        slot = self._runner.kv.chunk_slot(table, _tokens(rows), 0)
        cpu.start_timing()
        self._runner.run([slot])
        return cpu.stop_timing()

    def take_profile(self) -> dict[str, float]:
        """Seconds in each kind of operation since the last call."""
        return dict(self._runner.forward.program.take_profile())

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        ids, kv, table, rows = list(token_ids), self._runner.kv, PageTable(), []
        assert kv.allocate(table, ids)
        while chunk := ids[table.cached : table.cached + _CHUNK]:
            slot = kv.chunk_slot(table, chunk, len(chunk))
            rows.append(self._runner.run([slot]).numpy().copy())
            kv.commit(table, ids, range(len(chunk)))
        kv.free(table)
        return np.concatenate(rows)

    def _time(self, slot: Slot) -> float:
        start = time.perf_counter()
        self._runner.run([slot])
        return time.perf_counter() - start

    def _table_at(self, context: int) -> PageTable:
        """Pages that were never written all read from one page of zeros, which is too fast. A
        long context repeats its first pages, since reading it all would take minutes."""
        if context not in self._tables:
            ids, kv, table = _tokens(context), self._runner.kv, PageTable()
            assert kv.allocate(table, ids)
            can_repeat = not (kv.states or kv.layout.eviction_window)
            size = 4 * PAGE_TOKENS if can_repeat else _CHUNK
            while chunk := ids[table.cached : table.cached + size]:
                if table.cached and can_repeat:
                    places = range(table.cached, table.cached + len(chunk))
                    kv._copy(table.entries(range(len(chunk))), table.entries(places))
                else:
                    self._runner.run([kv.chunk_slot(table, chunk, 0)])
                kv.commit(table, ids, range(len(chunk)))
            self._tables[context] = table
        return self._tables[context]


def _tokens(count: int) -> list[int]:
    return list(range(100, 100 + count))


class Reader:
    """Reads far more memory than any cache holds, in the ways that suit different processors."""

    WAYS = tuple(itertools.product((1, 2, 4), (0, 1024, 4096)))  # streams, and bytes fetched ahead

    def __init__(self, threads: int) -> None:
        memory = mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self._data = np.frombuffer(memory, np.uint8)
        self._data[:] = 1
        self._threads = threads

    def rate(self, way: tuple[int, int]) -> float:
        share = _READ_BYTES // self._threads // 4096 * 4096

        def read(thread: int) -> int:
            start = ctypes.c_void_p(self._data.ctypes.data + thread * share)
            _limits().read_all(start, ctypes.c_size_t(share), *way)
            return share

        return _rate(self._threads, read)

    def best_way(self) -> tuple[int, int]:
        sweeps = [[self.rate(way) for way in self.WAYS] for _ in range(5)]
        return self.WAYS[np.argmax(np.median(sweeps, axis=0))]


def read_bandwidth(threads: int) -> float:
    """Bytes a second. The best way is timed afresh, since the best of many timings is luck."""
    reader = Reader(threads)
    way = reader.best_way()
    return float(np.median([reader.rate(way) for _ in range(9)]))


def int8_peak(threads: int) -> float:
    """Multiply-adds a second, from registers."""
    rounds = ctypes.c_int64(20_000_000)
    return max(_rate(threads, lambda _: _limits().multiply_bytes(rounds)) for _ in range(5))


def _rate(threads: int, work: Callable[[int], int]) -> float:
    _limits()
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        return sum(pool.map(work, range(threads))) / (time.perf_counter() - start)


@cache
def _limits() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/limits.so", Path(__file__).with_name("limits.cpp")
        processor = "haswell" if os.environ.get("FORERUN_ISA") == "avx2" else "native"
        flags = ["-O2", f"-march={processor}", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        loaded = ctypes.CDLL(library)
    loaded.multiply_bytes.restype = ctypes.c_int64
    return loaded
