"""Each option does what it says, at drafted positions too."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from forerun import LLM, OptionError, SamplingParams
from harness import VOCABULARY, chain, essence, plain_llm, prompt, script, solo


@pytest.fixture(scope="module")
def plain(tiny):
    return plain_llm(tiny)


def reply(llm, length=6, **options):
    params = SamplingParams(**{"max_tokens": 24, "ignore_eos": True, **options})
    return llm.generate(prompt(length), params)[0]


def test_sampled_counts_fit_the_model_under_a_poor_drafter(tiny, plain):
    def probabilities(ids):
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=3)
        [top] = plain.generate({"prompt_token_ids": ids}, params)[0].outputs[0].logprobs
        weights = {id: np.exp(own.logprob / 2) for id, own in top.items()}
        return {id: weight / sum(weights.values()) for id, weight in weights.items()}

    start = prompt(6)["prompt_token_ids"]
    expected = {(): 1.0}
    for _ in range(3):
        expected = {
            (*path, id): probability * own
            for path, probability in expected.items()
            for id, own in probabilities([*start, *path]).items()
        }
    options = {"temperature": 2, "top_k": 3, "max_tokens": 3, "ignore_eos": True, "n": 100}
    llm = script(LLM(tiny, max_num_seqs=100), [reply(plain, seed=99, **options)], chain(4))
    results = solo(llm, [prompt(6)] * 60, [SamplingParams(seed=s, **options) for s in range(60)])
    counts = Counter(tuple(output.token_ids) for result in results for output in result.outputs)
    assert sum(result.metrics.accepted for result in results) > 1000
    observed = [counts[path] for path in expected]
    assert (
        stats.chisquare(observed, [6000 * probability for probability in expected.values()]).pvalue
        > 0.001
    )


def test_unseeded_requests_and_choices_vary(plain):
    results = plain.generate([prompt(6)] * 20, SamplingParams(max_tokens=24, ignore_eos=True))
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 20
    choices = reply(plain, n=4, seed=1).outputs
    assert len({tuple(output.token_ids) for output in choices}) == 4
    assert choices[0] == reply(plain, seed=1).outputs[0]


@pytest.mark.parametrize(
    "option", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1}]
)
def test_the_narrowest_filters_are_greedy(plain, option):
    assert essence([reply(plain, **option)]) == essence([reply(plain, temperature=0)])


def test_biases_and_penalties_choose_the_token_and_leave_its_logprob(tiny, plain):
    options = {
        "temperature": 0,
        "logprobs": VOCABULARY,
        "logit_bias": {7: 6.0, 8: -100},
        "repetition_penalty": 1,
        "frequency_penalty": 0.7,
        "presence_penalty": -1.5,
        "max_tokens": 60,
    }
    result = reply(script(LLM(tiny), [reply(plain, **options)], chain(7)), **options)
    tokens, counts = result.outputs[0].token_ids, Counter()
    for token, logprobs in zip(tokens, result.outputs[0].logprobs, strict=True):
        assert sum(np.exp(own.logprob) for own in logprobs.values()) == pytest.approx(1, abs=1e-5)
        scores = {
            id: own.logprob
            + options["logit_bias"].get(id, 0)
            - 0.7 * counts[id]
            + 1.5 * (counts[id] > 0)
            for id, own in logprobs.items()
        }
        assert token == max(scores, key=scores.get)
        counts[token] += 1
    assert result.metrics.accepted > 40 and max(counts.values()) > 1


def test_a_repetition_penalty_covers_the_prompt(plain):
    result = reply(plain, length=100, temperature=0, repetition_penalty=1e6)
    tokens = result.outputs[0].token_ids
    assert len(set(tokens) - set(result.prompt_token_ids)) == len(tokens)


@pytest.mark.parametrize(
    "option", [{"logit_bias": {VOCABULARY: 1}}, {"stop_token_ids": [VOCABULARY]}]
)
def test_ids_outside_the_vocabulary_are_refused(plain, option):
    with pytest.raises(OptionError, match=f"{next(iter(option))}.*vocabulary"):
        reply(plain, **option)


def test_unset_options_come_from_the_model(tiny, plain, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 4}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert (
        reply(LLM(tmp_path), seed=1).outputs
        == reply(plain, seed=1, temperature=0.6, top_k=4).outputs
    )


def test_prompt_logprobs_are_whole_and_repeatable(tiny):
    llm = LLM(tiny, max_num_batched_tokens=200)
    reply(llm, length=300)
    first, second = (
        reply(llm, length=300, prompt_logprobs=2, top_k=1, max_tokens=n) for n in (0, 2)
    )
    assert first.prompt_logprobs == second.prompt_logprobs
    assert first.prompt_logprobs[0] is None and first.metrics.cached_tokens == 0
    for id, logprobs in zip(first.prompt_token_ids[1:], first.prompt_logprobs[1:], strict=True):
        assert np.isfinite(logprobs[id].logprob)
        assert {1, 2} <= {own.rank for own in logprobs.values()}
    assert first.outputs[0].token_ids == [] and first.outputs[0].finish_reason == "length"
