"""Checkpoints in AWQ, GPTQ, compressed-tensors and FP8, against the same weights in floats."""

import functools
import json
import logging
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, ModelError, SamplingParams
from forerun.backends import open_backend
from forerun.backends.levels import LAYOUTS, Levels
from forerun.conformance.checking import chunk, noise, rowwise
from forerun.models.loader import open_checkpoint
from forerun.models.packed import loading
from forerun.models.tensors import layout_of, order_of
from forerun.models.weights import Weights
from harness import engine_of, essence, plain_llm, prompt
from quick_interpreter import hasten
from test_oracle import altered
from tiny_adapters import adapt
from tiny_heads import EAGLE_TARGET_LAYERS, Eagle3Reference, load_target, write_with_mtp
from tiny_models import FAMILIES, write_tiny
from tiny_quantized import FORMATS, Format, compressed_config, fp8, gptq, write_quantized

SCORED = SamplingParams(max_tokens=1, seed=0, prompt_logprobs=0)
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(autouse=True)
def _no_tensor_is_called_unused(caplog):
    yield
    assert not [it for it in caplog.get_records("call") if "not used" in it.getMessage()]


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    return functools.cache(lambda it: write_quantized(tiny, tmp_path_factory.mktemp("q"), it))


@functools.cache
def scores(folder, **options):
    [result] = plain_llm(folder, kv_cache_tokens=128, **options).generate(prompt(60), SCORED)
    return np.array([next(iter(it.values())).logprob for it in result.prompt_logprobs[1:]])


def distance(folders, **options):
    """The median, since rounded inputs now and then choose another expert."""
    quantized, wide = folders
    return np.median(np.abs(scores(quantized, **options) - scores(wide)))


def assert_close(folders, **options):
    """The CPU rounds a quantized product's inputs, as it does for int8."""
    wide = folders[1]
    assert distance(folders, **options) < 2 * distance((wide, wide), quantization="int8")


def one_layer(folder, tensors, config):
    save_file(
        {f"l.{k}": it.contiguous() for k, it in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return open_checkpoint(str(folder))


def assert_reads_as(tensor, weights):
    for start, stop in (0, 10**6), (0, 1), (5, 37), (37, len(weights)):
        assert np.array_equal(tensor.floats(start, stop), weights[start:stop])
        if layout := layout_of(tensor):
            levels, order = tensor.levels(start, stop), order_of(tensor)
            assert all(it.flags.c_contiguous for it in levels[:2])
            expected = weights[start:stop, slice(None) if order is None else order]
            assert np.array_equal(levels.floats(LAYOUTS[layout]), expected)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(203, 352), (64, 139)], ids=str)
def test_a_reader_gives_the_weights_that_were_written(tmp_path, name, shape):
    format, weight = FORMATS[name], torch.from_numpy(noise(*shape))
    weight[::7] = weight[::7].abs()  # so that some zero points are zero
    tensors, weights = format.write("l", weight)
    config = {"quant_method": "modelopt"} | format.config
    checkpoint = one_layer(tmp_path, tensors, config)
    tensor = checkpoint.tensor("l.weight", shape)
    assert layout_of(tensor) == (None if shape[1] % 32 else format.layout)
    assert_reads_as(tensor, weights.numpy())
    assert "l.weight" in checkpoint and not checkpoint.unread()


@pytest.mark.parametrize(
    "name",
    [
        *("awq 128", "gptq 16 desc_act", "gptq_v2", "gptq beside", "w4a16 actorder", "w8a8"),
        *("fp8 by tensor", "fp8 of Mistral", "fp8 of fbgemm", "nvidia by block"),
    ],
)
def test_a_model_scores_as_its_weights_do_in_floats(quantized, name):
    assert_close(quantized(name))


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq 3 bits", "w8a8", "w4a16 zero points"])
def test_torch_keeps_the_levels(quantized, name):
    assert distance(quantized(name), device="torch:cpu") < 3e-3


@pytest.mark.parametrize("name", ["gptq desc_act", "fp8 by block"])
def test_torch_widens_what_it_cannot_hold(quantized, name):
    assert distance(quantized(name), device="torch:cpu") < 0.03


