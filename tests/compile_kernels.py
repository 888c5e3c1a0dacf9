"""Compiles every launch of some real-sized passes for a GPU that is not here, and prints them.

python tests/compile_kernels.py 90
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun.backends.contract import (
    CacheShape,
    Draw,
    Filters,
    Glu,
    LatentShape,
    Links,
    RecurrentShape,
    Routing,
)
from forerun.backends.cuda import draw
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.gpu import Gpu, Launch
from forerun.backends.cuda.passes import BOUNDS
from forerun.config import EngineConfig
from forerun.conformance.checking import chunk, rowwise
from forerun.conformance.random_model import RandomCheckpoint
from forerun.models.cache_layout import CacheLayout
from forerun.models.cache_manager import KVCacheManager
from forerun.models.loader import build_model
from forerun.models.weights import Weights
from forerun.pages import PagePool

GPUS = {80: (108, 166_912), 86: (82, 101_376), 90: (132, 232_448)}  # multiprocessors, shared bytes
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


def plan_product(backend, format, rows):
    matrix = backend.matrix(format, 4096, 4096)
    gains = np.ones(4096, np.float32)
    recorded = backend.record(
        lambda ops: ops.linear(ops.rms_norm(ops.embed(matrix), gains, 1e-5), matrix)
    )
    recorded(chunk(backend, [0] * rows))


def plan_the_rest(backend):
    states, index = backend.states(1, 64), np.zeros(1, np.int32)

    def forward(ops, x):
        ops.remember(x, states)
        both = ops.join(ops.add(x, ops.scale(x, 2.0)), ops.recall(states))
        both = ops.join(ops.geglu(both), ops.block_conv(x, x, np.ones((2, 64), np.float32)))
        return ops.rope(both, ops.rotations(np.ones(32, np.float32), 1.0), 2, 64, True)

    rowwise(backend, forward, 64)(np.zeros((1, 64), np.float32), links=Links(index, index))
    logits, first = torch.zeros(1, 128256), torch.zeros(1, dtype=torch.int64)
    draw.contenders(logits, [Draw(0, None, Filters(1.0, 0.1, 5, 0.9), 0, 0)], 16)
    draw.standings(logits, first, first)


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


def main():
    capability = int(sys.argv[1])
    compiled = compile_instead_of_running(capability)
    backend = CudaBackend(Gpu(torch.device("cpu"), "absent", *GPUS[capability], torch.bfloat16))
    plan_model(backend, GLM, None, BOUNDS)
    for format in ("f16", "int8", "int4", "q4_k", "f32"):
        plan_product(backend, format, 512)
    plan_the_rest(backend)
    plan_recurrence(backend)
    plan_latent_attention(backend)
    plan_int8_cache(backend)
    for launch, kernel in compiled.values():
        description = {
            "name": kernel.name,
            "type": str(launch.settings.get("TYPE")),
            "shared_bytes": kernel.metadata.shared,
            "binary_bytes": len(kernel.asm["cubin"]),
            "uses_tensor_cores": "mma" in kernel.asm["ptx"],
        }
        print(json.dumps(description))


if __name__ == "__main__":
    main()
