import copy
from typing import Any

import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from forerun.errors import ModelError
from forerun.models.rope import read_rope

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 2048}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = [
    {"rope_type": "default"},
    {"type": "linear", "factor": 2.5},
    LLAMA3,
    LLAMA3 | {ORIGINAL: 1024},
    YARN,
    {"type": "yarn", "factor": 2.0},
    YARN | {"factor": None},
    YARN | {"attention_factor": 0.9},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
    YARN | {"factor": 128.0, ORIGINAL: 64},
]


def assert_matches_transformers(config: dict[str, Any], head_dim: int) -> None:
    config = {"max_position_embeddings": 8192, "head_dim": head_dim, **config}
    expected = LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(config)))
    rope = read_rope(config, head_dim)
    assert rope.frequencies.dtype == np.float32
    np.testing.assert_allclose(rope.frequencies, expected.inv_freq.numpy(), rtol=3e-6)
    assert rope.scale == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize("head_dim", [24, 128])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_both_spellings_match_transformers(scaling: dict[str, Any], head_dim: int) -> None:
    assert_matches_transformers({"rope_theta": 500_000, "rope_scaling": scaling}, head_dim)
    assert_matches_transformers({"rope_parameters": {"rope_theta": 5e5, **scaling}}, head_dim)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"rope_theta": 130_000.0, "rope_scaling": None},
        {"rope_theta": 1e6, "rope_parameters": YARN},
        {"rope_theta": 1e6, "rope_parameters": {"rope_theta": 1e3}},
    ],
)
def test_defaults_and_precedence_match_transformers(config: dict[str, Any]) -> None:
    assert_matches_transformers(config, 64)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"rope_theta": "10000"}, "rope_theta"),
        ({"rope_theta": 1, "rope_scaling": YARN}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ],
)
def test_what_cannot_be_honoured_is_refused(config: dict[str, Any], named: str) -> None:
    with pytest.raises(ModelError, match=named):
        read_rope(config, 64)


def test_an_odd_head_is_refused() -> None:
    with pytest.raises(ModelError, match="even head_dim"):
        read_rope({}, 15)
