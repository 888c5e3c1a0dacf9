"""Four bits fitted to the model's own text."""

import hashlib

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from forerun import LLM, SamplingParams
from forerun.backends.cpu.backend import CpuBackend
from forerun.models import weights
from forerun.models.loader import build_model, open_checkpoint
from harness import SMOLLM, engine_of, plain_llm
from tiny_gguf import convert
from tiny_models import write_tiny, write_tiny_llama

TEXT = (
    "The river rises in the hills north of the town and runs for ninety miles to the sea. Mills "
    "stood along it until the railway came, and two of them still turn. In a dry summer children "
    "can wade across at the ford, but in March the water has more than once reached the church. "
    "def mean(values):\n    return sum(values) / len(values)\n"
)
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 100,
    "short_factor": [1.0] * 16,
    "long_factor": [3.0] * 16,
}


def digest(monkeypatch, folder, **options):
    found, load = hashlib.sha256(), weights.Weights.load

    def hashed(self, on_progress=None):
        load(self, on_progress)
        for matrix in self.matrices:
            found.update(matrix.packed)

    with monkeypatch.context() as patch:
        patch.setattr(weights.Weights, "load", hashed)
        options |= {"speculative_config": {"method": "naive"}, "weight_cache": False}
        LLM(folder, quantization="int4", **options)
    return found.hexdigest()


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gemma4_text"])
def test_no_option_changes_the_weights(tmp_path, monkeypatch, family):
    rope = {"rope_parameters": LONGROPE, "head_dim": 32} if family == "llama" else {}
    folder = write_tiny(family, tmp_path, **rope)
    cramped = {"max_model_len": 20, "max_num_seqs": 1, "max_num_batched_tokens": 3}
    cramped |= {"kv_cache_dtype": "float32", "kv_cache_tokens": 32, "threads": 3}
    fitted = digest(monkeypatch, folder, threads=1)
    assert digest(monkeypatch, folder, **cramped) == fitted
    monkeypatch.setattr(weights, "_importance", lambda _: None)
    assert digest(monkeypatch, folder) != fitted


def test_it_diverges_far_less_than_plain_rounding_at_no_greater_size(monkeypatch):
    def scored(quantization):
        llm = plain_llm(SMOLLM, quantization=quantization, weight_cache=False)
        [result] = llm.generate(TEXT, SamplingParams(max_tokens=0, prompt_logprobs=0))
        rows = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
        return np.array([row[id].logprob for row, id in rows]), engine_of(llm).runner.weight_bytes

    (true, _), (fitted, size) = scored(None), scored("int4")
    monkeypatch.setattr(CpuBackend, "weighs_inputs", False)
    plain, plain_size = scored("int4")
    assert np.mean((fitted - true) ** 2) < 0.6 * np.mean((plain - true) ** 2)
    assert size < plain_size


@pytest.mark.parametrize("kv_heads, keys", [(1, "fit6"), (2, "fit6"), (4, "fit4")])
def test_values_and_narrow_keys_get_six_bits(tmp_path, kv_heads, keys):
    heads = {"num_attention_heads": 4, "num_key_value_heads": kv_heads}
    checkpoint = open_checkpoint(
        str(write_tiny_llama(tmp_path, hidden_size=128, head_dim=32, **heads))
    )
    build_model(checkpoint).declare(own := weights.Weights(checkpoint, CpuBackend(1), "int4"))
    formats = {name: format for format, *_, parts in own.recipe for name in parts[0]}
    found = [formats[f"model.layers.0.self_attn.{it}_proj.weight"] for it in "qkv"]
    assert found == ["fit4", keys, "fit6"]


@pytest.mark.parametrize("weighs, expected", [(True, "fit4"), (False, "int4")])
def test_parts_of_different_types_still_take_four_bits(tmp_path, monkeypatch, weighs, expected):
    monkeypatch.setattr(CpuBackend, "weighs_inputs", weighs)
    model = convert(write_tiny_llama(tmp_path)).quantize(Type.Q4_1, "ffn_gate")
    path = model.quantize(Type.Q8_0).write(tmp_path / "mixed.gguf")
    checkpoint = open_checkpoint(str(path))
    build_model(checkpoint).declare(own := weights.Weights(checkpoint, CpuBackend(1), "int4"))
    own.load()
    assert {format for format, _, is_gated, _ in own.recipe if is_gated} == {expected}


def test_progress_rises_to_the_whole(tmp_path, monkeypatch):
    seen, load = [], weights.Weights.load
    monkeypatch.setattr(
        weights.Weights, "load", lambda self, _: load(self, lambda *it: seen.append(it))
    )
    plain_llm(write_tiny("qwen3_moe", tmp_path), quantization="int4", weight_cache=False)
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1]


def test_int8_keeps_short_groups_where_long_ones_would_cost_most(tmp_path, backend):
    checkpoint = open_checkpoint(str(write_tiny_llama(tmp_path)))
    build_model(checkpoint).declare(own := weights.Weights(checkpoint, backend, "int8"))
    short = {n.split(".")[-2] for it, *_, parts in own.recipe for n in parts[0] if it != "int8"}
    lacks_vnni = backend.isa in ("avx2", "avx512bw")
    assert short - {"lm_head"} == ({"embed_tokens", "down_proj"} if lacks_vnni else set())
