"""GGUFs of models with recurrent layers, in each layout that llama.cpp's converter has written."""

import functools
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from forerun import LLM, ModelError
from forerun.models.loader import open_checkpoint
from harness import engine_of, plain_llm
from test_gguf import head_guesses, logprobs, scored
from tiny_gguf import HYBRID_ARCHITECTURES, convert
from tiny_heads import write_with_mtp
from tiny_models import write_tiny

DENSE, MOE, NEXT, LFM2, LFM2_MOE = HYBRID_ARCHITECTURES
QKV = ("attn_qkv", "attn_q", "attn_k", "attn_v")
QKV_GATE = ("attn_qkv_gate", "attn_qkv", "attn_gate")
BETA_ALPHA = ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
GATE_UP = ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
FUSIONS = {
    DENSE: [QKV_GATE, BETA_ALPHA, QKV],
    MOE: [QKV_GATE, BETA_ALPHA, QKV, GATE_UP],
    NEXT: [QKV, GATE_UP],
    LFM2: [QKV],
    LFM2_MOE: [QKV],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda family: write_tiny(family, tmp_path_factory.mktemp(family)))


def distance(one, other):
    return np.abs(np.subtract(*(logprobs(it, kv_cache_dtype="float32") for it in (one, other))))


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *((family, {}) for family in HYBRID_ARCHITECTURES),
        (DENSE, {"linear_num_value_heads": 6, "linear_value_head_dim": 32}),
        (DENSE, {"linear_num_value_heads": 2, "tie_word_embeddings": True}),
        (NEXT, {"linear_num_value_heads": 6, "mlp_only_layers": [], "norm_topk_prob": True}),
        (LFM2, {"conv_L_cache": 4, "tie_word_embeddings": False}),
        (LFM2_MOE, {"use_expert_bias": False}),
    ],
)
def test_a_float_gguf_matches_its_source(tmp_path, family, shape):
    folder = write_tiny(family, tmp_path, **shape)
    # Tiled heads are summed in another order, and the decay goes through a logarithm.
    assert distance(convert(folder).write(tmp_path / "m.gguf"), folder).max() < 2e-4


@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0, Type.Q4_0])
@pytest.mark.parametrize("family", FUSIONS)
def test_fused_tensors_give_the_bits_of_separate_ones(source, tmp_path, caplog, family, kind):
    apart, fused = convert(source(family)), convert(source(family))
    for names in FUSIONS[family]:
        assert any(f".{names[0]}." in name for name in fused.fuse(*names).tensors)
    paths = [
        it.quantize(kind).write(tmp_path / f"{at}.gguf") for at, it in enumerate([apart, fused])
    ]
    caplog.clear()
    assert scored(paths[0]) == scored(paths[1])
    assert not caplog.messages


@pytest.mark.parametrize("family", [DENSE, LFM2])
def test_blocks_stay_close_to_their_values(source, tmp_path, family):
    model = convert(source(family)).quantize(Type.Q4_0)
    path, twin = model.write(tmp_path / "m.gguf"), model.dequantized().write(tmp_path / "f.gguf")
    assert distance(path, twin).mean() < 0.15


def test_early_qwen3_next_files_keep_the_fused_projection_of_their_source(source, tmp_path):
    model, stored = convert(source(NEXT)), load_file(source(NEXT) / "model.safetensors")
    expected = scored(model.write(tmp_path / "new.gguf"))
    for layer in (0, 2):
        for name in ("attn_qkv", "attn_gate"):
            del model.tensors[f"blk.{layer}.{name}.weight"]
        fused = stored[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        model.tensors[f"blk.{layer}.ssm_in.weight"] = fused
    assert scored(model.write(tmp_path / "old.gguf")) == expected


def test_the_interval_serves_where_no_layers_are_listed(source, tmp_path):
    model = convert(source(DENSE))
    expected = scored(model.write(tmp_path / "listed.gguf"))
    model.keys |= {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}
    assert scored(model.write(tmp_path / "m.gguf")) == expected


def test_a_decay_rate_may_have_underflowed(source, tmp_path):
    model, results = convert(source(DENSE)), []
    for rate in (-0.0, -1e-30):
        model.tensors["blk.0.ssm_a"][0] = rate
        results.append(scored(model.write(tmp_path / f"{len(results)}.gguf")))
    assert results[0] == results[1]


@pytest.mark.parametrize("family", [DENSE, MOE, NEXT])
def test_the_head_is_in_the_model_or_beside_it(tmp_path, caplog, family):
    shape = {"mlp_only_layers": []} if family == NEXT else {}
    folder = write_with_mtp(family, tmp_path, **shape)
    model, head = convert(folder), convert(folder)
    whole = model.write(tmp_path / "whole.gguf")
    caplog.clear()
    assert engine_of(LLM(whole, threads=1)).runner.head
    assert not caplog.messages
    ours, theirs = (head_guesses(it) for it in (whole, folder))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.concatenate(one), np.concatenate(other), atol=5e-3)

    last = model.keys[f"{model.architecture}.block_count"] - 1
    for name in list(model.tensors):
        if name.startswith("blk."):
            del (model if name.startswith(f"blk.{last}.") else head).tensors[name]
    trunk, beside = model.write(tmp_path / "m.gguf"), head.write(tmp_path / "mtp-m.gguf")
    assert head_guesses(trunk, model=beside) == ours
    assert engine_of(LLM(trunk, speculative_config={"model": beside}, threads=1)).runner.head


