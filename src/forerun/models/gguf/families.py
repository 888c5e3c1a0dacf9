"""The settings of Phi-3, gpt-oss, Mistral 3, DeepSeek-V3's architecture and Gemma 4."""

import math
from typing import Any

from forerun.models.gguf.layout import Layout
from forerun.models.gguf.metadata import SIGMOID, Metadata
from forerun.models.gguf.names import LONGROPE_FACTORS
from forerun.models.gguf.rope import divisors, rope_parameters

Config = dict[str, Any]

_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_STILL = 1e29  # the converter gives a divisor above this to each pair that does not turn


def phi3(keys: Metadata, layout: Layout) -> Config:
    head_dim = keys.head_dim()
    rope = rope_parameters(keys, layout, head_dim)
    if layout.tensors.keys() & LONGROPE_FACTORS.values():
        keys.only("rope.scaling.factor", 0, 1)
        pairs = keys.integer("rope.dimension_count", head_dim) // 2
        rope |= {key: divisors(layout, name, pairs) for key, name in LONGROPE_FACTORS.items()}
        rope |= {"rope_type": "longrope", "attention_factor": 1.0}  # attn_factor holds all of it
    context = keys.integer("context_length")
    return {
        "architectures": ["Phi3ForCausalLM"],
        "sliding_window": keys.integer("attention.sliding_window", 0, least=0) or None,
        "original_max_position_embeddings": keys.integer(_ORIGINAL_CONTEXT, context),
        "rope_parameters": rope,
    }


def gpt_oss(keys: Metadata, layout: Layout) -> Config:
    keys.only("attention.sliding_window_pattern", 2)
    keys.only("expert_weights_scale", 0, 1)
    # Early files have no key for it, and the published models do not truncate.
    rope = rope_parameters(keys, layout, keys.head_dim(), truncates=False)
    keys.only("rope.freq_base_swa", rope["rope_theta"])
    return {
        "architectures": ["GptOssForCausalLM"],
        "sliding_window": keys.integer("attention.sliding_window"),
        "num_local_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "intermediate_size": keys.integer("expert_feed_forward_length"),
        "rope_parameters": rope,
    }


def mistral3(keys: Metadata, layout: Layout) -> Config:
    keys.only("expert_count", 0)
    rope = rope_parameters(keys, layout, keys.head_dim(), reads_log_multiplier=True)
    rope |= {"mscale": 1.0, "mscale_all_dim": keys.number(_LOG_MULTIPLIER, 0.0)}
    if beta := keys.number("attention.temperature_scale", 0.0):
        period = keys.integer(_ORIGINAL_CONTEXT, keys.integer("context_length"))
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}
    return {
        "architectures": ["Ministral3ForCausalLM" if beta else "MistralForCausalLM"],
        "sliding_window": keys.integer("attention.sliding_window", 0, least=0) or None,
        "rope_parameters": rope,
    }


def sigmoid_experts(keys: Metadata) -> Config:
    return {
        "n_routed_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "n_shared_experts": keys.integer("expert_shared_count", least=0),
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, least=0),
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "n_group": keys.integer("expert_group_count", 0, least=0) or 1,
        "topk_group": keys.integer("expert_group_used_count", 0, least=0) or 1,
    }


def deepseek2(keys: Metadata, layout: Layout) -> Config:
    keys.only("attention.temperature_scale", 0)
    # Neither DeepSeek-V2 nor GLM-4.7-Flash need have the key. Only sigmoid routers have a bias.
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in layout.tensors)
    if (keys.integer("expert_gating_func", 0, least=0) or has_bias * SIGMOID) != SIGMOID:
        raise keys.refusal(
            "expert_gating_func", "is not sigmoid; DeepSeek-V2's softmax routing is not supported"
        )
    # Where kv_b is stored in two parts, the plain keys give the sizes of the cache.
    own = "_mla" if "attention.key_length_mla" in keys else ""
    rotated = keys.integer("rope.dimension_count")
    rope = rope_parameters(keys, layout, rotated, reads_log_multiplier=True)
    mscale = 10 * keys.number(_LOG_MULTIPLIER, 0.0)  # the converter stores a tenth
    # The converter miscounts the dense layers of a config that lists them.
    depth = keys.blocks() - keys.integer("nextn_predict_layers", 0, least=0)
    dense = [f"blk.{at}.ffn_down.weight" in layout.tensors for at in range(depth)]
    return sigmoid_experts(keys) | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "mlp_layer_types": ["dense" if it else "sparse" for it in dense],
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys.integer(f"attention.key_length{own}", least=rotated + 1) - rotated,
        "v_head_dim": keys.integer(f"attention.value_length{own}"),
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0, least=0),
        "rope_parameters": rope | {"mscale": mscale, "mscale_all_dim": mscale},
    }


def gemma4(keys: Metadata, layout: Layout) -> Config:
    keys.only("nextn_predict_layers", 0)
    return _gemma4_layers(keys, layout)


def gemma4_assistant(keys: Metadata, layout: Layout) -> Config:
    return _gemma4_layers(keys, layout) | {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "backbone_hidden_size": keys.integer("embedding_length_out"),
    }


def _gemma4_layers(keys: Metadata, layout: Layout) -> Config:
    depth, pattern = keys.blocks(), "attention.sliding_window_pattern"
    slides = [bool(it) for it in keys.numbers(pattern, depth)]
    if slides[-1]:
        raise keys.refusal(pattern, "must end in a layer of full attention")
    full = [at for at in range(depth) if not slides[at]]
    shared = keys.integer("attention.shared_kv_layers", 0, least=0)
    widths = keys.integer_per_layer("feed_forward_length", depth)
    doubled = [widths[0] * (2 if at >= depth - shared else 1) for at in range(depth)]
    if widths not in (doubled, widths[:1] * depth):
        raise keys.refusal("feed_forward_length", "may only double in layers that share a cache")
    kv_heads = keys.integer_per_layer("attention.head_count_kv", depth)
    by_kind = dict(zip(slides, kv_heads, strict=True))
    if kv_heads != [by_kind[it] for it in slides]:
        raise keys.refusal("attention.head_count_kv", "must have one value for each kind of layer")
    narrow, wide = keys.integer("attention.key_length_swa"), keys.head_dim()
    keys.only("attention.value_length_swa", narrow)
    keys.only("rope.dimension_count_swa", narrow)
    keys.only("attention.value_length", wide)
    rope = rope_parameters(keys, layout, wide)
    if given := rope.get("frequency_divisors"):
        rope["frequency_divisors"] = tuple(it if it < _STILL else math.inf for it in given)
    values = {f"blk.{full[0]}.{name}.weight" for name in ("attn_v", "attn_qkv")}
    return _gemma4_experts(keys) | {
        "architectures": ["Gemma4ForCausalLM"],
        "layer_types": ["sliding_attention" if it else "full_attention" for it in slides],
        "sliding_window": keys.integer("attention.sliding_window"),
        "head_dim": narrow,
        "num_key_value_heads": by_kind.get(True, by_kind[False]),
        "per_layer_config": {
            str(at): {"head_dim": wide, "num_key_value_heads": by_kind[False]} for at in full
        },
        "attention_k_eq_v": not values & layout.tensors.keys(),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0, least=0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0),
        "rope_parameters": {
            "full_attention": rope,
            "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 10_000.0)},
        },
    }


def _gemma4_experts(keys: Metadata) -> Config:
    if not (count := keys.integer("expert_count", 0, least=0)):
        return {}
    return {
        "enable_moe_block": True,
        "num_experts": count,
        "top_k_experts": keys.integer("expert_used_count"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
    }
