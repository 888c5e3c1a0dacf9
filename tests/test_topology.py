"""Which processors get a thread, on the layouts that Linux reports for well-known machines."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from forerun.backends.cpu import topology
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.cpu.topology import Seat
from forerun.conformance.checking import noise, rowwise


def apart(cores):
    return [f"{it},{it + cores}" for it in range(cores)] * 2


def adjacent(pairs, singles=0):
    own = [f"{it // 2 * 2}-{it // 2 * 2 + 1}" for it in range(2 * pairs)]
    return own + [str(2 * pairs + it) for it in range(singles)]


MACHINES = {
    "Ryzen 9 7950X": {"siblings": apart(16)},
    "Core i9-13900K": {"siblings": adjacent(8, 16), "cpu_atom/cpus": "16-31"},
    "Core i7-1255U": {"siblings": adjacent(2, 8), "cpu_atom/cpus": "4-11"},
    "two Xeon Gold 6338": {"siblings": apart(64), "nodes": ["0-31,64-95", "32-63,96-127"]},
    "alternating sockets": {"siblings": apart(4), "nodes": ["0,2,4,6", "1,3,5,7", ""]},
    "RK3588": {"siblings": adjacent(0, 8), "capacities": [414] * 4 + [1024] * 4},
    "GB10": {"siblings": adjacent(0, 20), "capacities": ([718] * 5 + [1024] * 5) * 2},
    "Graviton 3": {"siblings": adjacent(0, 64), "capacities": [1024] * 64},
    "two virtual processors": {"siblings": adjacent(1)},
}  # fmt: skip


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def lay_out(name, allowed=None):
        files = dict(MACHINES[name])
        siblings = files.pop("siblings")
        for key, values in {
            "system/cpu/cpu{}/topology/thread_siblings_list": siblings,
            "system/cpu/cpu{}/cpu_capacity": files.pop("capacities", []),
            "system/node/node{}/cpulist": files.pop("nodes", []),
        }.items():
            files |= {key.format(at): value for at, value in enumerate(values)}
        for key, value in files.items():
            (path := tmp_path / "sys/devices" / key).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        monkeypatch.setattr(topology, "allowed_processors", lambda: allowed or range(len(siblings)))
        monkeypatch.setattr(sys, "platform", "linux")
        return tmp_path

    return lay_out


@pytest.mark.parametrize(
    ("name", "allowed", "threads", "first_and_last"),
    [
        ("Ryzen 9 7950X", None, 16, [((0, 16), 0), ((15, 31), 0)]),
        ("Ryzen 9 7950X", range(4, 20), 16, []),
        ("Core i9-13900K", None, 8, [((0, 1), 0), ((14, 15), 0)]),
        ("Core i9-13900K", range(16, 32), 16, []),
        ("Core i7-1255U", None, 10, [((0, 1), 0), ((11,), 0)]),
        ("two Xeon Gold 6338", None, 64, [((0, 64), 0), ((63, 127), 1)]),
        ("two Xeon Gold 6338", range(28, 36), 8, [((28,), 0), ((35,), 1)]),
        ("RK3588", None, 4, [((4,), 0), ((7,), 0)]),
        ("GB10", None, 20, []),
        ("Graviton 3", None, 64, []),
        ("two virtual processors", None, 2, []),
    ],
)
def test_the_choice_of_cores(machine, name, allowed, threads, first_and_last):
    root = machine(name, allowed)
    assert topology.fast_cores(root) == threads
    seats = topology.seats_for(threads, root)
    assert seats[:1] + seats[-1:] == first_and_last
    assert topology.seats_for(threads - 1, root) == topology.seats_for(threads + 1, root) == []


def test_the_threads_of_a_node_are_neighbours(machine):
    seats = topology.seats_for(4, machine("alternating sockets"))
    assert [it.processors[0] for it in seats] == [0, 2, 1, 3]


@pytest.mark.parametrize(("answer", "threads"), [(b"10\n14\n", 10), (b"2\n6\n", 6), (b"8\n", 8)])
def test_a_mac_counts_its_performance_cores(monkeypatch, answer, threads):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(subprocess, "check_output", lambda _: answer)
    assert topology.fast_cores() == threads


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_seats_pin_workers_and_leave_the_caller_and_the_results_alone(monkeypatch):
    def product(backend):
        matrix, copy = (backend.matrix("f32", 1024, 1024) for _ in range(2))
        matrix.fill(0, 0, noise(1024, 1024))
        copy.adopt(matrix.packed)
        return rowwise(backend, lambda ops, x: ops.linear(x, copy), 1024)(noise(3, 1024))

    expected, tasks = product(CpuBackend(1)), Path("/proc/self/task")
    allowed, before = os.sched_getaffinity(0), set(tasks.iterdir())
    seats = [Seat((min(allowed),), 0), Seat((max(allowed),), 1)]  # the second node need not exist
    monkeypatch.setattr(topology, "seats_for", lambda _: seats)
    backend = CpuBackend(2)
    [worker] = set(tasks.iterdir()) - before
    assert np.array_equal(product(backend), expected)
    assert os.sched_getaffinity(0) == allowed
    assert any(
        os.sched_getaffinity(int(worker.name)) == {max(allowed)} or time.sleep(0.05)
        for _ in range(400)
    )
