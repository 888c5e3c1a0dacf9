"""Rotary position frequencies, from either spelling of a model's config."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.models.settings import Settings

_Settings = dict[str, Any]
_Frequencies = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: NDArray[np.float32]  # radians per position, for each pair that turns
    scale: float  # multiplies cos and sin
    long: tuple[float, NDArray[np.float32]] | None = None  # LongRoPE's, beyond that many tokens

    def frequencies_for(self, max_len: int) -> NDArray[np.float32]:
        return self.long[1] if self.long and max_len > self.long[0] else self.frequencies


def read_rope(config: dict[str, Any], head_dim: int, may_be_partial: bool = False) -> Rope:
    settings = rope_settings(config)
    kind = settings.get("rope_type", settings.get("type", "default"))
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ModelError(f"RoPE type {kind!r} is not supported (supported: {', '.join(_KINDS)})")
    share = 1 if kind == "proportional" else _positive(settings, "partial_rotary_factor", 1.0)
    if share > 1 or (share < 1 and not may_be_partial):
        raise ModelError(f"a partial_rotary_factor of {share} is not supported for this model")
    head_dim = int(head_dim * share)
    if head_dim % 2 or not head_dim:
        raise ModelError(f"RoPE needs an even head_dim, not {head_dim}")
    if _positive(settings, "rope_theta") <= 1:
        raise ModelError(f"rope_theta must be above 1, not {settings['rope_theta']}")
    unscaled = _positive(settings, "rope_theta") ** (-np.arange(0, head_dim, 2) / head_dim)
    frequencies, scale = _KINDS[kind](unscaled, settings)
    # How a GGUF gives Llama 3's scaling. No config.json can hold a tuple.
    if isinstance(divisors := settings.get("frequency_divisors"), tuple):
        frequencies = frequencies / divisors
    scale *= _positive(settings, "gguf_attn_factor", 1.0)  # on top of any kind's own
    long = None
    if kind == "longrope":
        original = _positive(settings, "original_max_position_embeddings")
        long = (
            original,
            (unscaled / _factors(settings, "long_factor", len(unscaled))).astype(np.float32),
        )
    return Rope(frequencies.astype(np.float32), scale, long)


def with_default_rope(settings: Settings, rope: _Settings) -> Settings:
    """`rope` serves a config that has neither spelling."""
    if settings.config.get("rope_parameters") or settings.config.get("rope_scaling"):
        return settings
    return Settings(settings.name, settings.config | {"rope_parameters": rope})


def rope_settings(config: _Settings) -> _Settings:
    """One flat dict with no nulls. Later layers win, in the order that transformers gives them."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    nested = config.get(key) or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise ModelError(f"{key} in config.json must be one flat object for all layers")
    original = "original_max_position_embeddings"
    layers = [
        {"rope_theta": 10_000.0, original: config.get("max_position_embeddings")},
        {
            name: config.get(name)
            for name in ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
        },
        nested,
        {original: config.get(original)},
    ]
    return {name: value for layer in layers for name, value in layer.items() if value is not None}


def _positive(settings: _Settings, key: str, default: float | None = None) -> float:
    value: Any = settings.get(key, default)
    if type(value) not in (int, float) or not 0 < value < 1e308:
        raise ModelError(f"the RoPE setting {key} must be a positive number, not {value!r}")
    return float(value)


def _default(frequencies: _Frequencies, settings: _Settings) -> tuple[_Frequencies, float]:
    return frequencies, 1.0


def _linear(frequencies: _Frequencies, settings: _Settings) -> tuple[_Frequencies, float]:
    return frequencies / _positive(settings, "factor"), 1.0


def _llama3(frequencies: _Frequencies, settings: _Settings) -> tuple[_Frequencies, float]:
    """Slow the pairs that turn few times over the trained context, and leave the fast ones."""
    turns = frequencies * _positive(settings, "original_max_position_embeddings") / math.tau
    few, many = _positive(settings, "low_freq_factor"), _positive(settings, "high_freq_factor")
    slowed = 1 - _ramp(turns, few, many)
    return _blend(frequencies, slowed, _positive(settings, "factor")), 1.0


def _yarn(frequencies: _Frequencies, settings: _Settings) -> tuple[_Frequencies, float]:
    """Peng et al., arXiv 2309.00071. Published checkpoints ramp over the pair's index."""
    context = _positive(settings, "original_max_position_embeddings")
    if "factor" in settings:
        factor = _positive(settings, "factor")
    else:
        factor = _positive(settings, "max_position_embeddings") / context
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(context / (times * math.tau), settings["rope_theta"])

    first = pair_that_turns(_positive(settings, "beta_fast", 32.0))
    last = pair_that_turns(_positive(settings, "beta_slow", 1.0))
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    slowed = _ramp(np.arange(pairs, dtype=np.float64), max(first, 0), min(last, 2 * pairs - 1))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    scale = gain(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = gain(_positive(settings, "mscale")) / gain(_positive(settings, "mscale_all_dim"))
    return _blend(frequencies, slowed, factor), _positive(settings, "attention_factor", scale)


def _longrope(frequencies: _Frequencies, settings: _Settings) -> tuple[_Frequencies, float]:
    """Ding et al., arXiv 2402.13753. This is its table for short contexts."""
    short = frequencies / _factors(settings, "short_factor", len(frequencies))
    context = _positive(settings, "original_max_position_embeddings")
    factor = _positive(settings, "factor", _positive(settings, "max_position_embeddings") / context)
    scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(context, 2)))
    return short, _positive(settings, "attention_factor", scale)


def _proportional(frequencies: _Frequencies, settings: _Settings) -> tuple[_Frequencies, float]:
    """Only the fastest pairs turn, at the rates that they have in a whole head."""
    turning = np.arange(len(frequencies)) < int(
        _positive(settings, "partial_rotary_factor", 1.0) * len(frequencies)
    )
    return frequencies * turning / _positive(settings, "factor", 1.0), 1.0


def _factors(settings: _Settings, key: str, count: int) -> _Frequencies:
    values = settings.get(key)
    if not isinstance(values, list) or len(values) != count:
        raise ModelError(f"longrope's {key} must be a list of {count} numbers")
    return np.array([_positive({key: value}, key) for value in values])


def _ramp(values: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    """0 at `low` and 1 at `high`; a step if they are equal."""
    return np.clip((values - low) / (high - low or 1e-3), 0, 1)


def _blend(frequencies: _Frequencies, slowed: NDArray[np.float64], factor: float) -> _Frequencies:
    return frequencies * (1 - slowed + slowed / factor)


_KINDS: dict[str, Callable[[_Frequencies, _Settings], tuple[_Frequencies, float]]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
