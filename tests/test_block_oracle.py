"""Block drafters' logits against a reference in torch, and that against their authors' code."""

import numpy as np
import pytest
import torch
from transformers import Qwen3Config

from forerun import LLM
from harness import prompt
from head_harness import PATH, assert_matches, chains, params, record_logits
from tiny_blocks import FULL, KINDS, SLIDING, BlockReference, sliding
from tiny_heads import edit_config, load_target
from tiny_models import FAMILIES, write_tiny

VARIANTS = {
    "plain": {},
    "biases": {"layer": {"attention_bias": True}},
    "window": {"layer": sliding()},
    "two-way window": {"layer": sliding(types=[SLIDING] * 2, is_causal=False)},
    "taps out of order": {"taps": [5, 0, 3]},
    "a long block": {"block_size": 40},
}
AUTHORS_ALONE = {
    "causal": {"layer": {"is_causal": True}},
    "last layer": {"taps": [2, 7]},
    "scales": {"input_embedding_scale": 3, "output_multiplier": 0.5, "final_logit_softcapping": 2},
}
SPECULATORS_ALONE = {
    "own vocabulary": {"draft_vocab_size": 200},
    "from the anchor": {"sample_from_anchor": True},
    "not from the anchor": {"sample_from_anchor": False},
}
BY_LAYOUT = {"authors": VARIANTS | AUTHORS_ALONE, "speculators": VARIANTS | SPECULATORS_ALONE}


