"""The portable backend, backends from outside, and `forerun check-backend`."""

import logging
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from forerun import LLM, DeviceError, InsufficientMemoryError, OptionError, SamplingParams
from forerun.backends import open_backend
from forerun.backends.cpu.backend import CpuBackend, CpuLogits
from forerun.backends.torch import backend as portable
from forerun.backends.torch import devices, memory
from forerun.conformance import suite
from forerun.models.cache_layout import _WORKING_BYTES
from forerun.pages import pages_for
from harness import SMOLLM, engine_of, essence, plain_llm, prompt
from tiny_models import write_tiny_llama

GUIDE = Path(__file__).parent.parent / "docs/backends.md"
NAMES = list(suite.checks_of("cpu"))


@pytest.fixture(autouse=True)
def _own_torch_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_conforms(name, every_isa):
    suite.checks_of("cpu", 2)[name]()


@pytest.mark.parametrize("name", NAMES)
def test_torch_conforms(name):
    suite.checks_of("torch:cpu", 1)[name]()


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("linear", "ex"))])
def test_torch_conforms_in_the_16_bits_of_an_accelerator(name, monkeypatch):
    monkeypatch.setattr(portable, "TorchBackend", partial(portable.TorchBackend, halves=True))
    suite.checks_of("torch:cpu", 1)[name]()


def test_torch_runs_smollm_like_transformers():
    llm = LLM(SMOLLM, device="torch:cpu", threads=1, kv_cache_dtype="float32", kv_cache_tokens=512)
    messages = [{"role": "user", "content": "Repeat this: one two three, one two three."}]
    params = {"temperature": 0, "max_tokens": 12, "logprobs": 0, "prompt_logprobs": 0}
    [result] = llm.chat(messages, SamplingParams(**params))
    assert essence([result]) == essence(
        llm.chat(messages, SamplingParams(**params, speculate=False))
    )

    reply = result.outputs[0]
    ids = torch.tensor(result.prompt_token_ids + reply.token_ids)
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        expected = oracle(ids[None]).logits[0, :-1].log_softmax(-1)
    assert expected.argmax(-1)[-len(reply.token_ids) :].tolist() == reply.token_ids
    scored = zip(result.prompt_logprobs[1:] + reply.logprobs, ids[1:].tolist(), strict=True)
    found = [each[token].logprob for each, token in scored]
    np.testing.assert_allclose(found, expected.gather(1, ids[1:, None])[:, 0], atol=1e-3)


def test_a_device_that_is_not_exact_says_so_at_start_up(tiny, monkeypatch, caplog):
    caplog.set_level(logging.WARNING, "forerun")
    plain_llm(tiny, device="torch:cpu")
    assert not caplog.messages

    def uneven(x, weight, linear=torch.nn.functional.linear):
        return linear(x, weight) * (1 + 2**-22 * (torch.arange(len(x))[:, None] >= 12))

    monkeypatch.setattr(torch.nn.functional, "linear", uneven)
    plain_llm(tiny, device="torch:cpu")
    [notice] = caplog.messages
    assert notice.startswith("torch:cpu is not exact here: the results of linear depend")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(name, source):
        (tmp_path / "example_backend.py").write_text(source)
        (metadata := tmp_path / "example-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: example\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(
            f"[forerun.backends]\n{name} = example_backend:open_example\n"
        )
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("example_backend", None)


def example():
    return re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.S)[1]


@pytest.mark.parametrize("name", ["example", "xpu"])
def test_the_guide_s_backend_generates(name, install, tiny):
    install(name, example())
    llm, params = LLM(tiny, device=f"{name}:3"), SamplingParams(seed=1, max_tokens=9, logprobs=1)
    found = llm.generate(prompt(9), params)
    assert essence(found) == essence(plain_llm(tiny).generate(prompt(9), params))
    assert llm.isa.startswith("example") and llm._driver.engine.runner.backend.passes


def test_check_backend_passes_the_guide_s_backend(install, forerun):
    install("example", example())
    status, out, err = forerun("check-backend", "example")
    assert (status, err) == (0, [])
    assert len(re.findall(r"  ok  ", out)) == len(NAMES)


def test_a_broken_outside_backend_is_one_line(install):
    install("example", "import its_missing_driver")
    with pytest.raises(DeviceError, match=r"example_backend:open_example .* 'its_missing_driver'"):
        open_backend("example")


def _without_window(preprocess):
    return lambda self, table: preprocess(self, replace(table, window=0))


def _by_batch_size(numpy):
    return lambda self: numpy(self) * np.float32(1 + 2**-22 * (len(numpy(self)) == 1))


def _by_row(draw):
    return lambda self, one: draw(self, one._replace(position=one.position + one.row))


def _unfinished(_):
    def states(self, rows, width):
        raise NotImplementedError("no \x1b[2Jstates\nyet")

    return states


@pytest.mark.parametrize(
    ("owner", "method", "fault", "only", "reason"),
    [
        (CpuBackend, "preprocess", _without_window, "pre-process", "the mask offsets differ"),
        (CpuBackend, "preprocess", _without_window, "attention, window", "the error is"),
        (CpuLogits, "numpy", _by_batch_size, "linear, int8", "bits in two batches differ"),
        (CpuLogits, "_draw", _by_row, "draws", "the drawn tokens"),
        (CpuLogits, "_draw", _by_row, "exactness, Llama", "replies alone and with trees differ"),
        (CpuBackend, "states", _unfinished, "states, join", "NotImplementedError: no"),
    ],
)
def test_check_backend_finds_a_fault(owner, method, fault, only, reason, forerun, monkeypatch):
    monkeypatch.setattr(owner, method, fault(getattr(owner, method)))
    status, out, err = forerun("check-backend", "cpu", "--only", only)
    assert (status, err) == (1, ["error: cpu failed 1 of 1 checks"])
    assert "FAILED" in out and reason in out.splitlines()[1]


