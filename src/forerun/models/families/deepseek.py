"""DeepSeek-V3's architecture and GLM-4.7-Flash: latent attention (arXiv 2405.04434), and experts.

The cache holds one vector for a token: its key's rotated part, and the latent from which every
head's key and value are projected. Those projections move to the query and the output, for prompts
as for decodes, so there is one arithmetic.
"""

import math
from typing import cast

from forerun.backends.contract import Ops, OptionalOps, Tensor
from forerun.models.attention import Attention, AttentionLayer, AttentionShape
from forerun.models.cache_layout import KvSpec, LayerCache
from forerun.models.families.glm import mtp_layer, sigmoid_experts
from forerun.models.families.llama import LlamaLayer
from forerun.models.feed_forward import Mlp
from forerun.models.model import Model
from forerun.models.rope import rope_settings
from forerun.models.settings import Settings
from forerun.models.tensors import Transposed
from forerun.models.weights import Weights

_LATENT_EPSILON = 1e-6  # of the two inner norms, whatever rms_norm_eps is
_DEEPSEEK = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
}
_GLM = {
    "max_position_embeddings": 202_752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.8,
}


class LatentAttentionShape(AttentionShape):
    """Its `head_dim` is that of the rotated part."""

    def __init__(self, settings: Settings, hidden: int, epsilon: float) -> None:
        rotated, self.unrotated, self.value_dim = (
            settings.integer(key, most=1024)
            for key in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        )
        self.rank = settings.integer("kv_lora_rank", most=2048)
        self.query_rank = settings.integer("q_lora_rank", 0, least=0, most=2**20)
        bias, interleaved = (
            settings.flag("attention_bias", False),
            settings.flag("rope_interleave", True),
        )
        kind = Attention(qkv_bias=bias, out_bias=bias, interleaved_rope=interleaved)
        own = Settings(
            settings.name, settings.config | {"head_dim": rotated, "num_key_value_heads": 1}
        )
        rope = Settings(settings.name, rope_settings(settings.config))
        is_scaled = rope.config.get("rope_type", rope.config.get("type", "default")) != "default"
        stretch = math.log(max(rope.number("factor", 1.0), 1)) if is_scaled else 0
        gain = 1 + 0.1 * rope.number("mscale_all_dim", 0.0) * stretch
        super().__init__(own, kind, hidden, epsilon, gain**2 / (rotated + self.unrotated) ** 0.5)
        self.out_width = self.heads * self.value_dim
        self.cache_spec = KvSpec(1, rotated + self.rank, 0, is_latent=True)
        queries = self.heads * (rotated + self.unrotated)
        self.weight_count = (
            (self.query_rank * (hidden + queries) or hidden * queries)
            + hidden * (rotated + self.rank + self.out_width)
            + self.rank * self.heads * (self.unrotated + self.value_dim)
        )


