"""A request that another engine continues gives what it would have given."""

import dataclasses
import pickle

import pytest

from forerun import LLM, SamplingParams
from forerun.server.gathering import Gathered
from harness import assert_idle, engine_of, essence, plain_llm, prompt

CASES = {
    "plain": {},
    "choices that end apart": {"n": 3, "stop_token_ids": range(0, 320, 9), "ignore_eos": False},
    "logprobs": {"n": 2, "logprobs": 2, "prompt_logprobs": 1},
    "penalties": {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "min_tokens": 9},
    "a grammar": {"structured_outputs": {"regex": "(é[a-c]){6}"}, "ignore_eos": False},
    "held-back text": {"logit_bias": {70: 30, 71: 30}},
}


def steps_of(engine, request):
    engine.add(0, request)
    while engine.scheduler.waiting or engine.scheduler.running:
        yield [event.delta for event in engine.step()]


def joined(deltas):
    gathered = Gathered()
    for delta in deltas:
        gathered.add(delta)
    return gathered


def events_of(gathered):
    return [
        (it.token_ids, it.token_texts, it.text, it.logprobs, it.prompt_logprobs, it.finish_reason)
        for it in gathered.choices()
    ]


@pytest.mark.parametrize("case", CASES)
def test_after_any_step(tiny, case):
    first, second = plain_llm(tiny), LLM(tiny, threads=1, max_num_batched_tokens=16)
    options = {"seed": 3, "temperature": 1, "max_tokens": 40, "ignore_eos": True} | CASES[case]
    if case == "held-back text":
        options["stop"] = [first._driver.processor.tokenizer.decode([70, 71, 71, 70, 70])]
    request = first._driver.prepare(prompt(30), SamplingParams(**options))
    steps = list(steps_of(engine_of(first), request))
    whole = joined(delta for step in steps for delta in step)
    assert len(steps) > 4

    for cut in range(1, len(steps)):
        before = [delta for step in steps[:cut] for delta in step]
        prior_output = pickle.loads(pickle.dumps(joined(before).choices()))
        rest = steps_of(engine_of(second), dataclasses.replace(request, prior_output=prior_output))
        found = joined([*before, *(delta for step in rest for delta in step)])
        assert events_of(found) == events_of(whole)
        assert essence(found.results.values()) == essence(whole.results.values())
        assert found.results[0].metrics.cached_tokens <= 30
    assert_idle(second)
