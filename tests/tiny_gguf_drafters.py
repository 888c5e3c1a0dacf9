"""Drafters as llama.cpp's converter stores them."""

import re

import numpy as np

from tiny_blocks import SLIDING
from tiny_gguf import Gguf, vocabulary_keys

RENAMES = {
    r"^hidden_norm|^input_norm": "enc.output_norm",
    r"^norm": "output_norm",
    r"^lm_head": "output",
    r"^embed_tokens": "token_embd",
    r"^markov_head\.": "",
    r"^candidate_selector\.([a-z]+)_\w+": r"selector_\1",
    r"^layers": "blk",
    r"hidden_norm": "attn_norm_2",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"self_attn\.": "attn_",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"attention_conv": "attn_conv",
    r"mlp_conv": "ffn_conv",
    r"\.base_kernel": "_base",
    r"\.kernel_projection": "_proj",
}
LAYER_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "rope.freq_base": "rope_theta",
}
OPTION_KEYS = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
}


def drafter_gguf(folder, architecture, layer, keys, tensors):
    own = {key: layer.get(name) for key, name in LAYER_KEYS.items()} | {"context_length": 4096}
    stored = {}
    for name, tensor in tensors.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        stored[name] = tensor.numpy()
    if stored.pop("t2d", None) is not None:
        stored["d2t"] = stored["d2t"] + np.arange(len(stored["d2t"]))
    own = {f"{architecture}.{key}": value for key, value in (own | keys).items()}
    return Gguf(architecture, own | vocabulary_keys(folder, layer["vocab_size"], "gpt-2"), stored)


def block_gguf(folder, head):
    keys = {OPTION_KEYS.get(key, key): value for key, value in head.options.items()}
    keys["target_layers"], mask = [it + 1 for it in head.taps], keys.pop("mask_token_id")
    if types := head.layer.get("layer_types"):
        keys["attention.sliding_window_pattern"] = [it == SLIDING for it in types]
    model = drafter_gguf(folder, "dflash", head.layer, keys, head.tensors)
    model.keys["tokenizer.ggml.mask_token_id"] = mask
    return model


def eagle3_gguf(folder, head):
    tensors = head.tensors()
    for name in [it for it in tensors if re.search("[qk]_proj", it)]:
        tensors[name] = tensors[name].unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
    keys = {"target_layers": head.taps, "target_hidden_size": 64}
    keys |= {key: value for key, value in head.options.items() if key.startswith("norm")}
    return drafter_gguf(folder, "eagle3", head.layer_config, keys, tensors)