def cases(layout, kinds=KINDS):
    """DFlash2's selector needs the whole vocabulary."""
    return [
        pytest.param(kind, options, layout, id=f"{layout}, {kind}, {name}")
        for kind in kinds
        for name, options in BY_LAYOUT[layout].items()
        if (kind, name) != ("dflash2", "own vocabulary")
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny("llama", tmp_path_factory.mktemp("target"), num_hidden_layers=8)


@pytest.fixture(scope="module")
def target(folder):
    return load_target(folder)


@pytest.mark.parametrize(("kind", "options", "layout"), cases("authors") + cases("speculators"))
def test_every_variant(folder, target, tmp_path, kind, options, layout):
    head = BlockReference(target, kind, **options)
    assert_matches(folder, {"model": head.write(tmp_path, layout)}, head.logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_of_target(tmp_path, family):
    folder = write_tiny(family, tmp_path / "target")
    head = BlockReference(load_target(folder), "dflash")
    assert_matches(folder, {"model": head.write(tmp_path / "head")}, head.logits)


@pytest.mark.parametrize("kind", KINDS)
def test_the_portable_backend(folder, target, tmp_path, kind):
    head = BlockReference(target, kind, layer=sliding())
    assert_matches(folder, {"model": head.write(tmp_path)}, head.logits, device="torch:cpu")


@pytest.mark.parametrize(("layers", "taps"), [(1, [4]), (3, [1, 3, 5])])
def test_the_taps_of_a_config_that_lists_none(folder, target, tmp_path, layers, taps):
    head = BlockReference(target, "dflash", taps, {"num_hidden_layers": layers})
    edit_config(head.write(tmp_path), dflash_config={"mask_token_id": 311}, block_size=6)
    assert_matches(folder, {"model": tmp_path}, head.logits)


def test_an_export_with_older_keys(folder, target, tmp_path):
    head = BlockReference(target, "dspark", sample_from_anchor=False)
    ropes = {SLIDING: {"rope_theta": 5000.0}, FULL: {"rope_theta": 9.0}}
    layer = head.layer | {"rope_parameters": ropes, "rope_theta": 9.0}
    edit_config(
        head.write(tmp_path, "speculators"), sample_from_anchor=None, transformer_layer_config=layer
    )
    assert_matches(folder, {"model": tmp_path, "method": "dflash"}, head.logits)


@pytest.mark.parametrize("kind", KINDS)
def test_steps_that_keep_some_drafts_and_reject_others(folder, target, tmp_path, kind):
    head = BlockReference(target, kind)
    speculation = {"model": head.write(tmp_path), "quantization": "none", **chains(5)}
    llm = LLM(folder, speculative_config=speculation, kv_cache_dtype="float32", threads=1)
    seen = record_logits(llm)
    [result] = llm.generate(prompt(25), params(max_tokens=24))
    assert 2 < result.metrics.accepted < result.metrics.drafted and len(seen) > 5
    for tokens, rows in seen.items():
        expected = head.logits(tokens, max(rows, key=len))
        np.testing.assert_allclose(list(rows.values()), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fixed_chain_takes_each_rows_best_given_the_one_before(folder, target, tmp_path, kind):
    head = BlockReference(target, kind)
    speculation = {"model": head.write(tmp_path), "quantization": "none", **chains(9)}
    llm = LLM(folder, speculative_config=speculation, kv_cache_dtype="float32", threads=1)
    seen = record_logits(llm)
    [result] = llm.generate(prompt(25), params({"temperature": 0}, max_tokens=12))
    (tokens, rows), *_ = seen.items()
    path = max(rows, key=len)
    assert max(result.metrics.by_depth) == len(path) + 1 == 5 + (kind == "dspark")
    assert head.logits(tokens, path).argmax(1)[:-1].tolist() == list(path)


# The rest are opt-in: docs/internals/training.md says how to get the authors' packages.


@pytest.mark.parametrize(("kind", "options", "layout"), cases("authors", KINDS[:2]))
def test_against_dflash(folder, target, tmp_path, kind, options, layout):
    package, head = pytest.importorskip("dflash.model"), BlockReference(target, kind, **options)
    edit_config(head.write(tmp_path), num_target_layers=8)
    theirs = getattr(package, head.config()["architectures"][0]).from_pretrained(tmp_path)

    @torch.no_grad()
    def final_states(tokens):
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = head.inputs(tokens)[1][None]
        return theirs(
            torch.arange(len(tokens) - 1 + block.shape[1])[None],
            noise_embedding=block,
            target_hidden=package.extract_context_feature(states, theirs.target_layer_ids),
            is_causal=False,
        )[:, 1:]

    @torch.no_grad()
    def expected(tokens, path):
        final, ours = final_states(tokens), head.logits(tokens, path)
        if kind == "dflash":
            return theirs.compute_logits(final, target.lm_head)[0, : len(path) + 1].numpy()
        for depth, previous in enumerate([tokens[-1], *path]):
            own = final[:, depth : depth + 1], torch.tensor([previous])
            _, ids, chances = theirs.propose(*own, target.lm_head, 1.0)
            mine = torch.tensor(ours[depth]).softmax(0)[ids.flatten()]
            np.testing.assert_allclose(mine, chances.flatten(), rtol=1e-3, atol=1e-7)
        return ours

    assert_matches(folder, {"model": tmp_path}, expected)


@pytest.mark.parametrize("variant", ["plain", "biases", "a long block"])
def test_against_deepspec(folder, target, tmp_path, variant):
    package = pytest.importorskip("deepspec.modeling.dspark.qwen3")
    head = BlockReference(target, "dspark", **VARIANTS[variant])
    settings = {"num_anchors": 1, "enable_confidence_head": True, "layer_types": [FULL] * 2}
    config = Qwen3Config(**head.config(), **settings, confidence_head_with_markov=True)
    theirs = package.Qwen3DSparkModel(config)
    assert not theirs.load_state_dict(head.tensors, strict=False).unexpected_keys
    theirs.save_pretrained(tmp_path)

    @torch.no_grad()
    def expected(tokens, path):
        tapped, block = head.inputs(tokens)
        final = theirs._forward_backbone(
            position_ids=torch.arange(len(tapped) + len(block))[None],
            noise_embedding=block[None],
            target_hidden_states=tapped[None],
            is_causal=False,
        )
        logits, previous = theirs.compute_logits(final)[0, : len(path) + 1], [tokens[-1], *path]
        _, rows = theirs.sample_draft_token_step(logits, prev_token_ids=torch.tensor(previous))
        return rows.numpy()

    assert_matches(folder, {"model": tmp_path}, expected)


@pytest.mark.parametrize(("kind", "options", "layout"), cases("speculators"))
def test_against_speculators(folder, target, tmp_path, kind, options, layout):
    package, head = pytest.importorskip("speculators"), BlockReference(target, kind, **options)
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    settings = head.config(layout) | {
        "transformer_layer_config": head.layer | {"attn_implementation": "eager"},
        "speculators_config": package.SpeculatorsConfig(
            algorithm=kind,
            proposal_methods=[GreedyTokenProposalConfig()],
            default_proposal_method="greedy",
            verifier=package.VerifierConfig.from_pretrained(str(folder)),
        ),
    }
    config = package.SpeculatorModelConfig.registry[kind](**settings)
    theirs = package.SpeculatorModel.registry[kind](config)
    tables = {"embed_tokens.weight": target.model.embed_tokens, "lm_head.weight": target.lm_head}
    head.tensors["embed_tokens.weight"] = target.model.embed_tokens.weight.detach()
    if len(head.ids) == head.size:  # it stores no table that the target has
        head.tensors.pop("lm_head.weight", None)
    given = {name: it.weight for name, it in tables.items()} | head.stored()
    assert not theirs.load_state_dict(given, strict=False).unexpected_keys
    theirs.save_pretrained(tmp_path)

    @torch.no_grad()
    def expected(tokens, path):
        """Its training pass, with one anchor."""
        ids = torch.tensor([[*tokens, *[0] * config.block_size]])
        tapped = torch.nn.functional.pad(head.inputs(tokens)[0], (0, 0, 0, config.block_size + 1))
        anchors = torch.arange(ids.shape[1])[None] == len(tokens) - 1
        last = torch.zeros(*ids.shape, head.hidden)
        passed = theirs._backbone_forward(tapped[None], ids, anchors, last, ids * 0, max_anchors=1)
        final, logits = (it[:, 1 - head.from_anchor :][:, : len(path) + 1] for it in passed[:2])
        previous = torch.tensor([[tokens[-1], *path]])
        if kind == "dspark":
            logits += theirs.markov_head.block_bias(prev_token_ids=previous, hidden_states=final)
        if kind == "dflash2":
            ids, scores = theirs.candidate_selector.select(logits, final, previous)
            logits = torch.full_like(logits, -torch.inf).scatter(-1, ids, scores)
        return head.spread(logits[0])

    if "sliding_window" in head.layer:
        pytest.skip("in training its window stays at the anchor; when serving, a window moves on")
    assert_matches(folder, {"model": tmp_path}, expected, PATH)
