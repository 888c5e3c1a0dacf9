"""LFM2, dense or with experts: gated short convolutions, with attention in a few layers."""

from typing import cast

from forerun.backends.contract import Ops, OptionalOps, RecurrentShape, Tensor
from forerun.models.attention import FULL, Attention, AttentionShape
from forerun.models.cache_layout import LayerCache
from forerun.models.families.llama import LlamaLayer, PreNormLayer
from forerun.models.feed_forward import Experts, FeedForward, Mlp
from forerun.models.model import Model, RecurrentMixer
from forerun.models.settings import Settings
from forerun.models.weights import Weights

CONV = "conv"
_DEFAULTS = {"rope_theta": 1e6, "max_position_embeddings": 128_000, "num_key_value_heads": 8}


class ConvLayer(PreNormLayer[RecurrentMixer]):
    def declare(self, weights: Weights, name: str) -> None:
        super().declare(weights, name)
        hidden, bias, at = self.mixer.hidden, self.mixer.bias, f"{name}.conv."
        weights.split(at + "in_proj", {at + part: [hidden] for part in "bcx"}, hidden, bias=bias)
        self._inputs = [weights.linear({at + part: hidden}, hidden, bias) for part in "bcx"]
        self._conv = weights.convolution(at + "conv", hidden, self.mixer.cache_spec.taps, bias)
        self.out = weights.linear({at + "out_proj": hidden}, hidden, bias)

    def mix(self, ops: Ops, x: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        ops, normed = cast(OptionalOps, ops), self.norm(ops, x)
        b, c, x = (projection(ops, normed) for projection in self._inputs)
        mixed = ops.short_conv(ops.gate(x, b, "none"), cache.cache, cache.layer, self._conv, "none")
        return ops.gate(mixed, c, "none")


class Lfm2(Model):
    optional_operations = ("short_conv", "gate")
    spellings = (
        ("model.norm.", "model.embedding_norm."),
        (".input_layernorm.", ".operator_norm."),
        (".post_attention_layernorm.", ".ffn_norm."),
        (".q_norm.", ".q_layernorm."),
        (".k_norm.", ".k_layernorm."),
        (".o_proj.", ".out_proj."),
        (".mlp.", ".feed_forward."),
        (".gate_proj.", ".w1."),
        (".down_proj.", ".w2."),
        (".up_proj.", ".w3."),
    )

    def __init__(self, settings: Settings) -> None:
        tied = settings.flag("tie_embedding", settings.flag("tie_word_embeddings", True))
        own = {
            "rms_norm_eps": settings.number("norm_eps", 1e-5, least=0),
            "tie_word_embeddings": tied,
        }
        super().__init__(Settings(settings.name, _DEFAULTS | settings.config | own))

    def build_layers(self, settings: Settings) -> list[ConvLayer | LlamaLayer]:
        hidden, bias = self.hidden, settings.flag("conv_bias", False)
        self.attention = AttentionShape(settings, Attention(head_norms=True), hidden, self.epsilon)
        taps = settings.integer("conv_L_cache", 3, most=RecurrentMixer.MAX_TAPS)
        conv = RecurrentMixer(
            RecurrentShape(hidden, taps), 4 * hidden**2, hidden, self.epsilon, bias=bias
        )
        is_listed = settings.config.get("full_attn_idxs") is not None
        full = settings.integers("full_attn_idxs") if is_listed else range(self.depth)
        usual = [FULL if index in full else CONV for index in range(self.depth)]
        return [
            ConvLayer(conv, self.feed_forward(settings, index))
            if kind == CONV
            else LlamaLayer(self.attention, self.feed_forward(settings, index))
            for index, kind in enumerate(settings.layer_types(usual, CONV, FULL))
        ]

    def feed_forward(self, settings: Settings, index: int) -> FeedForward:
        key = "block_ff_dim" if settings.config.get("block_ff_dim") else "intermediate_size"
        width = settings.integer(key)
        if settings.flag("block_auto_adjust_ff_dim", True):
            width = 2 * width // 3
            if settings.config.get("block_ffn_dim_multiplier", 1) is not None:
                width = int(settings.number("block_ffn_dim_multiplier", 1.0, least=0) * width)
                width += -width % settings.integer("block_multiple_of", 256)
        settings.require(width, f"{key} leaves the MLP no width")
        return Mlp(width)


class Lfm2Moe(Lfm2):
    def feed_forward(self, settings: Settings, index: int) -> FeedForward:
        if index < settings.integer("num_dense_layers", 2, least=0):
            return Mlp(settings.integer("intermediate_size"))
        return Experts(
            count=settings.integer("num_experts"),
            chosen=settings.integer("num_experts_per_tok"),
            width=settings.integer("moe_intermediate_size"),
            sigmoid=True,
            normalize=settings.flag("norm_topk_prob", True),
            scale=settings.number("routed_scaling_factor", 1.0),
            bias_tensor="expert_bias" if settings.flag("use_expert_bias", True) else None,
        )
