"""The config.json that a GGUF's keys and tensors imply."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forerun.errors import ModelError
from forerun.models.gguf import drafters, families, hybrids, names
from forerun.models.gguf.layout import Layout, Placed
from forerun.models.gguf.metadata import SIGMOID, SOFTMAX, Metadata
from forerun.models.gguf.names import Names
from forerun.models.gguf.rope import rope_parameters

Config = dict[str, Any]

# Keys that change what a model computes, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (),
    "attention.scale": (0,),
    "decision.block_count": (0,),
    "decision.type": (),
    "pooling_type": (0,),
}


class Architecture(NamedTuple):
    own_config: Callable[[Metadata, Layout], Config]
    names: Names
    interleaves_heads: bool = False
    has_rope_sections: bool = False
    keeps_mxfp4: bool = False
    is_head: bool = False  # all of whose layers count as nextn_predict_layers
    own_keys: tuple[str, ...] = ()  # of `_NEUTRAL`, which `own_config` reads


def translate(layout: Layout) -> tuple[Architecture, Config]:
    layout.metadata.only("general.type", "model")
    layout.metadata.only("prism.hadamard.version")  # its weights expect rotated inputs
    name = layout.metadata.text("general.architecture")
    layout.metadata.only("general.architecture", *_ARCHITECTURES)
    architecture, keys = _ARCHITECTURES[name], layout.metadata.under(name)
    for key, neutral in _NEUTRAL.items():
        if key not in architecture.own_keys:
            keys.only(key, *neutral)
    if not architecture.has_rope_sections:
        keys.only("rope.dimension_sections")
    config = _common(keys, layout, architecture) | architecture.own_config(keys, layout)
    # Some architectures give these for each layer, or have no use for them.
    if "head_dim" not in config:
        config["head_dim"] = keys.head_dim()
        keys.only("attention.value_length", config["head_dim"])
    if "rope_parameters" not in config:
        config["rope_parameters"] = rope_parameters(keys, layout, config["head_dim"])
    if "num_key_value_heads" not in config:
        heads = config["num_attention_heads"]
        config["num_key_value_heads"] = keys.integer("attention.head_count_kv", heads)
    if "intermediate_size" not in config:
        config["intermediate_size"] = keys.integer("feed_forward_length")
    layers = keys.integer("block_count")
    for tensor in layout.tensors:  # to ignore one would be to run another model
        if not architecture.names.is_known(tensor, layers):
            raise ModelError(
                f"{layout.name}: tensor {tensor} has no place in a {name} of {layers} layers"
            )
    return architecture, config


def _common(keys: Metadata, layout: Layout, architecture: Architecture) -> Config:
    hidden, heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
    head_layers = 0 if architecture.is_head else keys.integer("nextn_predict_layers", 0, least=0)
    if architecture.names.is_bare and "token_embd.weight" not in layout.tensors:
        vocab_size = len(layout.metadata.texts("tokenizer.ggml.tokens"))
    else:
        vocab_size = layout.tensor("token_embd.weight").shape[0]
    return {
        "vocab_size": vocab_size,
        "tie_word_embeddings": "output.weight" not in layout.tensors,
        "hidden_size": hidden,
        "num_hidden_layers": keys.integer("block_count", least=head_layers + 1) - head_layers,
        "num_nextn_predict_layers": head_layers,
        "num_attention_heads": heads,
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": bool(_first(layout, names.ATTENTION_BIASES)),
    }


def _first(layout: Layout, layer_names: Mapping[str, str]) -> Placed | None:
    """One of these tensors, from any layer."""
    ends = tuple(f".{name}" for name in layer_names.values())
    return next((tensor for name, tensor in layout.tensors.items() if name.endswith(ends)), None)


def _llama(keys: Metadata, layout: Layout) -> Config:
    keys.only("expert_count", 0)
    if window := keys.integer("attention.sliding_window", 0, least=0):
        has_biases = _first(layout, names.ATTENTION_BIASES | names.MLP_BIASES)
        if has_biases:
            raise keys.refusal("attention.sliding_window", "is not supported with biases")
        return {"architectures": ["MistralForCausalLM"], "sliding_window": window}
    mlp_bias = bool(_first(layout, names.MLP_BIASES))
    return {"architectures": ["LlamaForCausalLM"], "mlp_bias": mlp_bias}


def _qwen2(keys: Metadata, layout: Layout) -> Config:
    return {"architectures": ["Qwen2ForCausalLM"]}


def _qwen3(keys: Metadata, layout: Layout) -> Config:
    return {"architectures": ["Qwen3ForCausalLM"]}


def _qwen3_moe(keys: Metadata, layout: Layout) -> Config:
    keys.only("expert_gating_func", 0, SOFTMAX)
    keys.only("expert_weights_scale", 0, 1)
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
    }


def _ernie(keys: Metadata, layout: Layout) -> Config:
    use_bias = bool(_first(layout, names.ATTENTION_BIASES | names.MLP_BIASES))
    return {"architectures": ["Ernie4_5ForCausalLM"], "use_bias": use_bias}


def _ernie_moe(keys: Metadata, layout: Layout) -> Config:
    keys.only("expert_gating_func", 0, SOFTMAX)
    keys.only("expert_weights_scale", 0, 1)
    width = keys.integer("expert_feed_forward_length")
    # Not every file has a key for the shared experts' count.
    shared = _first(layout, names.SHARED_EXPERTS)
    shared_width = math.prod(shared.shape) // keys.integer("embedding_length") if shared else 0
    return {
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "moe_num_experts": keys.integer("expert_count"),
        "moe_k": keys.integer("expert_used_count"),
        "moe_use_aux_free": bool(_first(layout, names.ERNIE)),
        "moe_intermediate_size": width,
        "moe_num_shared_experts": math.ceil(shared_width / width),
        "moe_layer_start_index": keys.integer("leading_dense_block_count", 0, least=0),
        "moe_layer_interval": keys.integer("interleave_moe_layer_step"),
    }


def _glm_moe(keys: Metadata, layout: Layout) -> Config:
    keys.only("expert_gating_func", 0, SIGMOID)
    return families.sigmoid_experts(keys) | {
        "architectures": ["Glm4MoeForCausalLM"],
        "use_qk_norm": bool(_first(layout, names.HEAD_NORMS)),
    }


def _gemma3(keys: Metadata, layout: Layout) -> Config:
    keys.only("final_logit_softcapping", 0)
    keys.only("attention.sliding_window_pattern", 6)
    hidden, heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
    head_dim = keys.head_dim()
    window = keys.integer("attention.sliding_window", 0, least=0)
    return {
        "architectures": ["Gemma3ForCausalLM"],
        "gguf_norms": True,  # the converter has added the 1
        "sliding_window": window,
        "sliding_window_pattern": 6 if window else 1,
        # No key holds it, and llama.cpp too knows the 27B model by its depth.
        "query_pre_attn_scalar": hidden // heads if keys.integer("block_count") == 62 else head_dim,
        "rope_parameters": {"full_attention": rope_parameters(keys, layout, head_dim)},
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000.0),
    }


_BIASED = names.DENSE | names.ATTENTION_BIASES | names.MLP_BIASES
_QWEN3 = names.DENSE | names.ATTENTION_BIASES | names.HEAD_NORMS
_WITH_SHARED = names.DENSE | names.EXPERTS | names.SHARED_EXPERTS
_GLM = _WITH_SHARED | names.QKV_BIASES | names.HEAD_NORMS | names.GLM
_QWEN35 = names.QWEN_HYBRID | names.QWEN35
_QWEN3_NEXT = names.QWEN_HYBRID | names.QWEN3_NEXT | names.GATED_EXPERTS
_QKV, _GATE_UP = "attn_qkv.weight", "ffn_gate_up_exps.weight"
_MERGED = (_QKV, "attn_qkv_gate.weight", "ssm_beta_alpha.weight")
_LFM2_NORM = "token_embd_norm.weight"  # despite its name, it follows the last layer
_ARCHITECTURES = {
    "llama": Architecture(_llama, Names(_BIASED), interleaves_heads=True),
    "qwen2": Architecture(_qwen2, Names(names.DENSE | names.QKV_BIASES)),
    "qwen3": Architecture(_qwen3, Names(_QWEN3)),
    "qwen3moe": Architecture(_qwen3_moe, Names(_QWEN3 | names.EXPERTS)),
    "gemma3": Architecture(_gemma3, Names(names.DENSE | names.HEAD_NORMS | names.GEMMA)),
    "ernie4_5": Architecture(_ernie, Names(_BIASED)),
    "ernie4_5-moe": Architecture(_ernie_moe, Names(_WITH_SHARED | names.ERNIE)),
    "glm4moe": Architecture(_glm_moe, Names(_GLM)),
    "qwen35": Architecture(hybrids.qwen35, Names(_QWEN35, _MERGED), has_rope_sections=True),
    "qwen35moe": Architecture(
        hybrids.qwen35_moe,
        Names(_QWEN35 | names.GATED_EXPERTS, (*_MERGED, _GATE_UP)),
        has_rope_sections=True,
    ),
    "qwen3next": Architecture(hybrids.qwen3_next, Names(_QWEN3_NEXT, (_QKV, _GATE_UP))),
    "lfm2": Architecture(hybrids.lfm2, Names(names.LFM2, (_QKV,), _LFM2_NORM)),
    "lfm2moe": Architecture(
        hybrids.lfm2_moe, Names(names.LFM2 | names.LFM2_EXPERTS, (_QKV,), _LFM2_NORM)
    ),
    "phi3": Architecture(families.phi3, Names(names.PHI, outside=names.LONGROPE_FACTORS)),
    "gpt-oss": Architecture(
        families.gpt_oss, Names(names.GPT_OSS, (_QKV, "attn_qkv.bias")), keeps_mxfp4=True
    ),
    "mistral3": Architecture(
        families.mistral3, Names(names.DENSE, (_QKV,)), interleaves_heads=True
    ),
    "deepseek2": Architecture(families.deepseek2, Names(names.DEEPSEEK, (_GATE_UP,))),
    "gemma4": Architecture(
        families.gemma4, Names(names.GEMMA4, (_QKV, _GATE_UP), outside=names.PER_LAYER_INPUTS)
    ),
    "gemma4-assistant": Architecture(
        families.gemma4_assistant, Names(names.GEMMA4, outside=names.ASSISTANT), is_head=True
    ),
    "eagle3": Architecture(
        drafters.eagle3,
        Names(names.EAGLE3_LAYER, outside=names.EAGLE3, is_bare=True),
        interleaves_heads=True,
    ),
    "dflash": Architecture(
        drafters.dflash,
        Names(names.DFLASH_LAYER, outside=names.DFLASH, is_bare=True),
        has_rope_sections=True,
        own_keys=("attention.causal",),
    ),
}
