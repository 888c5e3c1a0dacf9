"""However a text was reached, a head gives the logits that it gives having just read it."""

import functools

import numpy as np
import pytest

from forerun import LLM
from forerun.conformance.exactness import ScriptedSpeculator
from forerun.speculation import block, vocabulary
from harness import (
    assert_idle,
    chain,
    engine_of,
    prompt,
    simulate_time,
    solo,
    tree,
)
from head_harness import HEADS, ask_head, chains, params, record_logits
from tiny_heads import write_every_head

PROMPTS = [prompt(length) for length in (1, 30, 32, 33, 63)]


class Case:
    def __init__(self, folder, speculation):
        self.folder, self.speculation = folder, speculation
        self._fresh = self.llm(enable_prefix_caching=False)
        self._expected = record_logits(self._fresh)

    def llm(self, drafts=None, **options):
        speculation = self.speculation | (chains() if drafts is None else drafts)
        return LLM(self.folder, speculative_config=speculation, threads=1, **options)

    def watched(self, drafts=None, **options):
        """An engine, and a check of all that its head gave, which counts the texts."""
        llm = self.llm(drafts, **options)
        return llm, functools.partial(self._check, llm, record_logits(llm))

    def _check(self, llm, seen):
        assert_idle(llm)
        for tokens, rows in seen.items():
            for path in sorted(rows, key=len, reverse=True):
                if path not in self._expected.get(tokens, {}):
                    ask_head(self._fresh, tokens, path)
                assert rows[path].tobytes() == self._expected[tokens][path].tobytes()
        return seen


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return write_every_head(tmp_path_factory.mktemp("heads"))


@pytest.fixture(scope="module")
def cases(heads):
    return {name: Case(*head) for name, head in heads.items()}


@pytest.fixture(params=["ernie", "eagle3", "assistant", "dflash"])
def case(request, cases):
    return cases[request.param]


every_head = pytest.mark.parametrize("case", HEADS, indirect=True)


def total(results, count):
    return sum(getattr(result.metrics, count) for result in results)


def text_of(result):
    return result.prompt_token_ids + result.outputs[0].token_ids


@every_head
@pytest.mark.parametrize("budget", [1, 7, 16, 4096])
def test_chunk_sizes(case, budget):
    llm, check = case.watched(max_num_batched_tokens=budget)
    engine = engine_of(llm)
    propose = engine.speculator.propose
    if budget == 1:  # which leaves no row for a draft, so the head guesses unheard
        engine.speculator.propose = lambda replies, load, _: propose(replies, load, 3) and {}
    results = solo(llm, PROMPTS, params(max_tokens=16))
    llm.generate(PROMPTS, params(max_tokens=16, cache_salt="anew"))
    assert len(check()) > 20 and (budget == 1 or total(results, "accepted") > 10)


@pytest.mark.parametrize(
    "case", ["ernie", "eagle3", "dflash"], indirect=True
)  # sliding layers hit fewer
@pytest.mark.parametrize("length", [32, 33, 34, 64, 65, 96, 97])
def test_a_hit_on_pages_that_drafts_wrote(case, length):
    llm, check = case.watched(kv_cache_tokens=1024)
    [first] = llm.generate(prompt(5), params(max_tokens=100))
    [again] = llm.generate({"prompt_token_ids": text_of(first)[:length]}, params(seed=9))
    assert again.metrics.cached_tokens == (length - 1) // 32 * 32 and len(check()) > 30


def test_a_hit_on_pages_of_a_request_that_took_no_drafts(case):
    llm, check = case.watched()
    [first] = llm.generate(prompt(5), params(max_tokens=70, speculate=False))
    [again] = llm.generate({"prompt_token_ids": text_of(first)[:65]}, params(max_tokens=9))
    assert again.metrics.cached_tokens == 64 and check()


@pytest.mark.parametrize("end", [33, 34, 36])
def test_a_hit_on_the_page_where_a_run_of_drafts_was_stopped(case, end):
    [whole] = case.llm().generate(prompt(25), params())
    text, (llm, check) = text_of(whole), case.watched()
    engine, stop = engine_of(llm), params(stop_token_ids=[text[end - 1]])
    own, engine.speculator = engine.speculator, ScriptedSpeculator([whole], chain(16))
    [stopped] = llm.generate(prompt(25), stop)
    assert text_of(stopped) == text[:end] and stopped.metrics.steps == 2
    engine.speculator = own
    [again] = llm.generate({"prompt_token_ids": text[:33]}, params(max_tokens=4))
    assert again.metrics.cached_tokens == 32 and check()


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preemption(case, prefix_caching):
    llm, check = case.watched(kv_cache_tokens=160, enable_prefix_caching=prefix_caching)
    assert total(llm.generate(PROMPTS, params()), "preemptions") > 0 and len(check()) > 50


