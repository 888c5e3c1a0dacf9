"""Sliding layers give their pages back, and prefix hits still work."""

import random

import pytest

from forerun import LLM, SamplingParams
from forerun.backends.cpu import _native
from forerun.backends.cpu.backend import CpuBackend
from forerun.batch import Slot
from forerun.models.cache_layout import _WORKING_BYTES
from forerun.pages import PAGE_TOKENS, PageTable
from forerun.sliding import SlidingPool
from harness import assert_idle, engine_of, essence, plain_llm, prompt
from tiny_models import write_tiny

PARAMS = SamplingParams(seed=1, max_tokens=70, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"sliding_window": 50, "max_position_embeddings": 4096}
    return write_tiny("gemma3_text", tmp_path_factory.mktemp("gemma"), **shape)


def ids(length, seed=0):
    return prompt(length, seed)["prompt_token_ids"]


def cached_tokens(llm, model, tokens):
    """Of a request whose reply is also checked."""
    [result] = llm.generate({"prompt_token_ids": tokens}, PARAMS)
    assert essence([result]) == essence(
        plain_llm(model).generate({"prompt_token_ids": tokens}, PARAMS)
    )
    assert_idle(llm)
    return result.metrics.cached_tokens


def test_a_next_turn_resumes_at_the_end_of_the_reply(model):
    llm = LLM(model)
    [first] = llm.generate({"prompt_token_ids": ids(600)}, PARAMS)
    assert cached_tokens(llm, model, ids(600) + first.outputs[0].token_ids + ids(9)) == 640


def test_a_rewritten_turn_resumes_at_the_end_of_the_prompt(model):
    llm = LLM(model)
    llm.generate({"prompt_token_ids": ids(610)}, SamplingParams(max_tokens=400, ignore_eos=True))
    assert cached_tokens(llm, model, ids(610) + ids(9)) == 608
    assert cached_tokens(llm, model, ids(610)[:605] + ids(9)) == 576


def test_a_shared_system_prompt_is_read_at_most_twice(model):
    llm = LLM(model)
    hits = [cached_tokens(llm, model, ids(500) + ids(300, seed)) for seed in range(4)]
    assert hits == [0, 0, 480, 480]


def test_a_long_context_takes_a_fraction_of_full_pages(tmp_path):
    """Gemma 3 270M's window and pattern."""
    shape = {"num_hidden_layers": 6, "layer_types": None, "sliding_window": 512, "head_dim": 8}
    llm = LLM(write_tiny("gemma3_text", tmp_path, max_position_embeddings=32768, **shape))
    llm.generate(prompt(15_400), SamplingParams(max_tokens=600, ignore_eos=True))
    pages = 16_000 // PAGE_TOKENS
    assert (pages + 5 * engine_of(llm).runner.kv.pool.sliding_used) / (6 * pages) < 0.27


def test_with_room_for_one_window_replies_take_turns(model, monkeypatch):
    prompts = [prompt(length) for length in (400, 20, 700)]
    expected = plain_llm(model).generate(prompts, PARAMS)
    least = SlidingPool.pages_needed(50, 1, 64)
    monkeypatch.setattr(SlidingPool, "pages_needed", lambda *_: least)
    llm = LLM(model, max_num_batched_tokens=64, speculative_config={"model": model})
    assert essence(llm.generate(prompts, PARAMS)) == essence(expected)
    assert engine_of(llm).runner.kv.pool.sliding_count == least
    assert_idle(llm)


@pytest.mark.parametrize("seed", range(40))
def test_every_window_holds_its_own_tokens(seed):
    """Each page of the sliding layers records the prefix that was written to it."""
    rng = random.Random(seed)
    window, chunk = rng.choice([1, 31, 32, 33, 100]), rng.choice([7, 64, 200])
    sliding = SlidingPool.pages_needed(window, rng.choice([1, 3]), chunk)
    pool = SlidingPool(60, rng.choice([0, 10, 60]), window, min(sliding, 60), chunk)
    stems, live, stored = [ids(900, at) for at in range(2)], [], {}

    def entry(pages, at):
        return pages[at // PAGE_TOKENS], at % PAGE_TOKENS

    for _ in range(300):
        if rng.random() < 0.15:
            tokens = rng.choice(stems)[: rng.choice([40, 200, 600])] + ids(rng.randint(1, 200))
            if pool.admit(table := PageTable(), tokens, len(tokens) - 1):
                live.append((table, tokens))
        elif live:
            table, tokens = rng.choice(live)
            if rng.random() < 0.07 or not pool.grow(table, len(tokens)):
                pool.release(table)
                live = [it for it in live if it[0] is not table]
                continue
            start, end = table.cached, min(table.cached + chunk, len(tokens))
            [pages] = pool.attach([Slot(tokens[start:end], start, table.pages, 0)])
            stored |= {entry(pages, at): hash(tuple(tokens[: at + 1])) for at in range(start, end)}
            for at in range(max(start - window + 1, 0), end):
                assert stored[entry(pages, at)] == hash(tuple(tokens[: at + 1]))
            if rng.random() < 0.9:  # or the pass has failed
                tokens += ids(rng.randint(1, 30)) * (end == len(tokens))
                pool.advance(table, tokens, end)
        pool.audit(table for table, _ in live)


def test_a_given_cache_size_needs_only_one_window_beside_it(model, monkeypatch):
    runner = engine_of(plain_llm(model)).runner
    needed = (
        128 * runner.kv.layout.page_bytes
        + SlidingPool.pages_needed(50, 1, 512) * runner.kv.layout.sliding_page_bytes
    )
    free = _WORKING_BYTES + runner.weight_bytes + needed
    monkeypatch.setattr(CpuBackend, "free_memory", lambda _: free)
    assert LLM(model, kv_cache_tokens=4096).generate(prompt(4000), PARAMS)


def test_mistral_frees_its_pages_with_no_optional_operation(tmp_path, monkeypatch):
    monkeypatch.delattr(_native.Program, "layer_attention")
    llm = LLM(
        write_tiny("mistral", tmp_path, max_position_embeddings=4096), max_num_batched_tokens=64
    )
    llm.generate(prompt(3000), PARAMS)
    kv = engine_of(llm).runner.kv
    assert kv.layout.page_bytes == 0 and kv.pool.sliding_used < 8
    assert cached_tokens(llm, tmp_path, ids(3000) + ids(9)) == 2976


def test_a_paused_reply_gives_up_its_draft_models_pages_too(model):
    llm = LLM(
        model, speculative_config={"model": model, "adaptive": False, "num_speculative_tokens": 2}
    )
    engine = engine_of(llm)
    engine.add(0, llm._driver.prepare(prompt(100), PARAMS))
    engine.step(), engine.step()
    pool = engine.runner.kv.draft.pool
    assert pool.available < pool.count
    engine.pause(0)
    assert_idle(llm)


def test_mistrals_cache_has_the_size_that_was_asked_for(tmp_path):
    llm = LLM(
        write_tiny("mistral", tmp_path, sliding_window=100), max_num_seqs=1, kv_cache_tokens=6400
    )
    prompts, params = [prompt(40, seed) for seed in range(100)], SamplingParams(max_tokens=1)
    llm.generate(prompts, params)
    assert engine_of(llm).runner.kv.usage() == (200, 0, 100)
    assert {it.metrics.cached_tokens for it in llm.generate(prompts, params)} == {32}
