"""A few Qwen3 layers over a block of masks, with keys and values from the target's states."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from forerun.backends.contract import Ops, OptionalOps, Tensor
from forerun.batch import Slot, SlotTable
from forerun.models.attention import AttentionLayer
from forerun.models.cache_layout import LayerCache
from forerun.models.cache_manager import KVCacheManager
from forerun.models.checkpoint import Checkpoint
from forerun.models.heads.blocks.config import BlockConfig, Sight
from forerun.models.heads.blocks.transitions import Transitions
from forerun.models.heads.head import Head
from forerun.models.model import Model
from forerun.models.weights import Weights

_WHOLE = Sight(window=0, two_way=True)
# The planner's calibration does the confidence head's job, and the rest serve training.
_UNUSED = ("confidence_head.", "conf_proj.", "verifier_", "t2d", "d2t", "rotary_emb.")

Sublayer = Callable[[Tensor, Tensor | None], Tensor]  # of its input, and a residual to add


class _Wrapper:
    """The norm before a sublayer and the residual after it. DFlash2 also convolves on both sides,
    with corrections that come from the input."""

    def __init__(self, config: BlockConfig, weights: Weights, norm: str, conv: str) -> None:
        hidden, taps = config.attention.hidden, config.conv_taps
        self._gains, self._epsilon = weights.vector(norm, hidden), config.attention.epsilon
        self._convolves = taps > 0
        if taps:
            self._bases = weights.array(f"{conv}.base_kernel", 2, taps, hidden)
            width = taps * config.conv_groups
            sides = {f"{conv}.{side}": [width] for side in ("before", "after")}
            weights.split(f"{conv}.kernel_projection", sides, hidden)
            self._corrections = [weights.linear({side: width}, hidden) for side in sides]

    def __call__(self, ops: OptionalOps, x: Tensor, sublayer: Sublayer) -> Tensor:
        normed = ops.rms_norm(x, self._gains, self._epsilon)
        if not self._convolves:
            return sublayer(normed, x)
        before, after = (it(ops, normed) for it in self._corrections)
        result = sublayer(ops.block_conv(normed, before, self._bases[0]), None)
        return ops.add(x, ops.block_conv(result, after, self._bases[1]))


class _Layer:
    def __init__(self, config: BlockConfig, weights: Weights, at: str) -> None:
        hidden = config.attention.hidden
        self.attention = AttentionLayer(config.attention, weights, f"{at}.self_attn.", hidden)
        self._mlp = config.mlp.declare(weights, f"{at}.mlp.", hidden)
        self._first = _Wrapper(
            config, weights, f"{at}.input_layernorm.weight", f"{at}.attention_conv"
        )
        self._second = _Wrapper(
            config, weights, f"{at}.post_attention_layernorm.weight", f"{at}.mlp_conv"
        )

    def __call__(self, ops: OptionalOps, x: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        def attend(normed: Tensor, residual: Tensor | None) -> Tensor:
            attended = self.attention.attend(ops, normed, rotations, cache)
            return self.attention.out(ops, attended, residual)

        return self._second(ops, self._first(ops, x, attend), functools.partial(self._mlp, ops))


class BlockHead(Head):
    """Its entries for a token come from the target's states for that token, so a page's hash covers
    them and it needs no other state. A block's own entries are thrown away."""

    optional_operations = ("block_conv", "layer_attention", "add", "scale", "soft_cap")
    transitions: Transitions | None

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        super().__init__(checkpoint, target)
        self.config = config = BlockConfig(checkpoint, target)
        checkpoint.require(checkpoint.has_weights, "the drafter has no model.safetensors")
        checkpoint.require(
            checkpoint.files.size("mask_embedding.pt") is None,
            "its mask's embedding is a pickle, which is never loaded; use the drafter's GGUF",
        )
        self.method, self.depth = config.method, len(config.sights)
        self.cache_spec = config.attention.cache_spec
        self._narrow_sights = [it for it in dict.fromkeys(config.sights) if it != _WHOLE]

    def declare(self, weights: Weights) -> None:
        config, stored, hidden = self.config, self.checkpoint, self.target.hidden
        self._fc = weights.linear({"fc": hidden}, len(config.taps) * hidden)
        self._context_norm = weights.vector("hidden_norm.weight", hidden)
        self._layers = [_Layer(config, weights, f"layers.{at}") for at in range(self.depth)]
        self._norm = weights.vector("norm.weight", hidden)
        self._embedding = self.declare_tables(weights, config.vocab_size)
        self.transitions = Transitions.of(config, weights, self.target.vocab_size, self.target_ids)
        # Verification would hide the fault, and leave a drafter that only costs time.
        unknown = sorted(it for it in stored.unread() if not it.startswith(_UNUSED))
        stored.require(
            not unknown, f"this variant, with the tensor {unknown[:1]}, is not supported"
        )

    def use_cache(self, kv: KVCacheManager) -> None:
        cache, narrow = (
            kv.new_cache(self.config.attention.cache_shape(self.depth)),
            self._narrow_sights,
        )
        self._caches = [
            LayerCache(cache, at, None if sight == _WHOLE else narrow.index(sight))
            for at, sight in enumerate(self.config.sights)
        ]

    def slot_table(self, slots: Sequence[Slot]) -> SlotTable:
        table = SlotTable.of(slots)
        views = (replace(table, **sight._asdict()) for sight in self._narrow_sights)
        return replace(table, two_way=True, sliding=tuple(views))

    def store(self, ops: Ops, target_states: Sequence[Tensor]) -> None:
        """Keys and values need no attention, so the target's own pass writes them."""
        shape = self.config.attention
        tapped = functools.reduce(ops.join, [target_states[it] for it in self.config.taps])
        context = ops.rms_norm(self._fc(ops, tapped), self._context_norm, shape.epsilon)
        rotations = shape.rotations(ops)
        for layer, cache in zip(self._layers, self._caches, strict=True):
            layer.attention.store(ops, context, rotations, cache)

    def forward(self, ops: Ops) -> Tensor:
        """The final states of the rows that guess."""
        config, own = self.config, cast(OptionalOps, ops)
        is_targets = config.embeds_as_target and self._embedding is self.target.embedding
        x = self.target.embed(ops) if is_targets else ops.embed(self._embedding)
        rotations = config.attention.rotations(ops)
        if config.embedding_scale != 1:
            x = own.scale(x, config.embedding_scale)
        for layer, cache in zip(self._layers, self._caches, strict=True):
            x = layer(own, x, rotations, cache)
        return ops.rms_norm(ops.output_rows(x), self._norm, config.attention.epsilon)
