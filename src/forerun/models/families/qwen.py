"""Qwen2 and 2.5, and Qwen3 with or without experts."""

from forerun.models.attention import Attention
from forerun.models.families.llama import Decoder
from forerun.models.feed_forward import Experts, Mlp
from forerun.models.settings import Settings


def qwen2(settings: Settings) -> Decoder:
    mlp = Mlp(settings.integer("intermediate_size"))
    return Decoder(_common(settings), Attention(qkv_bias=True), lambda _: mlp)


def qwen3(settings: Settings) -> Decoder:
    settings = _common(settings).with_defaults(head_dim=128)
    mlp = Mlp(settings.integer("intermediate_size"))
    return Decoder(settings, _normed_attention(settings), lambda _: mlp)


def qwen3_vl(settings: Settings) -> Decoder:
    """Its text alone. All three axes of its RoPE then have the same position, as in plain RoPE."""
    return qwen3(settings.with_defaults(rope_theta=500_000.0, max_position_embeddings=128_000))


def qwen3_moe(settings: Settings) -> Decoder:
    settings = _common(settings).with_defaults(
        num_key_value_heads=4, num_experts=settings.config.get("num_local_experts")
    )
    experts = Experts(
        count=settings.integer("num_experts"),
        chosen=settings.integer("num_experts_per_tok"),
        width=settings.integer("moe_intermediate_size"),
        normalize=settings.flag("norm_topk_prob", False),
    )
    dense, step = settings.integers("mlp_only_layers"), settings.integer("decoder_sparse_step", 1)

    def feed_forward(index: int) -> Mlp | Experts:
        is_dense = index in dense or (index + 1) % step
        return Mlp(settings.integer("intermediate_size")) if is_dense else experts

    return Decoder(settings, _normed_attention(settings), feed_forward)


def _common(settings: Settings) -> Settings:
    settings.only("use_sliding_window", False)
    return settings.with_defaults(max_position_embeddings=32768)


def _normed_attention(settings: Settings) -> Attention:
    bias = settings.flag("attention_bias", False)
    return Attention(qkv_bias=bias, out_bias=bias, head_norms=True)