@pytest.mark.parametrize(
    ("name", "bits"),
    [("awq", 5), ("gptq desc_act", 4.5), ("w4a16", 4.5), ("w8a8", 8.5), ("fp8 by block", 8.5)],
)
def test_weights_keep_their_size(tmp_path, name, bits):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    source = write_tiny("llama", tmp_path / "source", **sizes)
    folder, _ = write_quantized(source, tmp_path, name, skips="^$")
    runner = engine_of(plain_llm(folder)).runner
    held = 8 * runner.weight_bytes / runner.model.weight_count
    assert open_checkpoint(str(folder)).least_bits <= held <= bits


@pytest.mark.parametrize("family", [it for it in FAMILIES if it != "gpt_oss"])
def test_every_family(tmp_path, family):
    source = write_tiny(family, tmp_path / "source")
    for name in "gptq zero points", "fp8 by powers of two":
        assert_close(write_quantized(source, tmp_path / name, name))


@pytest.mark.parametrize("name", ["awq", "gptq desc_act", "nvidia"])
@pytest.mark.parametrize("skips", ["embed", r"embed|k_proj|up_proj|experts\.3|layers\.1"])
def test_any_layers_may_be_left_in_floats(tmp_path, name, skips):
    """The router and the output layer are quantized, and the latter overrules a tie."""
    source = write_tiny("qwen3_moe", tmp_path / "source")
    folders = write_quantized(source, tmp_path, name, skips)
    tied = altered(folders[0], tmp_path / "tied", len, tie_word_embeddings=True)
    assert_close((tied, folders[1]))


@pytest.mark.parametrize("name", ["awq", "w4a16", "fp8 by block"])
def test_a_multimodal_wrapper(tmp_path, quantized, name):
    def wrap(tensors):
        for key in list(tensors):
            tensors[f"language_model.{key}"] = tensors.pop(key)
        tensors["vision_tower.fc.qweight"] = torch.zeros(2, 2, dtype=torch.int32)

    folder = altered(quantized(name)[0], tmp_path, wrap)
    text = json.loads((folder / "config.json").read_text())
    outer = {key: text.pop(key) for key in ("architectures", "quantization_config")}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    assert np.array_equal(scores(folder), scores(quantized(name)[0]))


def test_fp8_experts_that_are_stacked(tmp_path):
    def stack(tensors):
        for layer in 0, 1:
            at = f"model.layers.{layer}.mlp.experts."
            for fused, parts in ("gate_up", ["gate", "up"]), ("down", ["down"]):
                for suffix in "", "_scale_inv":
                    names = [
                        [f"{at}{e}.{it}_proj.weight{suffix}" for it in parts] for e in range(8)
                    ]
                    experts = [torch.cat([*map(tensors.pop, it)]) for it in names]
                    tensors[f"{at}{fused}_proj{suffix}"] = torch.stack(experts)

    write = functools.partial(fp8, block=(16, 16), name="weight_scale_inv")
    format = Format(write, {"quant_method": "fp8", "weight_block_size": [16, 16]}, None)
    apart, _ = write_quantized(write_tiny("qwen3_moe", tmp_path / "source"), tmp_path, format)
    assert np.array_equal(scores(altered(apart, tmp_path / "stacked", stack)), scores(apart))


def test_gptq_settings_may_differ_by_layer(tiny, tmp_path):
    own = {"bits": 8, "group_size": 64, "desc_act": True}, {"sym": False}

    def write(layer, weight):
        return gptq(layer, weight, **own[0] if "down" in layer else own[1] if "v_" in layer else {})

    dynamic = {".*down_proj": own[0], "+:.*v_proj": own[1], "-:.*lm_head": {}}
    format = Format(write, FORMATS["gptq"].config | {"dynamic": dynamic}, None)
    folders = write_quantized(tiny, tmp_path, format)
    checkpoint, wide = open_checkpoint(str(folders[0])), load_file(folders[1] / "model.safetensors")
    layouts = {"mlp.down": "q8_0", "mlp.up": "int4", "self_attn.v": "q4_1"}
    for layer, layout in layouts.items():
        weights = wide[name := f"model.layers.0.{layer}_proj.weight"].numpy()
        tensor = checkpoint.tensor(name, weights.shape)
        assert tensor.layout == layout and np.array_equal(tensor.floats(0, 999), weights)
    assert_close(folders)


def test_the_older_name_of_the_config(quantized, tmp_path):
    folder, config = quantized("w4a16")[0], FORMATS["w4a16"].config
    older = config | {"sparsity_config": {"format": "dense"}, "transform_config": {}}
    altered(folder, tmp_path, len, quantization_config=None, compression_config=older)
    assert np.array_equal(scores(tmp_path), scores(folder))


