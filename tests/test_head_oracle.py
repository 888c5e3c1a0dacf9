"""Each head's logits, over several steps, against a reference in torch."""

import functools

import numpy as np
import pytest
import torch

from forerun import LLM
from harness import engine_of
from head_harness import PATH, assert_matches
from tiny_heads import (
    EAGLE_TARGET_LAYERS,
    TAPS,
    Eagle3Reference,
    MtpReference,
    QwenMtpReference,
    assistant_logits,
    edit_config,
    edit_tensors,
    load_target,
    reference_logits,
    split_mtp,
    write_assistant,
    write_with_mtp,
)
from tiny_models import write_tiny

WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention"]}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EAGLES = {
    "plain": {},
    "whole vocabulary": {"draft_vocab_size": 320},
    "normed residual": {"norm_before_residual": True},
    "own head_dim": {"layer": {"head_dim": 24, "num_key_value_heads": 2}},
    "biases": {"layer": {"attention_bias": True, "mlp_bias": True}},
    "window": {"layer": WINDOW},
    "scaled rope": {"layer": {"rope_scaling": LLAMA3_ROPE}},
    "wrong tie flag": {"layer": {"tie_word_embeddings": True}, "draft_vocab_size": 320},
    "qwen3": {"layer": {"model_type": "qwen3", "head_dim": 32}},
    "own taps": {TAPS: [0, 3, 7, EAGLE_TARGET_LAYERS]},
    "normed taps": {"norm_before_fc": True},
    "eagle 3.1": {"fc_norm": True, "norm_output": True},
}


def by_reference(target, head):
    return lambda tokens, path: reference_logits(target, head, tokens, path)


@pytest.mark.parametrize("family", ["ernie4_5_moe", "glm4_moe", "deepseek_v3"])
@pytest.mark.parametrize("tied", [False, True])
def test_mtp_against_transformers(tmp_path, family, tied):
    folder = write_with_mtp(family, tmp_path / "whole", tie_word_embeddings=tied)
    target = load_target(folder)
    expected = by_reference(target, MtpReference(target))
    assert_matches(folder, {"method": "mtp"}, expected)
    headless, head = split_mtp(folder, tmp_path / "headless", tmp_path / "head")
    assert_matches(headless, {"model": head}, expected)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_qwens_mtp(tmp_path, family):
    options = {"mlp_only_layers": []} if family == "qwen3_next" else {}
    folder = write_with_mtp(family, tmp_path / "whole", **options)
    head = QwenMtpReference(folder, tmp_path / "block")
    assert_matches(folder, {"method": "mtp"}, by_reference(head.target, head))
    assert engine_of(LLM(folder)).speculator.model.name == "mtp"


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({"num_kv_shared_layers": 0, "sliding_window": 33}, {"tie_word_embeddings": False}),
        ({"attention_k_eq_v": False}, {"use_ordered_embeddings": True, "num_centroids": 32}),
    ],
)
def test_gemmas_assistant(tmp_path, shape, options):
    """With every centroid chosen, transformers scores the whole vocabulary too."""
    folder = write_tiny("gemma4_text", tmp_path / "target", **shape)
    own = write_assistant(folder, tmp_path / "assistant", **options)
    expected = functools.partial(assistant_logits, load_target(folder), load_target(own))
    assert_matches(folder, {"model": own}, expected)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return write_tiny("llama", folder, num_hidden_layers=EAGLE_TARGET_LAYERS)


@pytest.fixture(scope="module")
def target(folder):
    return load_target(folder)


@pytest.mark.parametrize("layout", ["original", "speculators"])
@pytest.mark.parametrize("variant", EAGLES)
def test_eagle3(folder, target, tmp_path, variant, layout):
    head = Eagle3Reference(target, **EAGLES[variant])
    assert_matches(folder, {"model": head.write(tmp_path, layout)}, by_reference(target, head))


def test_eagle3_takes_the_tables_that_it_lacks_from_its_target(folder, target, tmp_path):
    head = Eagle3Reference(target, draft_vocab_size=320)
    head.write(tmp_path)
    for name, table in (("embed_tokens", target.model.embed_tokens), ("lm_head", target.lm_head)):
        setattr(head, name, table)
        edit_tensors(tmp_path, {f"{name}.weight": None})
        assert_matches(folder, {"model": tmp_path}, by_reference(target, head))


@pytest.mark.parametrize(
    ("layout", "listed", "inputs"),
    [
        ("original", [1, 3, 4], [2, 4, 5]),
        ("original", [1, 4, 7], [2, 5, 8]),
        ("original", [2, 3, 6], [2, 3, 6]),
        ("original", [1, 4, 8], [1, 4, 8]),  # there is no layer 8 to have an output
        ("speculators", [1, 3, 4], [1, 3, 4]),
    ],
)
def test_eagle3_lists_layers_by_inputs_or_outputs(folder, target, tmp_path, layout, listed, inputs):
    head = Eagle3Reference(target, **{TAPS: inputs})
    head.options[TAPS] = listed
    assert_matches(folder, {"model": head.write(tmp_path, layout)}, by_reference(target, head))


def test_eagle3_taps_come_in_the_order_of_their_layers(folder, target, tmp_path):
    head = Eagle3Reference(target, **{TAPS: [6, 1, 3]})
    assert_matches(folder, {"model": head.write(tmp_path)}, by_reference(target, head))


@pytest.mark.parametrize(
    ("layout", "more"), [("original", {"use_sliding_window": False}), ("speculators", {})]
)
def test_eagle3_ignores_a_window_that_is_not_in_use(folder, target, tmp_path, layout, more):
    head = Eagle3Reference(target)
    edit_config(head.write(tmp_path, layout), sliding_window=9, **more)
    assert_matches(folder, {"model": tmp_path}, by_reference(target, head))


@pytest.mark.parametrize("variant", EAGLES)
def test_eagle3_against_speculators(folder, target, tmp_path, variant):
    """Opt-in, since the package pins an older transformers: see docs/internals/training.md."""
    package = pytest.importorskip("speculators")
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    head = Eagle3Reference(target, **EAGLES[variant])
    config = Eagle3SpeculatorConfig(
        transformer_layer_config={**head.layer_config, "attn_implementation": "eager"},
        speculators_config=package.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig()],
            default_proposal_method="greedy",
            verifier=package.VerifierConfig.from_pretrained(str(folder)),
        ),
        **head.options,
    )
    theirs = Eagle3DraftModel(config)
    assert not theirs.load_state_dict(head.tensors(), strict=False).unexpected_keys
    theirs.save_pretrained(tmp_path)

    def expected(tokens, path):
        """Its training pass drafts from every place at once, and the text gives the path."""
        ours, steps = reference_logits(target, head, tokens, path), []
        ids = torch.tensor([[*tokens, *path]])
        hook = theirs.lm_head.register_forward_hook(lambda *call: steps.append(call[-1][0]))
        with torch.no_grad(), hook:
            head.first_states(target, ids[:, :-1])
            inputs = torch.cat(head.tapped, -1), ids[:, 1:], torch.zeros_like(ids[:, 1:])
            theirs(*inputs, ttt_steps=len(path) + 1)
        rows = np.full_like(ours, -np.inf)
        rows[:, head.ids] = [step[len(tokens) - 2].numpy() for step in steps]
        np.testing.assert_allclose(ours, rows, rtol=0, atol=1e-4)
        return rows

    # In training its window stays where the draft began; when serving, a window moves on.
    assert_matches(folder, {"model": tmp_path}, expected, () if variant == "window" else PATH)
