"""Notices of weights that lie in a model's files and take no part in its results."""

import logging
import re

from forerun.models.checkpoint import ADAPTER, HEAD_COUNTS, Checkpoint

_LAYER = re.compile(r"(?:model\.layers|blk)\.(\d{1,9})\.")
_NAMED_MTP = re.compile(r"(?:model\.)?mtp[._]")
# RoPE's tables follow from the config, and Transformer Engine's state serves only training.
_HARMLESS = ("inv_freq", ".cos_cached", ".sin_cached", "._extra_state")

_log = logging.getLogger("forerun")


def note_unused(checkpoint: Checkpoint, depth: int, runs_own_head: bool) -> None:
    """Call it once the model, of `depth` layers, has named its tensors."""
    if checkpoint.has_adapter:
        _log.warning(
            "%s: %s is not used, so the model runs without its adapter; merge the two first",
            checkpoint.name,
            ADAPTER,
        )
    declared = (checkpoint.config.get(key) for key in HEAD_COUNTS)
    head_layers = max([int(runs_own_head), *(count for count in declared if type(count) is int)])

    def is_of_head(name: str) -> bool:
        if layer := _LAYER.match(name):
            return depth <= int(layer[1]) < depth + head_layers
        return bool(head_layers and _NAMED_MTP.match(name))

    unused = [it for it in checkpoint.unread() if not (it.endswith(_HARMLESS) or is_of_head(it))]
    if unused:
        _log.warning(
            "%s: tensor %s%s not used; the config may not match the weights",
            checkpoint.name,
            min(unused, key=_in_layer_order),
            f" and {len(unused) - 1} more are" if unused[1:] else " is",
        )


def _in_layer_order(name: str) -> tuple[int, str]:
    layer = _LAYER.match(name)
    return int(layer[1]) if layer else -1, name
