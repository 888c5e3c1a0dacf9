"""Each family against transformers, and what each refuses."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from forerun import LLM, ModelError, SamplingParams
from forerun.models.loader import build_model
from forerun.models.settings import Settings
from forerun.models.source import locate
from forerun.text import Tokenizer
from forerun.text.tools import Tool, plan_chat
from forerun.text.tools.formats.generic import Generic
from forerun.text.tools.formats.glm import Glm
from forerun.text.tools.formats.hermes import Ernie, Hermes
from forerun.text.tools.formats.mistral import MistralArray
from test_oracle import SHORT, altered, rope, tiny_errors
from test_tools import ASK, TEMPLATES, gather, record
from tiny_models import FAMILIES, HYBRIDS, write_tiny

NEWER = [family for family in FAMILIES if family != "llama"]
TIED = {"tie_word_embeddings": True, "dtype": "bfloat16"}
ODD = {
    "hidden_size": 60,
    "intermediate_size": 77,
    "moe_intermediate_size": 20,  # transformers needs a multiple of 4
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 12,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 37,
    "vocab_size": 323,
}
LATENT_ODD = {
    "num_key_value_heads": 3,
    "qk_rope_head_dim": 12,
    "qk_nope_head_dim": 7,
    "v_head_dim": 9,
    "kv_lora_rank": 21,
}
OWN_ODD = {
    "deepseek_v3": LATENT_ODD | {"q_lora_rank": 19},
    "glm4_moe_lite": LATENT_ODD,
    "gpt_oss": {"intermediate_size": 20},
    "gemma4_text": {"vocab_size_per_layer_input": 323, "hidden_size_per_layer_input": 11},
}
DEEP = {"num_hidden_layers": 6}
VARIANTS = {
    "mistral no window": {"sliding_window": None},
    "mistral a window of one": {"sliding_window": 1},
    "mistral a window of pages": {"sliding_window": 64, "head_dim": 32},
    "qwen2 a window that is off": {"sliding_window": 16, "max_window_layers": 0},
    "qwen2 yarn": rope("yarn", factor=4.0, **SHORT),
    "qwen3 biases": {"attention_bias": True},
    "qwen3_moe unnormalized": {"norm_topk_prob": False},
    "qwen3_moe dense layers": {**DEEP, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "ernie4_5 biases": {"use_bias": True},
    "ernie4_5 yarn": rope("yarn", factor=4.0, **SHORT),
    "ernie4_5_moe no shared experts": {"moe_num_shared_experts": 0, "moe_layer_start_index": 0},
    "ernie4_5_moe dense layers": {
        **DEEP,
        "moe_layer_start_index": 2,
        "moe_layer_end_index": 4,
        "moe_layer_interval": 2,
    },
    "glm4_moe air": {"use_qk_norm": False, "routed_scaling_factor": 1.0},
    "glm4_moe groups": {"n_routed_experts": 12, "n_group": 4, "topk_group": 2},
    "glm4_moe unnormalized": {"norm_topk_prob": False, "attention_bias": False},
    "glm4_moe dense layers": {"first_k_dense_replace": 2, "n_shared_experts": 2},
    "glm4_moe partial yarn": rope("yarn", factor=4.0, partial_rotary_factor=0.25, **SHORT),
}


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """Its threads wait for each other at every tiny expert, which is slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_tiny(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def with_config(folder, copy, config):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize("family", NEWER)
def test_logits(every_isa, folders, family):
    assert tiny_errors(folders[family]).max() < 1e-3


@pytest.mark.parametrize("shape", [TIED, ODD], ids=["bf16-tied", "odd"])
@pytest.mark.parametrize("family", NEWER)
def test_shapes(tmp_path, family, shape):
    if family.startswith(("qwen3_5", "qwen3_next", "phi3")):  # their share of 12 has no pairs
        shape = shape | {"partial_rotary_factor": 0.5}
    if "head_dim" in shape:
        shape = shape | OWN_ODD.get(family, {})
    assert tiny_errors(write_tiny(family, tmp_path, **shape)).max() < 1e-3


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tmp_path, name):
    assert tiny_errors(write_tiny(name.split()[0], tmp_path, **VARIANTS[name])).max() < 1e-3


