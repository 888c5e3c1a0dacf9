"""The Triton kernels: in the interpreter, unless TRITON_INTERPRET=0, and through the compiler."""

import contextlib
import gc
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

from compile_kernels import GPUS
from forerun import LLM, DeviceError, InsufficientMemoryError, OptionError, SamplingParams
from forerun.backends import cuda, open_backend
from forerun.backends.cuda import gpu, logits, matmul, passes, tilings
from forerun.batch import SlotTable
from forerun.conformance import suite
from forerun.conformance.checking import chunk, noise, rowwise
from harness import assert_idle, engine_of, essence, plain_llm, prompt, script, simulate_time, tree
from quick_interpreter import hasten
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


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, ROOT / "tests/compile_kernels.py", str(capability)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    kernels = [json.loads(line) for line in output.splitlines()]

    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"launch\(\s*(_\w+)", source))
    names = [kernel["name"] for kernel in kernels]
    assert names.count("_delta_rule") == names.count("_convolve") == 1  # for a pass and a replay
    for kernel in kernels:
        assert kernel["binary_bytes"] and kernel["shared_bytes"] <= GPUS[capability][1], kernel
        if kernel["name"] == "_attend" or kernel["type"] == "bf16":
            assert kernel["uses_tensor_cores"], kernel


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("one"), num_hidden_layers=1, dtype="float16")


@pytest.fixture
def copies(monkeypatch):
    """Counts the times that anything comes back from the device."""
    counted, cpu = [], torch.Tensor.cpu

    def counting(tensor):
        if "forerun" in sys._getframe(1).f_globals["__name__"]:  # the interpreter copies too
            counted.append(tensor.shape)
        return cpu(tensor)

    monkeypatch.setattr(torch.Tensor, "cpu", counting)
    return counted


def test_a_target_pass_copies_back_once(one_layer, copies):
    llm = LLM(one_layer, device="cuda", kv_cache_tokens=256)
    passes_run = simulate_time(llm, row=0.001).passes
    params = [
        SamplingParams(seed=1, n=2, top_p=0.8, logprobs=20, max_tokens=9, frequency_penalty=1),
        SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=9),
        SamplingParams(seed=2, max_tokens=9, structured_outputs={"regex": "[ab]{9}"}),
    ]
    results = llm.generate([prompt(5), {"prompt_token_ids": [7, 8, 9] * 3}, prompt(3)], params)
    assert sum(result.metrics.drafted for result in results)
    assert len(copies) == len(passes_run) > 1
    assert re.fullmatch("[ab]+", results[2].outputs[0].text)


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
    for rows in (20, 1, 16, 64, 7):
        np.testing.assert_array_equal(run(noise(rows, 8)), np.tile(noise(rows, 8), 2))
    assert len(planned) == 2
    rows = passes.BOUNDS[-1] + 1  # outgrows the pre-process's arrays, which every graph reads
    for count in (rows, 1):
        np.testing.assert_array_equal(run(noise(count, 8)), np.tile(noise(count, 8), 2))
    assert len(planned) == 4


@pytest.mark.parametrize("format", ["f16", "int8", "int4"])
@pytest.mark.parametrize("bound", passes.BOUNDS)
def test_the_tiles_of_a_large_gpu_give_the_right_product(format, bound, monkeypatch):
    """Conformance cannot tell, since a wrong tiling would only be refused."""
    backend, weights, x = open_backend("cuda"), noise(140, 300), noise(17, 300)
    matrix = backend.matrix(format, 140, 300)
    matrix.fill(0, 0, weights.astype(np.float16))
    tiling = backend.tilings.fastest(matrix, bound)
    monkeypatch.setattr(backend.tilings, "choose", lambda *_: tiling)
    found = rowwise(backend, lambda ops, x: ops.linear(x, matrix), 300)(x)
    held = matrix.floats(slice(None)).float().cpu().numpy()
    np.testing.assert_allclose(found, x @ held.T, atol=0.3)


def test_a_tiling_that_rounds_differently_is_not_used(monkeypatch):
    def skewed(x, matrix, residual, out, compute_dtype, tiling):
        launch = matmul.product(x, matrix, residual, out, compute_dtype, tiling)
        return lambda: (launch(), out.mul_(1 + 2**-20 * (tiling.rows > tilings.MIN_ROWS)))

    refused = []
    for product in (matmul.product, skewed):
        monkeypatch.setattr(tilings, "product", product)
        backend = open_backend("cuda")
        matrix = backend.matrix("f16", 32, 32)
        matrix.fill(0, 0, np.eye(32, dtype=np.float16))
        backend.record(lambda ops, it=matrix: ops.linear(ops.embed(it), it))(
            chunk(backend, range(20))
        )
        refused.append(backend.tilings.refused)
    assert refused == [0, 1]


def test_warming_up_writes_nothing_and_leaves_no_step_to_plan(one_layer, monkeypatch):
    llm = plain_llm(one_layer, device="cuda", kv_cache_tokens=64)
    runner = engine_of(llm).runner
    runner.kv.layers[0].cache.entries.fill_(3)
    runner.forward.warm_up(runner.backend.preprocess(SlotTable.of([])))
    assert (runner.kv.layers[0].cache.entries == 3).all()
    monkeypatch.setattr(passes, "Planner", None)
    assert llm.generate(prompt(20), SamplingParams(seed=0, max_tokens=2))[0].outputs[0].token_ids


def test_capture_records_the_launches_after_one_real_run(monkeypatch):
    events = []

    @contextlib.contextmanager
    def capture(graph, stream, capture_error_mode):
        events.append("begin")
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
    monkeypatch.setattr(logits.kernels, "contenders", fail)
    with pytest.raises(InsufficientMemoryError, match=r"allocate 2\.00 GiB\. Of 8$"):
        llm.generate(prompt(3))


def test_the_gpu_script_runs_without_the_web_packages():
    absent = "fastapi", "pydantic", "uvicorn", "llguidance", "gguf"
    small = "--shape tiny --context 8 --tokens 3 --prefill 20 --rounds 1"
    arguments = f"{small} --parts exactness decode prefill".split()
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import gpu; gpu.main()"
    command = [sys.executable, "-c", code, *arguments]
    ran = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "kept): 0 of 3" in ran.stdout and ran.stdout.count("(target") == 5
