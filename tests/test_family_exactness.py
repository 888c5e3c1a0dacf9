"""Every family's ids and logprobs are bit-equal to those of plain decoding, alone."""

import itertools

import pytest

from forerun import LLM, SamplingParams
from harness import chain, essence, plain_llm, prompt, script, solo, tree
from test_exactness import STRESSES, Case
from tiny_models import FAMILIES, write_tiny

NEWER = [family for family in FAMILIES if family != "llama"]  # which has a suite of its own
MIXTURES = [family for family in FAMILIES if family.endswith("_moe")]
CASES = [
    *((family, None) for family in NEWER),
    *((family, quantization) for family in MIXTURES for quantization in ("int8", "int4")),
    *zip([f for f in NEWER if f not in MIXTURES], itertools.cycle(["int8", "int4"]), strict=False),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[0]}-{case[1] or 'bf16'}")
def case(request, tmp_path_factory):
    family, quantization = request.param
    return Case(write_tiny(family, tmp_path_factory.mktemp(family), dtype="bfloat16"), quantization)


@pytest.mark.parametrize("length", [2, 13])
def test_chains(case, length):
    total = case.check(chain(length - length // 3, length // 3), threads=1)
    assert total("accepted") > total("generated_tokens") / 3


@pytest.mark.parametrize(("run", "threads"), [(LLM.generate, 3), (solo, 1)])
def test_trees(case, run, threads):
    total = case.check(tree(), run, threads=threads)
    assert total("drafted") > total("accepted") > total("generated_tokens") / 2


@pytest.mark.parametrize("budget", [7, 33])
def test_chunk_sizes(case, budget):
    case.check(tree(), max_num_batched_tokens=budget, threads=1)


def test_prefix_hits(case):
    def twice(llm, prompts, params):
        llm.generate(prompts, params)
        return llm.generate(prompts, params)

    assert case.check(tree(), twice, kv_cache_tokens=4096, threads=1)("cached_tokens") > 400


def test_preemption(case):
    assert case.check(tree(), kv_cache_tokens=256, threads=1)("preemptions") > 0


def test_the_family_as_a_draft_model(case):
    speculation = {
        "method": "draft_model",
        "model": case.folder,
        "quantization": case.quantization or "none",
        "num_speculative_tokens": 4,
        "adaptive": False,
    }
    total = case.check(speculative_config=speculation, threads=1, **STRESSES["cramped"])
    assert total("accepted") > 0.8 * total("drafted")


# Shorter than a tree is deep, and on either side of a page and of a segment of attention.
@pytest.mark.parametrize("window", [1, 3, 32, 33, 130])
def test_a_window_under_trees(every_isa, tmp_path, window):
    folder = write_tiny("mistral", tmp_path, sliding_window=window)
    prompts = [prompt(length) for length in (1, 30, 120, 250)]
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    expected = solo(plain_llm(folder), prompts, params)
    for budget in (1, 50):
        llm = script(LLM(folder, max_num_batched_tokens=budget, threads=1), expected, tree())
        results = llm.generate(prompts, params)
        assert essence(results) == essence(expected)
    assert sum(result.metrics.accepted for result in results) > 40
