"""Llama 2 and 3, SmolLM2 and Mistral, and Llama's layer, which Qwen3, ERNIE and GLM have too."""

from collections.abc import Callable, Sequence

from forerun.backends.contract import Cache, CacheShape, Ops, Tensor
from forerun.models.attention import Attention, AttentionLayer, AttentionShape, read_window
from forerun.models.cache_layout import KvSpec, LayerCache
from forerun.models.feed_forward import FeedForward, Mlp
from forerun.models.model import Layer, Mixer, Model, Mtp
from forerun.models.settings import Settings
from forerun.models.weights import Linear, Weights


class PreNormLayer(Layer[Mixer]):
    """x + out(mix(norm(x))), and then x + feed_forward(norm(x))."""

    out: Linear

    def declare(self, weights: Weights, name: str) -> None:
        hidden, offset = self.mixer.hidden, self.mixer.norm_offset
        self._input_norm = weights.vector(f"{name}.input_layernorm.weight", hidden) + offset
        self._middle_norm = (
            weights.vector(f"{name}.post_attention_layernorm.weight", hidden) + offset
        )
        self._mlp = self.feed_forward.declare(weights, f"{name}.mlp.", hidden)

    def norm(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self._input_norm, self.mixer.epsilon)

    def finish(self, ops: Ops, mixed: Tensor, residual: Tensor) -> Tensor:
        x = self.out(ops, mixed, residual)
        return self._mlp(ops, ops.rms_norm(x, self._middle_norm, self.mixer.epsilon), x)


class LlamaLayer(PreNormLayer[AttentionShape]):
    attention_type: type[AttentionLayer] = AttentionLayer

    def declare(self, weights: Weights, name: str, head_inputs: int | None = None) -> None:
        self.self_attn = self.declare_attention(weights, f"{name}.self_attn.", head_inputs)
        self.out = self.self_attn.out
        super().declare(weights, name)

    def declare_attention(
        self, weights: Weights, at: str, head_inputs: int | None
    ) -> AttentionLayer:
        return self.attention_type(self.mixer, weights, at, head_inputs)

    def mix(self, ops: Ops, x: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        return self.attend(ops, self.norm(ops, x), rotations, cache)

    def attend(self, ops: Ops, normed: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        return self.self_attn.attend(ops, normed, rotations, cache)


class Decoder(Model):
    """Llama's layers, all with one attention. `feed_forward` gives each layer's, by its index.

    A subclass from outside may override `forward`, and size its one cache by `cache_shape`.
    """

    def __init__(
        self,
        settings: Settings,
        attention: Attention,
        feed_forward: Callable[[int], FeedForward],
        mtp: Mtp | None = None,
    ) -> None:
        self._kind, self._feed_forward_at, self.mtp = attention, feed_forward, mtp
        super().__init__(settings)
        self.cache_shape: CacheShape = self.attention.cache_shape(self.depth)

    def build_layers(self, settings: Settings) -> list[LlamaLayer]:
        settings.only("hidden_act", "silu", "swish")
        self.attention = AttentionShape(settings, self._kind, self.hidden, self.epsilon)
        return [LlamaLayer(self.attention, self._feed_forward_at(at)) for at in range(self.depth)]

    @property
    def cache_specs(self) -> list[KvSpec]:
        shape = self.cache_shape
        return [KvSpec(shape.heads, shape.head_dim, self.attention.kind.window)] * shape.layers

    def hidden_states(
        self, ops: Ops, caches: Sequence[LayerCache], every_row: bool = False
    ) -> list[Tensor]:
        return self.forward(ops, caches[0].cache, every_row=every_row)

    def forward(self, ops: Ops, cache: Cache, every_row: bool = False) -> list[Tensor]:
        caches = [LayerCache(cache, index) for index in range(self.depth)]
        return super().hidden_states(ops, caches, every_row)


def llama(settings: Settings) -> Decoder:
    bias = settings.flag("attention_bias", False)
    mlp = Mlp(settings.integer("intermediate_size"), bias=settings.flag("mlp_bias", False))
    return Decoder(settings, Attention(qkv_bias=bias, out_bias=bias), lambda _: mlp)


def mistral(settings: Settings) -> Decoder:
    """It has a sliding window in every layer, or in none."""
    settings = settings.with_defaults(
        sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072
    )
    settings.only("layer_types")
    mlp = Mlp(settings.integer("intermediate_size"))
    return Decoder(settings, Attention(window=read_window(settings, optional=True)), lambda _: mlp)
