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

import numpy as np

from forerun import LLM
from forerun.batch import Slot
from forerun.pages import PAGE_TOKENS, PageTable, pages_for

_READ_BYTES = 1 << 30  # far beyond any cache
_CHUNK = 512


class Probe:
    def __init__(self, model: str, quantization: str | None, threads: int) -> None:
        self.llm = LLM(
            model,
            quantization=quantization,
            threads=threads,
            speculative_config={"method": "naive"},
            enable_prefix_caching=False,
        )
        self.isa = self.llm.isa
        self._runner = runner = self.llm._driver.engine.runner
        self.weight_bytes = runner.weight_bytes
        model = runner.model
        # A prompt's tokens skip the vocabulary, and the last layer once it has their keys.
        layers = sum(kind.weight_count(model.hidden) for kind in model.feed_forwards[:-1])
        self.prefill_products = layers + model.depth * model.attention.weight_count
        self.prefill_products -= model.hidden * model.attention.heads * model.attention.head_dim
        self.kv_bytes_per_token = runner.page_bytes // PAGE_TOKENS
        self._written = 0

    def step_seconds(self, rows: int, context: int) -> float:
        """One whole pass over a chain, with logits for every row."""
        self._write_cache(context + rows)
        pages = range(pages_for(context + rows))
        return self._time(Slot(range(100, 100 + rows), context, pages, rows, range(-1, rows - 1)))

    def prefill_seconds(self, tokens: int) -> float:
        self._write_cache(tokens)
        return self._time(Slot(range(100, 100 + tokens), 0, range(pages_for(tokens)), 1))

    def take_profile(self) -> dict[str, float]:
        """Seconds in each kind of operation since the last call."""
        return dict(self._runner.forward.program.take_profile())

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        ids, kv, table, rows = list(token_ids), self._runner.kv, PageTable(), []
        assert kv.allocate(table, ids)
        while chunk := ids[table.cached : table.cached + _CHUNK]:
            slot = Slot(chunk, table.cached, table.pages, len(chunk))
            rows.append(self._runner.run([slot]).numpy().copy())
            kv.commit(table, ids, range(len(chunk)))
        kv.free(table)
        return np.concatenate(rows)

    def _time(self, slot: Slot) -> float:
        start = time.perf_counter()
        self._runner.run([slot])
        return time.perf_counter() - start

    def _write_cache(self, tokens: int) -> None:
        """Pages that were never written all read from one page of zeros, which is too fast."""
        if self._runner.model.sliding_group:
            raise SystemExit("single passes cannot be timed for a model with sliding layers")
        if not self._written:
            self._runner.run([Slot(range(100, 100 + PAGE_TOKENS), 0, [0], 1)])
            self._written = PAGE_TOKENS
        places = range(self._written, pages_for(tokens) * PAGE_TOKENS)
        self._runner.cache.copy([place % PAGE_TOKENS for place in places], places)
        self._written = max(self._written, places.stop)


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
