"""Notices of files and tensors that a model leaves unused."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from forerun import LLM, ModelError
from harness import plain_llm
from test_source import NAME, hub  # noqa: F401
from tiny_gguf import convert
from tiny_heads import edit_config, edit_tensors, write_with_mtp
from tiny_models import FAMILIES, write_tiny

ADAPTER = "adapter_config.json"


@pytest.fixture
def notices(caplog):
    def of(model, /, **speculation):
        caplog.clear()
        LLM(model, speculative_config=speculation or {"method": "naive"}, threads=1)
        return [message.removeprefix(f"{model}: ") for message in caplog.messages]

    return of


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def unused(tensors):
    return [f"tensor {tensors} not used; the config may not match the weights"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_gets_no_notice(tmp_path, notices, family):
    folder = write_tiny(family, tmp_path)
    assert notices(folder) == notices(convert(folder).write(tmp_path / "m.gguf")) == []


def test_an_adapter_beside_the_weights(folder, notices, hub):  # noqa: F811
    path = convert(folder).write(folder / "m-F32.gguf")
    (folder / ADAPTER).write_text('{"peft_type": "LORA"}')
    hub.files = {each.name: each.read_bytes() for each in folder.iterdir()}
    for model in (folder, path, NAME, f"{NAME}:F32"):
        [notice] = notices(model)
        assert notice.startswith(f"{ADAPTER} is not used")
    assert ADAPTER not in hub.downloads


def test_an_adapter_without_its_weights_is_refused_as_one(tmp_path):
    (tmp_path / ADAPTER).write_text('{"peft_type": "LORA"}')
    with pytest.raises(ModelError, match=r"the adapter has no adapter_model\.safetensors"):
        plain_llm(tmp_path)


def test_too_few_layers_name_the_first_that_is_left(tiny, tmp_path, notices, hub):  # noqa: F811
    folder = write_tiny("llama", tmp_path / "deep", num_hidden_layers=11)
    edit_config(folder, num_hidden_layers=9)
    hub.files = {each.name: each.read_bytes() for each in folder.iterdir()}
    expected = unused("model.layers.9.input_layernorm.weight and 17 more are")
    assert notices(folder) == notices(NAME) == expected
    assert notices(tiny, model=folder) == [f"{folder}: {expected[0]}"]


def test_a_tensor_that_the_config_switches_off(folder, notices):
    edit_tensors(folder, {"model.layers.1.self_attn.q_proj.bias": torch.ones(64)})
    assert notices(folder) == unused("model.layers.1.self_attn.q_proj.bias is")


def test_a_gguf_tensor_that_its_layer_does_not_use(tmp_path, notices):
    model = convert(write_tiny("qwen3_moe", tmp_path))
    model.tensors["blk.1.ffn_up.weight"] = np.ones((160, 64), np.float32)
    model.tensors["rope_freqs.weight"] = np.ones(16, np.float32)
    assert notices(model.write(tmp_path / "m.gguf")) == unused("blk.1.ffn_up.weight is")


def test_buffers_and_a_tied_output_layer_do_not_count(folder, notices):
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    rotary = "model.layers.0.self_attn.rotary_emb"
    buffers = {f"{rotary}.{name}": torch.ones(8) for name in ("inv_freq", "cos_cached")}
    edit_tensors(folder, {"lm_head.weight": embedding, **buffers})
    assert notices(edit_config(folder, tie_word_embeddings=True)) == []


@pytest.mark.parametrize(
    ("family", "first"),
    [("glm4_moe", "model.layers.3.eh_proj.weight"), ("ernie4_5_moe", "model.mtp_block.0.input_")],
)
def test_an_mtp_head_counts_only_if_it_is_neither_declared_nor_run(
    tmp_path, notices, family, first
):
    folder = write_with_mtp(family, tmp_path)
    if family == "glm4_moe":  # its published head repeats the embedding
        edit_tensors(folder, {"model.layers.3.embed_tokens.weight": torch.ones(320, 64)})
        assert notices(convert(folder).write(tmp_path / "m.gguf")) == []
    assert notices(folder) == notices(folder, method="mtp") == []
    edit_config(folder, num_nextn_predict_layers=0, num_mtp_layers=0)
    assert notices(folder, method="mtp") == []
    [notice] = notices(folder)
    assert notice.startswith(f"tensor {first}")


def test_a_declared_head_excuses_no_further_layer(tmp_path, notices):
    folder = write_with_mtp("glm4_moe", tmp_path)
    [notice] = notices(edit_config(folder, num_hidden_layers=2))
    assert notice.startswith("tensor model.layers.3.eh_proj.weight")
