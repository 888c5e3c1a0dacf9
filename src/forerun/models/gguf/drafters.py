"""The configs of EAGLE-3 heads and block drafters, from their GGUFs."""

from typing import Any

from forerun.models.attention import FULL, SLIDING
from forerun.models.gguf.layout import Layout
from forerun.models.gguf.metadata import Metadata

Config = dict[str, Any]

_DFLASH2 = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


def eagle3(keys: Metadata, layout: Layout) -> Config:
    return _own_vocabulary(layout) | {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",  # which also lists layers by their inputs
        "eagle_aux_hidden_state_layer_ids": keys.integers("target_layers"),
        "target_hidden_size": keys.integer("target_hidden_size"),
        "norm_before_residual": keys.flag("norm_before_residual", False),
        "norm_before_fc": keys.flag("norm_before_fc", False),
        "mlp_bias": "blk.0.ffn_down.bias" in layout.tensors,
    }


def dflash(keys: Metadata, layout: Layout) -> Config:
    if not (taps := keys.integers("target_layers")):
        raise keys.refusal("target_layers", "is missing")
    keys.only("hidden_activation", "silu")
    markov = layout.tensors.get("markov_w1.weight")
    config = _own_vocabulary(layout) | {
        "architectures": ["DSparkDraftModel" if markov else "DFlashDraftModel"],
        "target_layer_ids": [it - 1 for it in taps],  # as the converter found them
        "block_size": keys.integer("block_size", 16),
        "mask_token_id": layout.metadata.integer("tokenizer.ggml.mask_token_id", least=0),
        "sample_from_anchor": keys.flag("sample_from_anchor", bool(markov)),
        "markov_rank": markov.shape[-1] if markov else 0,
        "input_embedding_scale": keys.number("embedding_scale", 1.0),
        "attention_value_scale": keys.number("attention.value_scale", 1.0),
        "output_multiplier": keys.number("logit_scale", 1.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0),
        **{key: keys.integer(key) for key in _DFLASH2 if key in keys},
    }
    if "attention.causal" in keys:
        config["is_causal"] = keys.flag("attention.causal", False)
    if window := keys.integer("attention.sliding_window", 0, least=0):
        slides = keys.numbers("attention.sliding_window_pattern", keys.blocks())
        config |= {
            "use_sliding_window": True,
            "sliding_window": window,
            "layer_types": [SLIDING if it else FULL for it in slides],
        }
    return config


def _own_vocabulary(layout: Layout) -> Config:
    table = layout.tensors.get("d2t")
    return {"draft_vocab_size": table.shape[0]} if table else {}
