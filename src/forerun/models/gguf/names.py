"""GGUF's name for each tensor of a Hugging Face checkpoint."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_OUTSIDE_LAYERS = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
ROPE_DIVISORS = "rope_freqs.weight"

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(mlp\.experts\.)(\d+)\.(.+)")
_STORED_LAYER = re.compile(r"blk\.(\d+)\.(.+)")

_ATTENTION = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
}


def _named(suffix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{ours}.{suffix}": f"{theirs}.{suffix}" for ours, theirs in names.items()}


def _mlp(ours: str, theirs: str = "") -> dict[str, str]:
    return {f"{ours}.{part}_proj": f"ffn_{part}{theirs}" for part in ("gate", "up", "down")}


# Tables of the names within a layer, from which each architecture takes what it has.
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
DENSE = _named("weight", _NORMS | _ATTENTION | _mlp("mlp"))
ATTENTION_BIASES = _named("bias", _ATTENTION)
QKV_BIASES = {ours: theirs for ours, theirs in ATTENTION_BIASES.items() if "o_proj" not in ours}
MLP_BIASES = _named("bias", _mlp("mlp"))
HEAD_NORMS = _named("weight", {f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"})
EXPERTS = _named("weight", {"mlp.gate": "ffn_gate_inp"} | _mlp("mlp.experts", "_exps"))
SHARED_EXPERTS = _named("weight", _mlp("mlp.shared_experts", "_shexp"))
GEMMA = _named(
    "weight",
    {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
)
ERNIE = {"mlp.moe_statics.e_score_correction_bias": "exp_probs_b.bias"}
GLM = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"} | _named(
    "weight",
    {
        "post_attention_layernorm": "post_attention_norm",
        "eh_proj": "nextn.eh_proj",
        "enorm": "nextn.enorm",
        "hnorm": "nextn.hnorm",
        "embed_tokens": "nextn.embed_tokens",
        "shared_head.norm": "nextn.shared_head_norm",
        "shared_head.head": "nextn.shared_head_head",
    },
)


class Stored(NamedTuple):
    name: str
    expert: int | None = None  # its place in a tensor that holds all of a layer's experts


def stored_as(name: str, layer_names: Mapping[str, str]) -> Stored | None:
    if name in _OUTSIDE_LAYERS:
        return Stored(_OUTSIDE_LAYERS[name])
    if not (layer := _LAYER.fullmatch(name)):
        return None
    expert = _EXPERT.fullmatch(layer[2])
    within = layer_names.get(expert[1] + expert[3] if expert else layer[2])
    if within is None:
        return None
    return Stored(f"blk.{layer[1]}.{within}", int(expert[2]) if expert else None)


def is_known(stored: str, layer_names: Mapping[str, str], layers: int) -> bool:
    if layer := _STORED_LAYER.fullmatch(stored):
        return int(layer[1]) < layers and layer[2] in layer_names.values()
    return stored == ROPE_DIVISORS or stored in _OUTSIDE_LAYERS.values()
