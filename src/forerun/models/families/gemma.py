"""Gemma 3: five sliding layers to each full one, with a norm on both sides of every block."""

from typing import Any, cast

import numpy as np

from forerun.backends.contract import Cache, Floats, Ops, OptionalOps, Tensor
from forerun.models.attention import Attention
from forerun.models.decoder import Decoder, SlidingGroup
from forerun.models.feed_forward import Mlp
from forerun.models.rope import Rope, read_rope
from forerun.models.settings import Settings
from forerun.models.weights import Weights

SLIDING, FULL = "sliding_attention", "full_attention"
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class Gemma3(Decoder):
    optional_operations = ("add", "scale", "geglu", "sliding_attention")

    def __init__(self, settings: Settings) -> None:
        settings = settings.with_defaults(**_DEFAULTS)
        settings.only("hidden_activation", "gelu_pytorch_tanh")
        settings.only("final_logit_softcapping")
        settings.only("attn_logit_softcapping")
        settings.only("use_bidirectional_attention", False)
        bias = settings.flag("attention_bias", False)
        self.mlp = Mlp(settings.integer("intermediate_size"))
        ropes = _rope_configs(settings)
        super().__init__(
            Settings(settings.name, ropes[FULL] | {"hidden_act": None}),
            Attention(qkv_bias=bias, out_bias=bias),
            lambda _: self.mlp,
        )
        self.norm_offset = 0.0 if settings.flag("gguf_norms", False) else 1.0
        self.scale = settings.number("query_pre_attn_scalar", least=1e-6) ** -0.5
        self._ropes: dict[str, Rope] = {
            kind: read_rope(config, self.attention.head_dim) for kind, config in ropes.items()
        }
        self._kinds = _layer_types(settings, self.depth)
        self.cache_shape = self.attention.cache_shape(max(self._kinds.count(FULL), 1))
        if layers := self._kinds.count(SLIDING):
            window = settings.integer("sliding_window", most=2**30)
            self.sliding_group = SlidingGroup(window, self.attention.cache_shape(layers))

    def declare(self, weights: Weights) -> None:
        self.embedding, self.output = weights.vocabulary_tables(
            "model.embed_tokens", "lm_head", self.vocab_size, self.hidden, self._tied
        )
        self._blocks = [_Block(self, weights, f"model.layers.{at}.") for at in range(self.depth)]
        self.norm = weights.vector("model.norm.weight", self.hidden) + self.norm_offset

    def forward(self, ops: Ops, cache: Cache, every_row: bool = False) -> list[Tensor]:
        ops = cast(OptionalOps, ops)
        rotations = {
            kind: ops.rotations(it.frequencies, it.scale) for kind, it in self._ropes.items()
        }
        states = [ops.scale(ops.embed(self.embedding), self.hidden**0.5)]
        for index, (block, kind) in enumerate(zip(self._blocks, self._kinds, strict=True)):
            x, layer = states[-1], self._kinds[:index].count(kind)
            qkv = block.qkv(ops, x, rotations[kind])
            if kind == SLIDING:
                attended = ops.sliding_attention(qkv, self.sliding_cache, layer, self.scale)
            else:
                attended = ops.attention(qkv, cache, layer, self.scale)
            if index == self.depth - 1 and not every_row:
                x, attended = ops.output_rows(x), ops.output_rows(attended)
            states.append(block.finish(ops, attended, x))
        return [*states, ops.rms_norm(states[-1], self.norm, self.epsilon)]


class _Block:
    def __init__(self, model: Gemma3, weights: Weights, prefix: str) -> None:
        def norm(name: str, size: int = model.hidden) -> Floats:
            return weights.vector(f"{prefix}{name}.weight", size) + model.norm_offset

        self._shape = shape = model.attention
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        qkv = {f"{prefix}self_attn.{name}_proj": it * shape.head_dim for name, it in heads.items()}
        out = {f"{prefix}self_attn.o_proj": model.hidden}
        gate_up = {f"{prefix}mlp.{name}_proj": model.mlp.width for name in ("gate", "up")}
        qk_norms = [norm(f"self_attn.{name}_norm", shape.head_dim) for name in "qk"]

        self._pre_attention = norm("input_layernorm")
        self._qkv = weights.linear(qkv, model.hidden, shape.kind.qkv_bias)
        self._qk_norms = np.repeat(qk_norms, [shape.heads, shape.kv_heads], axis=0)
        self._out = weights.linear(out, shape.heads * shape.head_dim, shape.kind.out_bias)
        self._post_attention = norm("post_attention_layernorm")
        self._pre_mlp = norm("pre_feedforward_layernorm")
        self._gate_up = weights.linear(gate_up, model.hidden)
        self._down = weights.linear({f"{prefix}mlp.down_proj": model.hidden}, model.mlp.width)
        self._post_mlp = norm("post_feedforward_layernorm")

    def qkv(self, ops: Ops, x: Tensor, rotations: Tensor) -> Tensor:
        shape = self._shape
        qkv = self._qkv(ops, ops.rms_norm(x, self._pre_attention, shape.epsilon))
        qkv = ops.norm_heads(qkv, self._qk_norms, shape.epsilon)
        return ops.rope(qkv, rotations, shape.heads + shape.kv_heads, shape.head_dim, False)

    def finish(self, ops: OptionalOps, attended: Tensor, x: Tensor) -> Tensor:
        x = ops.add(x, self._post_norm(ops, self._out(ops, attended), self._post_attention))
        inner = ops.geglu(self._gate_up(ops, ops.rms_norm(x, self._pre_mlp, self._shape.epsilon)))
        return ops.add(x, self._post_norm(ops, self._down(ops, inner), self._post_mlp))

    def _post_norm(self, ops: Ops, x: Tensor, gains: Floats) -> Tensor:
        """Its result overflows float16. A norm of one head stays in float32 on every backend."""
        return ops.norm_heads(x, gains[None], self._shape.epsilon)


def _layer_types(settings: Settings, depth: int) -> list[str]:
    if (kinds := settings.config.get("layer_types")) is None:
        period = settings.integer("sliding_window_pattern", 6)
        return [SLIDING if (index + 1) % period else FULL for index in range(depth)]
    settings.require(
        isinstance(kinds, list) and [it in (SLIDING, FULL) for it in kinds] == [True] * depth,
        f"layer_types must give {SLIDING} or {FULL} for each of {depth} layers",
    )
    return list(kinds)


def _rope_configs(settings: Settings) -> dict[str, dict[str, Any]]:
    """For each kind of layer, the config as a model with one RoPE would have it."""
    config, given = settings.config, settings.config.get("rope_parameters") or {}
    is_by_kind = isinstance(given, dict) and given.keys() <= {FULL, SLIDING}
    settings.require(is_by_kind, "rope_parameters must have an object for each kind of layer")
    parts = given.get(FULL) or {}, given.get(SLIDING) or {}, config.get("rope_scaling") or {}
    settings.require(all(isinstance(it, dict) for it in parts), "RoPE's settings must be objects")
    full, sliding, scaling = parts
    ropes = {
        FULL: {"rope_theta": settings.number("rope_theta", 1e6)} | full | scaling,
        SLIDING: {"rope_theta": settings.number("rope_local_base_freq", 1e4)} | sliding,
    }
    return {kind: config | {"rope_scaling": rope} for kind, rope in ropes.items()}
