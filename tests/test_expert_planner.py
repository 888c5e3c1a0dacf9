"""The planner on a model whose rows cost reads of experts, under a scripted clock."""

import random

import numpy as np
import pytest

from forerun import LLM
from forerun.speculation.cost import ActiveExperts, BatchShape, CostCurve
from harness import engine_of, plain_llm, prompt, simulate_time
from test_planner import PARAMS, Oracle, target_rows
from tiny_models import write_tiny

COUNT, CHOSEN = 64, 6


def read(rows, chooser, used=COUNT, repeat=0.0):
    """The experts that `rows` read in all, where a row repeats its neighbour's by some chance."""
    fresh = 1 + sum(chooser.random() >= repeat for _ in range(rows - 1))
    return len({each for _ in range(fresh) for each in chooser.sample(range(used), CHOSEN)})


def mean_read(rows, **routing):
    chooser = random.Random(0)
    return np.mean([read(rows, chooser, **routing) for _ in range(200)])


def expected(active_experts, rows):
    return CHOSEN + float(active_experts.extra(np.array(float(rows))))


def test_it_starts_from_random_routing():
    active_experts = ActiveExperts(COUNT, CHOSEN, 0.1)
    for rows in (1, 2, 4, 8, 32, 128):
        assert expected(active_experts, rows) == pytest.approx(mean_read(rows), rel=0.04)


def test_it_learns_that_neighbours_choose_alike_and_that_some_experts_are_unused():
    active_experts, chooser = ActiveExperts(COUNT, CHOSEN, 0.1), random.Random(1)
    routing = {"used": 45, "repeat": 0.5}
    for _ in range(300):
        rows = chooser.choice([1, 2, 3, 5, 8, 200])
        active_experts.observe(rows, np.mean([read(rows, chooser, **routing) for _ in range(4)]))
    for rows in (2, 4, 8, 128):
        assert expected(active_experts, rows) == pytest.approx(mean_read(rows, **routing), rel=0.1)


def test_a_long_prompt_does_not_make_drafts_look_cheap():
    active_experts, chooser = ActiveExperts(COUNT, CHOSEN, 0.1), random.Random(1)
    for _ in range(40):
        active_experts.observe(512, read(512, chooser, used=45))
    assert expected(active_experts, 4) == pytest.approx(mean_read(4, used=45), rel=0.05)


def test_rows_add_no_experts_where_all_are_chosen():
    active_experts = ActiveExperts(CHOSEN, CHOSEN, 0.1)
    for rows in (1, 2, 100):
        assert (
            active_experts.observe(rows, CHOSEN) == 0 and expected(active_experts, rows) == CHOSEN
        )


def test_the_cost_of_a_few_rows_foretells_that_of_many():
    def truth(rows, experts):
        return 1 + 0.06 * (rows - 1) + 0.1 * (experts - CHOSEN)

    counting, blind = CostCurve(ActiveExperts(COUNT, CHOSEN, 0.1)), CostCurve()
    chooser = random.Random(0)
    for _ in range(200):
        rows = chooser.randint(1, 4)
        experts = read(rows, chooser)
        for curve in (counting, blind):
            curve.record(BatchShape(rows, 0, 0), truth(rows, experts), experts)
    for rows in (1, 4, 16):
        load, true = BatchShape(rows, 0, 0), truth(rows, mean_read(rows))
        assert counting.seconds(load) == pytest.approx(true, rel=0.1)
    assert abs(counting.seconds(load) - true) < abs(blind.seconds(load) - true) / 2
    # A crowd has read nearly every expert already.
    alone, in_a_crowd = (
        counting.extra_seconds(BatchShape(n, 0, 0), 2, 0, hope=0)[2] for n in (1, 48)
    )
    assert alone > 3 * in_a_crowd


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"num_experts": COUNT, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": 64}
    return write_tiny("qwen3_moe", tmp_path_factory.mktemp("mixture"), **sizes)


@pytest.fixture(scope="module")
def oracle(mixture):
    replies = plain_llm(mixture).generate(prompt(1), PARAMS)
    return Oracle(replies, lambda _, at: random.Random(at).random() < 0.75)


def decode(mixture, oracle, experts_cost=True, counts_experts=True):
    """Returns the clock, on which a pass takes as long as reading its weights, if experts cost."""
    llm = LLM(mixture, threads=1)
    engine = engine_of(llm)
    engine.speculator.drafters = [oracle]
    if not counts_experts:
        engine.speculator.active_experts = None
    clock, runner = simulate_time(llm, row=0.02), engine.runner
    price, run = experts_cost * runner.expert_bytes / runner.active_bytes, runner.run

    def charged(slots):
        logits = run(slots)
        clock.now += price * (logits.experts_read - CHOSEN)
        return logits

    runner.run = charged
    llm.generate(prompt(1), PARAMS)
    return clock


def test_it_drafts_less_when_rows_cost_reads_of_experts(mixture, oracle):
    free, dear = (decode(mixture, oracle, experts_cost) for experts_cost in (False, True))
    assert np.mean(target_rows(free)[30:]) - 1 > 4 > 2 > np.mean(target_rows(dear)[30:]) - 1 > 0.5
    assert dear.now < PARAMS.max_tokens


def test_its_first_drafts_are_shorter_than_those_of_a_planner_that_only_times(mixture, oracle):
    blind, counting = (decode(mixture, oracle, counts_experts=each) for each in (False, True))
    assert np.sum(target_rows(counting)[:10]) < 0.8 * np.sum(target_rows(blind)[:10])
