"""Which reader a layer's tensors call for."""

import re

from forerun.models.quantized.compressed import CompressedTensor
from forerun.models.quantized.fp8 import FP8_TYPES, Fp8Tensor
from forerun.models.quantized.gptq import AwqTensor, GptqTensor
from forerun.models.quantized.parts import Part, Parts
from forerun.models.quantized.schemes import Scheme
from forerun.models.tensors import StoredTensor

PACKED_WEIGHTS = "qweight", "weight_packed"  # in place of a layer's `weight`
# Some of these add nothing to the config, and are never read.
COMPANIONS = (
    *PACKED_WEIGHTS,
    *("qzeros", "scales", "g_idx"),
    *("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx", "weight_shape"),
)
# For engines that round activations or the cache with fixed scales.
ACTIVATION_SCALE = re.compile(
    r"[._](input|output|activation|act|q|k|v|kv|prob)_(scale(_ub)?|zero_point)$|_proj\.[kv]_bias$"
)


def open_quantized(parts: Parts, scheme: Scheme) -> StoredTensor | None:
    """None for a layer that was left in floats."""
    weight = parts.find("weight")
    if weight and weight.dtype in FP8_TYPES:
        return Fp8Tensor.of(parts, "weight", scheme)
    if scheme.method in ("awq", "gptq") and parts.find("qweight"):
        return (AwqTensor if scheme.method == "awq" else GptqTensor)(parts, scheme)
    has_integers = parts.find("weight_packed") or (weight and weight.dtype == "I8")
    if scheme.method == "compressed-tensors" and has_integers:
        return CompressedTensor(parts, scheme)
    return None


def is_blank_bias(bias: Part) -> bool:
    """AutoGPTQ gives zeros to every layer that has no bias."""
    return bias.dtype in ("F32", "F16", "BF16") and not bias.whole().any()
