"""What only Gemma 3 has, and the text of multimodal checkpoints."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from forerun import LLM, DeviceError, ModelError, SamplingParams
from forerun.backends.cpu import _native
from forerun.conformance.suite import checks_of
from forerun.models.gguf.ending import FIM_ROLES, ROLES, ending_ids
from harness import essence, prompt
from test_families import config_of, with_config
from test_oracle import SCORED, altered, tiny_errors
from tiny_models import random_weight, write_tiny, write_tiny_tokenizer

SCORED_PROMPT = SamplingParams(max_tokens=0, prompt_logprobs=0)
LINEAR = {"rope_type": "linear", "factor": 8.0}
VARIANTS = {
    "five to one": {"num_hidden_layers": 7, "layer_types": None},
    "no full layer": {"layer_types": ["sliding_attention"] * 3},
    "no sliding layer": {"layer_types": ["full_attention"] * 3},
    "a window of one": {"sliding_window": 1},
    "biases": {"attention_bias": True},
    "scaled full layers": {
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_theta": 5000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        }
    },
}
TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
}
SEEING = {"hidden_size": 16, "intermediate_size": 16}
MULTIMODAL = {
    "gemma3": {
        "text_config": TEXT | {"sliding_window": 21, "sliding_window_pattern": 2},
        "vision_config": SEEING | {"num_hidden_layers": 1, "num_attention_heads": 1},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "ministral3"},
        "vision_config": SEEING
        | {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16},
    },
    "gemma4": {
        "text_config": TEXT
        | {"sliding_window": 21, "hidden_size_per_layer_input": 0, "global_head_dim": 32}
    },
    "qwen3_vl": {
        "text_config": TEXT
        | {"rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]}},
        "vision_config": SEEING
        | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
    },
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_tiny("gemma3_text", tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tmp_path, name):
    assert tiny_errors(write_tiny("gemma3_text", tmp_path, **VARIANTS[name])).max() < 1e-3


def test_the_config_as_google_published_it(gemma, tmp_path):
    config = config_of(gemma)
    del config["rope_parameters"], config["layer_types"]
    config |= {"rope_theta": 9000, "rope_local_base_freq": 200, "rope_scaling": LINEAR}
    config |= {"sliding_window_pattern": 3}
    assert tiny_errors(with_config(gemma, tmp_path, config)).max() < 1e-3


@pytest.mark.parametrize("device", ["cpu", "torch:cpu", "cuda"])
def test_a_residual_beyond_float16(gemma, tmp_path, device):
    def enlarge(tensors):
        for name, tensor in tensors.items():
            tensors[name] = ((tensor + 1) * 3e4 if "post_" in name else tensor).half()

    folder = altered(gemma, tmp_path, enlarge)
    found, expected = (
        LLM(folder, device=it, kv_cache_tokens=64).generate(prompt(30), SCORED_PROMPT)[0]
        for it in (device, "cpu")
    )
    pairs = zip(found.prompt_logprobs[1:], expected.prompt_logprobs[1:], strict=True)
    assert max(abs(one[id].logprob - other[id].logprob) for one, other in pairs for id in one) < 0.1
    assert tiny_errors(folder).max() < 1e-3


@pytest.mark.parametrize(
    "change",
    [
        {"final_logit_softcapping": 30.0},
        {"attn_logit_softcapping": 50.0},
        {"use_bidirectional_attention": True},
        {"hidden_activation": "silu"},
        {"layer_types": ["sliding_attention"]},
        {"layer_types": [[], {}, 3]},
        {"sliding_window": 0},
        {"query_pre_attn_scalar": 0},
        {"rope_parameters": [1]},
        {"rope_parameters": LINEAR},
    ],
    ids=str,
)
def test_refused_by_name(gemma, tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(config_of(gemma) | change))
    with pytest.raises(ModelError, match=next(iter(change))):
        LLM(tmp_path)


def test_a_backend_without_an_operation_is_refused_for_this_model_alone(gemma, tiny, monkeypatch):
    monkeypatch.delattr(_native.Program, "geglu")
    with pytest.raises(DeviceError, match=r"lacks the operation geglu$"):
        LLM(gemma)
    assert LLM(tiny).generate(prompt(3), SCORED)
    assert not [name for name in checks_of("cpu") if "Gemma" in name or "geglu" in name]


@pytest.fixture(scope="module", params=MULTIMODAL)
def multimodal(request, tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("multimodal"), torch.Generator().manual_seed(0)
    config = AutoConfig.for_model(request.param, **MULTIMODAL[request.param])
    model = AutoModelForImageTextToText.from_config(config)
    for name, tensor in model.named_parameters():
        tensor.data = random_weight(name, tensor.shape, generator)
        tensor.data *= 0.3 if request.param == "gemma4" and "q_norm" in name else 1
    model.save_pretrained(folder)
    return write_tiny_tokenizer(folder), model


def test_the_text_of_a_multimodal_model(multimodal, caplog):
    folder, oracle = multimodal
    [result] = LLM(folder, kv_cache_dtype="float32").generate(prompt(100), SCORED)
    with torch.no_grad():
        expected = oracle(torch.tensor([result.prompt_token_ids])).logits[0].log_softmax(-1)
    rows = zip(expected[:-1], result.prompt_logprobs[1:], strict=True)
    assert np.max([abs(row[id] - it.logprob) for row, own in rows for id, it in own.items()]) < 1e-3
    assert not caplog.messages


def test_a_shard_of_the_vision_tower_alone_is_not_needed(multimodal, tmp_path):
    folder, oracle = multimodal
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    tensors = {name: it.clone() for name, it in oracle.state_dict().items()}  # the other layout
    text = {name: it for name, it in tensors.items() if "language" in name or "lm_head" in name}
    save_file(text, tmp_path / "text.safetensors")
    homes = {name: f"{'text' if name in text else 'absent'}.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    found, expected = (LLM(it).generate(prompt(40), SCORED) for it in (tmp_path, folder))
    assert essence(found) == essence(expected)


def test_a_ggufs_reply_goes_on_after_an_html_tag():
    stated = dict.fromkeys([*ROLES, *FIM_ROLES]) | {"eos": 0}
    assert ending_ids(["<eos>", "</s>", "<end_of_turn>"], stated) == [0, 2]
    assert ending_ids(["</s>", "<eos>", "<end_of_turn>"], stated) == [0, 1, 2]
