"""The heads that `forerun train-head` makes. docs/internals/training.md gives the format."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Ops, Tensor
from forerun.config.checks import brief
from forerun.models.attention import Attention, AttentionShape, read_window
from forerun.models.checkpoint import Checkpoint
from forerun.models.families.llama import LlamaLayer
from forerun.models.feed_forward import Mlp
from forerun.models.heads.blocks.head import BlockHead
from forerun.models.heads.mtp import MtpHead
from forerun.models.model import Model, Mtp
from forerun.models.weights import Weights

ARCHITECTURE = "ForerunHead"
VERSION_KEY, VERSION = "forerun_head_version", 1
COMMON_IDS, HINT, HINT_CENTRE = "common_ids", "hint", "hint_centre"
LAYOUT = {
    "embedding_norm": "embedding_norm",
    "state_norm": "state_norm",
    "projection": "projection",
    "layer": "layer",
    "final_norm": "norm",
}


_SAMPLED = 32  # weights from each matrix
# Rounding to bf16 moves a weight by 0.2%, and four bits by a tenth. Fine-tuning lies between.
_FLOAT_TOLERANCE, _QUANTIZED_TOLERANCE = 0.005, 0.3


class _Origin:
    """Refuses a head that is unfinished, newer, or made for another model."""

    def __init__(self, own: Checkpoint, target: Model, target_checkpoint: Checkpoint) -> None:
        version = own.integer(VERSION_KEY)
        own.require(version <= VERSION, f"the head has format {version}, from a newer Forerun")
        self._own, self._target, self._target_checkpoint = own, target, target_checkpoint
        self._made_for = f"this head was made for another model, {brief(own.config.get('target'))}"
        shape = own.integer("hidden_size"), own.integer("vocab_size")
        own.require(shape == (target.hidden, target.vocab_size), self._made_for)
        own.require(
            own.files.find("model.safetensors"),
            "the head has no weights yet; its train-head command resumes it",
        )

    def check_weights(self) -> None:
        """A head that was made for an adapter's base still guesses well with the adapter."""
        from forerun.models.lora.checkpoint import unadapted

        own, target = self._own, self._target_checkpoint
        found = (fingerprint(it, self._target) for it in (target, unadapted(target)))
        stored = own.config.get("fingerprint")
        own.require(any(fingerprint_matches(stored, it) for it in found), self._made_for)

    def common_ids(self, count_key: str) -> NDArray[np.int64]:
        own, size = self._own, self._target.vocab_size
        ids = own.ids(COMMON_IDS, own.integer(count_key, most=size))
        own.require(ids.min() >= 0 and ids.max() < size, f"{COMMON_IDS} leaves the vocabulary")
        return ids


class TrainedBlock(BlockHead):
    def __init__(self, own: Checkpoint, target: Model, target_checkpoint: Checkpoint) -> None:
        self._origin = _Origin(own, target, target_checkpoint)
        super().__init__(own, target)

    def is_usable(self) -> bool:
        self._origin.check_weights()
        return True

    def declare(self, weights: Weights) -> None:
        self.common_ids = self._origin.common_ids("common_vocab_size")
        super().declare(weights)


class TrainedHead(MtpHead):
    """MTP's layout with a Llama layer and a hint. Its states are those before the final norm."""

    _passes_on_normed = False

    def __init__(self, own: Checkpoint, target: Model, target_checkpoint: Checkpoint) -> None:
        self._origin = _Origin(own, target, target_checkpoint)
        mlp = Mlp(own.integer("intermediate_size"))
        mlp.check(own)
        super().__init__(own, target, Mtp(**LAYOUT, feed_forward=mlp))
        kind = Attention(window=read_window(own))
        self.attention = AttentionShape(own, kind, target.hidden, target.epsilon)
        self._layer_type = LlamaLayer

    def is_usable(self) -> bool:
        self._origin.check_weights()
        return True

    def declare(self, weights: Weights) -> None:
        super().declare(weights)
        hidden = self.target.hidden
        self._hint = weights.linear({HINT: hidden}, hidden)
        self.hint_centre = weights.vector(f"{HINT_CENTRE}.weight", hidden)
        self.common_ids = self._origin.common_ids("draft_vocab_size")

    def state(self, ops: Ops, target_states: Sequence[Tensor]) -> Tensor:
        return target_states[-2]

    def _hinted(self, ops: Ops, residual: Tensor) -> Tensor:
        return self._hint(ops, ops.input(self.target.hidden), residual)


def fingerprint(checkpoint: Checkpoint, model: Model) -> dict[str, Any]:
    """From several kinds of matrix and depths, since a fine-tune may change only some."""
    hidden, tensors = model.hidden, {}
    for at in (0, model.depth // 2, model.depth - 1):
        shapes: dict[str, tuple[int, int]] = {}
        if isinstance(shape := model.mixer_at(at), AttentionShape):
            values = {"self_attn.v_proj": (shape.kv_heads * shape.head_dim, hidden)}
            shapes |= (
                values if model.has_v_proj else {"self_attn.o_proj": (hidden, shape.out_width)}
            )
        if isinstance(mlp := model.feed_forwards[at], Mlp):
            shapes["mlp.down_proj"] = (hidden, mlp.width)
        for part, own in shapes.items():
            tensors[f"{at}.{part}"] = checkpoint.tensor(f"model.layers.{at}.{part}.weight", own)
    return {
        "quantized": any(it.dtype not in ("f32", "f16", "bf16") for it in tensors.values()),
        "weights": {name: it.floats(0, 1)[0, :_SAMPLED].tolist() for name, it in tensors.items()},
    }


def fingerprint_matches(stored: object, own: dict[str, Any]) -> bool:
    """A hash would refuse the same model in another format."""
    match stored:
        case {"quantized": bool(quantized), "weights": dict(weights)}:
            allowed = _QUANTIZED_TOLERANCE if quantized or own["quantized"] else _FLOAT_TOLERANCE
            return weights.keys() == own["weights"].keys() and all(
                _is_close(weights[name], it, allowed) for name, it in own["weights"].items()
            )
    return False


def _is_close(stored: object, own: list[float], allowed: float) -> bool:
    return (
        isinstance(stored, list)
        and [type(it) for it in stored] == [float] * len(own)
        and math.dist(stored, own) <= allowed * math.hypot(*own)
    )
