"""Qwen3.5 and Qwen3-Next: three Gated DeltaNet layers to each of gated attention."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from forerun.backends.contract import Ops, OptionalOps, RecurrentShape, Tensor
from forerun.models.attention import FULL, Attention, AttentionLayer, AttentionShape
from forerun.models.cache_layout import LayerCache
from forerun.models.families.llama import LlamaLayer, PreNormLayer
from forerun.models.feed_forward import Experts, FeedForward, Forward, Mlp
from forerun.models.model import Model, Mtp, RecurrentMixer
from forerun.models.settings import Settings
from forerun.models.weights import Weights

LINEAR = "linear_attention"
_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


class DeltaNetLayer(PreNormLayer[RecurrentMixer]):
    def declare(self, weights: Weights, name: str) -> None:
        super().declare(weights, name)
        shape, hidden, at = self.mixer.cache_spec, self.mixer.hidden, f"{name}.linear_attn."
        heads, values = shape.value_heads, shape.value_heads * shape.value_dim
        _split_by_role(weights, at, shape, hidden)
        self._qkv = weights.linear({at + "in_proj_qkv": shape.channels}, hidden)
        self._z = weights.linear({at + "in_proj_z": values}, hidden)
        gates = {at + "in_proj_b": heads, at + "in_proj_a": heads}
        self._gates = weights.linear(gates, hidden, exact=True)
        self._conv = weights.convolution(at + "conv1d", shape.channels, shape.taps)
        self._rates = np.exp(weights.vector(at + "A_log", heads).clip(max=80))
        self._dt_bias = weights.vector(at + "dt_bias", heads)
        self._norms = np.tile(weights.vector(at + "norm.weight", shape.value_dim), (heads, 1))
        self.out = weights.linear({at + "out_proj": hidden}, values)

    def mix(self, ops: Ops, x: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        ops, x, place = cast(OptionalOps, ops), self.norm(ops, x), (cache.cache, cache.layer)
        qkv = ops.short_conv(self._qkv(ops, x), *place, self._conv, "silu")
        mixed = ops.gated_delta(qkv, self._gates(ops, x), *place, self._rates, self._dt_bias)
        normed = ops.norm_heads(mixed, self._norms, self.mixer.epsilon)
        return ops.gate(normed, self._z(ops, x), "silu")


def _split_by_role(weights: Weights, at: str, shape: RecurrentShape, hidden: int) -> None:
    """Qwen3-Next fuses its projections, and orders their rows by key head."""
    group = shape.value_heads // shape.key_heads
    key, value = shape.key_dim, group * shape.value_dim
    fused = {"qkvz": {"qkv": [key, key, value], "z": [value]}, "ba": {"b": [group], "a": [group]}}
    for source, parts in fused.items():
        if f"{at}in_proj_{source}.weight" in weights.checkpoint:
            named = {f"{at}in_proj_{part}": sizes for part, sizes in parts.items()}
            weights.split(f"{at}in_proj_{source}", named, hidden, groups=shape.key_heads)


class GatedAttentionLayer(LlamaLayer):
    """Each head's query is stored with a gate for its output."""

    def declare_attention(
        self, weights: Weights, at: str, head_inputs: int | None
    ) -> AttentionLayer:
        shape, bias = self.mixer, self.mixer.kind.qkv_bias
        parts = {at + "q_proj": [shape.head_dim], at + "gate": [shape.head_dim]}
        weights.split(at + "q_proj", parts, shape.hidden, groups=shape.heads, bias=bias)
        self._gate = weights.linear({at + "gate": shape.heads * shape.head_dim}, shape.hidden, bias)
        return super().declare_attention(weights, at, head_inputs)

    def attend(self, ops: Ops, normed: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        gates = self._gate(ops, normed)
        attended = super().attend(ops, normed, rotations, cache)
        return cast(OptionalOps, ops).gate(attended, gates, "sigmoid")


@dataclass(frozen=True, kw_only=True)
class _Experts(Experts):
    """Its shared expert has a gate."""

    def declare_shared(self, weights: Weights, prefix: str, hidden: int) -> Forward:
        mlp = Mlp(self.shared_width).declare(weights, prefix + "shared_expert.", hidden)
        gate = weights.exact(prefix + "shared_expert_gate", 1, hidden)

        def forward(ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
            ops = cast(OptionalOps, ops)
            return ops.add(residual, ops.gate(mlp(ops, x, None), ops.linear(x, gate), "sigmoid"))

        return forward


class QwenHybrid(Model):
    optional_operations = ("short_conv", "gated_delta", "gate", "add")
    mtp_is_implied = True
    mtp_layer_type = GatedAttentionLayer

    def __init__(self, settings: Settings) -> None:
        settings.only("hidden_act", "silu", "swish")
        settings.only("attn_output_gate", True)
        settings.only("output_gate_type", "silu", "swish")
        settings.only("use_sliding_window", False)
        settings.only("mtp_use_dedicated_embeddings", False)
        self.norm_offset = 0.0 if settings.flag("gguf_norms", False) else 1.0
        super().__init__(settings.with_defaults(**_DEFAULTS))

    def build_layers(self, settings: Settings) -> list[DeltaNetLayer | GatedAttentionLayer]:
        bias = settings.flag("attention_bias", False)
        kind = Attention(qkv_bias=bias, out_bias=bias, head_norms=True, partial_rope=True)
        self.attention = attention = AttentionShape(
            settings, kind, self.hidden, self.epsilon, norm_offset=self.norm_offset
        )
        attention.weight_count += attention.heads * attention.head_dim * self.hidden  # the gate
        delta = self._delta_net(settings)
        period = settings.integer("full_attention_interval", 4)
        usual = [LINEAR if (index + 1) % period else FULL for index in range(self.depth)]
        self.mtp = Mtp(
            embedding_norm="mtp.pre_fc_norm_embedding",
            state_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            layer="mtp.layers.0",
            final_norm="mtp.norm",
            feed_forward=_feed_forward(settings, 0),
        )
        return [
            DeltaNetLayer(delta, _feed_forward(settings, index))
            if kind == LINEAR
            else GatedAttentionLayer(attention, _feed_forward(settings, index))
            for index, kind in enumerate(settings.layer_types(usual, LINEAR, FULL))
        ]

    def _delta_net(self, settings: Settings) -> RecurrentMixer:
        key_heads, heads, key_dim, value_dim = (
            settings.integer(f"linear_{size}", most=1024)
            for size in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        )
        settings.require(
            heads % key_heads == 0, "linear_num_key_heads must divide linear_num_value_heads"
        )
        channels = 2 * key_heads * key_dim + heads * value_dim
        taps = settings.integer("linear_conv_kernel_dim", most=RecurrentMixer.MAX_TAPS)
        tiled = settings.flag("gguf_tiled_value_heads", False)
        shape = RecurrentShape(channels, taps, key_heads, heads, key_dim, value_dim, tiled)
        weight_count = (channels + 2 * heads * (value_dim + 1)) * self.hidden
        return RecurrentMixer(shape, weight_count, self.hidden, self.epsilon, self.norm_offset)


def _feed_forward(settings: Settings, index: int) -> FeedForward:
    if (
        not (count := settings.integer("num_experts", 0, least=0))
        or index in settings.integers("mlp_only_layers")
        or (index + 1) % settings.integer("decoder_sparse_step", 1)
    ):
        return Mlp(settings.integer("intermediate_size"))
    return _Experts(
        count=count,
        chosen=settings.integer("num_experts_per_tok"),
        width=settings.integer("moe_intermediate_size"),
        shared_width=settings.integer("shared_expert_intermediate_size", least=0),
        normalize=settings.flag("norm_topk_prob", True),
    )