@pytest.mark.parametrize("options", [{}, {"max_num_seqs": 2}], ids=["forked", "queued"])
def test_forks(case, options):
    llm, check = case.watched(**options)
    results = solo(llm, PROMPTS, params(n=3, max_tokens=6))
    seen, starts = check(), set()
    for result in results:
        for output in result.outputs:
            first, second = ((*result.prompt_token_ids, *output.token_ids[:n]) for n in (1, 2))
            # One that had to wait reads its first token along with the prompt.
            assert first in seen or (options and output.index == 2 and second in seen)
            starts.add(first)
    assert len(starts) > 12


def test_a_pause_after_every_step(case):
    llm, check = case.watched(chains(1), kv_cache_tokens=512)
    engine, results = engine_of(llm), []
    for id, one in enumerate(PROMPTS):
        engine.add(id, llm._driver.prepare(one, params(max_tokens=12)))
    while len(results) < len(PROMPTS):
        for _ in range(2):  # the first reads again what the pause lost, and the second drafts
            results += [event.delta.result for event in engine.step() if event.is_last]
        for id in range(len(PROMPTS)):
            engine.pause(id)
        for id in range(len(PROMPTS)):
            engine.resume(id)
    assert len(check()) > 15


def test_a_resumed_reply_whose_hit_leaves_only_its_last_token(case):
    llm, check = case.watched()
    engine = engine_of(llm)
    engine.add(9, llm._driver.prepare(prompt(32), params()))
    engine.step()
    engine.pause(9)
    llm.generate(prompt(40), params(max_tokens=3))  # so that the step's own rows are another's
    engine.resume(9)
    engine.step()
    engine.abort(9)
    assert 33 in map(len, check())


@every_head
def test_trees_and_the_paths_kept_from_them(case, monkeypatch):
    monkeypatch.setattr(block, "_MARKOV_CANDIDATES", 320)  # all, as a fixed chain has
    llm, check = case.watched({})
    clock = simulate_time(llm, row=0.005, drafter=0.01)
    results = llm.generate(PROMPTS[1:4], params(max_tokens=30))
    seen = check()
    assert max(max(rows) for who, rows in clock.passes if who == "drafter") > 2
    assert max(len(path) for rows in seen.values() for path in rows) >= 2
    assert total(results, "accepted") > 30


def test_after_steps_that_others_drafted_or_that_were_plain(case):
    llm, check = case.watched()
    engine = engine_of(llm)
    expected = case.llm().generate(PROMPTS, params())
    own, scripted = engine.speculator, ScriptedSpeculator(expected, tree())
    for id, one in enumerate(PROMPTS):
        engine.add(id, llm._driver.prepare(one, params()))
    plain = ScriptedSpeculator(expected, chain(0))
    while engine._requests:
        for engine.speculator in (scripted, own, plain, own):
            engine.step()
    assert len(check()) > 15


@pytest.mark.parametrize("interrupted", [0, 1], ids=["target", "head"])
def test_interrupted_passes(case, interrupted):
    llm, check = case.watched()
    engine = engine_of(llm)
    runner = engine.runners[interrupted]
    forward, passes, interruptions = runner.forward, [], 0

    def failing(*arguments):
        passes.append(forward(*arguments))
        if len(passes) % 5 == 2:
            raise KeyboardInterrupt
        return passes[-1]

    runner.forward = failing
    for id, one in enumerate(PROMPTS):
        engine.add(id, llm._driver.prepare(one, params(max_tokens=20)))
    while engine._requests:
        try:
            engine.step()
        except KeyboardInterrupt:
            interruptions += 1
            engine.audit()
    assert interruptions > 1 and len(check()) > 20


@pytest.mark.parametrize("limit", [{"max_model_len": 64}, {"kv_cache_tokens": 64}], ids=str)
def test_the_end_of_the_context_or_of_the_cache(case, limit):
    llm, check = case.watched({}, **limit)
    simulate_time(llm, row=0.005, drafter=0.01)
    results = solo(llm, [prompt(length) for length in range(52, 64)], params(max_tokens=None))
    assert {len(text_of(result)) for result in results} == {64}
    rows = engine_of(llm).speculator.model.block_rows * ("kv_cache_tokens" in limit)
    assert max(map(len, check())) == min(62, 65 - rows)  # a block needs pages for all its rows


def test_an_mtp_head_scores_a_shortlist_of_its_targets_vocabulary(cases, monkeypatch):
    monkeypatch.setattr(vocabulary, "_MIN_COMMON", 200)
    monkeypatch.setattr(vocabulary, "_RECENT", 60)
    llm, whole = cases["ernie"].llm({}), cases["ernie"].llm()
    simulate_time(llm, row=0.005, drafter=0.01)
    seen, expected = record_logits(llm), record_logits(whole)
    llm.generate(prompt(30), params())
    assert len(seen) > 5
    for tokens, rows in seen.items():
        ask_head(whole, tokens, ())
        listed = np.isfinite(rows[()])
        assert listed.sum() == 260 and listed[[*range(200), *tokens]].all()
        assert np.array_equal(rows[()], np.where(listed, expected[tokens][()], -np.inf))
