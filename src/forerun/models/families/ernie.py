"""ERNIE 4.5, dense or with experts and a multi-token prediction head."""

from forerun.models.attention import Attention
from forerun.models.families.llama import Decoder
from forerun.models.feed_forward import Experts, Mlp
from forerun.models.model import Mtp
from forerun.models.settings import Settings

_DEFAULTS = {
    "rope_theta": 500_000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}


def ernie(settings: Settings) -> Decoder:
    settings = settings.with_defaults(**_DEFAULTS, head_dim=128, num_key_value_heads=2)
    bias = settings.flag("use_bias", False)
    mlp = Mlp(settings.integer("intermediate_size"), bias=bias)
    attention = Attention(qkv_bias=bias, out_bias=bias, interleaved_rope=True)
    return Decoder(settings, attention, lambda _: mlp)


def ernie_moe(settings: Settings) -> Decoder:
    settings = settings.with_defaults(**_DEFAULTS, num_key_value_heads=4)
    settings.only("use_bias", False)
    settings.only("moe_norm_min", 1e-12)
    settings.only("moe_gate_act", "softmax")
    mlp = Mlp(settings.integer("intermediate_size"))
    width = settings.integer("moe_intermediate_size")
    has_router_bias = settings.flag("moe_use_aux_free", True)
    experts = Experts(
        count=settings.integer("moe_num_experts"),
        chosen=settings.integer("moe_k"),
        width=width,
        shared_width=width * settings.integer("moe_num_shared_experts", 2, least=0),
        bias_tensor="moe_statics.e_score_correction_bias" if has_router_bias else None,
    )
    first = settings.integer("moe_layer_start_index", 1, least=0)
    last = settings.integer("moe_layer_end_index", -1, least=-1)
    step = settings.integer("moe_layer_interval", 1)

    def feed_forward(index: int) -> Mlp | Experts:
        in_range = first <= index and (last == -1 or index <= last)
        return experts if in_range and (index + 1) % step == 0 else mlp

    head = Mtp(
        embedding_norm="model.mtp_emb_norm.0",
        state_norm="model.mtp_hidden_norm.0",
        projection="model.mtp_linear_proj.0",
        layer="model.mtp_block.0",
        final_norm=None,
        feed_forward=mlp,
    )
    return Decoder(settings, Attention(interleaved_rope=True), feed_forward, head)
