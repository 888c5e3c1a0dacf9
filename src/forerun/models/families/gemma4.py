"""The text of Gemma 4: Gemma 3's layer, with wider heads in its full layers, and any of experts
beside the MLP, an embedding for each layer, and late layers that read earlier ones' cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from forerun.backends.contract import Floats, Glu, Matrix, Ops, OptionalOps, Routing, Tensor
from forerun.models.attention import FULL, SLIDING, Attention, AttentionShape, read_window
from forerun.models.cache_layout import CacheSpec, LayerCache
from forerun.models.families.gemma import GemmaLayer
from forerun.models.feed_forward import Experts, Forward, Mlp
from forerun.models.model import Model
from forerun.models.settings import Settings
from forerun.models.weights import Weights

_DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 512,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True, kw_only=True)
class _Experts(Experts):
    """The MLP beside them counts as the shared expert, and the layer runs it."""

    def declare(self, weights: Weights, prefix: str, hidden: int) -> Forward:
        router = weights.exact(prefix + "router.proj", self.count, hidden)
        scales = weights.vector(prefix + "router.per_expert_scale", self.count)
        prefixes = [f"{prefix}experts.{index}." for index in range(self.count)]
        matrices = weights.experts(prefixes, self.chosen, self.width, hidden)
        routing, zeros = Routing(self.chosen, False, True, 1.0, 1, 1), np.zeros_like(scales)

        def forward(ops: Ops, x: Tensor, routed: Tensor) -> Tensor:
            ops, scores = cast(OptionalOps, ops), ops.linear(routed, router)
            return ops.mixture(
                x, scores, routing, zeros, *matrices, ops.scale(x, 0.0), Glu("gelu"), scales
            )

        return forward


class Gemma4Layer(GemmaLayer):
    source: int | None = None  # the layer whose cache it reads, if it has none
    has_values = True  # or else its keys serve, before their gains and RoPE
    input_width = 0  # of its own embedding

    def declare(self, weights: Weights, name: str) -> None:
        super().declare(weights, name)
        hidden, width = self.mixer.hidden, self.input_width
        self._scalar = float(weights.vector(f"{name}.layer_scalar", 1)[0])
        if isinstance(self.feed_forward, Experts):
            self._experts = self.feed_forward.declare(weights, f"{name}.", hidden)
            self._router_norm = weights.vector(f"{name}.router.scale", hidden) * hidden**-0.5
            self._expert_norms = [
                weights.vector(f"{name}.{side}_feedforward_layernorm_{number}.weight", hidden)
                for side, number in (("post", 1), ("pre", 2), ("post", 2))
            ]
        if width:
            self._input_gate = weights.linear({f"{name}.per_layer_input_gate": width}, hidden)
            self._input_out = weights.linear({f"{name}.per_layer_projection": hidden}, width)
            self._input_norm = weights.vector(f"{name}.post_per_layer_input_norm.weight", hidden)

    def declare_attention(self, weights: Weights, at: str) -> None:
        shape, bias = self.mixer, self.mixer.kind.qkv_bias
        parts = {"q": shape.heads}
        gains: list[Floats] = [weights.vector(at + "q_norm.weight", shape.head_dim)] * shape.heads
        if self.source is None:
            parts |= dict.fromkeys("kv" if self.has_values else "k", shape.kv_heads)
            gains += [weights.vector(at + "k_norm.weight", shape.head_dim)] * shape.kv_heads
            gains += [np.ones(shape.head_dim, np.float32)] * shape.kv_heads
        else:  # some checkpoints store these all the same
            weights.checkpoint.skip(
                at + it for it in ("k_proj.weight", "v_proj.weight", "k_norm.weight")
            )
        sizes = {f"{at}{part}_proj": heads * shape.head_dim for part, heads in parts.items()}
        self._qkv, self._head_norms = weights.linear(sizes, shape.hidden, bias), np.stack(gains)
        self.out = weights.linear({at + "o_proj": shape.hidden}, shape.out_width, bias)

    def attend(self, ops: Ops, normed: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        shape, stores, qkv = self.mixer, self.source is None, self._qkv(ops, normed)
        if stores and not self.has_values:
            width = shape.kv_heads * shape.head_dim
            qkv = ops.join(qkv, cast(OptionalOps, ops).slice_heads(qkv, 1, shape.out_width, width))
        qkv = ops.norm_heads(qkv, self._head_norms, shape.epsilon)
        qkv = ops.rope(qkv, rotations, shape.heads + shape.kv_heads * stores, shape.head_dim, False)
        return cache.attend(ops, qkv, shape.scale, stores=stores)

    def mlp(self, ops: OptionalOps, x: Tensor) -> Tensor:
        dense = super().mlp(ops, x)
        if not isinstance(self.feed_forward, Experts):
            return dense
        (after_mlp, before, after), epsilon = self._expert_norms, self.mixer.epsilon
        sparse = self._experts(
            ops, ops.rms_norm(x, before, epsilon), self.post_norm(ops, x, self._router_norm)
        )
        return ops.add(self.post_norm(ops, dense, after_mlp), self.post_norm(ops, sparse, after))

    def close(self, ops: OptionalOps, x: Tensor, own_input: Tensor | None) -> Tensor:
        if own_input is not None:
            gated = ops.geglu(ops.join(self._input_gate(ops, x), own_input))
            x = ops.add(x, self.post_norm(ops, self._input_out(ops, gated), self._input_norm))
        return ops.scale(x, self._scalar)


class Gemma4(Model):
    optional_operations = (
        "add",
        "scale",
        "geglu",
        "slice_heads",
        "soft_cap",
        "layer_attention",
        "mixture",
    )
    has_v_proj = False
    sources: dict[str, int]  # the last layer of each kind that has a cache

    def __init__(self, settings: Settings) -> None:
        settings.only("hidden_activation", "gelu_pytorch_tanh")
        settings.only("use_bidirectional_attention", False, "vision")
        self._cap = settings.number("final_logit_softcapping", 0.0, least=0)
        self._input_width = settings.integer("hidden_size_per_layer_input", 256, least=0, most=4096)
        super().__init__(settings.with_defaults(**_DEFAULTS))
        if width := self._input_width:
            settings.only("vocab_size_per_layer_input", self.vocab_size)
            self.weight_count += self.depth * width * (self.vocab_size + 3 * self.hidden)

    def build_layers(self, settings: Settings) -> list[Gemma4Layer]:
        kinds, shapes = read_attention(settings, self.depth, self.hidden, self.epsilon)
        own = self.depth - settings.integer("num_kv_shared_layers", 0, least=0, most=self.depth - 1)
        self.sources = sources = {kind: index for index, kind in enumerate(kinds[:own])}
        settings.require(
            sources.keys() == shapes.keys(), "num_kv_shared_layers leaves a kind of layer no cache"
        )
        self.attention, self._layers = shapes[kinds[0]], []
        for index, kind in enumerate(kinds):
            is_wide = index >= own and settings.flag("use_double_wide_mlp", False)
            mlp = Mlp(settings.integer("intermediate_size") * (2 if is_wide else 1))
            layer = Gemma4Layer(shapes[kind], _with_experts(settings, mlp))
            layer.source = sources[kind] if index >= own else None
            layer.has_values = not (kind == FULL and settings.flag("attention_k_eq_v", False))
            layer.input_width, shape = self._input_width, layer.mixer
            missing = 2 if index >= own else not layer.has_values  # of k_proj and v_proj
            layer.weight_count -= missing * shape.kv_heads * shape.head_dim * self.hidden
            self._layers.append(layer)
        return self._layers

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [layer.mixer.cache_spec for layer in self._layers if layer.source is None]

    def declare(self, weights: Weights) -> None:
        super().declare(weights)
        if width := self._input_width:
            whole = self.depth * width
            self._inputs = weights.embedding("model.embed_tokens_per_layer", self.vocab_size, whole)
            self._projection = weights.linear(
                {"model.per_layer_model_projection": whole}, self.hidden
            )
            gains = weights.vector("model.per_layer_projection_norm.weight", width)
            self._input_norms = np.tile(gains, (self.depth, 1))

    def embed(self, ops: Ops) -> Tensor:
        return cast(OptionalOps, ops).scale(super().embed(ops), self.hidden**0.5)

    def hidden_states(
        self, ops: Ops, caches: Sequence[LayerCache], every_row: bool = False
    ) -> list[Tensor]:
        ops, width = cast(OptionalOps, ops), self._input_width
        states, rotations = [self.embed(ops)], self.rotations(ops)
        inputs = self._layer_inputs(ops, states[0]) if width else None
        for index, layer in enumerate(self._layers):
            x, cache = states[-1], caches[index if layer.source is None else layer.source]
            mixed = layer.mix(ops, x, rotations[layer.mixer], cache)
            own = ops.slice_heads(inputs, 1, index * width, width) if width else None
            if index == self.depth - 1 and not every_row:
                x, mixed = ops.output_rows(x), ops.output_rows(mixed)
                own = ops.output_rows(own) if width else None
            states.append(layer.close(ops, layer.finish(ops, mixed, x), own))
        return [*states, ops.rms_norm(states[-1], self.norm, self.epsilon)]

    def logits(self, ops: Ops, x: Tensor, output: Matrix) -> Tensor:
        logits = ops.linear(x, output)
        return cast(OptionalOps, ops).soft_cap(logits, self._cap) if self._cap else logits

    def _layer_inputs(self, ops: OptionalOps, embedded: Tensor) -> Tensor:
        projected = ops.scale(self._projection(ops, embedded), self.hidden**-0.5)
        looked_up = ops.scale(ops.embed(self._inputs), self._input_width**0.5)
        normed = ops.norm_heads(projected, self._input_norms, self.epsilon)
        return ops.scale(ops.add(normed, looked_up), 0.5**0.5)


def gemma4_unified(settings: Settings) -> Gemma4:
    """The 12B model's architecture, which has other defaults."""
    settings.only("enable_moe_block", False)
    settings.only("hidden_size_per_layer_input", 0)
    own = Settings(settings.name, settings.config | {"hidden_size_per_layer_input": 0})
    return Gemma4(own.with_defaults(sliding_window=1024, max_position_embeddings=262_144))


