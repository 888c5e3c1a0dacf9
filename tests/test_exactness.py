"""Ids and logprobs are bit-equal to those of plain decoding, alone, however they are computed."""

from dataclasses import replace
from functools import cache

import pytest

from forerun import LLM, SamplingParams
from harness import (
    SMOLLM,
    assert_idle,
    chain,
    essence,
    plain_llm,
    prompt,
    script,
    simulate_time,
    solo,
    tree,
)
from tiny_models import write_tiny_llama

# One below, at and above a tile, a page and a segment of attention.
PROMPTS = [prompt(length) for length in (1, 3, 4, 5, 8, 13, 31, 32, 33, 96, 97, 127, 128, 129)]
COMMON = {"max_tokens": 40, "ignore_eos": True, "logprobs": 3}
KINDS = [
    {"temperature": 0},
    {"temperature": 0.9, "seed": 7},
    {"temperature": 1.3, "seed": -2, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "n": 2},
    {"temperature": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.4, "logit_bias": {9: 3}},
    {"temperature": 0.7, "seed": 2**64 - 1, "presence_penalty": -2, "prompt_logprobs": 1},
]
PARAMS = [SamplingParams(**COMMON, **KINDS[i % len(KINDS)]) for i in range(len(PROMPTS))]


class Case:
    def __init__(self, folder, quantization):
        self.folder, self.quantization = folder, quantization
        self.reference = cache(
            lambda isa: solo(plain_llm(folder, quantization=quantization), PROMPTS, PARAMS)
        )

    def check(self, shape=None, run=LLM.generate, **options):
        llm = LLM(self.folder, quantization=self.quantization, **options)
        expected = self.reference(llm.isa)
        results = run(script(llm, expected, shape) if shape else llm, PROMPTS, PARAMS)
        assert essence(results) == essence(expected)
        assert_idle(llm)
        return lambda count: sum(getattr(result.metrics, count) for result in results)


@pytest.fixture(
    scope="module",
    params=["float32", "float16", "bfloat16", "int8", "int4"],
)
def case(request, tmp_path_factory):
    quantization = request.param if "int" in request.param else None
    dtype = "bfloat16" if quantization else request.param
    return Case(write_tiny_llama(tmp_path_factory.mktemp("exact"), dtype=dtype), quantization)


@pytest.mark.parametrize("length", range(1, 17))
def test_chains(case, length):
    total = case.check(chain(length - length // 3, length // 3))
    assert total("accepted") > total("generated_tokens") / 3


@pytest.mark.parametrize("run", [LLM.generate, solo])
def test_trees(case, every_isa, run):
    total = case.check(tree(), run)
    assert total("drafted") > total("accepted") > total("generated_tokens") / 2


STRESSES = {
    "batched": {},
    "alone": {"run": solo},
    "cramped": {"kv_cache_tokens": 256, "max_num_batched_tokens": 24},
}


@pytest.mark.parametrize("stress", STRESSES)
@pytest.mark.parametrize("method", ["ngram", "suffix", "recycle", "draft_model"])
def test_each_drafters_fixed_chains(case, method, stress):
    speculation = {"method": method, "num_speculative_tokens": 5, "adaptive": False}
    if method == "draft_model":
        speculation |= {"model": case.folder, "quantization": "int4"}
    assert case.check(speculative_config=speculation, **STRESSES[stress])("accepted") > 0


@pytest.mark.parametrize("stress", STRESSES)
def test_all_drafters_in_one_tree(case, stress):
    options = dict(STRESSES[stress])
    run, drafters = options.pop("run", LLM.generate), set()

    def with_predictions(llm, prompts, params):
        simulate_time(llm, row=0.002, drafter=0.01)
        texts = [result.outputs[0].text for result in case.reference(llm.isa)]
        results = run(
            llm,
            prompts,
            [
                replace(own, prediction=text[::2] + text)
                for own, text in zip(params, texts, strict=True)
            ],
        )
        drafters.update(name for result in results for name in result.metrics.by_drafter)
        return results

    speculation = {"model": case.folder, "quantization": "int4"}
    case.check(run=with_predictions, speculative_config=speculation, **options)
    # All five guess, but a shared node is credited to the most confident.
    assert drafters > {"prediction", "draft_model"}


@pytest.mark.parametrize("budget", [1, 7, 16, 33, 4096])
def test_chunk_sizes(case, budget):
    case.check(tree(), max_num_batched_tokens=budget)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_thread_counts(case, threads):
    case.check(tree(), threads=threads)


@pytest.mark.parametrize("sequences", [1, 3])
def test_slots_are_reused_with_nothing_left_over(case, sequences):
    case.check(tree(), max_num_seqs=sequences)


def test_prefix_hits(case):
    def twice(llm, prompts, params):
        llm.generate(prompts, params)
        return llm.generate(prompts, params)

    assert case.check(tree(), twice, kv_cache_tokens=4096)("cached_tokens") > 400


def test_a_hit_on_pages_that_trees_wrote(case):
    options = {"quantization": case.quantization}
    first = SamplingParams(seed=1, max_tokens=100, ignore_eos=True)
    plain = plain_llm(case.folder, **options)
    [reply] = plain.generate(prompt(5), first)
    llm = script(LLM(case.folder, **options), [reply], tree())
    llm.generate(prompt(5), first)
    longer = {"prompt_token_ids": reply.prompt_token_ids + reply.outputs[0].token_ids}
    results = llm.generate(longer, PARAMS[1])
    assert results[0].metrics.cached_tokens == 96
    assert essence(results) == essence(plain.generate(longer, PARAMS[1]))


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("budget", [9, 512])
def test_preemption(case, prefix_caching, budget):
    total = case.check(
        tree(),
        kv_cache_tokens=256,
        enable_prefix_caching=prefix_caching,
        max_num_batched_tokens=budget,
    )
    assert total("preemptions") > 0


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_real_model(quantization):
    code = "def area(width, height):\n    return width * height\n"
    asks = [f"Repeat this twice:\n{code}", "Count from 1 to 9, and then again."]
    prompts = [{"messages": [{"role": "user", "content": ask}]} for ask in asks]
    params = [SamplingParams(temperature=t, seed=3, max_tokens=40, logprobs=2) for t in (0, 0.6)]
    expected = solo(plain_llm(SMOLLM, quantization=quantization), prompts, params)
    llm = LLM(SMOLLM, quantization=quantization, max_num_batched_tokens=24)
    simulate_time(llm)
    results = llm.generate(prompts, params)
    assert essence(results) == essence(expected)
    assert results[0].metrics.accepted > 0
