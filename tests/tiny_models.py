"""Tiny random checkpoints, written by transformers so that they have the real file layout."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
EOS_ID = 2
TOKENIZER_SIZE = 320
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = (
    "The sky is blue because the air scatters short waves of light more than long ones. "
    "In the evening the light crosses more air, and the reds and oranges are what is left. "
    "A system, a user and an assistant take turns: one asks, and another answers the question."
)

_BUFFERS = ("correction_bias", "expert_bias", "layer_scalar")
_COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 160,
    "vocab_size": TOKENIZER_SIZE,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": EOS_ID,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_GATED_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 64}
_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_SCALED_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "num_mtp_layers": 0,
}
# Each has what sets its published models apart. ERNIE's and GLM's first layer is dense.
_OWN: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 21},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "ernie4_5": {"head_dim": 32},
    "ernie4_5_moe": {
        "num_hidden_layers": 3,
        "moe_num_experts": 8,
        "moe_k": 3,
        "moe_intermediate_size": 32,
        "moe_num_shared_experts": 2,
    },
    "glm4_moe": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
        "num_mtp_layers": 0,
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 21,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET
    | _GATED_EXPERTS
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "qwen3_next": _DELTA_NET | _GATED_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "lfm2": _CONV | {"block_multiple_of": 32},
    "lfm2_moe": _CONV | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "phi3": {"pad_token_id": 0, "sliding_window": 45, "partial_rotary_factor": 0.75},
    "ministral3": {"head_dim": 32, "rope_parameters": _SCALED_YARN | {"llama_4_scaling_beta": 0.3}},
    "deepseek_v3": _LATENT
    | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "rope_parameters": _SCALED_YARN},
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None},
    "gpt_oss": {
        "head_dim": 32,
        "intermediate_size": 32,
        "sliding_window": 21,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "sliding_window": 21,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": TOKENIZER_SIZE,
        "final_logit_softcapping": 6.0,
    },
}
HYBRIDS = [name for name in _OWN if name.startswith(("qwen3_5", "qwen3_next", "lfm2"))]
FAMILIES = list(_OWN)


@functools.cache
def _trained_tokenizer() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer.to_str()


def write_tiny_tokenizer(folder: Path) -> Path:
    """A byte-level BPE tokenizer with a ChatML template."""
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    ).save_pretrained(folder)
    return folder


def write_tagged_tokenizer(folder: Path, tags: list[str], kind: str) -> Path:
    """The tiny tokenizer, with `tags` added as "special" or "ordinary" tokens."""
    file = str(write_tiny_tokenizer(folder) / "tokenizer.json")
    backend = Tokenizer.from_file(file)
    (backend.add_special_tokens if kind == "special" else backend.add_tokens)(tags)
    backend.save(file)
    return folder


def write_tiny(
    family: str,
    folder: Path | str,
    *,
    dtype: str = "float32",
    seed: int = 0,
    **config_overrides: Any,
) -> Path:
    """`family` is a model_type. Each expert is saved as tensors of its own, as published."""
    settings = copy.deepcopy(_COMMON | _OWN.get(family, {}) | config_overrides)
    config = AutoConfig.for_model(family, **settings)
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    buffers = [each for each in model.named_buffers() if each[0].endswith(_BUFFERS)]
    for name, tensor in [*model.named_parameters(), *buffers]:
        tensor.data = random_weight(name, tensor.shape, generator)
        adds_one = (
            family.startswith(("gemma3", "qwen3_5", "qwen3_next")) and "_attn.norm" not in name
        )
        if family == "gemma4_text" and name.endswith("q_norm.weight"):
            tensor.data *= 0.3  # since it does not scale its scores
        tensor.data -= int(adds_one and name.endswith("norm.weight"))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return write_tiny_tokenizer(Path(folder))


def write_tiny_llama(folder: Path | str, **options: Any) -> Path:
    return write_tiny("llama", folder, **options)


def random_weight(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """The usual initial values give flat logits and flat attention, which hide most faults."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight", "scale", "layer_scalar")):
        return 1 + 0.2 * noise
    if name.endswith(("correction_bias", "expert_bias")):
        return 0.1 * noise  # changes many choices of experts, and leaves none unused
    if name.endswith("sinks"):
        return 3 + noise
    if name.endswith("A_log"):
        return noise - 4.5  # so slow a decay that a token still matters a hundred later
    if name.endswith("conv1d.weight"):
        return 0.4 * noise + torch.eye(shape[-1])[-1]  # mostly the newest input, as when trained
    if name.endswith("bias"):
        return 0.3 * noise
    # Logits and attention scores both get a standard deviation of about 2.
    gains = {"lm_head": 2.0, "embed_tokens": 2.0, "q_proj": 1.4, "k_proj": 1.4, "out_proj": 0.7}
    return noise * gains.get(name.split(".")[-2], 1.0) / shape[-1] ** 0.5
