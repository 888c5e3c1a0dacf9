"""Compiles every launch of some real-sized passes for a GPU that is not here, and prints them.

python tests/compile_kernels.py 90 [--main]
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun.backends.contract import (
    CacheShape,
    Glu,
    LatentShape,
    Links,
    RecurrentShape,
    Routing,
)
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.gpu import Gpu, Launch
from forerun.config import EngineConfig
from forerun.conformance.checking import chunk, rowwise
from forerun.conformance.random_model import RandomCheckpoint
from forerun.models.cache_layout import CacheLayout
from forerun.models.cache_manager import KVCacheManager
from forerun.models.loader import build_model
from forerun.models.weights import Weights
from forerun.pages import PagePool

GPUS = {80: (108, 166_912), 89: (128, 101_376), 90: (132, 232_448)}  # multiprocessors, shared bytes
GLM = {
    "model_type": "glm4_moe",
    "vocab_size": 4096,
    "hidden_size": 4096,
    "intermediate_size": 4096,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "use_qk_norm": True,
    "attention_bias": True,
    "first_k_dense_replace": 0,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 1408,
}


def compile_instead_of_running(capability):
    target, compiled = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    def warm_up(launch):
        kernel = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.settings)
        compiled[kernel.hash] = launch, kernel

    Launch.__call__ = warm_up
    return compiled


def plan_model(backend, config, quantization, sizes):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        checkpoint = RandomCheckpoint(Path(folder))
    model = build_model(checkpoint)
    model.declare(Weights(checkpoint, backend, quantization))
    layout = CacheLayout(model.cache_specs, backend, EngineConfig(model=folder))
    caches = KVCacheManager(backend, layout, PagePool(16, 0)).layers
    recorded = backend.record(
        lambda ops: ops.linear(model.hidden_states(ops, caches)[-1], model.output)
    )
    for rows in sizes:
        recorded(chunk(backend, [0] * rows, outputs=rows))


def plan_main_kernels(backend):
    """A layer of Llama-3.1-8B's shape, less the matrices that add no kind of kernel."""
    gains, cache = np.ones(4096, np.float32), backend.cache(CacheShape(1, 8, 128), "f16", 16)
    attend = rowwise(backend, lambda ops, x: ops.attention(x, cache, 0, 0.1), 6144)
    attend(np.zeros((1, 6144), np.float32))
    for format in ("bf16", "int8", "int4"):
        table, gate_up = backend.matrix(format, 8, 4096), backend.matrix(format, 14336, 4096, True)
        down = backend.matrix(format, 4096, 14336)

        def forward(ops, table=table, gate_up=gate_up, down=down):
            x = ops.embed(table)
            return ops.linear(ops.linear(ops.rms_norm(x, gains, 1e-5), gate_up), down, x)

        for rows in (16, 512):
            backend.record(forward)(chunk(backend, [0] * rows))


def plan_product(backend, format):
    matrix = backend.matrix(format, 512, 512)
    backend.record(lambda ops: ops.linear(ops.embed(matrix), matrix))(chunk(backend, [0] * 64))


def plan_the_rest(backend):
    states, index = backend.states(1, 64), np.zeros(1, np.int32)

    def forward(ops, x):
        ops.remember(x, states)
        both = ops.join(ops.add(x, ops.scale(x, 2.0)), ops.recall(states))
        both = ops.join(ops.geglu(both), ops.block_conv(x, x, np.ones((2, 64), np.float32)))
        return ops.rope(both, ops.rotations(np.ones(32, np.float32), 1.0), 2, 64, True)

    rowwise(backend, forward, 64)(np.zeros((1, 64), np.float32), links=Links(index, index))
    backend._asker.reserve(128256)


def plan_recurrence(backend):
    shape, heads = RecurrentShape(8192, 4, 16, 32, 128, 128), np.ones(32, np.float32)
    cache, gates = backend.recurrent_cache(shape, 2, 2, 2), backend.matrix("bf16", 64, 8192)

    def forward(ops, x):
        qkv = ops.short_conv(x, cache, 1, np.ones((5, 8192), np.float32), "silu")
        mixed = ops.gated_delta(qkv, ops.linear(x, gates), cache, 1, heads, heads)
        return ops.gate(mixed, mixed, "silu")

    rowwise(backend, forward, 8192)(np.zeros((1, 8192), np.float32))
    cache.replay(np.array([[-1, 0, 0, 0]], np.int32))


def plan_latent_attention(backend):
    """In GLM-4.7-Flash's shape, among the operations that no other pass here has."""
    cache, ones = backend.cache(LatentShape(1, 1, 576), "f16", 2), np.ones(20, np.float32)
    absorb, router = backend.matrix("int8", 512, 192, False, 20), backend.matrix("bf16", 20, 11520)
    experts = (
        backend.matrix("mxfp4", 64, 11520, True, 20),
        backend.matrix("mxfp4", 11520, 64, False, 20),
    )

    def forward(ops, x):
        absorbed = ops.linear_heads(ops.slice_heads(x, 20, 0, 192), absorb)
        queries = ops.join_heads(ops.slice_heads(x, 20, 192, 64), absorbed, 20)
        rows = ops.scale_by_position(ops.join(queries, ops.slice_heads(x, 1, 0, 576)), 64, 0.1, 9)
        y = ops.soft_cap(ops.layer_attention(rows, cache, 0, 0.1, None, True, ones), 30.0)
        routing, glu = Routing(4, False, True, 1.0, 1, 1), Glu("clamped", 1.7, 7.0)
        return ops.mixture(y, ops.linear(y, router), routing, ones, *experts, y, glu, ones)

    rowwise(backend, forward, 5120)(np.zeros((1, 5120), np.float32))


def plan_int8_cache(backend):
    cache = backend.cache(CacheShape(1, 8, 128), "int8", 2)
    attend = rowwise(backend, lambda ops, x: ops.attention(x, cache, 0, 0.1), 6144)
    attend(np.zeros((1, 6144), np.float32))


def describe(launch, kernel):
    """`loop` counts the instructions of the innermost loop that has a tensor core's."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*(\w{4,})\*/ +(?:@\S+ +)?([\w.]+)([^;]*);", text)
    lines = [(int(at, 16), name, rest) for at, name, rest in lines]
    loops = [
        [name for at, name, _ in lines if int(target[1], 16) <= at <= end]
        for end, jump, rest in lines
        if jump.startswith("BRA") and (target := re.search(r"0x(\w+)", rest))
    ]
    loops = [it for it in loops if any("MMA" in name for name in it)]
    return {
        "name": kernel.name,
        "settings": {
            key: it if type(it) is int else str(it) for key, it in launch.settings.items()
        },
        "programs": int(np.prod(launch.grid)),
        "shared_bytes": kernel.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", text)[1]),
        "input_order": sorted(set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))),
        "uses_tensor_cores": "MMA" in text,
        "loop": Counter(min(loops, key=len, default=[])),
    }


def main():
    capability = int(sys.argv[1])
    compiled = compile_instead_of_running(capability)
    gpu = Gpu(torch.device("cpu"), f"sm_{capability}", *GPUS[capability], torch.bfloat16)
    plan_main_kernels(backend := CudaBackend(gpu))
    main_kernels = set(compiled)
    if "--main" not in sys.argv:
        plan_model(backend, GLM, None, (16, 512))
        for format in ("f16", "q4_k", "f32"):
            plan_product(backend, format)
        plan_the_rest(backend)
        plan_recurrence(backend)
        plan_latent_attention(backend)
        plan_int8_cache(backend)
    for key, (launch, kernel) in compiled.items():
        print(json.dumps(describe(launch, kernel) | {"is_main": key in main_kernels}))


if __name__ == "__main__":
    main()
