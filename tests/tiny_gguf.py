"""Converts a checkpoint to GGUF with the gguf package's own writer and names."""

import json
import re
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "ernie4_5": "ernie4_5",
    "ernie4_5_moe": "ernie4_5-moe",
    "glm4_moe": "glm4moe",
    "gemma3_text": "gemma3",
}
HYBRID_ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
}
NEWER_ARCHITECTURES = {
    "phi3": "phi3",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
    "gemma4_text": "gemma4",
}
_ALL_ARCHITECTURES = (
    ARCHITECTURES
    | HYBRID_ARCHITECTURES
    | NEWER_ARCHITECTURES
    | {"gemma4_assistant": "gemma4-assistant"}
)
_QWEN_MTP = {
    "mtp.fc": "eh_proj",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.norm": "shared_head.norm",
}
_KEYS = {
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim"],
    "attention.value_length": ["head_dim"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps", "norm_eps"],
    "attention.sliding_window": ["sliding_window"],
    "rope.freq_base": ["rope_theta"],
    "expert_count": ["num_experts", "num_local_experts", "moe_num_experts", "n_routed_experts"],
    "expert_used_count": ["num_experts_per_tok", "moe_k", "top_k_experts"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_count": ["n_shared_experts"],
    "expert_group_count": ["n_group"],
    "expert_group_used_count": ["topk_group"],
    "expert_weights_scale": ["routed_scaling_factor"],
    "expert_weights_norm": ["norm_topk_prob"],
    "leading_dense_block_count": [
        "first_k_dense_replace",
        "moe_layer_start_index",
        "num_dense_layers",
    ],
    "interleave_moe_layer_step": ["moe_layer_interval"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size"],
    "ssm.conv_kernel": ["linear_conv_kernel_dim"],
    "ssm.state_size": ["linear_key_head_dim"],
    "ssm.group_count": ["linear_num_key_heads"],
    "ssm.time_step_rank": ["linear_num_value_heads"],
    "shortconv.l_cache": ["conv_L_cache"],
    "attention.temperature_scale": ["llama_4_scaling_beta"],
    "attention.q_lora_rank": ["q_lora_rank"],
    "attention.kv_lora_rank": ["kv_lora_rank"],
    "attention.shared_kv_layers": ["num_kv_shared_layers"],
    "embedding_length_per_layer_input": ["hidden_size_per_layer_input"],
    "rope.scaling.yarn_truncate": ["truncate"],
}


@dataclass
class Gguf:
    """Open to change until it is written. A tensor is floats, or a type with its bytes."""

    architecture: str
    keys: dict
    tensors: dict

    def quantize(self, kind, only=r".*"):
        """As llama.cpp does, it leaves vectors, routers and convolutions alone."""
        for name, tensor in self.tensors.items():
            is_matrix = isinstance(tensor, np.ndarray) and tensor.ndim > 1
            if (
                is_matrix
                and re.search(only, name)
                and not re.search("gate_inp|probs|conv1d|conv.conv", name)
            ):
                self.tensors[name] = (kind, blocks(tensor, kind))
        return self

    def fuse(self, fused, *parts):
        """Lays the parts one under another, in each layer that has them."""
        for first in [name for name in self.tensors if name.endswith(f".{parts[0]}.weight")]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in self.tensors for name in names):
                rows = [self.tensors.pop(name) for name in names]
                self.tensors[first.replace(parts[0], fused)] = np.concatenate(rows, -2)
        return self

    def dequantized(self):
        floats = {
            name: gguf.dequantize(tensor[1], tensor[0]) if isinstance(tensor, tuple) else tensor
            for name, tensor in self.tensors.items()
        }
        return Gguf(self.architecture, self.keys, floats)

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.keys.items():
            if key == "general.alignment":
                writer.add_custom_alignment(value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


# Where the float16s lie in a block of a type that the package cannot make.
_HALVES = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]}


def blocks(weights, kind):
    """The package cannot make K and IQ types, so those are random, of about the weights' size."""
    if not (kind.name.endswith("_K") or kind.name.startswith("IQ")):
        return gguf.quantize(weights, kind)
    shape = gguf.quant_shape_to_byte_shape(weights.shape, kind)
    random = np.random.default_rng(np.frombuffer(weights.tobytes()[:16], np.uint32))
    data = random.integers(0, 256, shape, np.uint8).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    ratios = {"Q2_K": [1, 1.5], "Q4_K": [1, 7.5], "Q5_K": [1, 15.5]}.get(kind.name, [1])

    def set_units(units):
        halves = (units * ratios).astype(np.float16)
        if kind == Type.IQ1_M:  # a nibble at the top of each of the last four words
            nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
            data[:, -7::2] = data[:, -7::2] & 15 | nibbles << 4
            return
        for half, at in zip(halves.T, _HALVES.get(kind.name, [0]), strict=True):
            data[:, at : at + 2] = half.copy()[:, None].view(np.uint8)

    spread = random.uniform(0.5, 1.5, (len(data), 1))
    set_units(spread)
    set_units(spread * weights.std() / gguf.dequantize(data, kind).std())
    return data.reshape(shape)


def convert(folder, pre="gpt-2"):
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", {}) | config
    rope = config.get("rope_parameters", {})
    config |= rope.get("full_attention", rope)
    architecture = _ALL_ARCHITECTURES[config["model_type"]]
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    head_layers = config.get("num_nextn_predict_layers", 0) if architecture == "glm4moe" else 0
    weights = _weights(folder)
    if architecture == "deepseek2":
        head_layers = int(any(".eh_proj." in name for name in weights))
    if architecture in (*NEWER_ARCHITECTURES.values(), "gemma4-assistant"):
        weights = dict(pair for it in weights.items() for pair in _taken_apart(*it, config))
    if "linear_num_key_heads" in config:
        head_layers = int("mtp.fc.weight" in weights)
        weights = _as_qwen_hybrid(weights, config, tiled=architecture != "qwen3next")
    own = {key: config[name] for key, names in _KEYS.items() for name in names if name in config}
    own |= {
        "block_count": config["num_hidden_layers"] + head_layers,
        "rope.freq_base_swa": rope.get("sliding_attention", {}).get("rope_theta"),
        "nextn_predict_layers": head_layers or None,
        "rope.dimension_count": int(head_dim * config.get("partial_rotary_factor", 1)),
    }
    if config.get("rope_type") in ("linear", "yarn"):
        own |= {
            "rope.scaling.type": config["rope_type"],
            "rope.scaling.factor": config["factor"],
            "rope.scaling.original_context_length": config.get("original_max_position_embeddings"),
        }
    tensors = _tensors(weights, architecture, own["block_count"], head_dim)
    own |= _hybrid_keys(architecture, config, tensors, head_layers)
    own |= _newer_keys(architecture, config)
    tensors |= _rope_tensors(architecture, config)
    if config.get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(config, head_dim)
    keys = {f"{architecture}.{key}": value for key, value in own.items()}
    return Gguf(architecture, keys | vocabulary_keys(folder, config["vocab_size"], pre), tensors)


def vocabulary_keys(folder, size, pre):
    definition = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    entries = [(f"[PAD{id}]", TokenType.UNUSED) for id in range(size)]
    for token, id in definition["model"]["vocab"].items():
        entries[id] = token, TokenType.NORMAL
    for added in definition["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    tokens, template = [token for token, _ in entries], folder / "chat_template.jinja"
    merges = definition["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for _, kind in entries],
        "tokenizer.ggml.merges": [each if type(each) is str else " ".join(each) for each in merges],
        "tokenizer.ggml.bos_token_id": tokens.index(config["bos_token"]),
        "tokenizer.ggml.eos_token_id": tokens.index(config["eos_token"]),
        "tokenizer.chat_template": config.get("chat_template") or template.read_text(),
    }


def _hybrid_keys(architecture, config, tensors, head_layers):
    kinds = config.get("layer_types")
    if architecture.startswith("lfm2"):
        kv_heads = config["num_key_value_heads"]
        return {
            "attention.head_count_kv": [0 if kind == "conv" else kv_heads for kind in kinds],
            "feed_forward_length": len(tensors["blk.0.ffn_up.weight"]),
            "expert_gating_func": 2 if architecture == "lfm2moe" else None,
        }
    if "linear_num_key_heads" not in config:
        return {}
    recurrent = [kind == "linear_attention" for kind in kinds] + [False] * head_layers
    return {
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": recurrent,
        "full_attention_interval": 4,
        "rope.dimension_sections": None if architecture == "qwen3next" else [2, 1, 1, 0],
    }


def _newer_keys(architecture, config):
    multiplier = "rope.scaling.yarn_log_multiplier"
    match architecture:
        case "phi3":
            original = config["original_max_position_embeddings"]
            stretch = np.log(config["max_position_embeddings"] / original) / np.log(original)
            gain = float(np.sqrt(1 + stretch)) if "long_factor" in config else None
            return {
                "rope.scaling.original_context_length": original,
                "rope.scaling.attn_factor": gain,
            }
        case "gpt-oss":
            return {"expert_feed_forward_length": config["intermediate_size"]}
        case "mistral3":
            return {multiplier: config.get("mscale_all_dim")}
        case "deepseek2":
            rotated, rank = config["qk_rope_head_dim"], config["kv_lora_rank"]
            return {
                "attention.head_count_kv": 1,
                "attention.key_length": rank + rotated,
                "attention.value_length": rank,
                "attention.key_length_mla": config["qk_nope_head_dim"] + rotated,
                "attention.value_length_mla": config["v_head_dim"],
                "rope.dimension_count": rotated,
                multiplier: config.get("mscale_all_dim", 0) / 10 or None,
            }
        case "gemma4":
            return _gemma4_keys(config)
        case "gemma4-assistant":
            return _gemma4_keys(config) | {
                "embedding_length_out": config["backbone_hidden_size"],
                "nextn_predict_layers": config["num_hidden_layers"],
            }
    return {}


def _gemma4_full(config):
    return config | next(iter(config["per_layer_config"].values()))


def _gemma4_keys(config):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    full, width = _gemma4_full(config), config["intermediate_size"]
    wide = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(sizes, full["head_dim"]),
        **{f"{key}_swa": config["head_dim"] for key in sizes},
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [
            (config if it else full)["num_key_value_heads"] for it in slides
        ],
        "feed_forward_length": [width] * (len(slides) - wide) + [2 * width] * wide,
        "final_logit_softcapping": config["final_logit_softcapping"],
    }


def _rope_tensors(architecture, config):
    if architecture.startswith("gemma4"):
        pairs = _gemma4_full(config)["head_dim"] // 2
        turns = np.arange(pairs) < int(pairs * config["partial_rotary_factor"])
        return {"rope_freqs.weight": np.where(turns, 1, 1e30).astype(np.float32)}
    kinds = ("short", "long") if "long_factor" in config else ()
    return {f"rope_factors_{it}.weight": np.float32(config[f"{it}_factor"]) for it in kinds}


def _taken_apart(name, weights, config):
    """The tensors that the converter makes of one, under names that the package knows."""
    if name.endswith("kv_b_proj.weight"):
        heads = weights.reshape(config["num_attention_heads"], -1, weights.shape[1])
        keys, values = np.split(heads, [config["qk_nope_head_dim"]], 1)
        yield name.replace("kv_b", "k_b"), keys.swapaxes(1, 2)
        yield name.replace("kv_b", "v_b"), values
    elif config["model_type"] == "gpt_oss" and ".experts." in name:
        prefix, parts, suffix = re.fullmatch(r"(.*\.)(\w+)_proj(_bias)?", name).groups()
        weights, parts = weights if suffix else weights.swapaxes(1, 2), parts.split("_")
        for at, part in enumerate(parts):
            own = weights[:, at :: len(parts)]
            yield f"{prefix}{part}_proj.{'bias' if suffix else 'weight'}", own
    elif name.endswith("router.scale"):
        yield name.replace("router.scale", "router.proj.scale"), weights
    elif name.endswith("per_expert_scale"):
        yield name.replace("router.per_expert_scale", "experts.down_proj.scale"), weights
    else:
        yield name if name.endswith((".weight", "bias")) else f"{name}.weight", weights


def _weights(folder):
    from safetensors.torch import load_file  # the kernels' tests do without torch

    stored = load_file(folder / "model.safetensors")
    return {
        name.replace("language_model.", ""): tensor.float().numpy()
        for name, tensor in stored.items()
    }


def _as_qwen_hybrid(source, config, tiled):
    """With the converter's values and order of rows, and the head as a further layer."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, values = (
        key_heads * config["linear_key_head_dim"],
        heads * config["linear_value_head_dim"],
    )
    head, tensors = f"model.layers.{config['num_hidden_layers']}", {}

    def tile(rows):
        by_key_head = rows.reshape(key_heads, heads // key_heads, -1)
        return by_key_head.swapaxes(0, 1).reshape(rows.shape) if tiled else rows

    for name, weights in source.items():
        if (layer := name.removesuffix(".weight")) in _QWEN_MTP:
            name = f"{head}.{_QWEN_MTP[layer]}.weight"
        name = name.replace("mtp.layers.0", head)
        match name.partition("linear_attn.")[2].removesuffix(".weight"):
            case "in_proj_qkvz":
                cuts = np.cumsum([keys, keys, values]) // key_heads
                parts = np.split(weights.reshape(key_heads, -1, weights.shape[1]), cuts, 1)
                *qkv, weights = (np.concatenate(part) for part in parts)
                tensors[name.replace("qkvz", "qkv")] = np.concatenate(qkv)
                name = name.replace("qkvz", "z")
            case "in_proj_qkv" | "conv1d":
                weights = np.concatenate([weights[: 2 * keys], tile(weights[2 * keys :])])
            case "in_proj_z" | "in_proj_a" | "in_proj_b" | "dt_bias":
                weights = tile(weights)
            case "A_log":
                weights = -np.exp(tile(weights))
            case "out_proj":
                weights = tile(weights.T).T
            case "" if name.endswith("norm.weight"):
                weights = weights + 1
        tensors[name.replace("dt_bias", "dt_proj.bias")] = weights
    return tensors


def _name_map(architecture, layers):
    # No one table of the package has all that these models' layers may hold.
    qwen = ["qwen35", "qwen35moe", "qwen3next"]
    tables = [*qwen, "glm4moe"] if architecture in qwen else [architecture]
    tables = ["gemma4"] if architecture == "gemma4-assistant" else tables
    tables += ["glm4moe"] if architecture == "deepseek2" else []
    tables += ["lfm2"] if architecture == "lfm2moe" else []
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[tables[0]], layers)
    for table in tables[1:]:
        names.mapping = gguf.get_tensor_name_map(kinds[table], layers).mapping | names.mapping
    for name in ("pre_projection", "post_projection"):  # newer than the package
        names.mapping[name] = None, f"nextn.{name}"
    return names


def _tensors(source, architecture, layers, head_dim):
    names, tensors, experts = _name_map(architecture, layers), {}, {}
    for name, weights in source.items():
        name = name.replace("correction_bias", "correction.bias")
        name = name.replace("expert_bias", "expert_bias.bias")
        if ".feed_forward.experts." in name:  # the package knows these only without the prefix
            name = name.removeprefix("model.")
        if weights.ndim == 3 or "shared_expert_gate" in name:
            weights = weights.squeeze()
        if architecture in ("llama", "mistral3") and re.search("[qk]_proj", name):
            halves = weights.reshape(-1, 2, head_dim // 2, *weights.shape[1:])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            weights = weights + 1
        if expert := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            experts.setdefault(expert[1] + expert[3], {})[int(expert[2])] = weights
        else:
            tensors[name] = weights
    tensors |= {name: np.stack([each[at] for at in sorted(each)]) for name, each in experts.items()}
    suffixes = (".weight", ".bias", ".scale")
    stored = {names.get_name(name, suffixes): each for name, each in tensors.items()}
    assert None not in stored
    if architecture in ("glm4moe", "gpt-oss"):
        return {name.replace("ffn_norm", "post_attention_norm"): stored[name] for name in stored}
    return stored


def _llama3_divisors(config, head_dim):
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    turns = config["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, [config["low_freq_factor"], config["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / config["factor"])).astype(np.float32)


def mixed(folder):
    """A model with a tensor in each layout."""
    from tiny_models import write_tiny  # which needs torch, as the kernels' tests must not

    shape = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    model = convert(write_tiny("llama", folder, **shape))
    kinds = {"token_embd": "Q3_K", "^output": "Q6_K", "0.attn_q": "Q5_K", "0.attn_k": "Q4_1"}
    kinds |= {"0.attn_v": "Q5_0", "1.attn_[qk]": "Q5_1", "1.attn_v": "IQ4_NL", "0.ffn": "IQ4_XS"}
    kinds |= {"1.ffn_gate": "IQ3_S", "1.ffn_down": "Q2_K", "": "Q4_K"}
    for only, kind in kinds.items():
        model.quantize(Type[kind], only)
    return model
