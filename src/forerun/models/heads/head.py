"""What every draft head does: it guesses from the target's states, and lives in its pages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Floats, Matrix, Ops, States, Tensor
from forerun.batch import Slot, SlotTable
from forerun.models.attention import AttentionShape
from forerun.models.cache_layout import KvSpec, LayerCache
from forerun.models.cache_manager import KVCacheManager
from forerun.models.checkpoint import Checkpoint
from forerun.models.families.llama import LlamaLayer
from forerun.models.model import Model
from forerun.models.settings import Settings
from forerun.models.weights import Weights


def require_fit(own: Settings, target: Model, *other_widths: str) -> None:
    """Any of the target's sizes that a head's config gives must be right."""
    widths = dict.fromkeys(("hidden_size", *other_widths), target.hidden)
    for key, wanted in (widths | {"vocab_size": target.vocab_size}).items():
        found = own.integer(key, wanted)
        own.require(found == wanted, f"the head's {key} is {found}, and the model's is {wanted}")


def flattened(settings: Settings, *keys: str) -> Settings:
    """With the settings that are nested under these keys."""
    config = settings.config
    for key in keys:
        nested = config.get(key) or {}
        settings.require(isinstance(nested, dict), f"{key} in config.json must be an object")
        config = config | nested
    return Settings(settings.name, config)


class Head(ABC):
    method: str
    # `declare` sets these.
    output: Matrix
    target_ids: NDArray[np.int64] | None = None  # of its own vocabulary, if it has one
    common_ids: NDArray[np.int64] | None = None  # of the target's, if it knows which those are
    cache_spec: KvSpec | None = None  # of its own layers of the cache, if it has any
    depth = 1  # those layers
    optional_operations: Sequence[str] = ()

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        self.checkpoint = checkpoint
        self.target = target

    def declare_tables(self, weights: Weights, draft_size: int) -> Matrix:
        """Sets the output layer, and gives the embedding. Published heads set tie_word_embeddings
        at random, so a table is the target's unless it is stored."""
        stored, target, hidden = self.checkpoint, self.target, self.target.hidden
        embedding, self.output = target.embedding, target.output
        if "embed_tokens.weight" in stored:
            embedding = weights.embedding("embed_tokens", target.vocab_size, hidden)
        if "lm_head.weight" in stored or draft_size < target.vocab_size:
            self.output = weights.output("lm_head", draft_size, hidden)
        if draft_size < target.vocab_size:
            self.target_ids = ids = np.arange(draft_size) + stored.ids("d2t", draft_size)
            stored.require(
                ids.min() >= 0 and ids.max() < target.vocab_size,
                "the head's d2t points outside the model's vocabulary",
            )
        return embedding

    def is_usable(self) -> bool:
        """Asked once the target is known to fit, since it opens the weights."""
        return True

    @abstractmethod
    def declare(self, weights: Weights) -> None:
        """Follows the target's."""

    @abstractmethod
    def use_cache(self, kv: KVCacheManager) -> None:
        """Precedes the recording of any pass."""

    @abstractmethod
    def slot_table(self, slots: Sequence[Slot]) -> SlotTable: ...


class StateHead(Head):
    """It guesses one token at a time, from a token and the state for the one before."""

    hint_centre: Floats | None = None  # if its passes take hints, as `hints` describes

    def state(self, ops: Ops, target_states: Sequence[Tensor]) -> Tensor:
        """What the head takes from a pass of the target."""
        return target_states[-1]

    @abstractmethod
    def store(self, ops: Ops, states: States) -> None:
        """Keys and values need no attention, so the target's own pass writes them."""

    @abstractmethod
    def forward(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The state for the next step, and the one for logits."""


class LayerHead(StateHead):
    """One layer with its own cache. Its entry for a token is stored in that token's place, so a
    page's hash covers it, and position 0 stays unseen."""

    _layer: LlamaLayer
    _norm: Floats
    _passes_on_normed: bool  # whether the next step takes the state after the norm

    def __init__(self, checkpoint: Checkpoint, target: Model, attention: AttentionShape) -> None:
        super().__init__(checkpoint, target)
        self.attention, self.cache_spec = attention, attention.cache_spec

    @abstractmethod
    def _inputs(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input and the residual, from the state before each token."""

    def _hinted(self, ops: Ops, residual: Tensor) -> Tensor:
        return residual

    def use_cache(self, kv: KVCacheManager) -> None:
        self._cache = LayerCache(kv.new_cache(self.attention.cache_shape(1)), 0)

    def slot_table(self, slots: Sequence[Slot]) -> SlotTable:
        return SlotTable.of(slots, self.attention.kind.window, first_seen=1)

    def store(self, ops: Ops, states: States) -> None:
        x, _ = self._inputs(ops, ops.recall(states))
        self._layer.self_attn.store(ops, x, self.attention.rotations(ops), self._cache)

    def forward(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self._inputs(ops, previous)
        attended = self._layer.attend(ops, x, self.attention.rotations(ops), self._cache)
        state = self._layer.finish(ops, attended, self._hinted(ops, residual))
        normed = ops.rms_norm(state, self._norm, self.attention.epsilon)
        return normed if self._passes_on_normed else state, normed
