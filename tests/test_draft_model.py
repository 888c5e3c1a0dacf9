"""Verification hides a drafter's faults, so these tests look at the drafts themselves."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, ModelError, SamplingParams
from forerun.speculation import vocabulary
from harness import SMOLLM, assert_idle, engine_of, essence, plain_llm, prompt, simulate_time, solo
from tiny_models import write_tiny_llama

PROMPTS = [prompt(length) for length in (1, 15, 16, 17, 31, 32, 33, 100)]
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 1.1, "seed": 4}
FILTERED = {**SAMPLED, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "n": 2}
PENALIZED = {**SAMPLED, "frequency_penalty": 1, "repetition_penalty": 1.3, "logit_bias": {5: 4}}


def params(kind=GREEDY, **more):
    return SamplingParams(**{"max_tokens": 43, "ignore_eos": True, "logprobs": 0, **kind, **more})


def fixed(model, length=4, quantization="none"):
    return {
        "model": model,
        "quantization": quantization,
        "num_speculative_tokens": length,
        "adaptive": False,
    }


def record_guesses(llm):
    """Every guess of the draft model, with its confidence, by the tokens that precede it."""
    model, seen = engine_of(llm).speculator.model, {}
    guess = model.guess

    def recorded(wanted):
        found = guess(wanted)
        for reply, own in found.items():
            for path, guesses in zip(wanted[reply], own, strict=True):
                assert seen.setdefault((*reply.tokens, *path), guesses) == guesses
        return found

    model.guess = recorded
    return seen


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("other"), seed=1, num_hidden_layers=1)


@pytest.mark.parametrize("kind", [GREEDY, SAMPLED, FILTERED, PENALIZED], ids=range(4))
@pytest.mark.parametrize(("format", "length"), [(None, 1), (None, 16), ("int8", 4), ("int4", 7)])
def test_a_model_drafting_for_itself_has_every_draft_kept(tiny, format, length, kind):
    llm = LLM(tiny, quantization=format, speculative_config=fixed(tiny, length, format or "none"))
    for result in llm.generate(PROMPTS, params(kind)):
        metrics = result.metrics
        assert metrics.drafted == metrics.accepted
        assert metrics.steps == len(result.outputs) * (1 + -(-42 // (length + 1)))
    assert_idle(llm)


def test_a_real_model_drafting_for_itself_scores_its_whole_vocabulary():
    llm = LLM(SMOLLM, quantization="int8", speculative_config=fixed(SMOLLM, 5, "int8"))
    [result] = llm.generate("Rare minerals include", params(SAMPLED))
    assert result.metrics.drafted == result.metrics.accepted == 35
    assert max(result.outputs[0].token_ids) > 20_000


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 2},
        {"max_num_batched_tokens": 7},
        {"max_num_batched_tokens": 16},
        {"kv_cache_tokens": 192},
        {"kv_cache_tokens": 4096},
    ],
    ids=str,
)
def test_the_same_prefix_gets_the_same_guesses(tiny, options):
    speculation = fixed(tiny, quantization="int4")
    alone = LLM(tiny, speculative_config=speculation, enable_prefix_caching=False)
    expected = record_guesses(alone)
    solo(alone, PROMPTS, params(SAMPLED))
    llm = LLM(tiny, speculative_config=speculation, **options)
    seen = record_guesses(llm)
    results = llm.generate(PROMPTS, params(SAMPLED)) + solo(llm, PROMPTS, params(SAMPLED))
    shared = seen.keys() & expected.keys()
    assert len(shared) > 100 and all(seen[prefix] == expected[prefix] for prefix in shared)
    if options.get("kv_cache_tokens") == 192:
        assert any(result.metrics.preemptions for result in results)
    assert_idle(llm)


def test_a_trees_guesses_are_those_of_its_chains(tiny):
    llm = LLM(tiny, speculative_config={"model": tiny, "quantization": "int4"})
    clock, seen = simulate_time(llm, row=0.005, drafter=0.01), record_guesses(llm)
    llm.generate(PROMPTS[2:5], params(SAMPLED))
    assert max(max(rows) for who, rows in clock.passes[20:] if who == "drafter") > 3
    chains = LLM(tiny, speculative_config=fixed(tiny, 1, "int4"))
    expected = record_guesses(chains)
    for *start, last in list(seen)[::3]:
        request = chains._driver.prepare({"prompt_token_ids": start}, params(SAMPLED, max_tokens=3))
        engine_of(chains).add(0, request)
        engine_of(chains).step()
        engine_of(chains).scheduler.running[0].tokens[-1] = (
            last  # not yet cached, so free to change
        )
        engine_of(chains).step()
        engine_of(chains).abort(0)
        assert seen[*start, last] == expected[*start, last]


def test_the_shortlist_holds_common_tokens_and_the_replys_own(tiny, monkeypatch):
    monkeypatch.setattr(vocabulary, "_MIN_COMMON", 200)
    monkeypatch.setattr(vocabulary, "_RECENT", 60)
    llm = LLM(
        tiny, speculative_config={"model": tiny, "method": "draft_model", "quantization": "none"}
    )
    simulate_time(llm)
    seen = record_guesses(llm)
    [result, *_] = results = llm.generate([prompt(60), prompt(50)], params())
    assert essence(results) == essence(plain_llm(tiny).generate([prompt(60), prompt(50)], params()))
    rare = [(prefix, token) for prefix, own in seen.items() for token, _ in own if token >= 200]
    assert rare and all(token in prefix for prefix, token in rare)
    text = result.prompt_token_ids + result.outputs[0].token_ids
    asked = [
        (seen[tuple(text[:at])], text[at]) for at in range(len(text)) if tuple(text[:at]) in seen
    ]
    assert len(asked) > 20 and all(own[0][0] == token for own, token in asked if token < 200)


def padded(tiny, folder, size):
    shutil.copytree(tiny, folder)
    tensors = load_file(tiny / "model.safetensors")
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name] = torch.cat([tensors[name], -tensors[name][: size - 320]])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((tiny / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": size}))
    return folder


@pytest.mark.parametrize(("target_size", "draft_size"), [(320, 384), (384, 320)])
def test_vocabularies_may_be_padded_differently(tiny, tmp_path, target_size, draft_size):
    target, small = (
        padded(tiny, tmp_path / "a", target_size),
        padded(tiny, tmp_path / "b", draft_size),
    )
    results = LLM(target, speculative_config=fixed(small)).generate(PROMPTS, params(SAMPLED))
    assert essence(results) == essence(plain_llm(target).generate(PROMPTS, params(SAMPLED)))
    assert all(result.metrics.accepted for result in results)
    assert any(max(result.outputs[0].token_ids) >= 320 for result in results) == (target_size > 320)


def test_another_tokenizer_of_the_same_size_is_refused(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((tiny / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ModelError, match=r"cannot draft.*tokenizers differ.*'a'"):
        LLM(tiny, speculative_config={"model": tmp_path})


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("draft_limit", [40, 64, 512])
def test_context_limits(tiny, tmp_path, draft_limit, adaptive):
    small = write_tiny_llama(tmp_path, max_position_embeddings=draft_limit)
    llm = LLM(tiny, max_model_len=64, speculative_config=fixed(small) | {"adaptive": adaptive})
    simulate_time(llm)
    seen = record_guesses(llm)
    prompts, whole = (
        [prompt(length) for length in (20, *range(34, 42), *range(58, 64))],
        params(max_tokens=None),
    )
    assert essence(solo(llm, prompts, whole)) == essence(
        plain_llm(tiny, max_model_len=64).generate(prompts, whole)
    )
    assert max(map(len, seen)) == min(draft_limit, 62)
    assert_idle(llm)


def test_an_abort_frees_the_draft_models_pages(tiny, other):
    llm = LLM(tiny, speculative_config=fixed(other))
    stream = llm.stream(PROMPTS, params())
    for _ in range(30):
        next(stream)
    pool = engine_of(llm).runners[1].kv.pool
    assert pool.available < pool.count
    stream.close()
    assert_idle(llm)
