"""The attention layer that all families share."""

from dataclasses import dataclass

import numpy as np

from forerun.backends.contract import CacheShape, Floats, Ops, Tensor
from forerun.models.cache_layout import KvSpec, LayerCache
from forerun.models.rope import read_rope
from forerun.models.settings import Settings
from forerun.models.weights import Weights

SLIDING, FULL = "sliding_attention", "full_attention"  # as a config's layer_types has them


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What a family's attention has. Its sizes and RoPE come from the usual settings."""

    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False  # an RMS norm over each query and key head
    interleaved_rope: bool = False  # pairs neighbours, and not the two halves of a head
    partial_rope: bool = False  # obeys partial_rotary_factor
    window: int = 0  # keys that a token sees, itself included; 0 for all


def read_window(settings: Settings, optional: bool = False) -> int:
    default, least = (0, 0) if optional else (None, 1)
    return settings.integer("sliding_window", default, least, most=2**30)


class AttentionShape:
    """The sizes, RoPE and window of one kind of layer. A model may have several."""

    def __init__(
        self,
        settings: Settings,
        kind: Attention,
        hidden: int,
        epsilon: float,
        scale: float | None = None,
        norm_offset: float = 0.0,
    ) -> None:
        self.kind, self.hidden, self.epsilon, self.norm_offset = kind, hidden, epsilon, norm_offset
        self.heads = settings.integer("num_attention_heads", most=1024)
        self.kv_heads = settings.integer("num_key_value_heads", self.heads)
        self.head_dim = settings.integer("head_dim", hidden // self.heads, most=1024)
        settings.require(
            self.heads % self.kv_heads == 0, "num_key_value_heads must divide num_attention_heads"
        )
        settings.require(self.head_dim % 2 == 0, "head_dim must be even")
        self.weight_count = 2 * (self.heads + self.kv_heads) * self.head_dim * hidden
        self.out_width, self.max_len = self.heads * self.head_dim, 0
        self.scale = scale or self.head_dim**-0.5
        self.cache_spec = KvSpec(self.kv_heads, self.head_dim, kind.window)
        self._rope = read_rope(settings.config, self.head_dim, kind.partial_rope)

    @property
    def frequencies(self) -> Floats:
        return self._rope.frequencies_for(self.max_len)

    def cache_shape(self, layers: int) -> CacheShape:
        return self.cache_spec.shape(layers)

    def rotations(self, ops: Ops) -> Tensor:
        return ops.rotations(self.frequencies, self._rope.scale)


class AttentionLayer:
    def __init__(
        self, shape: AttentionShape, weights: Weights, prefix: str, head_inputs: int | None = None
    ) -> None:
        """A draft head names its input's width, and gets keys that it can make without queries."""
        self._shape = shape
        kind, inputs = shape.kind, head_inputs or shape.hidden
        width, key_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        queries = {prefix + "q_proj": width}
        others = {prefix + "k_proj": key_width, prefix + "v_proj": key_width}
        if head_inputs:
            self._keys = weights.linear(others, inputs, kind.qkv_bias)
            self._qkv = weights.linear(queries, inputs, kind.qkv_bias).beside(self._keys)
        else:
            self._qkv = weights.linear(queries | others, inputs, kind.qkv_bias)
        self.out = weights.linear({prefix + "o_proj": shape.hidden}, width, kind.out_bias)
        self._norms = None
        if kind.head_norms:
            norms = [weights.vector(f"{prefix}{each}_norm.weight", shape.head_dim) for each in "qk"]
            self._norms = (
                np.repeat(norms, [shape.heads, shape.kv_heads], axis=0) + shape.norm_offset
            )

    def attend(self, ops: Ops, x: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        """Up to the output projection, which may need only some of the rows."""
        return cache.attend(ops, self.project(ops, x, rotations), self._shape.scale)

    def project(self, ops: Ops, x: Tensor, rotations: Tensor) -> Tensor:
        return self._position(ops, self._qkv(ops, x), rotations, self._shape.heads)

    def store(self, ops: Ops, x: Tensor, rotations: Tensor, cache: LayerCache) -> None:
        ops.store(self._position(ops, self._keys(ops, x), rotations, 0), cache.cache, cache.layer)

    def _position(self, ops: Ops, x: Tensor, rotations: Tensor, query_heads: int) -> Tensor:
        shape = self._shape
        heads = query_heads + shape.kv_heads
        if self._norms is not None:
            x = ops.norm_heads(x, self._norms[-heads:], shape.epsilon)
        return ops.rope(x, rotations, heads, shape.head_dim, shape.kind.interleaved_rope)
