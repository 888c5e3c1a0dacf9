"""Block drafters in the engine: what is refused, their trees, and when their pass is run."""

import numpy as np
import pytest
import torch

from forerun import LLM, ModelError
from harness import assert_idle, engine_of, essence, plain_llm, prompt, simulate_time, solo
from head_harness import PATH, ask_head, chains, params, record_logits
from tiny_blocks import KINDS, BlockReference, sliding
from tiny_heads import edit_config, edit_tensors, load_target

GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def target(tiny):
    return load_target(tiny)


def refusal(folder, **speculation):
    with pytest.raises(ModelError) as caught:
        LLM(folder, speculative_config=speculation)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("dflash", {"hidden_size": 128}, "hidden_size is 128, and the model's is 64"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0]}}, "mask_token_id"),
        ("dflash", {"dflash_config": []}, "mask_token_id"),
        ("dflash", {"architectures": ["DFlashLagunaModel"]}, "DFlashLagunaModel"),
        ("dflash", sliding(3), "an integer from 6, not 3"),
        ("dspark", {"mask_token_id": 320}, "mask_token_id is 320"),
        ("dspark", {"block_size": 65}, "block_size is 65"),
        ("dspark", {"block_size": 1, "sample_from_anchor": False}, "nothing to guess"),
        ("dspark", {"target_layer_ids": [0, 9]}, "reads layers [0, 9]"),
        ("dspark", {"target_layer_ids": [0]}, "fc.weight has shape (64, 128)"),
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type 'rnn' is not supported"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit(tiny, target, tmp_path, kind, changes, reason):
    head = edit_config(BlockReference(target, kind).write(tmp_path), **changes)
    assert reason in refusal(tiny, model=head)


def test_what_would_only_guess_badly_is_refused(tiny, target, tmp_path):
    head = BlockReference(target, "dflash").write(tmp_path)
    assert "its method is 'dflash'" in refusal(tiny, model=head, method="eagle3")
    assert "not a block drafter" in refusal(tiny, model=tiny, method="dflash")
    edit_tensors(head, {"layers.0.self_attn.sinks": torch.ones(4)})
    assert "layers.0.self_attn.sinks" in refusal(tiny, model=head)
    (head / "mask_embedding.pt").write_bytes(b"a pickle")
    assert "never loaded" in refusal(tiny, model=head)


def timed(tiny, head, row=0.005, drafter=0.01, **speculation):
    llm = LLM(tiny, speculative_config={"model": head, **speculation}, threads=1)
    return llm, simulate_time(llm, row, drafter)


@pytest.mark.parametrize("kind", KINDS)
def test_one_pass_gives_a_tree_that_keeps_more_than_its_chain(tiny, target, tmp_path, kind):
    head, method = BlockReference(target, kind).write(tmp_path), kind.rstrip("2")
    prompts, steps = [prompt(9, seed) for seed in range(3)], []
    for speculation in (chains(5), {"method": method}):
        llm, clock = timed(tiny, head, **speculation)
        results = solo(llm, prompts, params({"temperature": 3, "seed": 1}, max_tokens=80))
        passes = "".join(who[0] for who, _ in clock.passes)
        assert "dt" in passes and "dd" not in passes
        steps.append(sum(it.metrics.steps for it in results))
    assert max(max(rows) for who, rows in clock.passes if who == "target") > 16
    assert steps[1] < 0.9 * steps[0]


def test_a_trees_markov_term_is_for_each_rows_best_tokens(tiny, target, tmp_path):
    head = BlockReference(target, "dspark")
    llm, _ = timed(tiny, head.write(tmp_path), quantization="none")
    seen, tokens = record_logits(llm), prompt(9)["prompt_token_ids"]
    ask_head(llm, tokens, PATH)
    found, whole = np.array(list(seen[tuple(tokens)].values())), head.logits(tokens, PATH)
    head.tensors["markov_head.markov_w1.weight"] *= 0
    alone = head.logits(tokens, PATH)
    is_listed = alone >= np.sort(alone)[:, -256, None]
    assert (np.isfinite(found) == is_listed).mean() > 0.99  # the cache's float16 moves the edge
    both = is_listed & np.isfinite(found)
    np.testing.assert_allclose(found[both], whole[both], atol=0.02)


def test_it_draws_with_the_targets_noise(tiny, target, tmp_path):
    """So hot that only the noise decides."""
    llm, _ = timed(tiny, BlockReference(target, "dflash").write(tmp_path), **chains(5))
    [result] = llm.generate(prompt(9), params({"temperature": 100, "seed": 1}, max_tokens=60))
    assert result.metrics.accepted > 0.8 * result.metrics.drafted


@pytest.mark.parametrize("clients", [1, 16])
def test_a_useless_drafter_costs_next_to_nothing(tiny, target, tmp_path, clients):
    head = BlockReference(target, "dflash").write(tmp_path)
    prompts, seconds = [prompt(9, seed) for seed in range(clients)], []
    for speculate in (True, False):
        llm, clock = timed(tiny, head, row=0.08, drafter=0.15, method="dflash")
        llm.generate(prompts, params(GREEDY, max_tokens=200, speculate=speculate))
        seconds.append(clock.now)
    assert seconds[1] / seconds[0] > 0.97


def test_a_block_that_finds_no_page_is_left_out(tiny, target, tmp_path):
    head = BlockReference(target, "dflash", block_size=40).write(tmp_path)
    llm = LLM(tiny, speculative_config={"model": head, **chains()}, kv_cache_tokens=64)
    results = llm.generate(prompt(9), params(max_tokens=55))
    assert essence(results) == essence(plain_llm(tiny).generate(prompt(9), params(max_tokens=55)))
    assert results[0].metrics.accepted and engine_of(llm).speculator.model
    assert_idle(llm)
