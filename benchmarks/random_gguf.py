"""Writes a GGUF of random blocks in a published model's shape, with no checkpoint in between."""

import argparse
import itertools
import math
import string
import zlib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

Tensors = dict[str, tuple[Type, *tuple[int, ...]]]
Shape = tuple[str, dict[str, Any], Tensors]
_END = "<|endoftext|>"
_POOL = 100_003  # blocks; a prime, so that no two rows repeat each other


def vectors(size: int, *names: str) -> Tensors:
    return dict.fromkeys(names, (Type.F32, size))


def mlp(kind: Type, suffix: str, width: int, hidden: int, *count: int) -> Tensors:
    up, down = (kind, *count, width, hidden), (kind, *count, hidden, width)
    return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}


def stack(layers: list[Tensors]) -> Tensors:
    return {f"blk.{at}.{name}": it for at, layer in enumerate(layers) for name, it in layer.items()}


def gpt_oss(depth: int = 24) -> Shape:
    layer = mlp(Type.MXFP4, "_exps", 2880, 2880, 32) | vectors(64, "attn_sinks")
    layer |= vectors(2880, "attn_norm", "post_attention_norm") | {
        "attn_q": (Type.Q8_0, 4096, 2880),
        "attn_k": (Type.Q8_0, 512, 2880),
        "attn_v": (Type.Q8_0, 512, 2880),
        "attn_output": (Type.Q8_0, 2880, 4096),
        "ffn_gate_inp": (Type.F32, 32, 2880),
    }
    layer |= {f"{name}.bias": (Type.F32, *it[1:-1]) for name, it in layer.items() if len(it) > 2}
    sizes = {
        "feed_forward_length": 2880,
        "expert_feed_forward_length": 2880,
        "expert_count": 32,
        "expert_used_count": 4,
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.sliding_window": 128,
    }
    tables: Tensors = dict.fromkeys(("token_embd", "output"), (Type.Q8_0, 201088, 2880))
    return "gpt-oss", sizes | {"block_count": depth}, tables | stack([layer] * depth)


