"""Merged adapters against peft, which runs them unmerged in float32."""

import shutil

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from forerun import SamplingParams
from forerun.models.loader import open_checkpoint
from harness import SMOLLM, essence, plain_llm, prompt
from test_gemma import multimodal  # noqa: F401
from test_gguf_newer import SHAPES
from tiny_adapters import adapt, edit_adapter, write_adapter
from tiny_gguf import convert
from tiny_heads import load_target
from tiny_models import write_tiny
from tiny_quantized import write_quantized

SCORED = SamplingParams(max_tokens=2, ignore_eos=True, seed=0, logprobs=5, prompt_logprobs=5)
TIED = {"tie_word_embeddings": True}
TABLES = ["embed_tokens", "lm_head"]
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
WEIGHTS = "adapter_model.safetensors"


def scored(model, text=None, **options):
    llm = plain_llm(model, kv_cache_dtype="float32", **options)
    return llm.generate(text or prompt(30), SCORED)


def errors(oracle, model, text=None, **options):
    [result] = scored(model, text, **options)
    [output] = result.outputs
    with torch.no_grad():
        ids = torch.tensor([result.prompt_token_ids + output.token_ids])
        rows = oracle(input_ids=ids, use_cache=False).logits[0].log_softmax(-1)[:-1]
    pairs = zip(rows, result.prompt_logprobs[1:] + output.logprobs, strict=True)
    return np.array([abs(row[id] - it.logprob) for row, ours in pairs for id, it in ours.items()])


# Each of these names, fuses or orders some tensor in its own way.
FAMILIES = [
    "llama",
    "phi3",
    "qwen3_5_text",
    "qwen3_next",
    "lfm2_moe",
    "deepseek_v3",
    "gpt_oss",
    "gemma4_text",
]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer(tmp_path, family, caplog):
    base = write_tiny(family, tmp_path / "base", **SHAPES.get(family, {}))
    adapter = tmp_path / "adapter"
    model = load_target(base)
    linear = {name for name, it in model.named_modules() if isinstance(it, torch.nn.Linear)}
    stacked = [it for it in STACKED if any(name.endswith(it) for name in model.state_dict())]
    options = {"target_modules": sorted(linear), "target_parameters": stacked or None}
    oracle = adapt(model, adapter, size=0.05, **options)
    caplog.clear()
    assert errors(oracle, adapter).max() < 1e-3
    assert "not used" not in caplog.text
    if family not in ("qwen3_next", "deepseek_v3"):  # whose GGUFs cut layers up
        path = convert(base).write(tmp_path / "base.gguf")
        edit_adapter(adapter, base_model_name_or_path=str(path))
        assert errors(oracle, adapter).max() < 1e-3


