"""Choosing kernels and threads, and staying within a container's limits."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

from forerun import LLM, OptionError, SamplingParams
from forerun.backends.cpu import limits
from forerun.engine import loop
from harness import engine_of, essence, prompt
from tiny_models import write_tiny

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


def resident(cache, count):
    """Released memory reads as zeros on Linux."""
    return sum(cache.bytes_of(it).any() for it in range(count))


@linux_only
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_free_pages_and_states_go_back_to_the_system(family, tmp_path, monkeypatch):
    # Each cache is smaller than a huge page, which would go back only as a whole.
    options = {"kv_cache_tokens": 1280, "max_num_seqs": 8, "kv_cache_dtype": "float32"}
    llm = LLM(write_tiny(family, tmp_path), enable_prefix_caching=False, **options)
    prompts, params = [prompt(150, seed) for seed in range(8)], SamplingParams(max_tokens=9, seed=1)
    kv, engine = engine_of(llm).runner.kv, engine_of(llm)
    sizes = dict.fromkeys(kv._caches, kv.pool.count)
    sizes |= dict.fromkeys(kv._sliding_caches, getattr(kv.pool, "sliding_count", 0))
    sizes |= dict.fromkeys(kv._recurrent_caches, kv.states and kv.states.count)
    with mock.patch.object(kv, "release_memory"):
        first = essence(llm.generate(prompts, params))
    held = [resident(*it) for it in sizes.items()]
    kv.release_memory(evicts=False)
    assert resident(kv._caches[0], kv.pool.count) == held[0]  # the next request will want them
    monkeypatch.setattr("forerun.models.cache_manager._WARM_BYTES", 0)
    assert essence(llm.generate(prompts, params)) == first
    assert all(resident(*it) < 0.7 * before for it, before in zip(sizes.items(), held, strict=True))
    assert essence(llm.generate(prompts, params)) == first
    engine.audit()


def test_a_server_that_stays_idle_keeps_one_context_of_prefixes(tiny, monkeypatch):
    llm, params = LLM(tiny, max_model_len=128), SamplingParams(max_tokens=2, seed=1)
    prompts = [prompt(100, seed) for seed in range(5)]
    first, pool = essence(llm.generate(prompts, params)), engine_of(llm).runner.kv.pool
    assert pool.idle == 15
    monkeypatch.setattr(loop, "IDLE_SECONDS", 0.01)
    server = loop.EngineLoop(engine_of(llm))
    (thread := threading.Thread(target=server.run)).start()
    any(pool.idle == 4 or time.sleep(0.05) for _ in range(400))
    server.stop()
    thread.join()
    assert pool.idle == 4
    assert llm.generate(prompts[-1], params)[0].metrics.cached_tokens == 96
    assert essence(llm.generate(prompts, params)) == first
    engine_of(llm).audit()


def test_a_command_needs_nothing_that_only_linux_has(tiny, tmp_path):
    program = """
import mmap, os, subprocess, sys, urllib.request, zoneinfo
import forerun.cli.app, forerun.driver, forerun.models.packed.loading as packed
for module, start in (os, "sched_"), (os, "posix_f"), (os, "O_TMPFILE"), (mmap, "MADV_"):
    for name in [it for it in dir(module) if it.startswith(start)]:
        delattr(module, name)
sys.platform, subprocess.check_output, packed._MIN_BYTES = "darwin", lambda _: b"2 2", 0
for _ in range(2):  # which saves the weights, and then maps them
    assert forerun.cli.app.run(sys.argv[1:]) == 0
"""
    flags = ["--max-tokens=4", "--weight-cache", f"--weight-cache-dir={tmp_path / 'weights'}"]
    flags += ["--seed=1", f"--prefix-cache-dir={tmp_path / 'prefixes'}", "--quantization=int8"]
    subprocess.run([sys.executable, "-c", program, "generate", tiny, "Hi", *flags], check=True)
    assert list(tmp_path.glob("weights/*.weights"))
