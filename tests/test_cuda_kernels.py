"""The CUDA kernels' compiled code, and that no tiling, split or timing changes a bit."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from bf16_interpreter import teach_bf16
from compile_kernels import GPUS
from forerun.backends import cuda, open_backend
from forerun.backends.contract import GREEDY, Adjustments, Draw, Filters
from forerun.backends.cuda import matmul, tilings, tuning
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.gpu import open_gpu
from forerun.backends.torch.matrix import Groups
from forerun.batch import Slot
from forerun.conformance import attention
from forerun.conformance.checking import chunk, noise, rowwise
from forerun.pages import pages_for
from quick_interpreter import hasten


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch, tmp_path):
    hasten(monkeypatch)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def count(kernel, pattern):
    return sum(it for name, it in kernel["loop"].items() if re.match(pattern, name))


@pytest.mark.parametrize("capability", GPUS)
def test_the_compiled_code(capability):
    script, is_whole = Path(__file__).with_name("compile_kernels.py"), capability != 89
    command = [sys.executable, script, str(capability), *["--main"] * (not is_whole)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    names, (processors, shared_bytes) = [it["name"] for it in kernels], GPUS[capability]
    if is_whole:
        source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
        assert set(names) == set(re.findall(r"launch\(\s*(_\w+)", source))
        assert names.count("_delta_rule") == names.count("_convolve") == 1  # a pass and a replay
    for kernel in kernels:
        assert kernel["shared_bytes"] <= shared_bytes, kernel
        if kernel["name"] == "_attend" or kernel["settings"].get("TYPE") == "bf16":
            assert kernel["uses_tensor_cores"], kernel

    products = [it for it in kernels if it["is_main"] and it["name"] == "_product"]
    [attend] = [it for it in kernels if it["is_main"] and it["name"] == "_attend"]
    assert len(products) == 12
    for kernel in (*products, attend):
        assert count(kernel, "HGMMA" if capability == 90 else "HMMA"), kernel
        assert count(kernel, r"LDGSTS.*\.128") and not count(kernel, r"LDG\b|LDL|STL"), kernel
        assert kernel["programs"] >= 0.9 * processors, kernel
    for kernel in products:
        own = kernel["settings"]
        assert not count(kernel, "STS|SHFL|I2F"), kernel
        # Hopper's widest int8 tile parks two words from before its loops until after them.
        assert kernel["spilled_bytes"] <= 8 * (capability == 90 and own["BITS"] == 8), kernel
        assert kernel["input_order"] == [str(own["RUN"])] or not own["BITS"], kernel
        if own["BITS"] and own["TILE_ROWS"] == tilings.MIN_ROWS:
            weights = own["TILE_OUTPUTS"] * own["TILE_INPUTS"] / (32 * own["num_warps"])
            assert count(kernel, "LOP3|SHF|PRMT|HFMA2|HMUL2") / weights < 2.5, kernel


def backend_like(name, **changes):
    processors, shared_bytes = GPUS[int(name[3:])]
    own = {"name": name, "processors": processors, "shared_bytes": shared_bytes}
    return CudaBackend(replace(open_gpu("cuda"), **own | changes))


def multiply(backend, matrix, x):
    """As in a model, whose first weights set the type of the inputs."""
    return rowwise(backend, lambda ops, it: ops.linear(it, matrix), matrix.inputs)(x)


@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
@pytest.mark.parametrize("format", ["int8", "int4", "q4_k", "mxfp4"])
def test_every_level_is_widened_exactly_in_bf16(name, format, monkeypatch):
    backend = backend_like(name, compute_dtype=torch.bfloat16)
    teach_bf16(monkeypatch)
    matrix = backend.matrix(format, 8, 64)
    levels = torch.randperm(512, generator=torch.Generator().manual_seed(0)) % 2**matrix.bits
    scales = 2.0 ** torch.arange(-9, 7).view(8, 2)  # so that bf16 holds every weight
    centres = scales.half() * 3 if format == "q4_k" else None
    matrix._put_groups(0, 0, Groups(levels.view(8, 2, 32).byte(), scales.half(), centres))
    signed = levels.view(8, 2, 32) - 2 ** (matrix.bits - 1) + (3 if format == "q4_k" else 0)
    if format == "mxfp4":
        signed = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12])[levels % 8] * (1 - levels // 8 * 2)
    expected = (signed.view(8, 2, 32) * scales[..., None]).view(8, 64).numpy()
    np.testing.assert_array_equal(
        multiply(backend, matrix, np.eye(64, dtype=np.float32)).T, expected
    )
    np.testing.assert_array_equal(matrix.floats(slice(None)).cpu(), expected)


@pytest.mark.parametrize("format", ["f32", "f16", "int8", "int4"])
def test_every_tiling_gives_the_references_bits(format, monkeypatch):
    backend, x = backend_like("sm_90"), noise(17, 600)
    matrix = backend.matrix(format, 70, 600, True)
    for part in range(2):
        matrix.fill(part, 0, noise(70, 600, seed=part) / 25)
    assert matmul.splits_of(matrix) == 3
    results = []
    for shape in tilings._SHAPES[
        "quantized" if matrix.bits else {"f16": "16 bits"}.get(format, format)
    ]:
        for spread in (False, True)[: 1 + (shape[0] < 64)]:
            tiling = matmul.Tiling(*shape, 2, spread)
            monkeypatch.setattr(backend.tuner, "choose", lambda *_, it=tiling: it)
            results.append(multiply(backend, matrix, x))
    gate, up = (x @ matrix.floats(slice(part, None, 2)).float().cpu().numpy().T for part in (0, 1))
    np.testing.assert_allclose(results[0], gate / (1 + np.exp(-gate)) * up, atol=0.02)
    assert all(np.array_equal(it, results[0]) for it in results)
    assert not backend.tuner.meeting.arrivals.any()


@pytest.mark.parametrize("capability", GPUS)
def test_a_router_is_spread_over_many_programs(capability):
    backend = backend_like(f"sm_{capability}")
    router = backend.matrix("f32", 64, 2560)
    tiling = backend.tuner.choose(router, tuning.Use(torch.bfloat16), 16)
    assert tiling.spread and matmul.splits_of(router) * 64 // tiling.outputs == 40
    assert matmul.split_size(router) // tiling.inputs == 4


class Tuned:
    """A GPU on which a tiling takes as long as `cost` says."""

    def __init__(self, cost, weights=None, seconds=1e6):
        self.timed = []

        def timer(launch):
            self.timed.append(launch.settings)
            return cost(launch.settings)

        self.backend = backend_like("sm_90")
        self.backend.tuner = tuning.Tuner(replace(self.backend.gpu, timer=timer))
        self.backend.tuner.allow(seconds)
        self.matrix = self.backend.matrix("f16", 32, 64, True)
        for part in range(2):
            self.matrix.fill(part, 0, noise(32, 64, seed=part) if weights is None else weights)

    def choose(self):
        return self.backend.tuner.choose(self.matrix, tuning.Use(torch.float16), 16)


def test_the_fastest_tiling_is_chosen_and_kept(tmp_path):
    first = Tuned(lambda it: 1 / it["TILE_INPUTS"])
    assert first.choose().inputs == 256 and len(first.timed) == 3
    second = Tuned(lambda it: it["TILE_INPUTS"])
    assert second.choose().inputs == 256 and not second.timed
    [file] = tmp_path.glob("*/forerun.txt")
    file.write_bytes(b"\xff damaged")
    assert Tuned(lambda it: it["TILE_INPUTS"]).choose().inputs == 64


def test_a_tiling_that_rounds_differently_is_not_used(monkeypatch):
    def skewed(x, matrix, residual, out, compute_dtype, tiling, *rest):
        launch = matmul.product(x, matrix, residual, out, compute_dtype, tiling, *rest)
        if tiling.inputs < 256:
            return launch
        return lambda: (launch(), out.mul_(1 + 2**-20))  # too little for a 16-bit result to show

    monkeypatch.setattr(tuning, "product", skewed)
    tuned = Tuned(lambda it: 1 / it["TILE_INPUTS"])
    assert tuned.choose().inputs == 128 and tuned.backend.tuner.refused == 1


def test_tuning_stops_when_its_time_is_spent_and_goes_on_at_the_next_start():
    tuned = Tuned(lambda it: 1 / it["TILE_INPUTS"], seconds=0)
    assert tuned.choose().inputs == 128 and len(tuned.timed) == 1
    assert Tuned(lambda it: 1 / it["TILE_INPUTS"]).choose().inputs == 256


def test_weights_that_prove_nothing_get_the_reference_tiling(tmp_path):
    tuned = Tuned(lambda it: 1 / it["TILE_INPUTS"], np.zeros((32, 64), np.float32))
    assert tuned.choose() == tilings.reference(tuned.backend.gpu, tuned.matrix, False)
    assert not list(tmp_path.glob("*/forerun.txt"))


def test_experts_are_tuned_too():
    tuned = Tuned(lambda it: 1 / it["TILE_INPUTS"])
    matrix = tuned.backend.matrix("int4", 32, 64, False, 3)
    for expert in range(3):
        matrix.fill(expert, 0, noise(32, 64, seed=expert))
    use = tuning.Use(torch.float16, picks_per_input=2)
    assert tuned.backend.tuner.choose(matrix, use, 128)[:3] == (tilings.EXPERT_ROWS, 64, 256)
    assert not tuned.backend.tuner.refused


@pytest.mark.parametrize("case", [(8446, 0, False), (8446, 300, True)])
def test_attention_has_the_same_bits_spread_and_in_one_program(case):
    """The draft crosses into a run whose lane has another before it."""
    cached, window, has_sinks = case
    case = attention.Case("f16", 2, 1, 16, cached, window=window, has_sinks=has_sinks)
    pages, backend = range(pages_for(cached + 4)), open_backend("cuda")
    rig = attention._Rig(backend, case, len(pages) + 8)
    text = noise(cached + 4, rig.width)
    entries = torch.tensor(text[:, rig.query_width :]).view(-1, 2, 1, 16).transpose(0, 1)
    rig.cache.entries[:, :, : len(text)] = entries
    neighbour = Slot([0] * 256, 0, range(len(pages), len(pages) + 8), 0)
    own, tree = text[cached:], Slot([0] * 4, cached, pages, 0, [-1, 0, 0, 2])
    spread = rig.attend(own, Slot([0] * 4, cached, pages, 0))
    behind = rig.attend(np.vstack([text[:256], own]), neighbour, Slot([0] * 4, cached, pages, 0))
    np.testing.assert_array_equal(behind[256:], spread)
    nodes = own[[0, 3, 1, 2]]
    np.testing.assert_array_equal(rig.attend(nodes, tree)[[0, 2, 3]], spread[:3])
    behind = rig.attend(np.vstack([text[:256], nodes]), neighbour, tree)
    np.testing.assert_array_equal(behind[[256, 258, 259]], spread[:3])
    seen = text[-window:, rig.query_width :].astype(np.float16).reshape(-1, 2, 1, 16)
    query = own[-1, : rig.query_width].reshape(2, -1)
    expected = attention.reference_ops.attention(query, *seen.swapaxes(0, 1), rig.scale, rig.sinks)
    np.testing.assert_allclose(spread[-1], np.ravel(expected), atol=2e-3)


def test_draws_are_the_cpus_where_scores_tie_or_lie_flat():
    """There are more than one table holds, by their number and by their adjustments."""
    width, rng = 4500, np.random.default_rng(0)
    rows = np.stack(
        [4 * noise(width), noise(width) / 10, noise(width).round(), np.zeros(width, "f")]
    )
    narrow = [(0, 0.9), (2, 1.0), (3, 0.6), (700, 0.95), (0, 1e-9), (4499, 1.0)]
    filters = [Filters(0.9, 0.0, *it) for it in narrow]
    draws = [Draw(row, None, it, 7, 3) for row in range(len(rows)) for it in filters]
    for seed in range(5):
        history, ids = rng.permutation(width).astype(np.int32), np.array([5, 5, 4400], np.int32)
        mask = rng.integers(2**32, size=-(-width // 32), dtype=np.uint32)
        changes = Adjustments(ids, np.float32([9, 9, 14]), history, 2000, 1.3, 0.5, 2.0, mask)
        draws.append(Draw(0, changes, filters[0] if seed % 2 else GREEDY, seed, 0))
    draws += [Draw(1, None, GREEDY, 0, 0)] * 65
    found = {}
    for device in ("cpu", "cuda"):
        backend = open_backend(device)
        logits = backend.record(lambda ops: ops.input(width))(chunk(backend, [0] * len(rows)), rows)
        found[device] = list(map(logits.draws(len(draws), draws.__getitem__), range(len(draws))))
    assert found["cuda"] == found["cpu"]
