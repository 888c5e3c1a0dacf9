"""Gemma 3: five sliding layers to each full one, with a norm on both sides of every block."""

from typing import cast

from forerun.backends.contract import Floats, Ops, OptionalOps, Tensor
from forerun.models.attention import (
    FULL,
    SLIDING,
    Attention,
    AttentionLayer,
    AttentionShape,
    read_window,
)
from forerun.models.cache_layout import LayerCache
from forerun.models.feed_forward import Mlp
from forerun.models.model import Layer, Model
from forerun.models.settings import Settings
from forerun.models.weights import Weights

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


class GemmaLayer(Layer[AttentionShape]):
    def declare(self, weights: Weights, name: str) -> None:
        hidden, kind = self.mixer.hidden, self.feed_forward
        width = kind.width if isinstance(kind, Mlp) else kind.shared_width

        def norm(part: str) -> Floats:
            return weights.vector(f"{name}.{part}.weight", hidden) + self.mixer.norm_offset

        self._pre_attention = norm("input_layernorm")
        self.declare_attention(weights, f"{name}.self_attn.")
        self._post_attention = norm("post_attention_layernorm")
        self._pre_mlp = norm("pre_feedforward_layernorm")
        gate_up = {f"{name}.mlp.gate_proj": width, f"{name}.mlp.up_proj": width}
        self._gate_up = weights.linear(gate_up, hidden)
        self._down = weights.linear({f"{name}.mlp.down_proj": hidden}, width)
        self._post_mlp = norm("post_feedforward_layernorm")

    def declare_attention(self, weights: Weights, at: str) -> None:
        self._self_attn = AttentionLayer(self.mixer, weights, at)
        self.out = self._self_attn.out

    def mix(self, ops: Ops, x: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        return self.attend(
            ops, ops.rms_norm(x, self._pre_attention, self.mixer.epsilon), rotations, cache
        )

    def attend(self, ops: Ops, normed: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        return self._self_attn.attend(ops, normed, rotations, cache)

    def finish(self, ops: Ops, mixed: Tensor, residual: Tensor) -> Tensor:
        ops = cast(OptionalOps, ops)
        x = ops.add(residual, self.post_norm(ops, self.out(ops, mixed), self._post_attention))
        return ops.add(x, self.post_norm(ops, self.mlp(ops, x), self._post_mlp))

    def mlp(self, ops: OptionalOps, x: Tensor) -> Tensor:
        normed = ops.rms_norm(x, self._pre_mlp, self.mixer.epsilon)
        return self._down(ops, ops.geglu(self._gate_up(ops, normed)))

    def post_norm(self, ops: Ops, x: Tensor, gains: Floats) -> Tensor:
        """Its result overflows float16, and `norm_heads` stays in float32 on every backend."""
        return ops.norm_heads(x, gains[None], self.mixer.epsilon)


class Gemma3(Model):
    optional_operations = ("add", "scale", "geglu")

    def __init__(self, settings: Settings) -> None:
        settings.only("hidden_activation", "gelu_pytorch_tanh")
        settings.only("final_logit_softcapping")
        settings.only("attn_logit_softcapping")
        settings.only("use_bidirectional_attention", False)
        self.norm_offset = 0.0 if settings.flag("gguf_norms", False) else 1.0
        super().__init__(settings.with_defaults(**_DEFAULTS))

    def build_layers(self, settings: Settings) -> list[GemmaLayer]:
        period = settings.integer("sliding_window_pattern", 6)
        usual = [SLIDING if (index + 1) % period else FULL for index in range(self.depth)]
        kinds = settings.layer_types(usual, SLIDING, FULL)
        attention = {kind: self._attention(settings, kind) for kind in dict.fromkeys(kinds)}
        self.attention = attention[kinds[-1]]
        mlp = Mlp(settings.integer("intermediate_size"))
        return [GemmaLayer(attention[kind], mlp) for kind in kinds]

    def embed(self, ops: Ops) -> Tensor:
        return cast(OptionalOps, ops).scale(super().embed(ops), self.hidden**0.5)

    def _attention(self, settings: Settings, kind: str) -> AttentionShape:
        bias = settings.flag("attention_bias", False)
        window = read_window(settings) if kind == SLIDING else 0
        return AttentionShape(
            _with_rope_of(kind, settings),
            Attention(qkv_bias=bias, out_bias=bias, head_norms=True, window=window),
            self.hidden,
            self.epsilon,
            scale=settings.number("query_pre_attn_scalar", least=1e-6) ** -0.5,
            norm_offset=self.norm_offset,
        )


def _with_rope_of(kind: str, settings: Settings) -> Settings:
    """The config as a model with only this kind of layer would have it."""
    config, given = settings.config, settings.config.get("rope_parameters") or {}
    is_by_kind = isinstance(given, dict) and given.keys() <= {FULL, SLIDING}
    settings.require(is_by_kind, "rope_parameters must have an object for each kind of layer")
    own, scaling = given.get(kind) or {}, config.get("rope_scaling") or {}
    are_objects = isinstance(own, dict) and isinstance(scaling, dict)
    settings.require(are_objects, "RoPE's settings must be objects")
    if kind == FULL:
        rope = {"rope_theta": settings.number("rope_theta", 1e6)} | own | scaling
    else:
        rope = {"rope_theta": settings.number("rope_local_base_freq", 1e4)} | own
    return Settings(settings.name, config | {"rope_scaling": rope})