def gemma_4(depth: int = 42) -> Shape:
    sliding, layers = [(at + 1) % 6 > 0 for at in range(depth)], []
    for at, slides in enumerate(sliding):
        head, norms = 256 if slides else 512, ("post_attention_norm", "post_ffw_norm", "post_norm")
        layer = mlp(Type.Q4_0, "", 10240, 2560) | vectors(2560, "attn_norm", "ffn_norm", *norms)
        layer |= vectors(1, "layer_output_scale") | vectors(head, "attn_q_norm")
        layer |= {"attn_q": (Type.Q4_0, 8 * head, 2560), "attn_output": (Type.Q4_0, 2560, 8 * head)}
        layer |= {"inp_gate": (Type.Q4_0, 256, 2560), "proj": (Type.Q4_0, 2560, 256)}
        if at < depth - 18:
            layer |= dict.fromkeys(("attn_k", "attn_v"), (Type.Q4_0, 2 * head, 2560))
            layer |= vectors(head, "attn_k_norm")
        layers.append(layer)
    sizes: dict[str, Any] = {
        "block_count": depth,
        "feed_forward_length": 10240,
        "embedding_length_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
        "rope.freq_base_swa": 1e4,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": 18,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        sizes |= {key: 512, f"{key}_swa": 256}
    tables = vectors(256, "rope_freqs", "per_layer_proj_norm") | {
        "token_embd": (Type.Q6_K, 262144, 2560),
        "per_layer_token_embd": (Type.Q6_K, 262144, depth * 256),
        "per_layer_model_proj": (Type.BF16, depth * 256, 2560),
    }
    return "gemma4", sizes, tables | stack(layers)


def glm_flash(depth: int = 47) -> Shape:
    common = vectors(2048, "attn_norm", "ffn_norm") | {
        "attn_q_a": (Type.Q4_0, 768, 2048),
        "attn_q_a_norm": (Type.F32, 768),
        "attn_q_b": (Type.Q4_0, 20 * 256, 768),
        "attn_kv_a_mqa": (Type.Q4_0, 576, 2048),
        "attn_kv_a_norm": (Type.F32, 512),
        "attn_k_b": (Type.Q4_0, 20, 512, 192),
        "attn_v_b": (Type.Q4_0, 20, 256, 512),
        "attn_output": (Type.Q4_0, 2048, 20 * 256),
    }
    experts = mlp(Type.Q4_0, "_exps", 1536, 2048, 64) | mlp(Type.Q4_0, "_shexp", 1536, 2048)
    experts |= {"ffn_gate_inp": (Type.F32, 64, 2048), "exp_probs_b.bias": (Type.F32, 64)}
    layers = [common | mlp(Type.Q4_0, "", 10240, 2048), *[common | experts] * (depth - 1)]
    sizes = {
        "block_count": depth,
        "leading_dense_block_count": 1,
        "feed_forward_length": 10240,
        "expert_feed_forward_length": 1536,
        "expert_count": 64,
        "expert_used_count": 4,
        "expert_shared_count": 1,
        "expert_gating_func": 2,  # sigmoid
        "expert_weights_scale": 1.8,
        "expert_weights_norm": True,
        "rope.dimension_count": 64,
        "attention.head_count": 20,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "attention.key_length": 576,
        "attention.value_length": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
    }
    tables: Tensors = {"token_embd": (Type.Q4_0, 154880, 2048), "output": (Type.Q6_K, 154880, 2048)}
    return "deepseek2", sizes, tables | stack(layers)


def qwen_3_5(depth: int = 32) -> Shape:
    common = mlp(Type.Q4_0, "", 9216, 2560) | vectors(2560, "attn_norm", "post_attention_norm")
    attention = vectors(256, "attn_q_norm", "attn_k_norm")
    attention |= dict.fromkeys(("attn_k", "attn_v"), (Type.Q4_0, 1024, 2560))
    attention |= {"attn_q": (Type.Q4_0, 8192, 2560), "attn_output": (Type.Q4_0, 2560, 4096)}
    recurrent = vectors(32, "ssm_dt.bias", "ssm_a") | vectors(128, "ssm_norm")
    recurrent |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (Type.Q4_0, 32, 2560)) | {
        "attn_qkv": (Type.Q4_0, 8192, 2560),
        "attn_gate": (Type.Q4_0, 4096, 2560),
        "ssm_conv1d": (Type.F32, 8192, 4),
        "ssm_out": (Type.Q4_0, 2560, 4096),
    }
    sizes = {
        "block_count": depth,
        "feed_forward_length": 9216,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "attention.head_count": 16,
        "attention.head_count_kv": 4,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 4096,
        "ssm.state_size": 128,
        "ssm.time_step_rank": 32,
        "ssm.group_count": 16,
    }
    layers = [common | (recurrent if (at + 1) % 4 else attention) for at in range(depth)]
    return "qwen35", sizes, {"token_embd": (Type.Q6_K, 248320, 2560)} | stack(layers)


def llama_8b(usual: Type, finer: Type, output: Type, depth: int = 32) -> Shape:
    """As in Q4_K_M, half of the layers have `finer` values and down projections."""
    layer = mlp(usual, "", 14336, 4096) | vectors(4096, "attn_norm", "ffn_norm")
    layer |= dict.fromkeys(("attn_q", "attn_output"), (usual, 4096, 4096))
    layer |= dict.fromkeys(("attn_k", "attn_v"), (usual, 1024, 4096))
    fine = layer | {"attn_v": (finer, 1024, 4096), "ffn_down": (finer, 4096, 14336)}
    sizes = {
        "block_count": depth,
        "feed_forward_length": 14336,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
    }
    tables: Tensors = {"token_embd": (usual, 128256, 4096), "output": (output, 128256, 4096)}
    return "llama", sizes, tables | stack([layer if at % 2 else fine for at in range(depth)])


