"""The text of Gemma 4 Unified: Gemma 4, with no experts and no embedding for each layer."""

from forerun.models.families.gemma4 import Gemma4
from forerun.models.settings import Settings


def gemma4_unified(settings: Settings) -> Gemma4:
    settings.only("enable_moe_block", False)
    settings.only("hidden_size_per_layer_input", 0)
    own = Settings(settings.name, settings.config | {"hidden_size_per_layer_input": 0})
    return Gemma4(own.with_defaults(sliding_window=1024, max_position_embeddings=262_144))
