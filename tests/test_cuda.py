"""The Triton kernels: in the interpreter, unless TRITON_INTERPRET=0."""

import contextlib
import gc
import re
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

from forerun import LLM, DeviceError, InsufficientMemoryError, OptionError, SamplingParams
from forerun.backends import open_backend
from forerun.backends.contract import PassLimits
from forerun.backends.cuda import gpu, passes, questions
from forerun.backends.cuda.backend import CudaBackend
from forerun.config import EngineConfig
from forerun.conformance import suite
from forerun.conformance.checking import chunk, noise, rowwise
from forerun.driver import Driver
from harness import assert_idle, engine_of, essence, plain_llm, prompt, script, simulate_time, tree
from quick_interpreter import WARM_UP, hasten
from tiny_blocks import BlockReference, sliding
from tiny_heads import TAPS, Eagle3Reference, load_target, write_assistant
from tiny_models import write_tiny, write_tiny_llama

ROOT = Path(__file__).parent.parent
CHECKS = suite.checks_of("cuda")


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    hasten(monkeypatch)


@pytest.mark.parametrize("name", CHECKS)
def test_conformance(name):
    CHECKS[name]()


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("one"), num_hidden_layers=1, dtype="float16")


@pytest.fixture
def events(monkeypatch):
    """What the host asks of the device, in order. A graph's launches are one event."""
    seen, inside = [], []

    def noting(name, function):
        def noted(*arguments, **named):
            is_own = (
                "forerun" in sys._getframe(1).f_globals["__name__"]
            )  # the interpreter copies too
            seen.extend([name] * (is_own and not inside))
            inside.append(name)
            try:
                return function(*arguments, **named)
            finally:
                inside.pop()

        return noted

    replayable, mark = gpu.Gpu.replayable, gpu.Gpu.mark
    monkeypatch.setattr(gpu.Gpu, "replayable", lambda *it: noting("graph", replayable(*it)))
    monkeypatch.setattr(gpu.Gpu, "mark", lambda it: noting("wait", mark(it)))
    monkeypatch.setattr(gpu.Launch, "__call__", noting("launch", gpu.Launch.__call__))
    monkeypatch.setattr(gpu.Gpu, "wait", noting("wait", gpu.Gpu.wait))
    for name in ("cpu", "item", "tolist"):
        monkeypatch.setattr(torch.Tensor, name, noting("wait", getattr(torch.Tensor, name)))
    return seen


def test_a_step_has_one_launch_two_graphs_and_one_wait(one_layer, events):
    llm = LLM(one_layer, device="cuda", kv_cache_tokens=256)
    events.clear()
    passes_run = simulate_time(llm, row=0.001).passes
    params = [
        SamplingParams(seed=1, n=2, top_p=0.8, logprobs=20, max_tokens=9, frequency_penalty=1),
        SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=9),
        SamplingParams(seed=2, max_tokens=9, structured_outputs={"regex": "[ab]{9}"}),
    ]
    results = llm.generate([prompt(5), {"prompt_token_ids": [7, 8, 9] * 3}, prompt(3)], params)
    assert sum(result.metrics.drafted for result in results)
    assert len(passes_run) > 1 and events == ["launch", "graph", "graph", "wait"] * len(passes_run)
    assert re.fullmatch("[ab]+", results[2].outputs[0].text)


def test_a_plain_step_starts_the_next_pass_before_it_waits(one_layer, events):
    llm = plain_llm(one_layer, device="cuda", kv_cache_tokens=256)
    prompts = [prompt(30), prompt(4)]
    params = [SamplingParams(seed=1, top_p=0.9, logprobs=2, max_tokens=it) for it in (6, 3)]
    events.clear()
    found = llm.generate(prompts, params)
    step, ahead = ["launch", "graph", "graph"], ["launch", "graph", "wait", "graph"]
    assert events == [*step, "wait", *step, *ahead * 4, "wait"]
    engine_of(llm).runner.backend.feeds_draws = False
    assert essence(found) == essence(llm.generate(prompts, params))
    assert_idle(llm)


def test_no_row_is_ranked_unless_a_drafter_will_ask(one_layer, monkeypatch):
    counts, ask = set(), questions.Asker.ask

    def noting(asker, values, asked):
        counts.update(it.keys for it in asked)
        return ask(asker, values, asked)

    monkeypatch.setattr(questions.Asker, "ask", noting)
    for method, most in (("ngram", 1), ("recycle", 16)):
        llm = LLM(
            one_layer, device="cuda", kv_cache_tokens=64, speculative_config={"method": method}
        )
        llm.generate(prompt(3), SamplingParams(temperature=0, max_tokens=3))
        assert max(counts) == most