SHAPES = {
    "gpt-oss-20b": gpt_oss,
    "Gemma-4-E4B": gemma_4,
    "GLM-4.7-Flash": glm_flash,
    "Qwen3.5-4B": qwen_3_5,
    "Llama-3.1-8B-Q8_0": partial(llama_8b, Type.Q8_0, Type.Q8_0, Type.Q8_0),
    "Llama-3.1-8B-Q4_0": partial(llama_8b, Type.Q4_0, Type.Q4_0, Type.Q6_K),
    "Llama-3.1-8B-Q4_K_M": partial(llama_8b, Type.Q4_K, Type.Q6_K, Type.Q6_K),
}


@cache
def _blocks(kind: Type) -> np.ndarray:
    generator, (size, block_bytes) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    if kind in (Type.Q4_K, Type.Q6_K):  # which the gguf package cannot make
        blocks = generator.integers(256, size=(_POOL, block_bytes), dtype=np.uint8)
        place, scales = (np.s_[:4], [1e-4, 7.5e-4]) if kind == Type.Q4_K else (np.s_[-2:], [2e-5])
        blocks[:, place] = np.array(scales, np.float16).view(np.uint8)
        return blocks
    return gguf.quantize(generator.normal(0, 0.02, (_POOL, size)), kind).view(np.uint8)


def _contents(tensors: Tensors) -> Iterator[np.ndarray]:
    for name, (kind, *shape) in tensors.items():
        if name == "rope_freqs":
            yield np.repeat(np.array([1, 1e30], np.float32), [64, 192])  # a quarter turn
        elif name.endswith("ssm_a"):
            yield np.full(shape, -0.1, np.float32)  # a rate of decay
        elif name.endswith(("norm", "scale")):
            yield np.full(shape, 0.25 if "q_norm" in name else 1, np.float32)
        else:
            blocks = np.roll(_blocks(kind), zlib.crc32(name.encode()), 0)
            count = math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
            yield np.resize(blocks, (count, blocks.shape[1]))


def _vocabulary(size: int) -> tuple[list[str], list[str]]:
    """Tokens, and about two merges for each as real ones have, since loading those takes time."""
    tokens, letters = [*sorted(ByteLevel.alphabet()), _END], string.ascii_letters + "Ġ"
    spellings = (itertools.product(letters, repeat=length) for length in itertools.count(2))
    every = map("".join, itertools.chain.from_iterable(spellings))
    words = list(itertools.islice(every, size - len(tokens)))
    return tokens + words, [f"{it[:cut]} {it[cut:]}" for it in words for cut in range(1, len(it))]


def write(path: Path, architecture: str, sizes: dict[str, Any], tensors: Tensors) -> None:
    _, vocab_size, hidden = tensors["token_embd"]
    tensors = tensors | vectors(hidden, "output_norm")
    writer = gguf.GGUFWriter(path, architecture)
    common = {"embedding_length": hidden, "context_length": 8192, "rope.freq_base": 1e6}
    for key, value in (common | {"attention.layer_norm_rms_epsilon": 1e-5} | sizes).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(
            f"{architecture}.{key}", value, kind or gguf.GGUFValueType.get_type(value)
        )
    tokens, merges = _vocabulary(vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-4o")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token == _END else 1 for token in tokens])
    writer.add_token_merges(merges)
    writer.add_eos_token_id(tokens.index(_END))
    for name, (stored, *shape) in tensors.items():
        rows = gguf.quant_shape_to_byte_shape(shape, stored)
        whole = name if name.endswith((".bias", "ssm_a")) else f"{name}.weight"
        writer.add_tensor_info(whole, rows, np.dtype(np.uint8), math.prod(rows), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for content in _contents(tensors):
        writer.write_tensor_data(content)
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than the model has, to fit in memory")
    args = parser.parse_args()
    write(args.file, *SHAPES[args.shape](*filter(None, [args.layers])))


if __name__ == "__main__":
    main()
