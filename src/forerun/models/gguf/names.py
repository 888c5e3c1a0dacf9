"""GGUF's name for each tensor of a Hugging Face checkpoint."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

_TABLES = {"model.embed_tokens.weight": "token_embd.weight", "lm_head.weight": "output.weight"}
ROPE_DIVISORS = "rope_freqs.weight"
LONGROPE_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_STACKED = re.compile(r"((?:mlp\.)?experts\.|self_attn\.[kv]_b_proj\.)(\d+)\.(.+)")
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
_POST_NORM = _named("weight", {"post_attention_layernorm": "post_attention_norm"})
_MTP = _named(
    "weight",
    {
        "eh_proj": "nextn.eh_proj",
        "enorm": "nextn.enorm",
        "hnorm": "nextn.hnorm",
        "embed_tokens": "nextn.embed_tokens",
        "shared_head.norm": "nextn.shared_head_norm",
        "shared_head.head": "nextn.shared_head_head",
    },
)
_ROUTER_BIAS = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
GLM = _POST_NORM | _MTP | _ROUTER_BIAS
QWEN_HYBRID = (
    DENSE
    | HEAD_NORMS
    | {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}
    | _POST_NORM
    | _MTP
    | _named(
        "weight",
        {
            "linear_attn.in_proj_qkv": "attn_qkv",
            "linear_attn.in_proj_z": "attn_gate",
            "linear_attn.conv1d": "ssm_conv1d",
            "linear_attn.norm": "ssm_norm",
            "linear_attn.out_proj": "ssm_out",
        },
    )
)
QWEN35 = _named(
    "weight", {"linear_attn.in_proj_b": "ssm_beta", "linear_attn.in_proj_a": "ssm_alpha"}
)
# Both keep the order of their source, by key head. Only early files have ssm_in.
QWEN3_NEXT = _named(
    "weight", {"linear_attn.in_proj_ba": "ssm_ba", "linear_attn.in_proj_qkvz": "ssm_in"}
)
GATED_EXPERTS = EXPERTS | _named(
    "weight",
    {"mlp.shared_expert_gate": "ffn_gate_inp_shexp"} | _mlp("mlp.shared_expert", "_shexp"),
)
LFM2 = (
    DENSE
    | HEAD_NORMS
    | _named(
        "weight", {f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")}
    )
)
LFM2_EXPERTS = EXPERTS | {"mlp.expert_bias": "exp_probs_b.bias"}
_FRAME = _named("weight", _NORMS | {"self_attn.o_proj": "attn_output", "mlp.down_proj": "ffn_down"})
PHI = _FRAME | _named("weight", {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"})
_BIASED = _ATTENTION | {"mlp.router": "ffn_gate_inp"} | _mlp("mlp.experts", "_exps")
GPT_OSS = (
    _named("weight", _NORMS | _BIASED)
    | _named("bias", _BIASED)
    | _POST_NORM
    | {"self_attn.sinks": "attn_sinks.weight"}
)
_LATENT = {
    "q_proj": "attn_q",
    "q_a_proj": "attn_q_a",
    "q_a_layernorm": "attn_q_a_norm",
    "q_b_proj": "attn_q_b",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "kv_a_layernorm": "attn_kv_a_norm",
    "k_b_proj": "attn_k_b",
    "v_b_proj": "attn_v_b",
    "kv_b_proj": "attn_kv_b",  # both of them, in early files
}
DEEPSEEK = (
    _FRAME
    | _named("weight", _mlp("mlp") | {f"self_attn.{ours}": it for ours, it in _LATENT.items()})
    | EXPERTS
    | SHARED_EXPERTS
    | _MTP
    | _ROUTER_BIAS
)
GEMMA4 = (
    DENSE
    | HEAD_NORMS
    | GEMMA
    | _named("weight", _mlp("experts", "_exps"))
    | _named(
        "weight",
        {
            "router.proj": "ffn_gate_inp",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
        },
    )
    | {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
)
PER_LAYER_INPUTS = _named(
    "weight",
    {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    },
)
ASSISTANT = _named(
    "weight",
    {
        "pre_projection": "nextn.pre_projection",
        "post_projection": "nextn.post_projection",
        "masked_embedding.centroids": "masked_embd_centroids",
    },
) | {"masked_embedding.token_ordering": "masked_embd_ordering"}

_DRAFTER = {"fc.weight": "fc.weight", "d2t": "d2t"}
EAGLE3_LAYER = DENSE | ATTENTION_BIASES | MLP_BIASES | {"hidden_norm.weight": "attn_norm_2.weight"}
EAGLE3 = _DRAFTER | {"input_norm.weight": "enc.output_norm.weight"}
_CONVOLUTIONS = {"attention_conv": "attn_conv", "mlp_conv": "ffn_conv"}
DFLASH_LAYER = (
    DENSE
    | ATTENTION_BIASES
    | HEAD_NORMS
    | {f"{ours}.base_kernel": f"{it}_base" for ours, it in _CONVOLUTIONS.items()}
    | {
        f"{ours}.kernel_projection.weight": f"{it}_proj.weight"
        for ours, it in _CONVOLUTIONS.items()
    }
)
DFLASH = (
    _DRAFTER
    | {"confidence_head.proj.bias": "conf_proj.bias"}
    | _named(
        "weight",
        {
            "hidden_norm": "enc.output_norm",
            "markov_head.markov_w1": "markov_w1",
            "markov_head.markov_w2": "markov_w2",
            "confidence_head.proj": "conf_proj",
            "candidate_selector.predecessor_codebook": "selector_predecessor",
            "candidate_selector.successor_codebook": "selector_successor",
            "candidate_selector.hidden_projection": "selector_hidden",
        },
    )
)

# A GGUF stores Qwen's head as a further layer, under GLM's names.
_QWEN_MTP = {
    "mtp.fc.": "eh_proj.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.norm.": "shared_head.norm.",
    "mtp.layers.0.": "",
}


class Stored(NamedTuple):
    name: str
    place: int | None = None  # in a tensor that holds all of a layer's experts or heads
    count_key: str = "expert_count"  # gives how many those are


class Names(NamedTuple):
    """Those of one architecture."""

    in_layers: Mapping[str, str]
    fused: Collection[str] = ()  # the fusions of them that a layer may hold instead
    final_norm: str = "output_norm.weight"
    outside: Mapping[str, str] = {}  # its own tensors that belong to no layer
    is_bare: bool = False  # its checkpoint's names have no "model." before them

    def stored_as(self, name: str, depth: int) -> Stored | None:
        """`depth` leaves out the layers of an MTP head."""
        if self.is_bare and name not in _TABLES and name not in self.outside:
            name = f"model.{name}"
        if name == "model.norm.weight":
            return Stored(self.final_norm)
        if table := _TABLES.get(name) or self.outside.get(name):
            return Stored(table)
        for ours, theirs in _QWEN_MTP.items():
            if name.startswith(ours):
                name = f"model.layers.{depth}.{theirs}{name.removeprefix(ours)}"
        if not (layer := _LAYER.fullmatch(name)):
            return None
        one = _STACKED.fullmatch(layer[2])
        within = self.in_layers.get(one[1] + one[3] if one else layer[2])
        if within is None:
            return None
        count_key = "attention.head_count" if within.startswith("attn_") else "expert_count"
        return Stored(f"blk.{layer[1]}.{within}", int(one[2]) if one else None, count_key)

    def is_known(self, stored: str, layers: int) -> bool:
        if layer := _STORED_LAYER.fullmatch(stored):
            is_named = layer[2] in self.in_layers.values() or layer[2] in self.fused
            return int(layer[1]) < layers and is_named
        return stored in (ROPE_DIVISORS, self.final_norm, *_TABLES.values(), *self.outside.values())