@pytest.mark.parametrize("method", ["ngram", "suffix", "recycle", "prediction", "draft_model"])
def test_every_drafter_is_exact(one_layer, method):
    options = {"device": "cuda", "kv_cache_tokens": 256}
    params = {"temperature": 0, "max_tokens": 12, "logprobs": 1}
    if method != "recycle":  # which learns from the logits before any bias
        params["logit_bias"] = dict.fromkeys([70, 71], 50)
    text = {"prompt_token_ids": [70, 71, 71, 70, 70] * 2}
    expected = plain_llm(one_layer, **options).generate(text, SamplingParams(**params))
    config = {"draft_model": {"model": one_layer}, "prediction": None}.get(
        method, {"method": method}
    )
    llm = LLM(one_layer, speculative_config=config, **options)
    simulate_time(llm, row=0.001)
    prediction = expected[0].outputs[0].text if method == "prediction" else None
    if method == "recycle":
        llm.generate(text, SamplingParams(**params))
    found = llm.generate(text, SamplingParams(prediction=prediction, **params))
    assert essence(found) == essence(expected)
    assert found[0].metrics.by_drafter[method].accepted
    assert_idle(llm)


@pytest.mark.filterwarnings("ignore:invalid value")  # in rows where nothing is allowed
def test_a_grammar_that_fails_under_trees_ends_only_its_own_request(one_layer):
    pytest.importorskip("llguidance")
    options = {"device": "cuda", "kv_cache_tokens": 256}
    start = 'start: /[0-9]{2}/ "!" rest\nrest: '
    grammar = {"grammar": start + "/x+/"}
    prompts = [prompt(5), prompt(6)]
    params = [
        SamplingParams(seed=2, max_tokens=8, logprobs=1, ignore_eos=True),
        SamplingParams(seed=1, max_tokens=8, logprobs=1, top_k=5, structured_outputs=grammar),
    ]
    expected = plain_llm(one_layer, **options).generate(prompts, params)

    params[1] = replace(params[1], structured_outputs={"grammar": start + '"x" rest'})  # no end
    llm = script(plain_llm(one_layer, **options), expected, tree(4, 3))
    other, failing = map(llm.stream, prompts, params)
    first = next(other)
    assert next(failing).text.isdigit()
    with pytest.raises(OptionError, match="cannot be enforced"):
        list(failing)
    *_, last = first, *other
    assert essence([last.result]) == essence(expected[:1])
    assert_idle(llm)


def _with_eagle3(folder):
    target = write_tiny_llama(folder / "target", num_hidden_layers=2)
    reference = Eagle3Reference(load_target(target), fc_norm=True, **{TAPS: [0, 1, 2]})
    return target, reference.write(folder / "head", "speculators")


def _with_assistant(folder):
    target = write_tiny("gemma4_text", folder / "target", sliding_window=5)
    return target, write_assistant(target, folder / "head")


def _with_block(folder):
    target = write_tiny_llama(folder / "target", num_hidden_layers=2)
    reference = BlockReference(load_target(target), "dflash2", layer=sliding(7))
    return target, reference.write(folder / "head")


@pytest.mark.parametrize("write", [_with_eagle3, _with_assistant, _with_block])
def test_a_head_guesses_as_it_does_on_the_cpu(tmp_path, write):
    target, head = write(tmp_path)
    config = {"model": head, "adaptive": False, "num_speculative_tokens": 3, "quantization": "none"}
    scores = {}
    for device in ("cpu", "cuda", "torch:cpu"):
        llm = LLM(target, device=device, speculative_config=config, kv_cache_tokens=64)
        runner, scores[device] = engine_of(llm).runners[1], []

        def noting(slots, run=runner.run, own=scores[device]):
            own.append((result := run(slots)).numpy().copy())
            return result

        runner.run = noting
        llm.generate(prompt(6), SamplingParams(temperature=0, max_tokens=6))
    assert len(scores["cpu"]) > 3
    for own in scores.values():
        np.testing.assert_allclose(np.vstack(own), np.vstack(scores["cpu"]), atol=0.03)


def test_a_step_is_planned_once_and_then_replayed(monkeypatch):
    backend, planned = open_backend("cuda"), []
    replayable = gpu.Gpu.replayable
    monkeypatch.setattr(gpu.Gpu, "replayable", lambda *it: planned.append(it) or replayable(*it))
    run = rowwise(backend, lambda ops, x: ops.join(x, x), 8)
    for rows in (20, 1, 16, 32, 7):
        np.testing.assert_array_equal(run(noise(rows, 8)), np.tile(noise(rows, 8), 2))
    assert len(planned) == 2
    rows = 513  # outgrows the pre-process's arrays, which every graph reads
    for count in (rows, 1):
        np.testing.assert_array_equal(run(noise(count, 8)), np.tile(noise(count, 8), 2))
    assert len(planned) == 4