def test_indices_that_were_never_set_are_ignored(quantized, tmp_path):
    folder, unset = quantized("w4a16")[0], torch.full([160], -1, dtype=torch.int32)
    altered(folder, tmp_path, lambda it: it.update({f"{DOWN}.weight_g_idx": unset}))
    assert np.array_equal(scores(tmp_path), scores(folder))


def test_only_a_bias_that_is_not_zero_is_called_unused(quantized, tmp_path, caplog):
    biases = {f"{DOWN}.bias": torch.zeros(64), "model.layers.1.mlp.up_proj.bias": torch.ones(160)}
    with caplog.at_level(logging.WARNING):
        plain_llm(altered(quantized("gptq")[0], tmp_path, lambda it: it.update(biases)))
    assert "layers.1.mlp.up_proj.bias is not used" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("name", ["awq", "gptq desc_act"])
def test_an_adapter_on_some_layers(quantized, tmp_path, name):
    stored, wide = quantized(name)
    adapter, merged = tmp_path / "adapter", shutil.copytree(wide, tmp_path / "merged")
    adapted = adapt(load_target(wide), adapter, target_modules=["k_proj", "up_proj"])
    adapted.merge_and_unload().save_pretrained(merged)
    assert_close((stored, merged), lora=adapter)


def test_mapped_weights_keep_their_orders(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_MIN_BYTES", 0)
    source = write_tiny("qwen3_moe", tmp_path / "source")
    folder, _ = write_quantized(source, tmp_path, "gptq zero points")
    options = {"weight_cache": True, "weight_cache_dir": tmp_path / "cache"}
    assert np.array_equal(scores.__wrapped__(folder, **options), scores(folder))
    monkeypatch.delattr(Weights, "load")
    assert np.array_equal(scores.__wrapped__(folder, **options), scores(folder))


def assert_drafts(folder, wide_config, **config):
    """Verification hides a drafter's faults, so it must also guess as its twin in floats does."""
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, logprobs=1)
    fixed = {"adaptive": False, "num_speculative_tokens": 1, "quantization": "none"}
    llms = [LLM(folder, speculative_config=it | fixed, threads=1) for it in (config, wide_config)]
    own, twin = (it.generate(prompt(20), params) for it in llms)
    assert essence(own) == essence(plain_llm(folder).generate(prompt(20), params))
    kept, expected = (it[0].metrics.by_drafter[config["method"]].accepted for it in (own, twin))
    assert kept >= 0.7 * expected
    return kept


@pytest.mark.parametrize("name", ["awq", "nvidia"])
def test_a_quantized_draft_model(quantized, name):
    own, twin = ({"method": "draft_model", "model": it} for it in quantized(name))
    assert assert_drafts(twin["model"], twin, **own) > 20


@pytest.mark.parametrize("name", ["w4a16", "fp8 by block"])
def test_a_quantized_eagle3_head(tmp_path, name):
    target = write_tiny("llama", tmp_path / "target", num_hidden_layers=EAGLE_TARGET_LAYERS)
    head = Eagle3Reference(load_target(target), 300).write(tmp_path / "head")
    folders = write_quantized(head, tmp_path, name, skips="embed")
    own, twin = ({"method": "eagle3", "model": it} for it in folders)
    assert_drafts(target, twin, **own)


@pytest.mark.parametrize("skips", [r"embed|\.gate$", r"embed|\.gate$|layers\.2"])
def test_an_mtp_head_may_be_quantized_or_not(tmp_path, skips):
    source = write_with_mtp("deepseek_v3", tmp_path / "source")
    folder, wide = write_quantized(source, tmp_path, "fp8 by block", skips)
    assert_drafts(folder, {"method": "mtp", "model": wide}, method="mtp")
    plain_llm(folder)


