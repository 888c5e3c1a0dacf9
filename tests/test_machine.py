"""Choosing kernels and threads, and staying within a container's limits."""

import os
import time
from pathlib import Path

import pytest

from forerun import LLM, OptionError, SamplingParams
from forerun.backends.cpu import limits

linux_only = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")


def test_the_instruction_set_can_be_chosen(tiny, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "portable")
    assert LLM(tiny).isa == "portable"
    monkeypatch.setenv("FORERUN_ISA", "mmx")
    with pytest.raises(OptionError, match=r"FORERUN_ISA is 'mmx'.*portable"):
        LLM(tiny)


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        (
            {
                "proc/self/cgroup": "0::/pod/box",
                "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
                "sys/fs/cgroup/pod/box/memory.max": "max",
                "sys/fs/cgroup/pod/cpu.max": "350000 100000",
                "sys/fs/cgroup/pod/memory.max": "9000",
                "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 7000",
            },
            3,
            8000,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc\n2:memory:/docker/abc",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
                "sys/fs/cgroup/memory/memory.stat": "total_rss 500",
            },
            1,
            4500,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "70"}, 6, 70),
    ],
    ids=["version 2", "version 1", "affinity"],
)
def test_limits(tmp_path, monkeypatch, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (limits.usable_cores(tmp_path), limits.free_memory(tmp_path)) == (cores, memory)


@linux_only
def test_workers_sleep_when_idle_and_end_with_their_engine(tiny):
    tasks = Path("/proc/self/task")
    LLM(tiny).generate("The tokenizer starts threads of its own", SamplingParams(max_tokens=1))
    before = set(tasks.iterdir())
    llm = LLM(tiny, threads=4)
    llm.generate("Hello", SamplingParams(max_tokens=4))
    workers = set(tasks.iterdir()) - before
    assert len(workers) == 3

    def eventually(condition):
        return any(condition() or time.sleep(0.05) for _ in range(400))

    assert eventually(lambda: all(") S " in (worker / "stat").read_text() for worker in workers))
    del llm
    assert eventually(lambda: not any(worker.exists() for worker in workers))
