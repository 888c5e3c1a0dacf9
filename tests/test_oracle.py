"""Whole models against transformers in float32."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun import LLM, ModelError, SamplingParams
from harness import SMOLLM, engine_of, prompt
from tiny_models import write_tiny_llama

SCORED = SamplingParams(max_tokens=12, ignore_eos=True, seed=0, logprobs=5, prompt_logprobs=5)


def errors(folder, result):
    """Of every logprob that the result holds, for its prompt and its reply."""
    [output] = result.outputs
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.tensor([result.prompt_token_ids + output.token_ids])
        logits = oracle(ids, use_cache=False).logits[0]
    rows = zip(
        logits.log_softmax(-1)[:-1], result.prompt_logprobs[1:] + output.logprobs, strict=True
    )
    return np.array([abs(row[id] - own.logprob) for row, ours in rows for id, own in ours.items()])


def tiny_errors(folder, **options):
    llm = LLM(folder, kv_cache_dtype="float32", max_num_batched_tokens=50, **options)
    return errors(folder, llm.generate(prompt(140), SCORED)[0])


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


ODD = {
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 10,
    "vocab_size": 323,
    "attention_bias": True,
    "mlp_bias": True,
}
SHORT = {"original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "shape",
    [
        {},
        ODD,
        {"dtype": "bfloat16", "tie_word_embeddings": True},
        {"dtype": "float16", "num_key_value_heads": 4},
        rope("linear", factor=4.0),
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
        rope("yarn", factor=8.0, **SHORT),
    ],
    ids=["plain", "odd", "bf16-tied", "f16-ungrouped", "linear", "llama3", "yarn"],
)
def test_tiny_models(every_isa, tmp_path, shape):
    assert tiny_errors(write_tiny_llama(tmp_path, **shape)).max() < 1e-3


def test_quantized_odd_shapes(every_isa, tmp_path):
    folder = write_tiny_llama(tmp_path, **ODD)
    int8, int4 = (tiny_errors(folder, quantization=name).mean() for name in ("int8", "int4"))
    assert int8 < 0.1 and int8 < int4 < 1


@pytest.mark.parametrize(("quantization", "bound"), [(None, 0.02), ("int8", 0.15)])
def test_smollm(quantization, bound):
    messages = [{"role": "user", "content": "Name three rivers, and say where each meets the sea."}]
    params = SamplingParams(temperature=0, max_tokens=48, logprobs=5, prompt_logprobs=5)
    [result] = LLM(SMOLLM, quantization=quantization).chat(messages, params)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert result.prompt_token_ids == expected
    output = result.outputs[0]
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert errors(SMOLLM, result).mean() < bound


def altered(tiny, folder, change, **config):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    tensors = load_file(tiny / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    settings = json.loads((tiny / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))
    return folder


def drop_head(tensors):
    del tensors["lm_head.weight"]


def copy_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


@pytest.mark.parametrize(("change", "tables"), [(drop_head, 1), (copy_head, 1), (len, 2)])
def test_tied_embeddings(tiny, tmp_path, change, tables):
    folder = altered(tiny, tmp_path, change, tie_word_embeddings=True)
    assert tiny_errors(folder).max() < 1e-3
    untied, tied = (engine_of(LLM(each)).runner.weight_bytes for each in (tiny, folder))
    assert untied - tied == (2 - tables) * 320 * 64 * 4


def test_an_untied_model_without_its_head_names_the_tensor(tiny, tmp_path):
    with pytest.raises(ModelError, match=r"lm_head\.weight"):
        LLM(altered(tiny, tmp_path, drop_head))


def test_tensors_of_mixed_types_keep_their_precision(tiny, tmp_path):
    def narrow(tensors):
        for name in ("self_attn.k_proj", "mlp.up_proj"):
            key = f"model.layers.0.{name}.weight"
            tensors[key] = tensors[key].bfloat16()

    assert tiny_errors(altered(tiny, tmp_path, narrow)).max() < 1e-3


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("name", ["layers.1.mlp.down_proj", "layers.0.input_layernorm"])
def test_a_broken_weight_is_named(tiny, tmp_path, quantization, name):
    def spoil(tensors):
        tensors[f"model.{name}.weight"].view(-1)[5] = np.nan

    with pytest.raises(ModelError, match=name):
        LLM(altered(tiny, tmp_path, spoil), quantization=quantization)
