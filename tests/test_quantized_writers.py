"""Checkpoints that compressed-tensors and transformers wrote, against their own readers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AwqConfig, FineGrainedFP8Config, GPTQConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from forerun.models.loader import open_checkpoint
from harness import plain_llm
from tiny_models import write_tiny
from tiny_quantized import FORMATS, write_quantized


def compress(source, folder, preset, **changes):
    """As llm-compressor does with no calibration. Gives the weights that the library reads back."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"} if preset == "FP8" else None
    config = QuantizationConfig(
        config_groups={"g": scheme}, ignore=["lm_head"], kv_cache_scheme=cache
    )
    apply_quantization_config(model, config)
    layers = {name: it for name, it in model.named_modules() if hasattr(it, "weight_scale")}
    for layer in layers.values():
        (rows, inputs), shape = layer.weight.shape, layer.weight_scale.shape
        grid = shape if len(shape) == 2 else (1, 1)
        height, width = args.block_structure or (rows // grid[0], inputs // grid[1])
        padded = torch.nn.functional.pad(layer.weight.data, (0, -inputs % width, 0, -rows % height))
        blocks = padded.view(grid[0], height, grid[1], width)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        layer.weight_scale.data = scale.view(shape)
        layer.weight_zero_point.data = zero.view(shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for file in source.glob("*token*"):
        (folder / file.name).write_bytes(file.read_bytes())
    compressor.decompress_model(model)
    return {f"{name}.weight": it.weight.data.numpy() for name, it in layers.items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1}
    return write_tiny("llama", tmp_path_factory.mktemp("source"), **sizes)


@pytest.mark.parametrize(
    "preset",
    ["W4A16", "W4A16_ASYM", "W2A16", "W4A8", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"],
)
def test_compressed_tensors(source, tmp_path, caplog, preset):
    expected = compress(source, tmp_path, preset)
    checkpoint = open_checkpoint(str(tmp_path))
    assert len(expected) == 7
    for name, weights in expected.items():
        tensor = checkpoint.tensor(name, weights.shape)
        assert tensor.dtype != "f32" and np.array_equal(tensor.floats(0, len(weights)), weights)
    plain_llm(tmp_path, kv_cache_tokens=64)
    assert "not used" not in caplog.text


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("awq", AwqConfig(group_size=32)),
        ("gptq desc_act", GPTQConfig(4, group_size=32, desc_act=True)),
        ("gptq_v2", GPTQConfig(4, group_size=32, sym=False, format="gptq_v2")),
    ],
)
def test_the_configs_that_transformers_writes(source, tmp_path, name, config):
    format = FORMATS[name]._replace(config=config.to_dict())
    stored, wide = (
        open_checkpoint(str(it)).tensor("model.layers.0.mlp.up_proj.weight", (384, 128))
        for it in write_quantized(source, tmp_path, format)
    )
    assert np.array_equal(stored.floats(0, 384), wide.floats(0, 384))


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_of_transformers(tmp_path, scale_fmt):
    config = FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    weight = torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    stored = Fp8Quantize(quantizer).convert({"l.weight": [weight * torch.arange(384)]})
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config.to_dict()}))
    codes, scales = stored["l.weight"], stored["l.weight_scale_inv"]
    expected = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    tensor = open_checkpoint(str(tmp_path)).tensor("l.weight", (256, 384))
    assert np.array_equal(tensor.floats(0, 256), expected)
