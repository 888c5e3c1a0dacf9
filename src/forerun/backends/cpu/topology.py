"""Which of the machine's processors get a thread."""

import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

_FEWEST = 4  # threads that can use a memory's bandwidth. Below that, lesser processors help


class Seat(NamedTuple):
    """One thread's place."""

    processors: tuple[int, ...]
    node: int


def allowed_processors() -> Collection[int]:
    return (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )


def choose_seats(allowed: Collection[int], root: Path = Path("/")) -> list[Seat]:
    """One for each fast core, node by node. Every operation waits for its slowest task, and two
    hyperthreads share one core's arithmetic."""
    devices = root / "sys/devices"
    folders = {it: devices / f"system/cpu/cpu{it}" for it in sorted(allowed)}
    node_of = {
        processor: int(folder.name.removeprefix("node"))
        for folder in devices.glob("system/node/node[0-9]*")
        for processor in _numbers(folder / "cpulist")
    }
    cores: dict[int, list[int]] = {}
    for processor, folder in folders.items():
        siblings = _numbers(folder / "topology/thread_siblings_list")
        cores.setdefault(min(siblings, default=processor), []).append(processor)
    # Intel lists its efficiency cores, and Arm rates each core.
    slow = set(_numbers(devices / "cpu_atom/cpus") + _numbers(devices / "cpu_lowpower/cpus"))
    rated = {it: sum(_numbers(folder / "cpu_capacity")) for it, folder in folders.items()}
    slow |= {it for it, capacity in rated.items() if 2 * capacity < max(rated.values())}
    tiers = [own for own in cores.values() if own[0] not in slow], list(cores.values())
    chosen = next((it for it in tiers if len(it) >= _FEWEST), [[it] for it in folders])
    return sorted((Seat(tuple(it), node_of.get(it[0], 0)) for it in chosen), key=lambda it: it.node)


def fast_cores(root: Path = Path("/")) -> int:
    if sys.platform != "darwin":
        return len(choose_seats(allowed_processors(), root))
    asked = ["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
    counts = [int(it) for it in subprocess.check_output(asked).split()]
    return counts[0] if counts[0] >= _FEWEST else counts[-1]


def seats_for(threads: int, root: Path = Path("/")) -> list[Seat]:
    """Threads are pinned only if they take every seat, or two processes could choose the same few.
    Where the system has no worse place to put them, they are left to it."""
    seats = choose_seats(allowed := allowed_processors(), root)
    has_choice = len(seats) < len(allowed) or seats[0].node != seats[-1].node
    return seats if has_choice and threads == len(seats) else []


def _numbers(file: Path) -> list[int]:
    """From a list such as 0-3,8."""
    text = file.read_text().strip() if os.access(file, os.R_OK) else ""
    ranges = (part.split("-") for part in text.split(",") if part)
    return [number for it in ranges for number in range(int(it[0]), int(it[-1]) + 1)]