@pytest.mark.parametrize("family", NEWER)
def test_quantized(folders, family):
    # The median, since rounding changes a few near-tied choices of experts outright.
    int8, int4 = (np.median(tiny_errors(folders[family], quantization=q)) for q in ("int8", "int4"))
    assert int8 < 0.1 and int8 < int4 < 1


@pytest.mark.parametrize("family", [it for it in NEWER if "gemma" not in it])  # see test_gemma.py
def test_the_spellings_of_transformers_4(folders, tmp_path, family):
    config = config_of(folders[family])
    old = config.pop("rope_parameters") | {"rope_theta": 1_000_000, "rope_scaling": None}
    del old["rope_type"]
    if "num_local_experts" in config and family != "gpt_oss":  # which had no other name for it
        old["num_experts"] = config.pop("num_local_experts")
    assert tiny_errors(with_config(folders[family], tmp_path, config | old)).max() < 1e-3


OPTIONAL = {
    *("rope_parameters", "rms_norm_eps", "max_position_embeddings", "hidden_act"),
    *("sliding_window", "use_sliding_window", "layer_types", "use_bias", "architectures"),
    *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers", "attention_bias", "use_qk_norm"),
    *("moe_num_shared_experts", "moe_layer_start_index", "moe_layer_end_index"),
    *("moe_layer_interval", "n_shared_experts", "routed_scaling_factor", "n_group", "topk_group"),
    *("partial_rotary_factor", "first_k_dense_replace"),
}


@pytest.mark.parametrize("family", NEWER)
def test_absent_settings_default_as_in_transformers(folders, tmp_path, family):
    config = {key: v for key, v in config_of(folders[family]).items() if key not in OPTIONAL}
    if family == "deepseek_v3":  # whose defaults need more layers and experts than it has
        own = ("first_k_dense_replace", "n_group", "topk_group")
        config |= {key: config_of(folders[family])[key] for key in own}
    if family in (*HYBRIDS, "gemma4_text"):  # whose tensors follow from these
        kept = config_of(folders[family]).items()
        config |= {key: v for key, v in kept if key in ("layer_types", "mlp_only_layers")}
    assert tiny_errors(with_config(folders[family], tmp_path, config)).max() < 1e-3


def test_ernies_routers_keep_float32_among_bfloat16(folders, tmp_path):
    def narrow(tensors):
        for name in tensors:
            if ".gate." not in name and "moe_statics" not in name:
                tensors[name] = tensors[name].bfloat16()

    assert tiny_errors(altered(folders["ernie4_5_moe"], tmp_path, narrow)).max() < 1e-3


def test_an_ernie_router_without_a_bias(folders, tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if "moe_statics" in name]:
            del tensors[name]

    with pytest.raises(ModelError, match="e_score_correction_bias"):
        LLM(altered(folders["ernie4_5_moe"], tmp_path, drop))
    folder = altered(folders["ernie4_5_moe"], tmp_path, drop, moe_use_aux_free=False)
    assert tiny_errors(folder).max() < 1e-3


def test_a_missing_expert_is_named(folders, tmp_path):
    name = "model.layers.1.mlp.experts.7.up_proj.weight"
    with pytest.raises(ModelError, match=name):
        LLM(altered(folders["qwen3_moe"], tmp_path, lambda tensors: tensors.pop(name)))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_foretells_the_size(folders, family):
    tensors = load_file(folders[family] / "model.safetensors")
    stored = sum(
        each.numel()
        for name, each in tensors.items()
        if each.ndim > 1 and min(each.shape) > 1 and not name.endswith("_bias")
    )
    assert build_model(Settings(family, config_of(folders[family]))).weight_count == stored


