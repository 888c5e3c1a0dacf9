"""What only Phi, Mistral 3, gpt-oss, Gemma 4 and the models with latent attention have."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from forerun import LLM, ModelError, SamplingParams
from forerun.models.checkpoint import Checkpoint
from forerun.models.loader import build_model
from forerun.models.mxfp4 import Mxfp4Tensor
from forerun.models.source import locate
from harness import engine_of, essence, plain_llm, prompt, script, tree
from test_families import config_of, with_config
from test_oracle import SCORED, altered, errors, tiny_errors
from tiny_gguf import convert
from tiny_models import write_tiny, write_tiny_tokenizer

GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
UNIFIED = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 21,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 6.0,
}
VARIANTS = {
    "gemma4_unified_text alone": UNIFIED,
    "gemma4_text experts": GEMMA_EXPERTS
    | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
    "gemma4_text own values": {"attention_k_eq_v": False, "use_double_wide_mlp": True},
    "gemma4_text no cap": {"final_logit_softcapping": None, "attention_bias": True},
    "deepseek_v3 halves": {"rope_interleave": False, "attention_bias": True},
    "deepseek_v3 plain rope": {"rope_parameters": None, "q_lora_rank": None},
    "glm4_moe_lite dense last": {"mlp_layer_types": ["sparse", "dense"], "q_lora_rank": 16},
    "gpt_oss full": {"layer_types": ["full_attention"] * 2, "swiglu_alpha": 1.0},
    "gpt_oss sliding": {"layer_types": ["sliding_attention"] * 2, "attention_bias": False},
    "phi3 whole": {"sliding_window": None, "partial_rotary_factor": 1.0},
    "ministral3 window": {"sliding_window": 21},
}
NEW = ["ministral3", "deepseek_v3", "gpt_oss", "gemma4_text"]


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tmp_path, name):
    assert tiny_errors(write_tiny(name.split()[0], tmp_path, **VARIANTS[name])).max() < 1e-3


def test_gemma_4s_experts_are_exact(tmp_path):
    folder, params = (
        write_tiny("gemma4_text", tmp_path, **GEMMA_EXPERTS),
        SamplingParams(seed=0, max_tokens=40, logprobs=1),
    )
    expected = plain_llm(folder, quantization="int4").generate(
        prompts := [prompt(70), prompt(3)], params
    )
    llm = script(LLM(folder, quantization="int4", max_num_batched_tokens=37), expected, tree())
    assert essence(llm.generate(prompts, params)) == essence(expected)


def test_gemma_4s_config_as_first_published(tmp_path):
    config = config_of(folder := write_tiny("gemma4_text", tmp_path / "a"))
    config.pop("per_layer_config", None)
    config |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    assert tiny_errors(with_config(folder, tmp_path / "b", config)).max() < 1e-3


def test_gemma_4_unified_has_defaults_of_its_own(tmp_path):
    config = config_of(folder := write_tiny("gemma4_unified_text", tmp_path / "a", **UNIFIED))
    for key in ("architectures", "sliding_window", "max_position_embeddings"):
        del config[key]
    bare = with_config(folder, tmp_path / "b", config)
    llm = LLM(bare, kv_cache_dtype="float32", kv_cache_tokens=1024)
    assert errors(bare, llm.generate(prompt(600), SCORED)[0]).max() < 1e-3
    expected = AutoConfig.from_pretrained(bare).max_position_embeddings
    assert build_model(Checkpoint(locate(str(bare)))).max_positions == expected


@pytest.mark.parametrize("is_gguf", [False, True])
def test_the_tokens_that_a_model_suppresses(tmp_path, is_gguf):
    """Gemma 4 Unified names the ends of images and of audio."""

    def reply(llm, **options):
        params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, **options)
        return llm.generate(prompt(5), params)[0].outputs[0].token_ids

    path = write_tiny("gemma4_text", tmp_path)
    usual = reply(plain_llm(path))[:3]
    (path / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*usual, 10**6]}))
    if is_gguf:
        model = convert(path)
        model.keys["tokenizer.ggml.suppress_tokens"] = usual
        path = model.write(tmp_path / "m.gguf")
    assert not set(reply(llm := plain_llm(path))) & set(usual)
    assert reply(llm, logit_bias=dict.fromkeys(usual, 0))[:3] == usual


def test_suppressed_tokens_must_be_ids(tmp_path):
    write_tiny("gemma4_text", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"suppress_tokens": ["<image|>"]}')
    with pytest.raises(ModelError, match="suppress_tokens must be a list of ids"):
        plain_llm(tmp_path).generate(prompt(5))


def test_only_gemma_4s_own_layers_take_cache(tmp_path):
    layout = engine_of(LLM(write_tiny("gemma4_text", tmp_path))).runner.kv.layout
    assert list(layout.groups.values()) == [1, 1]


def test_a_latent_cache_holds_one_vector_a_token(tmp_path):
    folder = write_tiny("deepseek_v3", tmp_path, kv_lora_rank=64, qk_rope_head_dim=32)
    assert engine_of(LLM(folder)).runner.kv.layout.page_bytes == 2 * 32 * (64 + 32) * 2


LONGROPE = {
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 8.0],
}


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_longropes_older_names_in_phi(tmp_path, name):
    config = config_of(folder := write_tiny("phi3", tmp_path / "a"))
    config |= config.pop("rope_parameters") | {"original_max_position_embeddings": 64}
    config["rope_scaling"] = {"type": name, **LONGROPE}
    assert tiny_errors(with_config(folder, tmp_path / "b", config)).max() < 1e-3


def test_longropes_table_follows_the_engines_limit_alone(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **LONGROPE}
    folder = write_tiny("phi3", tmp_path, original_max_position_embeddings=64, rope_parameters=rope)
    short, long = (LLM(folder, kv_cache_dtype="float32", max_model_len=it) for it in (64, 65))
    unlimited = LLM(folder, kv_cache_dtype="float32", kv_cache_tokens=64)
    assert errors(folder, short.generate(prompt(50), SCORED)[0]).max() < 1e-3
    assert tiny_errors(folder).max() < 1e-3
    found = [essence(it.generate(prompt(20), SCORED)) for it in (short, long, unlimited)]
    assert found[0] != found[1] == found[2]


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A checkpoint in MXFP4, and one of the floats that transformers makes of it."""
    folder, generator = write_tiny("gpt_oss", tmp_path_factory.mktemp("plain")), torch.Generator()
    packed = {}

    def widen(tensors):
        for name in [it for it in tensors if it.endswith(("gate_up_proj", "down_proj"))]:
            count, inputs, rows = tensors[name].shape
            shape, kind = (
                (count, rows, inputs // 32),
                {"dtype": torch.uint8, "generator": generator},
            )
            blocks, scales = (
                torch.randint(256, (*shape, 16), **kind),
                torch.randint(121, 124, shape, **kind),
            )
            tensors[name] = convert_moe_packed_tensors(
                blocks, scales, dtype=torch.float32
            ).contiguous()
            packed[name] = {f"{name}_blocks": blocks, f"{name}_scales": scales}

    def pack(tensors):
        for name, own in packed.items():
            del tensors[name]
            tensors |= own

    wide = altered(folder, tmp_path_factory.mktemp("wide"), widen)
    return altered(
        wide, tmp_path_factory.mktemp("packed"), pack, quantization_config={"quant_method": "mxfp4"}
    ), wide


def test_mxfp4_reads_as_in_transformers_and_in_gguf(mxfp4):
    import gguf

    name, (packed, wide) = (
        "model.layers.1.mlp.experts.down_proj",
        (Checkpoint(locate(str(it))) for it in mxfp4),
    )
    tensor, expected = (
        Mxfp4Tensor.of(packed, name, 8, 5, (64, 32)),
        wide.one_of(name, 8, 5, (32, 64)).floats(0, 32).T,
    )
    assert np.array_equal(tensor.floats(0, 64), expected)
    assert np.array_equal(
        gguf.dequantize(tensor.read(0, 64), gguf.GGMLQuantizationType.MXFP4), expected
    )


@pytest.mark.parametrize(("quantization", "bits"), [(None, 16), ({"quant_method": "mxfp4"}, 4.25)])
def test_a_null_quantization_config_counts_as_absent(tmp_path, quantization, bits):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    assert Checkpoint(locate(str(tmp_path))).least_bits == bits


def test_mxfp4_experts_stay_in_four_bits(every_isa, mxfp4):
    packed, wide = mxfp4
    llm = LLM(packed, kv_cache_dtype="float32")
    assert np.median(errors(wide, llm.generate(prompt(140), SCORED)[0])) < 0.02
    assert engine_of(llm).runner.expert_bytes == 2 * 3 * 64 * 32 * 4.5 / 8


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"index_topk": 2048}),
        ("deepseek_v3", {"quantization_config": {"quant_method": "mxfp4"}}),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"num_kv_shared_layers": 3}),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 8}}}),
        ("gemma4_unified_text", {"hidden_size_per_layer_input": 32}),
        ("gemma4_unified_text", {"enable_moe_block": True}),
        ("phi3", {"lm_head_bias": True}),
    ],
    ids=str,
)
def test_refused_by_name(tmp_path, family, change):
    (tmp_path / "config.json").write_text(
        json.dumps(config_of(write_tiny(family, tmp_path)) | change)
    )
    with pytest.raises(ModelError, match=next(iter(change))):
        LLM(tmp_path)


