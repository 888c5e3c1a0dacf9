"""`hf_overrides`: a user's changes to a model's config."""

import logging
from collections.abc import Mapping
from typing import Any

from forerun.config.checks import is_number, merged, suggestion
from forerun.errors import OptionError

_Config = dict[str, Any]

_SPELLINGS = ("rope_scaling", "rope_parameters")
_POSITIONS, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
# What describes the model's own frequencies, and so outlives a change of scaling.
_UNSCALED = (
    *("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    "frequency_divisors",
)

_log = logging.getLogger("forerun")


def overridden(config: _Config, overrides: Mapping[str, Any]) -> _Config:
    """`config` has its text_config at the top already, so the overrides' goes there too."""
    changes = dict(overrides)
    if isinstance(changes.get("text_config"), dict):
        changes = changes.pop("text_config") | changes
    rope = _take_rope(changes)
    for key in sorted(changes.keys() - config.keys() - {*_SPELLINGS, "rope_theta", _POSITIONS}):
        _log.warning("hf_overrides adds %r to the config%s", key, suggestion(key, config))
    config = merged(config, changes)
    if not rope:
        return config
    return _with_rope(config, rope, may_lengthen=_POSITIONS not in changes)


def _take_rope(changes: _Config) -> _Config:
    """One flat object, from either spelling. Changes for each kind of layer stay where they are."""
    rope = {"rope_theta": changes["rope_theta"]} if "rope_theta" in changes else {}
    for key in _SPELLINGS:
        if key not in changes or _is_by_kind(changes[key]):
            continue
        given = changes.pop(key)
        if not isinstance(given, dict | None):
            raise OptionError(f"hf_overrides: {key} must be a mapping or null", "hf_overrides")
        rope |= {"rope_type": "default"} if given is None else given
    return rope


def _with_rope(config: _Config, changes: _Config, may_lengthen: bool) -> _Config:
    """A model with several kinds of layer scales only those that see the whole context."""
    kinds: Any = config.get("rope_parameters")
    old = kinds.get("full_attention") if _is_by_kind(kinds) else config.get("rope_scaling") or kinds
    old = old if isinstance(old, dict) else {}
    if changes.keys() & {"rope_type", "type"} and _type_of(changes) != _type_of(old):
        old = {key: old[key] for key in _UNSCALED if key in old}
    rope = old | changes
    if "factor" in changes and _type_of(rope) == "default":
        rope["rope_type"] = "linear"  # as in llama.cpp, where the factor has a flag of its own
    if may_lengthen and "factor" in changes:
        config, rope = _lengthened(config, rope)
    if _is_by_kind(kinds):
        return config | {"rope_parameters": kinds | {"full_attention": rope}}
    return config | {"rope_scaling": rope}


def _lengthened(config: _Config, rope: _Config) -> tuple[_Config, _Config]:
    """The commands on model cards turn YaRN on and ask for its context, with no further key."""
    positions, factor = config.get(_POSITIONS, 0), rope.get("factor", 0)
    original = rope.get(_ORIGINAL, positions)
    stretches = _type_of(rope) in ("yarn", "linear")
    if not (stretches and all(is_number(it, 1, 2**40) for it in (positions, factor, original))):
        return config, rope
    longer = max(positions, int(original * factor))
    return config | {_POSITIONS: longer}, rope | {_ORIGINAL: original}


def _type_of(rope: _Config) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def _is_by_kind(rope: object) -> bool:
    return isinstance(rope, dict) and any(isinstance(it, dict) for it in rope.values())