def test_the_shape_of_ernie_21b_gives_its_published_size():
    config = {
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "moe_capacity": [64, 64, 64],
        "moe_intermediate_size": 1536,
        "moe_k": 6,
        "moe_layer_end_index": 27,
        "moe_num_experts": 64,
        "moe_use_aux_free": True,
        "num_attention_heads": 20,
        "num_hidden_layers": 28,
        "rope_scaling": None,
        "rope_theta": 500000,
        "vocab_size": 103424,
    }
    norms, router_biases = (2 * 28 + 1) * 2560, 27 * 64
    # The hub's count for ERNIE-4.5-21B-A3B-Thinking.
    assert build_model(Settings("", config)).weight_count + norms + router_biases == 21_825_437_888


def test_the_first_spelling_of_ernies_architecture(folders, tmp_path):
    config = config_of(folders["ernie4_5"]) | {"architectures": ["Ernie4_5_ForCausalLM"]}
    assert tiny_errors(with_config(folders["ernie4_5"], tmp_path, config)).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("mistral", {"architectures": ["MixtralForCausalLM"]}, "Mixtral.*models.md.*families.md"),
        ("qwen2", {"architectures": ["Qwen2MoeForCausalLM"]}, "Qwen2MoeForCausalLM"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClass"),
        ("qwen2", {"quantization_config": {"quant_method": "awq", "bits": 3}}, "awq"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "mxfp8"}}, "mxfp8"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("mistral", {"sliding_window": -1}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", rope("longrope"), "longrope"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "9 of 8 experts"),
        ("qwen3_moe", {"num_experts": 10**9}, "limit is 4096 experts"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("ernie4_5", {"hidden_act": "gelu"}, "gelu"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias"),
        ("ernie4_5_moe", {"moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ("ernie4_5_moe", {"moe_num_experts": [64, 64]}, "moe_num_experts"),
        ("ernie4_5_moe", {"moe_k": None}, "moe_k"),
        ("ernie4_5_moe", {"moe_layer_interval": 0}, "moe_layer_interval"),
        ("glm4_moe", {"n_group": 3}, "3 groups"),
        ("glm4_moe", {"n_group": 4}, "1 of 4 groups"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4_moe", {"routed_scaling_factor": "2"}, "routed_scaling_factor"),
        ("glm4_moe", {"routed_scaling_factor": 1e300}, "routed_scaling_factor"),
        ("glm4_moe", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("glm4_moe", {"moe_intermediate_size": 2**40}, "intermediate_size"),
    ],
)
def test_refused_by_name_from_the_config_alone(folders, tmp_path, family, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(config_of(folders[family]) | change))
    with pytest.raises(ModelError, match=cause) as caught:
        LLM(tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("family", "template", "call_format"),
    [
        ("mistral", "mistral", MistralArray),
        ("qwen2", "hermes", Hermes),
        ("qwen3_moe", "qwen3", Hermes),
        ("ernie4_5", "generic", Generic),
        ("ernie4_5_moe", "ernie", Ernie),
        ("glm4_moe", "glm", Glm),
    ],
)
def test_the_checkpoints_template_picks_the_format_of_calls(
    folders, tmp_path, family, template, call_format
):
    shutil.copytree(folders[family], tmp_path, dirs_exist_ok=True)
    # Without its thought, which random weights would never end.
    (tmp_path / "chat_template.jinja").write_text(re.sub("</?think>", "", TEMPLATES[template]))
    tool = Tool("set", None, record({"level": {"enum": [7]}}))
    plan = plan_chat(Tokenizer(locate(str(tmp_path))), ASK, tools=[tool], tool_choice=tool)
    assert type(plan.layout.format) is call_format
    params = SamplingParams(seed=0, max_tokens=200, structured_outputs=plan.constraint)
    [result] = LLM(tmp_path).generate(plan.prompt, params)
    reply = gather(plan.parser(), [result.outputs[0].text])
    assert [(name, json.loads(each)) for name, each in reply.calls] == [("set", {"level": 7})]