def assert_refused(model, folder, reason):
    with pytest.raises(ModelError, match=re.escape(reason)):
        plain_llm(model.write(folder / "m.gguf"))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        (DENSE, "prism.hadamard.version", 1),
        (DENSE, "qwen35.pooling_type", 3),
        (DENSE, "qwen35.decision.type", "openjev"),
        (DENSE, "qwen35.expert_count", 8),
        (DENSE, "qwen35.rope.dimension_sections", [1, 1, 1, 1]),
        (DENSE, "qwen35.attention.recurrent_layers", [True, False]),
        (DENSE, "qwen35.ssm.inner_size", 63),
        (DENSE, "qwen35.ssm.state_size", None),
        (MOE, "qwen35moe.expert_gating_func", 2),
        (MOE, "qwen35moe.expert_weights_scale", 2.5),
        (NEXT, "qwen3next.rope.dimension_sections", [2, 1, 1, 0]),
        (NEXT, "qwen3next.block_count", 2**30),
        (LFM2, "lfm2.attention.causal", False),
        (LFM2, "lfm2.attention.sliding_window", 16),
        (LFM2, "lfm2.attention.head_count_kv", [0, 2, 4]),
        (LFM2, "lfm2.attention.head_count_kv", [0, 0, 0]),
        (LFM2, "lfm2.attention.head_count_kv", [0, -2, 0]),
        (LFM2, "lfm2.attention.head_count_kv", [0, 2]),
        (LFM2_MOE, "lfm2moe.expert_gating_func", 1),
    ],
)
def test_a_key_of_another_model_is_refused_by_name(source, tmp_path, family, key, value):
    model = convert(source(family))
    model.keys[key] = value
    assert_refused(model, tmp_path, key)


@pytest.mark.parametrize(
    ("family", "name", "shape", "reason"),
    [
        (DENSE, "cls.output.weight", (2, 64), "has no place"),
        (DENSE, "blk.0.attn_qkv.scale", (1,), "has no place"),  # as FP8 and NVFP4 have
        (DENSE, "blk.0.ssm_ba.weight", (8, 64), "has no place"),
        (DENSE, "blk.0.ssm_a", (4,), "must be negative"),
        (DENSE, "blk.0.ssm_conv1d.weight", (4, 128), "has shape"),
        (NEXT, "blk.0.ssm_beta_alpha.weight", (8, 64), "has no place"),
        (LFM2, "dense_2.weight", (8, 64), "has no place"),
        (LFM2, "blk.0.shortconv.conv.bias", (64,), "has no place"),
    ],
)
def test_a_tensor_of_another_model_is_refused_by_name(
    source, tmp_path, family, name, shape, reason
):
    model = convert(source(family))
    model.tensors[name] = np.ones(shape, np.float32)
    assert_refused(model, tmp_path, f"tensor {name} {reason}")


def test_a_fused_tensor_with_rows_to_spare_is_refused(source, tmp_path):
    model = convert(source(DENSE)).fuse(*BETA_ALPHA)
    model.tensors["blk.0.ssm_beta_alpha.weight"] = np.ones((9, 64), np.float32)
    assert_refused(model, tmp_path, "blk.0.ssm_beta_alpha.weight has shape (9, 64)")


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("qwen35", ["कित", " ", "1", "2", "3", "4", "!\u0301"]),
        ("qwen2", ["क", "ित", " ", "1", "2", "3", "4", "!\u0301"]),
        ("lfm2", ["क", "ित", " ", "123", "4", "!\u0301"]),
    ],
)
def test_marks_and_digits_split_by_each_rule(tiny, tmp_path, pre, words):
    files = open_checkpoint(str(convert(tiny, pre).write(tmp_path / "m.gguf"))).files
    splitter = Tokenizer.from_str(files.text("tokenizer.json")).pre_tokenizer
    text = "".join(words)
    assert [text[start:stop] for _, (start, stop) in splitter.pre_tokenize_str(text)] == words
