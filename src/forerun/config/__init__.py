"""Frozen options, checked once when they are made. Only the standard library is imported."""

from forerun.config.engine import EngineConfig
from forerun.config.sampling import SamplingParams
from forerun.config.speculative import SpeculativeConfig

__all__ = ["EngineConfig", "SamplingParams", "SpeculativeConfig"]