PATTERNS = {
    "rank_pattern": {"1.self_attn.q_proj": 2, "^model.layers.0.*_proj": 7, "proj": 3},
    "alpha_pattern": {"(k|v)_proj": 1.5},
}
CASES = {
    "patterns": ("llama", {}, PATTERNS),
    "rslora": ("llama", {}, PATTERNS | {"use_rslora": True}),
    "dora": ("qwen2", {}, {"use_dora": True, "target_modules": [*TABLES, "q_proj", "up_proj"]}),
    "dora, fused": ("phi3", {}, {"use_dora": True}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied output": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied both": ("gemma3_text", TIED, {"target_modules": TABLES}),
    "kept tied": ("llama", TIED, {"target_modules": TABLES[:1], "ensure_weight_tying": True}),
    "saved": ("gemma3_text", {}, {"modules_to_save": [*TABLES, "norm", "input_layernorm"]}),
    "saved embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved output": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "saved tied": ("llama", TIED, {"modules_to_save": TABLES[:1], "ensure_weight_tying": True}),
    "saved mlp": ("lfm2", {}, {"target_modules": ["q_proj"], "modules_to_save": ["feed_forward"]}),
    "biases": ("qwen2", {}, {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "tokens": ("llama", {}, {"trainable_token_indices": {"embed_tokens": [9], "lm_head": [7, 3]}}),
    "tied tokens": ("llama", TIED, {"trainable_token_indices": list(range(300, 0, -3))}),
    "all-linear experts": ("ernie4_5_moe", {}, {"alpha_pattern": {"gate.weight": 2}}),
}


@pytest.mark.parametrize(("family", "shape", "options"), CASES.values(), ids=CASES)
def test_options(tmp_path, family, shape, options):
    base, adapter = write_tiny(family, tmp_path / "base", **shape), tmp_path / "adapter"
    oracle = adapt(load_target(base), adapter, **{"target_modules": "all-linear"} | options)
    assert errors(oracle, adapter).max() < 1e-3


@pytest.mark.parametrize("width", [32, 48], ids=["square", "oblong"])
def test_the_experts_of_earlier_releases(tmp_path, width):
    base = write_tiny("qwen3_moe", tmp_path / "base", moe_intermediate_size=width)
    adapter, options = tmp_path / "adapter", {"target_modules": [], "target_parameters": STACKED}
    oracle = adapt(load_target(base), adapter, **options)
    saved, turned, apart = load_file(adapter / WEIGHTS), {}, {}
    for key in (it for it in saved if "lora_A" in it):
        a = saved[key].unflatten(0, (8, 4))  # expert, rank, input
        b = saved[other := key.replace("lora_A", "lora_B")].unflatten(1, (4, 8)).movedim(2, 0)
        turned[key], turned[other] = b.mT.flatten(0, 1), a.permute(2, 1, 0).flatten(1)
        names = ["gate", "up"] if "base_layer" in key else ["down"]
        for index in range(8):
            for name, rows in zip(names, b[index].chunk(len(names)), strict=True):
                at = f"{key.partition('.experts')[0]}.experts.{index}.{name}_proj"
                apart |= {f"{at}.lora_A.weight": a[index], f"{at}.lora_B.weight": rows}
    edit_adapter(adapter, peft_version="0.18.1")
    for tensors in turned, apart:
        save_file({key: it.contiguous().clone() for key, it in tensors.items()}, adapter / WEIGHTS)
        assert errors(oracle, adapter).max() < 1e-3


def test_a_multimodal_model(multimodal, tmp_path):  # noqa: F811
    folder, model = multimodal
    options = {"target_modules": ["q_proj", "k_proj"], "rank_pattern": {"language_model.*": 3}}
    oracle = adapt(type(model).from_pretrained(folder), tmp_path, **options)
    assert any("vision" in key for key in load_file(tmp_path / WEIGHTS)) == (
        model.config.model_type in ("gemma3", "mistral3")
    )
    assert errors(oracle, tmp_path).max() < 1e-3


@pytest.mark.parametrize("shape", [{}, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize("is_gguf", [False, True], ids=["safetensors", "gguf"])
def test_new_tokens_and_a_new_template(tmp_path, shape, is_gguf):
    base, adapter = write_tiny("llama", tmp_path / "base", **shape), tmp_path / "adapter"
    tokenizer, model = AutoTokenizer.from_pretrained(base), load_target(base)
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = "{{ messages[0].content }}<done>"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    oracle = adapt(model, adapter, target_modules=["v_proj"], modules_to_save=["lm_head"])
    tokenizer.save_pretrained(adapter)
    if is_gguf:
        path = convert(base).write(tmp_path / "base.gguf")
        edit_adapter(adapter, base_model_name_or_path=str(path))
    assert errors(oracle, adapter, "The sky<done> is").max() < 1e-3
    chat = [{"role": "user", "content": "sky"}]
    [result] = plain_llm(adapter).chat(chat, SamplingParams(logit_bias={320: 100}))
    assert result.prompt_token_ids == [*tokenizer.encode("sky"), 320]
    assert result.outputs[0].finish_reason == "stop"
    (adapter / "chat_template.jinja").unlink()
    [result] = plain_llm(adapter).chat(chat, SCORED)
    assert result.prompt_token_ids[0] == 1  # from the base's template


def test_a_quantized_base_is_merged_into_int8(tmp_path, caplog):
    base, adapter = write_tiny("llama", tmp_path / "base"), tmp_path / "adapter"
    oracle = adapt(load_target(base), adapter, target_modules=["q_proj", "gate_proj", "lm_head"])
    path = convert(base).quantize(GGMLQuantizationType.Q8_0).write(tmp_path / "base.gguf")
    edit_adapter(adapter, base_model_name_or_path=str(path))
    assert errors(oracle, adapter).mean() < 0.1 < 0.5 < errors(oracle, path).mean()
    assert "MERGED Q8_0" in caplog.text


@pytest.mark.parametrize("format", ["awq", "gptq desc_act", "fp8 by block"])
def test_a_base_in_another_quantized_format(tmp_path, format):
    source = write_tiny("llama", tmp_path / "source", intermediate_size=128)
    base, floats = write_quantized(source, tmp_path / "base", format)
    adapter = tmp_path / "adapter"
    oracle = adapt(load_target(floats), adapter, target_modules=["q_proj", "gate_proj"])
    assert errors(oracle, base, lora=adapter).mean() < 0.1 < 0.3 < errors(oracle, base).mean()


def test_an_adapter_beside_the_weights_is_merged(tiny, tmp_path, caplog):
    adapter = write_adapter(tiny, tmp_path / "adapter")
    both = shutil.copytree(tiny, shutil.copytree(adapter, tmp_path / "both"), dirs_exist_ok=True)
    edit_adapter(both, base_model_name_or_path="/absent")
    shutil.copy(tiny / "config.json", adapter)
    assert essence(scored(both)) == essence(scored(adapter)) != essence(scored(tiny))
    assert "not used" not in caplog.text


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_the_bits_do_not_depend_on_how_the_work_is_cut(tiny, tmp_path, name):
    write_adapter(tiny, tmp_path, target_modules=TABLES, r=300, use_dora=True)
    tensor = open_checkpoint(str(tmp_path)).tensor(name, (320, 64))
    whole = tensor.read(0, 320)
    assert np.array_equal(whole, np.vstack([tensor.read(at, at + 1) for at in range(320)]))
    # Nor on the order of a sum, which is what BLAS's threads and kernels change.
    saved, order = load_file(tmp_path / WEIGHTS), torch.randperm(300)
    for key, it in saved.items():
        if ".lora_" in key and it.ndim == 2:
            saved[key] = (it[order] if "_A" in key else it[:, order]).contiguous()
    save_file(saved, tmp_path / "shuffled")
    (tmp_path / "shuffled").replace(tmp_path / WEIGHTS)
    shuffled = open_checkpoint(str(tmp_path)).tensor(name, (320, 64))
    assert np.array_equal(whole, shuffled.read(0, 320))


def test_real_weights(tmp_path):
    oracle = adapt(load_target(SMOLLM), tmp_path, size=0.02, target_modules=["q_proj", "v_proj"])
    text = "The sky is blue because the air scatters short waves of light."
    assert errors(oracle, tmp_path, text).mean() < 0.02  # from rounding the sums to bf16
    merged = oracle.merge_and_unload()
    for weights in merged.parameters():
        weights.data.copy_(weights.bfloat16())
    assert errors(merged, tmp_path, text).max() < 1e-3
