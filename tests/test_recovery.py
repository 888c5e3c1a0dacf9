"""Passes and drafters that raise."""

import signal

import pytest

from forerun import LLM, DeviceError, InsufficientMemoryError, SamplingParams
from forerun.engine import recovery
from forerun.engine.output import OutputProcessor
from forerun.speculation.speculator import Speculator
from harness import assert_idle, engine_of, essence, plain_llm, prompt, simulate_time
from simulation import faults
from tiny_models import write_tiny

PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, logprobs=1, logit_bias={7: -100})
PROMPTS = [{"prompt_token_ids": [first] * 40} for first in (5, 6, 8)]
FIXED = {"adaptive": False, "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def expected(tiny):
    return essence(plain_llm(tiny).generate(PROMPTS, PARAMS))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(recovery, "_PROBE_SECONDS", 0)


def run(llm, prompts, failures):
    requests = [request for request, *_ in llm._prepare(prompts, PARAMS)]
    return llm._driver.run(requests, failures.__setitem__)


def test_a_step_that_is_too_large_is_done_in_parts(tiny, expected, caplog):
    llm = LLM(tiny)
    faults.fail_passes(engine_of(llm).runner, faults.out_of_memory_above(2))
    assert essence(llm.generate(PROMPTS, PARAMS)) == expected
    assert caplog.messages == ["a step failed, and is tried again in parts: MemoryError"]
    assert_idle(llm)


@pytest.mark.parametrize(
    ("error", "kind"),
    [(RuntimeError("odd"), DeviceError), (MemoryError(), InsufficientMemoryError)],
)
def test_a_request_that_breaks_every_pass_ends_alone(tiny, expected, error, kind):
    llm, failures = LLM(tiny), {}
    faults.fail_passes(
        engine_of(llm).runner, lambda slots: any(7 in it.tokens for it in slots) and error
    )
    prompts = [*PROMPTS, {"prompt_token_ids": [5] * 20 + [7, 5]}]
    deltas = run(llm, prompts, failures)
    texts = {it.prompt_index: it.result.outputs[0].text for it in deltas if it.result}
    assert texts == {at: outputs[0].text for at, (_, outputs, _) in enumerate(expected)}
    assert {at: type(it) for at, it in failures.items()} == {3: kind}
    assert_idle(llm)


def test_a_commit_that_raises_ends_its_request_alone(tiny, expected, monkeypatch):
    llm, take = LLM(tiny), OutputProcessor._append_token
    monkeypatch.setattr(
        OutputProcessor, "_append_token", lambda *it: take(*it) if it[1].seed != 2 else 1 / 0
    )
    others = llm.stream(PROMPTS, PARAMS)
    first = next(others)
    with pytest.raises(DeviceError, match="ZeroDivisionError"):
        llm.generate(prompt(5), SamplingParams(seed=2))
    assert essence(it.result for it in (first, *others) if it.result) == expected
    assert_idle(llm)


def test_a_device_that_comes_back_costs_at_most_one_request(tiny):
    llm, outage, failures = LLM(tiny), iter([RuntimeError("busy")] * 40), {}
    faults.fail_passes(engine_of(llm).runner, lambda _: next(outage, None))
    deltas = run(llm, PROMPTS, failures)
    assert (sum(bool(it.result) for it in deltas), len(failures)) == (2, 1)
    assert_idle(llm)


def test_a_device_that_stays_broken_stops_the_engine(tiny, monkeypatch):
    monkeypatch.setattr(recovery, "MAX_BROKEN_SECONDS", 0)
    llm = LLM(tiny)
    faults.fail_passes(engine_of(llm).runner, lambda _: RuntimeError("gone"))
    with pytest.raises(DeviceError, match="every pass fails: RuntimeError: gone"):
        llm.generate(PROMPTS, PARAMS)


def test_a_timeout_raised_by_a_signal_is_not_taken_for_a_failed_pass(tiny, expected):
    def time_out(*_):
        raise TimeoutError

    llm = LLM(tiny)
    runner, before = engine_of(llm).runner, signal.signal(signal.SIGALRM, time_out)

    def run(slots):
        runner.in_pass = True
        try:
            signal.raise_signal(signal.SIGALRM)
        finally:
            runner.in_pass = False
            del runner.run

    runner.run = run
    try:
        with pytest.raises(TimeoutError):
            llm.generate(PROMPTS, PARAMS)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert essence(llm.generate(PROMPTS, PARAMS)) == expected


@pytest.mark.parametrize("harm", faults.Vandal.HARMS)
def test_a_drafter_cannot_change_a_reply(tiny, harm, caplog):
    params = SamplingParams(seed=1, n=2, logprobs=1, structured_outputs={"regex": "[a-m']{40}"})
    llm = LLM(tiny, speculative_config={"method": "ngram", **FIXED})
    engine = engine_of(llm)
    engine.speculator = Speculator(engine.speculator.config, [faults.Vandal(harm, 1)])
    expected = plain_llm(tiny).generate(PROMPTS, params)
    assert essence(llm.generate(PROMPTS, params)) == essence(expected)
    notices = [it.partition(",")[0] for it in caplog.messages]
    assert notices == ["the vandal drafter is switched off"] * (harm not in ("rewind", "edit"))
    assert_idle(llm)


def test_a_draft_model_that_raises_is_switched_off(tiny, expected, caplog):
    llm = LLM(tiny, speculative_config={"model": tiny, **FIXED})
    outcomes = iter([None] * 5 + [RuntimeError("odd")])
    faults.fail_passes(engine_of(llm).runners[1], lambda _: next(outcomes))
    assert essence(llm.generate(PROMPTS, PARAMS)) == expected
    assert caplog.messages == [
        "the draft_model drafter is switched off, since it raised RuntimeError: odd"
    ]
    assert_idle(llm)


def test_a_paused_draft_model_that_is_tried_again_leaves_the_grammar_alone(tiny, tmp_path):
    useless = write_tiny("llama", tmp_path, seed=1, num_hidden_layers=1)
    llm, plain = LLM(tiny, speculative_config={"model": useless}), plain_llm(tiny)
    simulate_time(llm, drafter=0.02)
    shape = {"regex": "([a-m ]{60}[0-9]{5}){6}"}
    for seed in range(1, 9):
        params = SamplingParams(seed=seed, temperature=1, max_tokens=400, structured_outputs=shape)
        assert essence(llm.generate(prompt(9), params)) == essence(
            plain.generate(prompt(9), params)
        )
    assert engine_of(llm).speculator.model
