"""Random LoRA adapters, written by peft."""

import json
import warnings

import peft
import torch

from tiny_heads import load_target


def adapt(model, folder, seed=0, size=0.1, **options):
    """Saves an adapter with every trained tensor moved, and gives peft's model."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | options)
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, config)
        for name, tensor in adapted.named_parameters():
            if tensor.requires_grad:
                noise = size * torch.randn(tensor.shape, generator=generator)
                tensor.data.copy_(noise if "embedding_" in name else tensor.data + noise)
        adapted.save_pretrained(folder)
    return adapted.eval()


def write_adapter(base, folder, **options):
    adapt(load_target(base), folder, **{"target_modules": "all-linear"} | options)
    return folder


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder
