"""The settings that only architectures with recurrent layers have."""

from typing import Any

from forerun.models.gguf.layout import Layout
from forerun.models.gguf.metadata import SIGMOID, SOFTMAX, Metadata

Config = dict[str, Any]


def qwen35(keys: Metadata, layout: Layout) -> Config:
    keys.only("expert_count", 0)
    return {"architectures": ["Qwen3_5ForCausalLM"]} | _qwen35(keys)


def qwen35_moe(keys: Metadata, layout: Layout) -> Config:
    return {"architectures": ["Qwen3_5MoeForCausalLM"]} | _qwen35(keys) | _qwen_experts(keys)


def qwen3_next(keys: Metadata, layout: Layout) -> Config:
    config = _delta_net(keys) | _qwen_experts(keys)
    dense = [at for at in range(keys.blocks()) if f"blk.{at}.ffn_down.weight" in layout.tensors]
    return config | {"architectures": ["Qwen3NextForCausalLM"], "mlp_only_layers": dense}


def _qwen35(keys: Metadata) -> Config:
    # Text has one position on the first three axes, which makes this plain RoPE.
    sections = "rope.dimension_sections"
    if sections in keys and keys.numbers(sections, 4)[3]:
        raise keys.refusal(sections, "has a fourth section, which is not supported")
    return _delta_net(keys) | {"gguf_tiled_value_heads": True}


def _delta_net(keys: Metadata) -> Config:
    heads, width = keys.integer("ssm.time_step_rank"), keys.integer("ssm.inner_size")
    if width % heads:
        raise keys.refusal("ssm.inner_size", f"is {width}, which {heads} heads cannot share")
    config: Config = {
        "gguf_norms": True,  # the converter has added the 1
        "full_attention_interval": keys.integer("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": width // heads,
    }
    if "attention.recurrent_layers" in keys:  # it overrules the interval
        blocks = keys.blocks()
        depth = blocks - keys.integer("nextn_predict_layers", 0, least=0)
        recurrent = keys.numbers("attention.recurrent_layers", blocks)[:depth]
        config["layer_types"] = ["linear_attention" if it else "full_attention" for it in recurrent]
    return config


def _qwen_experts(keys: Metadata) -> Config:
    keys.only("expert_gating_func", 0, SOFTMAX)
    keys.only("expert_weights_scale", 0, 1)
    return _experts(keys) | {
        "intermediate_size": keys.integer("feed_forward_length", 0, least=0) or None,
        "shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
    }


def _experts(keys: Metadata) -> Config:
    return {
        "num_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
    }


def lfm2(keys: Metadata, layout: Layout) -> Config:
    keys.only("expert_count", 0)
    # The converter has adjusted the width.
    return {"architectures": ["Lfm2ForCausalLM"], "block_auto_adjust_ff_dim": False} | _lfm2(keys)


def lfm2_moe(keys: Metadata, layout: Layout) -> Config:
    keys.only("expert_gating_func", SIGMOID)
    return {
        **_lfm2(keys),
        **_experts(keys),
        "architectures": ["Lfm2MoeForCausalLM"],
        "num_dense_layers": keys.integer("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in layout.tensors),
    }


def _lfm2(keys: Metadata) -> Config:
    keys.only("attention.sliding_window", 0)
    keys.only("nextn_predict_layers", 0)
    kv_heads = keys.integer_per_layer("attention.head_count_kv", keys.blocks())
    if len(set(kv_heads) - {0}) != 1:
        raise keys.refusal(
            "attention.head_count_kv", "must have one value for all layers of attention"
        )
    return {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "conv_L_cache": keys.integer("shortconv.l_cache"),
        "norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
    }