@pytest.mark.parametrize("write", [_with_eagle3, _with_block, None])
def test_nothing_is_planned_or_moved_while_serving(one_layer, tmp_path, write, monkeypatch):
    target, drafter = write(tmp_path) if write else (one_layer, one_layer)
    config = {"model": drafter, "adaptive": False, "num_speculative_tokens": 2}
    limits = {"kv_cache_tokens": 1024, "max_num_batched_tokens": 64 if write else 520}
    progress = []
    config = EngineConfig(model=target, device="cuda", speculative_config=config, **limits)
    driver = Driver(config, lambda *it: progress.append(it))
    assert progress[-2][0] + 1 == progress[-1][0] == progress[-1][1] >= 2 * 21
    monkeypatch.setattr(gpu.Gpu, "replayable", None)
    params = SamplingParams(seed=0, top_p=0.9, max_tokens=3, prompt_logprobs=1)
    requests = [driver.prepare(prompt(20), params)]
    requests += [
        driver.prepare(prompt(260, it), replace(params, prompt_logprobs=None))
        for it in range(0 if write else 2)
    ]
    results = [it.result for it in driver.run(requests) if it.result]
    assert all(it.metrics.drafted for it in results) and driver.engine.speculator.model


def test_warming_up_writes_nothing(one_layer, monkeypatch):
    runner = engine_of(plain_llm(one_layer, device="cuda", kv_cache_tokens=64)).runner
    runner.kv.layers[0].cache.entries.fill_(3)
    monkeypatch.setattr(passes.CudaPass, "warm_up", WARM_UP)
    runner.backend.warm_up(PassLimits(16, 16, 1, 64), lambda *_: None)
    assert (runner.kv.layers[0].cache.entries == 3).all()


@pytest.mark.parametrize("family", ["llama", "ernie4_5_moe", "qwen3_5_text", "gemma3_text"])
def test_the_memory_check_covers_what_each_token_of_a_pass_takes(family, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu.Launch, "__call__", lambda _: None)
    folder, reserved, taken, warm_up = write_tiny(family, tmp_path), [], [], CudaBackend.warm_up

    def noting(backend, *arguments):
        reserved.append(backend._reserved)
        warm_up(backend, *arguments)

    monkeypatch.setattr(CudaBackend, "warm_up", noting)
    for tokens in (512, 1024):
        llm = plain_llm(folder, device="cuda", kv_cache_tokens=64, max_num_batched_tokens=tokens)
        made = engine_of(llm).runner.forward._space.buffers._made.values()
        taken.append(sum(it.nbytes for own in made for it in own))
    assert 1 < (reserved[1] - reserved[0]) / (taken[1] - taken[0]) < 5


def test_a_pass_too_large_for_memory_is_refused_at_start(one_layer, monkeypatch):
    monkeypatch.setattr(gpu.devices.limits, "free_memory", lambda: 1 << 30)
    with pytest.raises(InsufficientMemoryError, match="max_num_batched_tokens"):
        plain_llm(one_layer, device="cuda", max_num_batched_tokens=2**20)


def test_gpu_memory_utilization_sizes_the_cache(one_layer, monkeypatch):
    monkeypatch.setattr(gpu.Launch, "__call__", lambda _: None)
    monkeypatch.setattr(gpu.devices.limits, "free_memory", lambda: 400 << 20)
    sizes = []
    for share in (0.5, 0.75):
        kv = engine_of(plain_llm(one_layer, device="cuda", gpu_memory_utilization=share)).runner.kv
        sizes.append(kv.pool.count * kv.layout.page_bytes)
    assert sizes[1] - sizes[0] == pytest.approx(100 << 20, rel=0.01)
    with pytest.raises(InsufficientMemoryError, match="gpu_memory_utilization"):
        plain_llm(one_layer, device="cuda", gpu_memory_utilization=0.1)


def test_a_share_of_a_gpu_leaves_out_what_this_process_holds(monkeypatch):
    memory = {"mem_get_info": lambda _: (50 << 30, 80 << 30), "memory_reserved": lambda _: 16 << 30}
    for name, fake in memory.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    free = [gpu.devices.free_memory(torch.device("cuda"), it) / 2**30 for it in (0.5, 1.0)]
    assert free == [40 - 16 - 1.5, 50 - 1.5]


