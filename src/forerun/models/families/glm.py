"""GLM-4.5 and 4.5-Air, whose multi-token prediction head is stored as one more layer."""

from forerun.models.attention import Attention
from forerun.models.families.llama import Decoder
from forerun.models.feed_forward import Experts, Mlp
from forerun.models.model import Mtp
from forerun.models.settings import Settings


def glm_moe(settings: Settings) -> Decoder:
    settings = settings.with_defaults(
        partial_rotary_factor=0.5,
        rms_norm_eps=1e-5,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    )
    attention = Attention(
        qkv_bias=settings.flag("attention_bias", False),
        head_norms=settings.flag("use_qk_norm", False),
        partial_rope=True,
    )
    mlp = Mlp(settings.integer("intermediate_size"))
    experts, dense = (
        sigmoid_experts(settings),
        settings.integer("first_k_dense_replace", 1, least=0),
    )
    head = mtp_layer(settings, experts)
    return Decoder(settings, attention, lambda index: mlp if index < dense else experts, head)


def sigmoid_experts(settings: Settings) -> Experts:
    settings.only("scoring_func", "sigmoid")
    width = settings.integer("moe_intermediate_size")
    return Experts(
        count=settings.integer("n_routed_experts"),
        chosen=settings.integer("num_experts_per_tok"),
        width=width,
        shared_width=width * settings.integer("n_shared_experts", 1, least=0),
        sigmoid=True,
        normalize=settings.flag("norm_topk_prob", True),
        scale=settings.number("routed_scaling_factor", 1.0),
        groups=settings.integer("n_group", 1),
        chosen_groups=settings.integer("topk_group", 1),
        bias_tensor="gate.e_score_correction_bias",
    )


def mtp_layer(settings: Settings, experts: Experts) -> Mtp:
    layer = f"model.layers.{settings.integer('num_hidden_layers')}"
    return Mtp(
        embedding_norm=f"{layer}.enorm",
        state_norm=f"{layer}.hnorm",
        projection=f"{layer}.eh_proj",
        layer=layer,
        final_norm=f"{layer}.shared_head.norm",
        feed_forward=experts,
    )