def _python(code, *absent):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({absent!r}))\n"
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", blocked + code]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def _command(*arguments):
    return f"from forerun.cli import main; sys.argv[1:] = {list(map(str, arguments))}; main()"


def test_check_backend_and_the_cpu_need_no_extra():
    ran = _python(_command("check-backend", "auto"), "torch", "triton", "transformers", "pytest")
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.endswith(f"auto passed all {len(NAMES)} checks\n")


@pytest.mark.parametrize(
    ("device", "absent", "advice"),
    [
        ("cuda", ["triton"], 'pip install ".[cuda]"'),
        ("mps", ["torch"], 'pip install ".[torch]"'),
        ("cuda", [], "an NVIDIA GPU with its driver, and a CUDA build of PyTorch"),
    ],
)
def test_what_is_missing_is_one_line(device, absent, advice, tiny):
    ran = _python(_command("generate", tiny, "Hi", "--device", device), *absent)
    [line] = ran.stderr.splitlines()
    assert ran.returncode == 1 and advice in line


@pytest.mark.parametrize(
    ("device", "error", "text"),
    [
        ("xpu", DeviceError, "an XPU build of PyTorch"),
        ("npu:1", DeviceError, "the package torch-npu"),
        ("torch:nn", DeviceError, "finds no nn device"),
        ("torch:cpu:x", DeviceError, "cannot use cpu:x"),
        ("torch", OptionError, "did you mean 'torch:cpu'"),
        ("cudda", OptionError, "did you mean 'cuda'"),
        ("kunlunxin", OptionError, "backend package installed"),
    ],
)
def test_a_device_that_is_not_there(device, error, text):
    with pytest.raises(error, match=text):
        LLM("a model that is never looked for", device=device)


def test_too_little_device_memory_is_reported_with_the_sizes(tiny, monkeypatch):
    module = SimpleNamespace(empty_cache=lambda: None, mem_get_info=lambda _: (1_650_000_000, 0))
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(
        memory.DeviceMemory, "free_memory", lambda _: devices.free_memory(torch.device("xpu"))
    )
    with pytest.raises(InsufficientMemoryError, match=r"needs 0\.13 GB .* and 0\.04 GB is free"):
        LLM(tiny, device="torch:cpu")


def test_the_default_cache_leaves_room_for_a_draft_model(tmp_path, monkeypatch):
    """An accelerator's cache takes its memory at once, and here a context would take it all."""
    tiny = write_tiny_llama(tmp_path, max_position_embeddings=32768)
    full = engine_of(plain_llm(tiny, device="torch:cpu")).runner
    free = (
        _WORKING_BYTES
        + full.weight_bytes
        + full.kv.layout.page_bytes * (pages_for(full.max_len) - 1)
    )
    taken, cache = [], memory.DeviceMemory.cache

    def taking(backend, *arguments):
        taken.append((made := cache(backend, *arguments)).entries.nbytes)
        return made

    monkeypatch.setattr(memory.DeviceMemory, "cache", taking)
    monkeypatch.setattr(
        memory.DeviceMemory,
        "free_memory",
        lambda _: free - sum(taken) - full.weight_bytes * len(taken),
    )
    llm = LLM(tiny, device="torch:cpu", speculative_config={"model": tiny})
    assert llm.generate(prompt(5), SamplingParams(seed=0, max_tokens=2))[0].outputs[0].token_ids
    assert len(taken) == 2
    taken.clear()
    with pytest.raises(InsufficientMemoryError):
        LLM(tiny, device="torch:cpu", speculative_config={"model": tiny}, max_model_len=32768)


@pytest.mark.parametrize(
    ("failure", "reported"),
    [
        (torch.OutOfMemoryError("XPU is full"), InsufficientMemoryError),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"), InsufficientMemoryError),
        (RuntimeError("an illegal memory access"), RuntimeError),
    ],
)
def test_memory_that_runs_out_while_weights_load(failure, reported, monkeypatch):
    def fail(*_, **__):
        raise failure

    matrix = open_backend("torch:cpu").matrix("f32", 32, 32)
    monkeypatch.setattr(torch, "zeros", fail)
    with pytest.raises(reported, match=re.escape(str(failure))):
        matrix.fill(0, 0, np.eye(32, dtype=np.float32))


@pytest.mark.parametrize(
    ("device", "file", "visible", "is_said"),
    [
        ("auto", "nvidia0", None, True),
        ("auto", "nvidia3", "0", True),
        ("auto", "nvidia0", "", False),
        ("auto", "nvidiactl", None, False),
        ("cpu", "nvidia0", None, False),
    ],
)
def test_auto_says_when_a_gpu_goes_unused(
    tiny, tmp_path, monkeypatch, caplog, device, file, visible, is_said
):
    (tmp_path / file).touch()
    monkeypatch.setattr("forerun.backends.opening._DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert LLM(tiny, device=device).isa == open_backend("cpu").isa
    assert ("device cuda uses it" in caplog.text) == is_said
