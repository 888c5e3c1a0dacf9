"""Rounds a checkpoint to compressed-tensors' W8A8 or W4A16, which vLLM runs on a CPU."""

import argparse

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer

PRESETS = {"int8": "W8A8", "int4": "W4A16"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("quantization", choices=PRESETS)
    parser.add_argument("folder")
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    scheme = preset_name_to_scheme(PRESETS[args.quantization], ["Linear"])
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
            scales, _ = calculate_qparams(*groups.aminmax(dim=2), scheme.weights)
            layer.weight_scale.data = scales
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(args.folder)
    compressor.update_config(args.folder)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
