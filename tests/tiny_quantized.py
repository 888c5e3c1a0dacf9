"""Rewrites a checkpoint in the formats of AutoAWQ, AutoGPTQ, compressed-tensors and FP8's writers.

A format takes a layer's weights, and gives its tensors and the weights that they stand for.
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

# What publishers leave in floats.
USUAL_SKIPS = r"embed|lm_head|\.gate$|router|expert_gate|in_proj_(a|b|ba)$"


class Format(NamedTuple):
    write: Callable
    config: dict
    layout: str | None
    file: str = "config.json"


def pack(codes, bits):
    """Each row as one stream of bits, the lowest first."""
    stream = (np.asarray(codes, np.int64)[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)]).astype(np.uint8)
    data = np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little"))
    return torch.from_numpy(data.view(np.int32))


def rounded(weight, bits, span, symmetric, shuffled=False, dtype=torch.float16):
    """The codes, scales, zero points, each input's group, and the weights that result."""
    inputs, top = weight.shape[1], 2**bits - 1
    groups = torch.arange(inputs) // (span if span > 0 else inputs)
    if shuffled is not False:  # layers with one input share an order, as in GPTQ
        seed = inputs + zlib.crc32(shuffled.encode())
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    members = [weight[:, groups == it] for it in range(groups.max() + 1)]
    low = torch.stack([it.amin(1) for it in members], 1).clamp(max=0)
    high = torch.stack([it.amax(1) for it in members], 1).clamp(min=0)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).to(dtype)
    wide = scales.float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / wide).round()
    codes = (weight / wide[:, groups] + zeros[:, groups]).round().clamp(0, top)
    weights = (codes - zeros[:, groups]) * wide[:, groups]
    return codes.long(), scales, zeros.long(), groups.int(), weights


def _input_of(layer):
    parent, _, own = layer.rpartition(".")
    return parent + (own if own in ("o_proj", "down_proj") else "")


def awq(layer, weight, span=32):
    def words(values):
        padded = torch.nn.functional.pad(values.T, (0, -len(values) % 8))
        return pack(padded.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, scales, zeros, _, weights = rounded(weight, 4, span, False)
    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}, weights


def gptq(layer, weight, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    shuffled = desc_act and _input_of(layer)
    codes, scales, zeros, groups, weights = rounded(weight, bits, group_size, sym, shuffled)
    points = pack(zeros.T, bits)
    if checkpoint_format == "gptq":
        ones = pack(torch.ones_like(zeros.T), bits)
        points = pack(zeros.T - 1, bits) if bits == 3 else points - ones
    tensors = {"qweight": pack(codes, bits).T, "qzeros": points, "scales": scales.T}
    return tensors | {"g_idx": groups}, weights


def compressed(layer, weight, bits, span, symmetric, actorder=False, packed=True):
    shuffled, middle = actorder and _input_of(layer), 2 ** (bits - 1)
    codes, scales, zeros, groups, weights = rounded(
        weight, bits, span, symmetric, shuffled, torch.bfloat16
    )
    if packed:
        tensors = {"weight_packed": pack(codes, bits), "weight_shape": torch.tensor(weight.shape)}
    else:
        tensors = {"weight": (codes - middle).to(torch.int8), "input_scale": torch.ones(1)}
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits).T if packed else (zeros - middle).char()
    tensors |= {"weight_g_idx": groups} if actorder else {}
    return tensors | {"weight_scale": scales}, weights


def fp8(layer, weight, block, name="weight_scale", shape=None, others=(), powers=False):
    """`block` has None for a whole axis."""
    (rows, inputs), peak = weight.shape, torch.finfo(torch.float8_e4m3fn).max
    height, width = block[0] or rows, block[1] or inputs
    padded = torch.nn.functional.pad(weight.abs(), (0, -inputs % width, 0, -rows % height))
    scales = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3)) / peak
    scales = scales.log2().ceil().exp2() if powers else scales
    each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :inputs]
    codes = (weight / each).clamp(-peak, peak).to(torch.float8_e4m3fn)
    scales = scales.to(torch.float8_e8m0fnu) if powers else scales
    tensors = {"weight": codes, name: shape(scales) if shape else scales}
    return tensors | {it: torch.tensor(0.1) for it in others}, codes.float() * each


def _gptq(layout, **config):
    config = {"bits": 4, "group_size": 32, "sym": True, "desc_act": False} | config
    return Format(partial(gptq, **config), {"quant_method": "gptq"} | config, layout)