def packed_with(**weights):
    return compressed_config("pack-quantized", **weights)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": ["awq"]}, "quantization_config"),
        ("awq", "quantization_config"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq checkpoints with version 'GEMV'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "bits": 8}, "bits 8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "gptq", "format": "gptq_p"}, "gptq_p"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "int16"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "group_size": "128"}, "group_size '128'"),
        ({"quant_method": "gptq", "sym": 1}, "sym 1"),
        ({"quant_method": "gptq", "dynamic": {".*": {"bits": 5}}}, "bits 5"),
        ({"quant_method": "gptq", "dynamic": [1]}, "[1] in place of an object"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size [0, 128]"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_algo": "NVFP4"}, "modelopt checkpoints with quant_algo 'NVFP4'"),
        (compressed_config("nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (compressed_config("marlin-24"), "marlin-24"),
        (compressed_config("dense"), "format 'dense'"),
        (compressed_config("mixed-precision", type="float", num_bits=4), "num_bits 4"),
        (packed_with(num_bits=6), "num_bits 6"),
        (packed_with(strategy="tensor_group"), "tensor_group"),
        (packed_with() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (packed_with() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name_from_the_config(tiny, tmp_path, config, cause):
    settings = json.loads((tiny / "config.json").read_text()) | {"quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError) as caught:
        LLM(tmp_path)
    assert cause in str(caught.value) and "use a GGUF" in str(caught.value)


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "MXFP8",
        ),
    ],
)
def test_nvidias_other_formats_are_refused_by_name(tiny, tmp_path, quantization, cause):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    with pytest.raises(ModelError, match=f"quant_algo '{cause}'"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "cause"),
    [
        ("awq", "qzeros", None, f"no tensor {DOWN}.qzeros"),
        ("awq", "qweight", lambda it: it.T, "qweight has shape (8, 160)"),
        ("awq", "qweight", lambda it: it.short(), "qweight is I16, and not I32"),
        ("awq", "scales", lambda it: it * torch.inf, "a NaN or an infinity"),
        ("gptq", "scales", lambda it: it[1:], "scales has shape (4, 64)"),
        ("gptq", "qweight", lambda it: it[1:], "qweight has shape"),
        ("gptq desc_act", "g_idx", lambda it: it + 1, "names a group that has no scale"),
        ("w4a16 zero points", "weight_zero_point", None, "no tensor"),
        ("w4a16 zero points", "weight_zero_point", lambda it: it[1:], "has shape"),
        ("w4a16", "weight_scale", lambda it: it.T, "weight_scale has shape (5, 64)"),
        ("fp8 by block", "weight_scale_inv", None, f"no tensor {DOWN}.weight_scale"),
        ("fp8 by block", "weight_scale_inv", lambda it: it.T, "has shape (2, 1)"),
        ("fp8 by block", "weight", lambda it: torch.full_like(it, torch.nan), "a NaN"),
        ("fp8 by block", "weight", lambda it: it.view(torch.int8), "is I8"),
    ],
)
def test_a_damaged_tensor_is_named(quantized, tmp_path, name, suffix, change, cause):
    def damage(tensors):
        old = tensors.pop(f"{DOWN}.{suffix}")
        tensors |= {f"{DOWN}.{suffix}": change(old).contiguous()} if change else {}

    with pytest.raises(ModelError) as caught:
        LLM(altered(quantized(name)[0], tmp_path, damage))
    assert cause in str(caught.value) and DOWN in str(caught.value)


def test_cuda_runs_a_model_with_zero_points(monkeypatch, tmp_path):
    hasten(monkeypatch)
    source = write_tiny("llama", tmp_path / "source", num_hidden_layers=1)
    assert distance(write_quantized(source, tmp_path, "awq"), device="cuda") < 3e-3


@pytest.mark.parametrize("device", ["torch:cpu", "cuda"])
@pytest.mark.parametrize("format", ["int4", "q4_1", "q8_0"])
def test_a_device_holds_levels(monkeypatch, device, format):
    hasten(monkeypatch)
    backend, layout, rng = open_backend(device, 1), LAYOUTS[format], np.random.default_rng(0)
    codes = rng.integers(0, len(layout.grid), (40, 96), np.uint8)
    factors = rng.integers(-64, 64, (40, 3, 1 + layout.offsets)).astype(np.float32) / 1024
    levels, matrix = Levels(codes, factors), backend.matrix(format, 40, 96)
    assert format in backend.layouts and 8 * matrix.bytes == layout.bits * codes.size
    assert all(matrix.fill_levels(0, at, levels.rows(slice(at, at + 32))) for at in (0, 32))
    held = backend.record(lambda ops: ops.embed(matrix))(chunk(backend, range(40))).numpy()
    assert np.array_equal(held, levels.floats(layout))
    x = noise(3, 96)
    found = rowwise(backend, lambda ops, x: ops.linear(x, matrix), 96)(x)
    assert np.linalg.norm(found - x @ held.T) < 0.02 * np.linalg.norm(found)
    assert not matrix.fill_levels(0, 0, Levels(codes, factors + 1e6))
