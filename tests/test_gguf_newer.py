"""GGUFs of Phi-3, gpt-oss, Mistral 3, DeepSeek-V3's architecture and Gemma 4."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

from forerun import LLM
from harness import engine_of, plain_llm
from test_gguf import head_guesses, scored
from test_gguf_hybrids import GATE_UP, QKV, assert_refused, distance
from tiny_gguf import NEWER_ARCHITECTURES, convert
from tiny_heads import write_assistant, write_with_mtp
from tiny_models import write_tiny

PHI, OSS, MISTRAL, DEEPSEEK, GLM, GEMMA = NEWER_ARCHITECTURES
SHORT = {"rope_theta": 1e4, "original_max_position_embeddings": 32}
YARN = SHORT | {"rope_type": "yarn", "factor": 16.0, "mscale": 0.5, "mscale_all_dim": 0.5}
LONGROPE = SHORT | {
    "rope_type": "longrope",
    "short_factor": [1 + at / 8 for at in range(6)],
    "long_factor": [2.0 + at for at in range(6)],
}
# No key holds another limit, or DeepSeek's two mscales apart. The Gemma has every kind of tensor.
SHAPES = {
    OSS: {"swiglu_limit": 7.0},
    DEEPSEEK: {"rope_parameters": YARN},
    GEMMA: {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
        "attention_k_eq_v": False,
    },
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(
        lambda family: write_tiny(family, tmp_path_factory.mktemp(family), **SHAPES.get(family, {}))
    )


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *((family, SHAPES.get(family, {})) for family in NEWER_ARCHITECTURES),
        (PHI, {"sliding_window": None, "tie_word_embeddings": True}),
        (GEMMA, {}),
        (GEMMA, {"use_double_wide_mlp": True, "tie_word_embeddings": True}),
        (GEMMA, {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}),
    ],
)
def test_a_float_gguf_gives_the_bits_of_its_source(tmp_path, caplog, family, shape):
    folder = write_tiny(family, tmp_path, **shape)
    caplog.clear()
    assert scored(convert(folder).write(tmp_path / "m.gguf")) == scored(folder)
    assert not caplog.messages


def test_longrope_has_both_tables(tmp_path, caplog):
    folder = write_tiny(
        PHI, tmp_path, original_max_position_embeddings=128, rope_parameters=LONGROPE
    )
    path = convert(folder).write(tmp_path / "m.gguf")
    caplog.clear()
    short, long = (scored(path, max_model_len=limit) for limit in (128, 129))
    assert short == scored(folder, max_model_len=128) != long == scored(folder, max_model_len=129)
    assert not caplog.messages


def test_mistral_small_has_no_scaling(tmp_path):
    folder = write_tiny("mistral", tmp_path, sliding_window=None)
    model = convert(folder)
    model.architecture = "mistral3"
    model.keys = {key.replace("llama.", "mistral3."): it for key, it in model.keys.items()}
    assert scored(model.write(tmp_path / "m.gguf")) == scored(folder)


def test_mxfp4_experts_stay_in_four_bits(source, tmp_path, caplog):
    model = convert(source(OSS)).quantize(Type.MXFP4, r"_exps\.weight")
    path, twin = model.write(tmp_path / "m.gguf"), model.dequantized().write(tmp_path / "f.gguf")
    caplog.clear()
    assert engine_of(plain_llm(path)).runner.expert_bytes == 2 * 3 * 64 * 32 * 4.5 / 8
    assert not caplog.messages
    assert np.median(distance(path, twin)) < 0.02


def test_early_gpt_oss_files_do_not_truncate_either(source, tmp_path):
    model = convert(source(OSS))
    assert model.keys.pop("gpt-oss.rope.scaling.yarn_truncate") is False
    assert scored(model.write(tmp_path / "m.gguf")) == scored(source(OSS))


@pytest.mark.parametrize("family", NEWER_ARCHITECTURES)
def test_blocks_stay_close_to_their_values(source, tmp_path, family):
    model = convert(source(family)).quantize(Type.Q4_0, r"\.weight")
    path, twin = model.write(tmp_path / "m.gguf"), model.dequantized().write(tmp_path / "f.gguf")
    assert np.median(distance(path, twin)) < 0.1


@pytest.mark.parametrize(
    ("family", "names"),
    [(OSS, QKV), (MISTRAL, QKV), (DEEPSEEK, GATE_UP), (GEMMA, QKV), (GEMMA, GATE_UP)],
)
def test_fused_tensors_give_the_bits_of_separate_ones(source, tmp_path, family, names):
    model = convert(source(family)).fuse(*names)
    assert any(f".{names[0]}." in name for name in model.tensors)
    assert scored(model.write(tmp_path / "m.gguf")) == scored(source(family))


def test_early_deepseek_files_keep_kv_b_whole(source, tmp_path):
    model, stored = convert(source(DEEPSEEK)), load_file(source(DEEPSEEK) / "model.safetensors")
    for layer in range(2):
        del (
            model.tensors[f"blk.{layer}.attn_k_b.weight"],
            model.tensors[f"blk.{layer}.attn_v_b.weight"],
        )
        whole = stored[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        model.tensors[f"blk.{layer}.attn_kv_b.weight"] = whole
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        model.keys[key] = model.keys.pop(f"{key}_mla")
    assert scored(model.write(tmp_path / "m.gguf")) == scored(source(DEEPSEEK))


def test_glm_flash_keeps_its_head(tmp_path):
    folder = write_with_mtp(GLM, tmp_path)
    path = convert(folder).write(tmp_path / "m.gguf")
    assert engine_of(LLM(path, threads=1)).runner.head
    assert head_guesses(path) == head_guesses(folder)


def test_gemmas_assistant(source, tmp_path):
    folder, own = source(GEMMA), write_assistant(source(GEMMA), tmp_path / "own")
    paths = [convert(it).write(tmp_path / f"{at}.gguf") for at, it in enumerate([folder, own])]
    assert head_guesses(paths[0], model=paths[1]) == head_guesses(folder, model=own)


def test_keys_stored_for_a_shared_cache_get_no_notice(source, tmp_path, caplog):
    model = convert(source(GEMMA))
    for name in ("attn_k", "attn_v", "attn_k_norm"):
        model.tensors[f"blk.2.{name}.weight"] = model.tensors[f"blk.0.{name}.weight"]
    caplog.clear()
    plain_llm(model.write(tmp_path / "m.gguf"))
    assert not caplog.messages


def test_deepseek_v2_is_refused(source, tmp_path):
    model = convert(source(DEEPSEEK))
    del model.tensors["blk.1.exp_probs_b.bias"]
    assert_refused(model, tmp_path, "DeepSeek-V2's softmax routing is not supported")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        (OSS, "attention.sliding_window_pattern", 3),
        (OSS, "rope.freq_base_swa", 100.0),
        (MISTRAL, "expert_count", 8),
        (DEEPSEEK, "expert_gating_func", 1),
        (DEEPSEEK, "attention.temperature_scale", 0.1),
        (DEEPSEEK, "attention.key_length_mla", 8),
        (GEMMA, "attention.sliding_window_pattern", [True] * 4),
        (GEMMA, "attention.sliding_window_pattern", [True, False]),
        (GEMMA, "attention.head_count_kv", [2, 1, 4, 1]),
        (GEMMA, "feed_forward_length", [160, 320, 160, 160]),
        (GEMMA, "rope.dimension_count_swa", 8),
    ],
)
def test_a_key_of_another_model_is_refused_by_name(source, tmp_path, family, key, value):
    model = convert(source(family))
    model.keys[f"{model.architecture}.{key}"] = value
    assert_refused(model, tmp_path, f"{model.architecture}.{key}")