@pytest.mark.parametrize("device", ["torch:cpu", "cuda"])
@pytest.mark.parametrize("family", NEW)
def test_other_backends(tmp_path, family, device):
    llm = LLM(
        write_tiny(family, tmp_path), device=device, kv_cache_dtype="float32", kv_cache_tokens=64
    )
    params = SamplingParams(max_tokens=2, seed=0, logprobs=5, prompt_logprobs=5)
    assert errors(tmp_path, llm.generate(prompt(34), params)[0]).max() < 1e-3


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    ("outer", "family", "changes"),
    [
        ("mistral3", "ministral3", {}),
        ("mistral3", "mistral", {"sliding_window": None}),
        ("gemma4", "gemma4_text", {}),
        ("gemma4", "gemma4_text", GEMMA_EXPERTS),
        ("gemma4_unified", "gemma4_unified_text", UNIFIED),
    ],
)
def test_nested_beside_a_vision_tower(tmp_path, caplog, outer, family, changes, is_tied):
    tie = {"tie_word_embeddings": is_tied}
    text = AutoModelForCausalLM.from_pretrained(write_tiny(family, tmp_path / "a", **changes | tie))
    tower = TOWER | {"num_attention_heads": 2, "num_key_value_heads": 2}
    if outer == "gemma4_unified":  # which embeds patches, with no tower
        tower = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4, "patch_size": 2}
    config = AutoConfig.for_model(outer, text_config=text.config, vision_config=tower, **tie)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(nested := tmp_path / "b")
    llm = LLM(write_tiny_tokenizer(nested), kv_cache_dtype="float32")
    assert not [it for it in caplog.records if it.name.startswith("forerun")]
    assert errors(tmp_path / "a", llm.generate(prompt(50), SCORED)[0]).max() < 1e-3
