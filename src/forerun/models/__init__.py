"""Checkpoint reading and the families of models. These names add a family from outside."""

from forerun.models.attention import Attention
from forerun.models.families.llama import Decoder
from forerun.models.feed_forward import Experts, Mlp
from forerun.models.loader import register
from forerun.models.model import Mtp
from forerun.models.settings import Settings

__all__ = ["Attention", "Decoder", "Experts", "Mlp", "Mtp", "Settings", "register"]
