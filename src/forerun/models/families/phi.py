"""Phi-3 and Phi-4: Llama's layer, stored with its projections fused."""

from forerun.models.attention import Attention, AttentionShape, read_window
from forerun.models.families.llama import LlamaLayer
from forerun.models.feed_forward import Mlp
from forerun.models.model import Model
from forerun.models.rope import rope_settings
from forerun.models.settings import Settings
from forerun.models.weights import Weights

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
}


class PhiLayer(LlamaLayer):
    def declare(self, weights: Weights, name: str, head_inputs: int | None = None) -> None:
        shape, width = self.mixer, self.feed_forward.width
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        qkv = {f"{name}.self_attn.{part}_proj": [it * shape.head_dim] for part, it in heads.items()}
        weights.split(f"{name}.self_attn.qkv_proj", qkv, shape.hidden)
        gate_up = {f"{name}.mlp.{part}_proj": [width] for part in ("gate", "up")}
        weights.split(f"{name}.mlp.gate_up_proj", gate_up, shape.hidden)
        super().declare(weights, name)


class Phi3(Model):
    has_v_proj = False

    def __init__(self, settings: Settings) -> None:
        settings.only("hidden_act", "silu", "swish")
        for bias in ("attention_bias", "mlp_bias", "lm_head_bias"):
            settings.only(bias, False)
        settings = settings.with_defaults(**_DEFAULTS)
        rope = rope_settings(settings.config)
        # What LongRoPE was first called. A GGUF's yarn has no such table, and means YaRN.
        if "long_factor" in rope and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            renamed = {"rope_scaling": rope | {"rope_type": "longrope"}}
            settings = Settings(settings.name, settings.config | renamed)
        super().__init__(settings)

    def build_layers(self, settings: Settings) -> list[PhiLayer]:
        window = read_window(settings, optional=True)
        kind = Attention(partial_rope=True, window=window if window < self.max_positions else 0)
        self.attention = AttentionShape(settings, kind, self.hidden, self.epsilon)
        mlp = Mlp(settings.integer("intermediate_size"))
        return [PhiLayer(self.attention, mlp) for _ in range(self.depth)]
