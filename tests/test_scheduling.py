"""Batching, prefix caching, forks, aborts and interruptions."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from forerun import LLM, PromptError, SamplingParams
from harness import assert_idle, engine_of, essence, plain_llm, prompt, solo

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=0)


def watch_passes(llm):
    passes, runner = [], engine_of(llm).runner
    run = runner.run

    def watched(slots):
        passes.append([len(slot.tokens) for slot in slots])
        return run(slots)

    runner.run = watched
    return passes


def test_decodes_share_steps_with_a_long_prompts_chunks(tiny):
    llm = plain_llm(tiny, max_num_batched_tokens=16)
    passes = watch_passes(llm)
    llm.generate([prompt(4), prompt(50)], PARAMS)
    assert passes[:5] == [[4, 12], [1, 15], [1, 15], [1, 8], [1, 1]]


def test_choices_prefill_once(tiny):
    llm = plain_llm(tiny)
    passes = watch_passes(llm)
    llm.generate(prompt(45), SamplingParams(n=3, max_tokens=3, ignore_eos=True))
    assert passes == [[45], [1, 1, 1], [1, 1, 1]]
    assert_idle(llm)


def test_a_hit_needs_the_same_prefix_and_salt(tiny):
    llm = LLM(tiny)
    ids = prompt(96)["prompt_token_ids"]

    def cached(ids, salt=None):
        params = SamplingParams(max_tokens=1, cache_salt=salt)
        return llm.generate({"prompt_token_ids": ids}, params)[0].metrics.cached_tokens

    assert [cached(ids), cached(ids), cached([*ids, 1])] == [0, 64, 96]
    assert [cached(ids[32:]), cached(ids[:40] + ids[41:])] == [0, 32]
    assert [cached(ids, "a"), cached(ids, "a"), cached(ids, "None")] == [0, 64, 0]


def test_eight_requests_in_a_pool_for_two(tiny):
    prompts = [prompt(30, seed) for seed in range(8)]
    llm = LLM(tiny, kv_cache_tokens=192)
    results = llm.generate(prompts, PARAMS)
    assert essence(results) == essence(solo(plain_llm(tiny), prompts, PARAMS))
    assert results[0].metrics.preemptions == 0 < results[5].metrics.preemptions
    assert_idle(llm)


def test_a_request_that_can_never_fit_is_refused_at_once(tiny):
    llm = LLM(tiny, kv_cache_tokens=64)
    for length, params in ((64, None), (25, PARAMS), (25, SamplingParams(min_tokens=40))):
        with pytest.raises(PromptError, match="kv_cache_tokens"):
            llm.generate(prompt(length), params)
    [output] = llm.generate(prompt(25), SamplingParams(ignore_eos=True))[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (39, "length")


def test_closing_a_stream_frees_queued_prefilling_and_decoding_requests(tiny):
    llm = LLM(tiny, max_num_seqs=2, max_num_batched_tokens=8)
    stream = llm.stream([prompt(3), prompt(200), prompt(5)], PARAMS)
    next(stream), next(stream)
    scheduler = engine_of(llm).scheduler
    assert [choice.decoding for choice in scheduler.running] == [True, False] and scheduler.waiting
    stream.close()
    assert_idle(llm)


def test_streams_and_threads_share_one_engine(tiny):
    prompts = [prompt(20, seed) for seed in range(6)]
    expected = solo(plain_llm(tiny), prompts, PARAMS)
    llm = LLM(tiny)
    stream = llm.stream(prompts[0], PARAMS)
    next(stream)
    with ThreadPoolExecutor(3) as pool:
        others = [
            results[0] for results in pool.map(lambda p: llm.generate(p, PARAMS), prompts[1:])
        ]
    assert essence([list(stream)[-1].result, *others]) == essence(expected)
    assert_idle(llm)


@pytest.mark.parametrize("moment", ["pass", "commit"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM])
def test_an_interrupt_leaves_other_requests_whole(tiny, moment, number, monkeypatch):
    llm = LLM(tiny)
    stream = llm.stream(prompt(31), PARAMS)
    next(stream)
    runner = engine_of(llm).runner
    owner, name = (runner, "run") if moment == "pass" else (runner.kv.pool, "advance")
    original = getattr(owner, name)

    def interrupted(*arguments):
        monkeypatch.undo()
        signal.raise_signal(number)
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    previous = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompt(9), PARAMS)
    finally:
        signal.signal(number, previous)
    assert essence([list(stream)[-1].result]) == essence(
        plain_llm(tiny).generate(prompt(31), PARAMS)
    )
    assert_idle(llm)


def test_the_process_may_exit_while_a_daemon_thread_generates(tiny):
    program = f"""
import threading
from forerun import LLM, SamplingParams
llm, started = LLM({str(tiny)!r}), threading.Event()
def work():
    while llm.generate("Hello " * 50, SamplingParams(max_tokens=1, prompt_logprobs=0)):
        started.set()
threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (ran.returncode, ran.stderr) == (0, b"")