def read_attention(
    settings: Settings, depth: int, hidden: int, epsilon: float
) -> tuple[list[str], dict[str, AttentionShape]]:
    """Each layer's kind, and each kind's shape."""
    settings = settings.with_defaults(**_DEFAULTS)
    usual = [SLIDING if (index + 1) % 6 else FULL for index in range(depth)]
    kinds = [*settings.layer_types(usual, SLIDING, FULL)[:-1], FULL]
    ropes = settings.config.get("rope_parameters") or _ROPES
    bias, shapes = settings.flag("attention_bias", False), {}
    for kind in dict.fromkeys(kinds):
        is_given = isinstance(ropes, dict) and isinstance(ropes.get(kind), dict)
        settings.require(is_given, "rope_parameters must have an object for each kind of layer")
        config = settings.config | _sizes(settings, kind, kinds) | {"rope_scaling": ropes[kind]}
        own = Settings(settings.name, config)
        window = read_window(own) if kind == SLIDING else 0
        attention = Attention(qkv_bias=bias, out_bias=bias, window=window)
        shapes[kind] = AttentionShape(own, attention, hidden, epsilon, 1.0)
    return kinds, shapes


def _sizes(settings: Settings, kind: str, kinds: Sequence[str]) -> dict[str, Any]:
    """Those in which a kind of layer differs from the config's own, by either spelling."""
    if (by_layer := settings.config.get("per_layer_config")) is None:
        heads = settings.integer("num_global_key_value_heads", 0, least=0)
        own_heads = (
            {"num_key_value_heads": heads}
            if heads and settings.flag("attention_k_eq_v", False)
            else {}
        )
        return (
            {"head_dim": settings.integer("global_head_dim", 512), **own_heads}
            if kind == FULL
            else {}
        )
    settings.require(isinstance(by_layer, dict), "per_layer_config must be an object")
    by_layer = {key.lstrip("0"): own for key, own in by_layer.items()}
    first, *others = (
        by_layer.get(str(at).lstrip("0"), {}) for at, it in enumerate(kinds) if it == kind
    )
    settings.require(
        isinstance(first, dict)
        and first.keys() <= {"head_dim", "num_key_value_heads"}
        and all(it == first for it in others),
        "per_layer_config may only give each kind of layer its head_dim and num_key_value_heads",
    )
    return dict(first)


def _with_experts(settings: Settings, mlp: Mlp) -> Mlp | Experts:
    if not settings.flag("enable_moe_block", False):
        return mlp
    return _Experts(
        count=settings.integer("num_experts"),
        chosen=settings.integer("top_k_experts"),
        width=settings.integer("moe_intermediate_size"),
        shared_width=mlp.width,
    )
