"""Tensors that the converter may lay one under another, in a tensor of another name."""

from collections.abc import Container
from typing import NamedTuple

from forerun.models.settings import Settings


class Part(NamedTuple):
    fused: str
    first_row: int
    all_rows: int  # of the fused tensor, or of each expert in it


def fused_part(name: str, stored: Container[str], settings: Settings) -> Part | None:
    """Where the tensor `name` lies, if the file has it only as a part of another."""
    if name in stored or name.count(".") != 3:
        return None
    block, layer, own, suffix = name.split(".")
    if sizes := settings.config.get("per_layer_config", {}).get(layer):
        settings = Settings(settings.name, settings.config | sizes)
    fusion, parts = _fusion_of(own, settings)
    fused = f"{block}.{layer}.{fusion}.{suffix}"
    if fused not in stored:
        return None
    rows = list(parts.values())
    return Part(fused, sum(rows[: list(parts).index(own)]), sum(rows))


def _fusion_of(part: str, settings: Settings) -> tuple[str | None, dict[str, int]]:
    """Its name, and the rows of each part in order."""
    size = settings.integer
    is_hybrid = "linear_num_value_heads" in settings.config  # Qwen's, whose queries hold a gate
    match part:
        case "attn_q" | "attn_k" | "attn_v":
            queries = size("num_attention_heads") * size("head_dim") * (1 + is_hybrid)
            keys = size("num_key_value_heads") * size("head_dim")
            return "attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        case "attn_qkv" | "attn_gate" if is_hybrid:
            keys = size("linear_num_key_heads") * size("linear_key_head_dim")
            values = size("linear_num_value_heads") * size("linear_value_head_dim")
            return "attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values}
        case "ssm_beta" | "ssm_alpha":
            heads = size("linear_num_value_heads")
            return "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}
        case "ffn_gate_exps" | "ffn_up_exps":
            width = size("moe_intermediate_size", settings.config.get("intermediate_size"))
            return "ffn_gate_up_exps", {"ffn_gate_exps": width, "ffn_up_exps": width}
    return None, {}