def compressed_config(format, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int"} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def _compressed(layout, bits, span, symmetric, actorder=False, packed=True):
    config = compressed_config(
        "pack-quantized" if packed else "int-quantized",
        num_bits=bits,
        symmetric=symmetric,
        strategy="group" if span > 0 else "channel",
        group_size=span if span > 0 else None,
        actorder="group" if actorder else None,
    )
    options = {"symmetric": symmetric, "actorder": actorder, "packed": packed}
    return Format(partial(compressed, bits=bits, span=span, **options), config, layout)


def _fp8(config, block, file="config.json", **options):
    return Format(partial(fp8, block=block, **options), config, None, file)


def _nvidia(algorithm, block, **options):
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
    return _fp8(config, block, "hf_quant_config.json", **options)


_AWQ = {"quant_method": "awq", "bits": 4, "version": "GEMM", "zero_point": True}
_FP8, _WHOLE = {"quant_method": "fp8"}, (None, None)
FORMATS = {
    "awq": Format(awq, _AWQ | {"group_size": 32}, "q4_1"),
    "awq 128": Format(partial(awq, span=128), _AWQ | {"group_size": 128}, "q4_1"),
    "gptq": _gptq("int4"),
    "gptq by row": _gptq("int4", group_size=-1),
    "gptq 16": _gptq(None, group_size=16),
    "gptq desc_act": _gptq("int4", desc_act=True),
    "gptq 16 desc_act": _gptq(None, group_size=16, desc_act=True),
    "gptq zero points": _gptq("q4_1", sym=False, group_size=64, desc_act=True),
    "gptq_v2": _gptq("q4_1", sym=False, checkpoint_format="gptq_v2"),
    "gptq 2 bits": _gptq("int4", bits=2, sym=False),
    "gptq 3 bits": _gptq("int4", bits=3, sym=False),
    "gptq 8 bits": _gptq("q8_0", bits=8),
    "gptq 8 bits, zero points": _gptq(None, bits=8, sym=False),
    "gptq beside": _gptq("int4")._replace(file="quantize_config.json"),
    "w4a16": _compressed("int4", 4, 32, True),
    "w4a16 zero points": _compressed("q4_1", 4, 32, False),
    "w4a16 actorder": _compressed("int4", 4, 32, True, actorder=True),
    "w8a16": _compressed("q8_0", 8, 32, True),
    "w8a8": _compressed("q8_0", 8, -1, True, packed=False),
    "w8a8 zero points": _compressed(None, 8, -1, False, packed=False),
    "fp8 by tensor": _fp8(_FP8, _WHOLE, shape=torch.squeeze, others=["input_scale", "kv_scale"]),
    "fp8 of Mistral": _fp8(
        _FP8, _WHOLE, name="weight_scale_inv", shape=torch.squeeze, others=["activation_scale"]
    ),
    "fp8 by channel": _fp8(
        compressed_config("float-quantized", type="float", strategy="channel"), (1, None)
    ),
    "fp8 of fbgemm": _fp8({"quant_method": "fbgemm_fp8"}, (1, None), others=["input_scale_ub"]),
    "fp8 by block": _fp8(
        _FP8 | {"weight_block_size": [128, 128]}, (128, 128), name="weight_scale_inv"
    ),
    "fp8 by powers of two": _fp8(
        _FP8 | {"weight_block_size": [24, 48]}, (24, 48), name="weight_scale_inv", powers=True
    ),
    "nvidia": _nvidia("FP8", _WHOLE, shape=torch.squeeze, others=["input_scale", "k_scale"]),
    "nvidia by channel": _nvidia("FP8_PER_CHANNEL_PER_TOKEN", (1, None), shape=torch.flatten),
    "nvidia by block": _nvidia("FP8_PB_WO", (128, 128), shape=lambda it: it[:, None, :, None]),
}


def write_quantized(source, folder, format, skips=USUAL_SKIPS):
    """Gives the quantized model's folder, and that of the same weights in floats."""
    format = FORMATS[format] if isinstance(format, str) else format
    stored, wide = {}, load_file(source / "model.safetensors")
    for name, tensor in wide.items():
        layer = name.removesuffix(".weight")
        if layer == name or tensor.ndim != 2 or re.search(skips, layer):
            stored[name] = tensor
        else:
            parts, wide[name] = format.write(layer, tensor.float())
            stored |= {f"{layer}.{suffix}": it.contiguous() for suffix, it in parts.items()}
    folders = folder / "quantized", folder / "wide"
    for place, tensors in zip(folders, (stored, wide), strict=True):
        shutil.copytree(source, place)
        save_file(tensors, place / "model.safetensors", metadata={"format": "pt"})
    config = format.config
    if format.file == "config.json":
        config = json.loads((source / format.file).read_text()) | {"quantization_config": config}
    (folders[0] / format.file).write_text(json.dumps(config))
    return folders
