"""The `rope_parameters` that a GGUF's keys and tensors imply."""

import logging
import math
from typing import Any

from forerun.errors import ModelError
from forerun.models.gguf.layout import Layout
from forerun.models.gguf.metadata import Metadata
from forerun.models.gguf.names import ROPE_DIVISORS

# llama.cpp's converter may write these, but it runs most architectures with these values.
_FIXED_YARN = {"yarn_attn_factor": 1, "yarn_ext_factor": 1, "yarn_log_multiplier": 0}


def rope_parameters(
    keys: Metadata,
    layout: Layout,
    head_dim: int,
    reads_log_multiplier: bool = False,
    truncates: bool = True,
) -> dict[str, Any]:
    """`keys` are the architecture's. The caller may read YaRN's multiplier itself."""
    keys = keys.under("rope")
    turning = keys.integer("dimension_count", head_dim)
    share = turning / head_dim
    if int(share * head_dim) < turning:  # rounding would lose a dimension
        share = math.nextafter(share, 1)
    rope: dict[str, Any] = {
        "rope_theta": keys.number("freq_base", 10_000.0),
        "partial_rotary_factor": share,
    }
    if ROPE_DIVISORS in layout.tensors:
        rope["frequency_divisors"] = tuple(divisors(layout, ROPE_DIVISORS, turning // 2))
    scaling = keys.under("scaling")
    scaling.only("type", "none", "linear", "yarn")
    rope["gguf_attn_factor"] = scaling.number("attn_factor", 1.0)
    if not rope["gguf_attn_factor"]:
        raise scaling.refusal("attn_factor", "must be above 0")
    kind = scaling.text("type", "linear")
    factor = scaling.number("factor", keys.number("scale_linear", 0.0))  # its older name
    if kind == "none" or not factor:
        return rope
    read = "yarn_log_multiplier" if reads_log_multiplier else None
    ignored = [key for key, it in _FIXED_YARN.items() if key != read and scaling.differs(key, it)]
    if kind == "yarn" and ignored:
        logging.getLogger("forerun").warning(
            "%s: ignoring its %s, as llama.cpp does", layout.name, " and ".join(ignored)
        )
    return rope | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": scaling.integer("original_context_length", 0, 0)
        or None,
        "beta_fast": scaling.number("yarn_beta_fast", 0.0) or None,
        "beta_slow": scaling.number("yarn_beta_slow", 0.0) or None,
        "truncate": scaling.flag("yarn_truncate", truncates),
    }


def divisors(layout: Layout, name: str, pairs: int) -> list[float]:
    values: list[float] = layout.peek(name, pairs).tolist()
    if not all(0 < value < math.inf for value in values):
        raise ModelError(f"{layout.name}: {name} must be positive numbers")
    return values