def test_a_pass_is_timed_by_the_gpus_own_clock(monkeypatch):
    clock = iter([0, 7, 100, 105])
    stream = SimpleNamespace(record_event=lambda event: event)
    done = []

    class Event:
        def __init__(self, enable_timing):
            self.ms = next(clock)

        def query(self):
            return bool(done)

        def elapsed_time(self, end):
            return end.ms - self.ms

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    stopwatch = gpu.Stopwatch(gpu.Gpu(torch.device("cuda"), "sm_90", 1, 1, torch.bfloat16))
    for _ in range(2):
        with stopwatch.lap():
            assert not done
    assert stopwatch.seconds == 0
    done.append(1)
    assert stopwatch.seconds == pytest.approx(0.012)


@pytest.fixture
def untested(tmp_path, monkeypatch):
    """A GPU that is met for the first time."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return replace(gpu.open_gpu("cuda"), timer=lambda _: 1.0)


def test_the_self_test_runs_once(untested, events):
    CudaBackend(untested)
    assert "launch" in events
    events.clear()
    CudaBackend(untested)
    assert not events


def test_a_failed_self_test_is_reported_each_time(untested, monkeypatch):
    call = gpu.Launch.__call__

    def miscompiled(launch):
        call(launch)
        name, own = launch.kernel.__name__, launch.settings
        if name == "_product" and own["BITS"] == 4:
            launch.arguments[6].mul_(1.1)
        if name == "_merge":
            launch.arguments[6][0] *= 1.001
        if name == "_rank":
            raise RuntimeError("PassManager::run failed")

    monkeypatch.setattr(gpu.Launch, "__call__", miscompiled)
    faults = r"int4: an error of 1.0e-01; attention: a row has other bits.*; draws: .*PassManager"
    for _ in range(2):
        with pytest.raises(
            DeviceError, match=rf"use device torch:.*triton \d.*; linear in {faults}"
        ):
            CudaBackend(untested)


def test_capture_records_the_launches_after_one_real_run(monkeypatch):
    events = []

    @contextlib.contextmanager
    def capture(graph, stream, capture_error_mode):
        events.append("begin")
        assert gpu._CAPTURING.locked()
        yield
        events.append("end")

    graph = SimpleNamespace(replay=lambda: events.append("replay"))
    for name, fake in {"CUDAGraph": lambda: graph, "Stream": str, "graph": capture}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    absent = gpu.Gpu(torch.device("cuda"), "sm_90", 1, 1, torch.bfloat16)
    absent.replayable([])()
    absent.replayable([lambda: events.append(f"launch, collecting: {gc.isenabled()}")])()
    captured = ["begin", "launch, collecting: False", "end"]
    assert events == ["launch, collecting: True", *captured, "replay"]
    assert gc.isenabled()

    def holds_a_tensor():
        pass

    held, replay = weakref.ref(holds_a_tensor), absent.replayable([holds_a_tensor])
    del holds_a_tensor
    assert held() and replay


def test_a_kernel_too_large_for_the_gpu_is_one_line(monkeypatch):
    def fail(_):
        raise triton.OutOfResources(147456, 101376, "shared memory")

    backend = open_backend("cuda")
    monkeypatch.setattr(gpu.Launch, "__call__", fail)
    with pytest.raises(DeviceError, match=r"more shared memory .* \(147456 against 101376\)"):
        chunk(backend, [0])


def test_an_old_gpu_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(gpu.devices, "open_device", torch.device)
    old = SimpleNamespace(major=7, minor=5, name="Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: old)
    with pytest.raises(DeviceError, match=r"8\.0 or later, not Tesla T4; use torch:cuda:1"):
        open_backend("cuda:1")


def test_running_out_of_memory_in_a_step_is_one_line(one_layer, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. Of 8\nadvice")

    llm = plain_llm(one_layer, device="cuda", kv_cache_tokens=64)
    monkeypatch.setattr(questions.Asker, "ask", fail)
    with pytest.raises(InsufficientMemoryError, match=r"allocate 2\.00 GiB\. Of 8$"):
        llm.generate(prompt(3))


def test_the_gpu_script_runs_without_the_web_packages():
    absent = "fastapi", "pydantic", "uvicorn", "llguidance", "gguf"
    small = "--shape tiny --context 8 --tokens 3 --prefill 20 --rounds 1 --batches 3 --contexts 40"
    arguments = f"{small} --parts logprobs exactness decode batches contexts prefill".split()
    code = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); "
        "sys.path += ['../tests']; import gpu, quick_interpreter; "
        "quick_interpreter.hasten(pytest.MonkeyPatch()); gpu.main()"
    )
    command = [sys.executable, "-c", code, *arguments]
    ran = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "kept): 0 of 3" in ran.stdout and ran.stdout.count("(target") == 4
    assert all(it in ran.stdout for it in ("off on average", "3 at once", "Context of 40"))