class LatentAttention(AttentionLayer):
    _shape: LatentAttentionShape

    def __init__(
        self, shape: LatentAttentionShape, weights: Weights, at: str, head_inputs: int | None = None
    ) -> None:
        self._shape, heads, hidden, bias = shape, shape.heads, shape.hidden, shape.kind.qkv_bias
        self._query_norm = None
        narrowed = {at + "kv_a_proj_with_mqa": shape.rank + shape.head_dim}
        if shape.query_rank:
            narrowed[at + "q_a_proj"] = shape.query_rank
            self._query_norm = weights.vector(at + "q_a_layernorm.weight", shape.query_rank)
        self._narrow = weights.linear(narrowed, hidden, bias)
        queries = {
            at + ("q_b_proj" if shape.query_rank else "q_proj"): heads
            * (shape.unrotated + shape.head_dim)
        }
        self._q = weights.linear(queries, shape.query_rank or hidden)
        self._latent_norm = weights.vector(at + "kv_a_layernorm.weight", shape.rank)
        keys, values = ([f"{at}{part}_b_proj.{head}" for head in range(heads)] for part in "kv")
        if f"{keys[0]}.weight" not in weights.checkpoint:  # a GGUF has them apart
            sizes = [[shape.unrotated], [shape.value_dim]] * heads
            names = [name for pair in zip(keys, values, strict=True) for name in pair]
            weights.split(at + "kv_b_proj", dict(zip(names, sizes, strict=True)), shape.rank)
            for name in keys:
                weights.parts[f"{name}.weight"] = Transposed(weights.parts[f"{name}.weight"])
        self._absorb = weights.per_head(keys, shape.rank, shape.unrotated)
        self._expand = weights.per_head(values, shape.value_dim, shape.rank)
        self.out = weights.linear({at + "o_proj": hidden}, shape.out_width, bias)

    def attend(self, ops: Ops, x: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        ops, shape, heads = cast(OptionalOps, ops), self._shape, self._shape.heads
        low_rank, narrowed = x, self._narrow(ops, x)
        if self._query_norm is not None:
            low_rank = ops.slice_heads(narrowed, 1, shape.cache_spec.head_dim, shape.query_rank)
            low_rank = ops.rms_norm(low_rank, self._query_norm, _LATENT_EPSILON)
        q = self._q(ops, low_rank)
        absorbed = ops.linear_heads(ops.slice_heads(q, heads, 0, shape.unrotated), self._absorb)
        rotated = ops.slice_heads(q, heads, shape.unrotated, shape.head_dim)
        rows = ops.join(ops.join_heads(rotated, absorbed, heads), self._latent(ops, narrowed))
        attended = cache.attend(ops, self._rotate(ops, rows, rotations, heads + 1), shape.scale)
        return ops.linear_heads(
            ops.slice_heads(attended, heads, shape.head_dim, shape.rank), self._expand
        )

    def store(self, ops: Ops, x: Tensor, rotations: Tensor, cache: LayerCache) -> None:
        latent = self._latent(cast(OptionalOps, ops), self._narrow(ops, x))
        ops.store(self._rotate(ops, latent, rotations, 1), cache.cache, cache.layer)

    def _latent(self, ops: OptionalOps, narrowed: Tensor) -> Tensor:
        shape = self._shape
        kv = ops.norm_heads(narrowed, self._latent_norm[None], _LATENT_EPSILON)
        return ops.join(
            ops.slice_heads(kv, 1, shape.rank, shape.head_dim),
            ops.slice_heads(kv, 1, 0, shape.rank),
        )

    def _rotate(self, ops: Ops, x: Tensor, rotations: Tensor, heads: int) -> Tensor:
        shape = self._shape
        return ops.rope(x, rotations, heads, shape.cache_spec.head_dim, shape.kind.interleaved_rope)


class LatentLayer(LlamaLayer):
    attention_type = LatentAttention


class DeepseekV3(Model):
    optional_operations = ("slice_heads", "join_heads", "linear_heads")
    has_v_proj = False
    mtp_layer_type = LatentLayer

    def __init__(self, settings: Settings) -> None:
        settings.only("hidden_act", "silu", "swish")
        settings.only("topk_method", "noaux_tc")
        settings.only("moe_layer_freq", 1)
        settings.only("index_topk")  # V3.2's sparse attention
        super().__init__(settings)

    def build_layers(self, settings: Settings) -> list[LatentLayer]:
        self.attention = shape = LatentAttentionShape(settings, self.hidden, self.epsilon)
        mlp, experts = Mlp(settings.integer("intermediate_size")), sigmoid_experts(settings)
        self.mtp = mtp_layer(settings, experts)
        dense = settings.integer("first_k_dense_replace", least=0)
        usual = ["dense" if index < dense else "sparse" for index in range(self.depth)]
        kinds = settings.layer_types(usual, "dense", "sparse", key="mlp_layer_types")
        return [LatentLayer(shape, mlp if kind == "dense" else experts) for kind in kinds]


def deepseek_v3(settings: Settings) -> Model:
    return DeepseekV3(settings.with_defaults(**_DEEPSEEK))


def glm_moe_lite(settings: Settings) -> Model:
    return DeepseekV3(settings.with_defaults(**_GLM))
