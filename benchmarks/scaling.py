"""Simulates many threads from the time of each task in a real pass, which one core runs.

It shows what the serial part, the barriers and the imbalance would lose. It takes every core to be
as fast as this one, so it leaves out the limit of a shared memory.
"""

import argparse
import heapq
from collections.abc import Sequence

import numpy as np

from probe import Probe

LONG_SHARE = 100e-6
# Rows, context and runs.
PASSES = {
    "Decode after 8,000": (1, 8000, 5),
    "16 rows after 8,000": (16, 8000, 3),
    "Prefill of 512": (512, 0, 3),
}


def job_seconds(tasks: Sequence[float], threads: int) -> float:
    """As csrc/pool.cpp shares them out."""
    edges = [-(-len(tasks) * it // threads) for it in range(threads + 1)]
    stretches = [iter(tasks[edges[it] : edges[it + 1]]) for it in range(threads)]
    near = [1 << it for it in range((threads - 1).bit_length())]
    helped: dict[int, Sequence[int]] = {0: range(1, threads)}
    free, now = [(0.0, thread) for thread in range(threads)], 0.0
    while free:
        now, thread = heapq.heappop(free)
        if (task := next(stretches[thread], None)) is None:
            offsets = helped.setdefault(thread, range(1, threads) if now > LONG_SHARE else near)
            task = next((it for at in offsets for it in stretches[(thread + at) % threads]), None)
        if task is not None:
            heapq.heappush(free, (now + task, thread))
    return now


def simulate(
    runs: Sequence[Sequence[tuple[float, list[float]]]], threads: int, barrier: float
) -> str:
    """Each time is the median of its runs, so that an interrupt is not taken for imbalance."""
    serial = shared = parallel = barriers = 0.0
    for job in zip(*runs, strict=True):
        alone, tasks = (np.median(it, axis=0) for it in zip(*job, strict=True))
        serial, shared = serial + alone, shared + tasks.sum()
        parallel += job_seconds(tasks.tolist(), threads)
        barriers += barrier * bool(len(tasks))
    whole = serial + parallel + barriers
    losses = serial - serial / threads, barriers, parallel - shared / threads
    parts = ", ".join(f"{100 * it / whole:.1f}" for it in losses)
    return f"{sum(losses) / whole:.1%} ({parts})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as one from random_gguf.py")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 32, 64])
    parser.add_argument("--barrier", type=float, default=2, help="microseconds for each job")
    args = parser.parse_args()

    print("Time lost (to the serial part, barriers and imbalance)\n")
    print("| Threads |", " | ".join(PASSES), "|\n" + "| --- " * (len(PASSES) + 1) + "|")
    for threads in args.threads:
        probe = Probe(args.model, args.quantization, threads)
        timed = ([probe.task_seconds(*it) for _ in range(runs)] for *it, runs in PASSES.values())
        cells = [simulate(runs, threads, args.barrier / 1e6) for runs in timed]
        print(f"| {threads} |", " | ".join(cells), "|", flush=True)
        del probe  # before the next one loads


if __name__ == "__main__":
    main()
