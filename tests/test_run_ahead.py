"""What overlaps a pass on a device that queues its work, with the CPU in that device's place."""

from collections import Counter

import pytest

from forerun import LLM, DeviceError, SamplingParams
from forerun.bench.ab import ABBenchmark
from forerun.engine.loop import EngineLoop
from forerun.text import TextStream
from harness import assert_idle, chain, engine_of, essence, plain_llm, prompt, script
from simulation.queuing import feed_draws

PARAMS = SamplingParams(seed=1, max_tokens=12, ignore_eos=True)


def queuing(llm):
    feed_draws(engine_of(llm).runner, seen := Counter())
    return llm, seen


def fail_on_call(monkeypatch, owner, name, number):
    function, calls = getattr(owner, name), []

    def failing(*arguments, **named):
        calls.append(arguments)
        if len(calls) == number:
            raise RuntimeError("injected")
        return function(*arguments, **named)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("drafts", [False, True])
def test_a_request_whose_text_fails_leaves_its_neighbour_alone(tiny, drafts, monkeypatch):
    """The failure makes the engine probe the device, with a pass that overwrites the logits."""
    prompts = [prompt(5), prompt(6)]
    expected = plain_llm(tiny).generate(prompts, PARAMS)
    llm, seen = queuing(
        script(plain_llm(tiny), expected, chain(0, 1)) if drafts else plain_llm(tiny)
    )
    fail_on_call(monkeypatch, TextStream, "push", 8)
    failures = []
    requests = [llm._driver.prepare(it, PARAMS) for it in prompts]
    deltas = list(llm._driver.run(requests, lambda *it: failures.append(it)))
    [(index, error)], [result] = failures, [it.result for it in deltas if it.result]
    assert isinstance(error, DeviceError) and bool(seen["pass run ahead"]) != drafts
    assert result.outputs[0].token_ids == expected[1 - index].outputs[0].token_ids
    assert_idle(llm)


def test_the_text_of_a_step_with_drafts_is_made_beside_the_next_pass(tiny):
    expected = plain_llm(tiny).generate(prompt(5), PARAMS)
    llm, _ = queuing(script(plain_llm(tiny), expected, chain(2)))
    engine, heard = engine_of(llm), []
    loop, first = EngineLoop(engine), engine.runner.passes

    def listen(events):
        heard.extend((engine.runner.passes - first, len(it.delta.token_ids)) for it in events)

    loop.add(0, llm._driver.prepare(prompt(5), PARAMS), 0, listen)
    loop.run_commands()
    while engine.has_work:
        loop.step()
    assert heard == [(1, 1), (3, 3), (4, 3), (5, 3), (5, 2)]  # the first and the last at once
    assert essence(llm.generate(prompt(5), PARAMS)) == essence(expected)


def test_bench_lets_its_plain_side_run_ahead(tiny):
    llm, seen = queuing(LLM(tiny, threads=1))
    driver, engine = llm._driver, engine_of(llm)
    found = ABBenchmark(engine, driver.processor.tokenizer).run([driver.prepare(prompt(5), PARAMS)])
    assert not found.differing and found.plain.tokens == found.speculative.tokens == 11
    assert seen["pass run ahead"] >= 10
    assert engine.runner.passes <= 1 + 12 + 12  # so none was wasted
