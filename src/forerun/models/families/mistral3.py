"""The text of Mistral 3: Ministral 3, Mistral Small 3 and Devstral."""

from typing import cast

from forerun.backends.contract import Ops, OptionalOps, Tensor
from forerun.models.attention import Attention, AttentionLayer, AttentionShape, read_window
from forerun.models.families.llama import LlamaLayer, mistral
from forerun.models.feed_forward import Mlp
from forerun.models.model import Model
from forerun.models.rope import rope_settings, with_default_rope
from forerun.models.settings import Settings

_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262_144,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class _ScaledShape(AttentionShape):
    """A query grows by beta times the logarithm of the periods that lie before it."""

    beta: float
    period: int


class _ScaledAttention(AttentionLayer):
    def _position(self, ops: Ops, x: Tensor, rotations: Tensor, query_heads: int) -> Tensor:
        shape = cast(_ScaledShape, self._shape)
        width = query_heads * shape.head_dim
        x = cast(OptionalOps, ops).scale_by_position(x, width, shape.beta, shape.period)
        return super()._position(ops, x, rotations, query_heads)


class MinistralLayer(LlamaLayer):
    attention_type = _ScaledAttention


class Ministral3(Model):
    optional_operations = ("scale_by_position",)

    def __init__(self, settings: Settings) -> None:
        settings.only("hidden_act", "silu", "swish")
        settings.only("layer_types")
        super().__init__(with_default_rope(settings, _YARN).with_defaults(**_DEFAULTS))

    def build_layers(self, settings: Settings) -> list[MinistralLayer]:
        kind = Attention(window=read_window(settings, optional=True))
        self.attention = shape = _ScaledShape(settings, kind, self.hidden, self.epsilon)
        rope = Settings(settings.name, rope_settings(settings.config))
        shape.beta = rope.number("llama_4_scaling_beta", 0.0)
        shape.period = rope.integer("original_max_position_embeddings", most=2**30)
        mlp = Mlp(settings.integer("intermediate_size"))
        return [MinistralLayer(shape, mlp) for _ in range(self.depth)]


def mistral3(settings: Settings) -> Model:
    """A vision tower, which is left out, before either kind of language model."""
    nested = settings.config.get("text_config")
    text = Settings(settings.name, nested if isinstance(nested, dict) else {})
    text.only("model_type", "mistral", "ministral3")
    family = Ministral3 if text.config.get("model_type") == "ministral3" else mistral
    # It ties its tables unless it stores an output layer, whatever the nested config says.
    return family(Settings(settings.name, settings.config | {"tie_word_embeddings": True}))
