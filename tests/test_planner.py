"""The planner's choices under a scripted clock."""

import random

import numpy as np
import pytest

from forerun import LLM, SamplingParams
from forerun.speculation.acceptance import Acceptance
from forerun.speculation.cost import BatchShape, CostCurve
from forerun.speculation.proposer import Proposer
from harness import VOCABULARY, engine_of, plain_llm, prompt, simulate_time, solo
from tiny_models import write_tiny_llama

LENGTH = 300
PARAMS = SamplingParams(seed=1, max_tokens=LENGTH, ignore_eos=True)


class Oracle(Proposer):
    """Claims `confidence(reply)`, and is right where `is_right(reply, position)`."""

    name = "oracle"

    def __init__(self, results, is_right, confidence=lambda reply: 0.9, tick=lambda: None):
        self.texts = {
            len(r.prompt_token_ids): r.prompt_token_ids + r.outputs[0].token_ids for r in results
        }
        self.is_right, self.confidence, self.tick = is_right, confidence, tick

    def cursor(self, reply):
        self.tick()
        return OracleCursor(self, reply, len(reply.tokens))


class OracleCursor:
    def __init__(self, oracle, reply, position):
        self.oracle, self.reply, self.position = oracle, reply, position

    def guesses(self):
        token = self.oracle.texts[self.reply.prompt_length][self.position]
        right = self.oracle.is_right(self.reply, self.position)
        return [((token + (not right)) % VOCABULARY, self.oracle.confidence(self.reply))]

    def after(self, token):
        return OracleCursor(self.oracle, self.reply, self.position + 1)


@pytest.fixture(scope="module")
def replies(tiny):
    return solo(plain_llm(tiny), [prompt(length) for length in range(1, 17)], PARAMS)


def with_oracle(tiny, oracle, row, **options):
    llm = LLM(tiny, **options)
    speculator = engine_of(llm).speculator
    speculator.drafters = [oracle, *filter(None, [speculator.model])]
    return llm, simulate_time(llm, row=row)


def target_rows(clock):
    return [rows for who, rows in clock.passes if who == "target"]


@pytest.mark.parametrize(("count", "row", "most_passes"), [(1, 0.1, 20), (8, 0.05, 30)])
def test_sure_drafts_stay_deep_where_rows_are_dear(tiny, replies, count, row, most_passes):
    llm, clock = with_oracle(tiny, Oracle(replies, lambda *_: True, lambda _: 0.99), row)
    llm.generate([prompt(length) for length in range(1, count + 1)], PARAMS)
    assert len(target_rows(clock)) < most_passes


def test_the_cost_curve_finds_a_tiles_edge_through_noise_and_drift():
    def truth(rows):
        return 0.05 * (1 + 0.01 * rows + 0.4 * (rows > 8))

    curve, chooser = CostCurve(), random.Random(0)
    for step in range(1500):
        rows = chooser.randint(1, 14)
        hiccup = 20 if step % 97 == 50 else 1
        curve.record(
            BatchShape(rows, 0, 0),
            truth(rows) * (1 + step / 1500) * chooser.gauss(1, 0.05) * hiccup,
        )
    for rows in (1, 4, 8, 9, 14):
        assert curve.seconds(BatchShape(rows, 0, 0)) == pytest.approx(2 * truth(rows), rel=0.08)


@pytest.mark.parametrize("wait", [0, 12])
def test_a_first_pass_that_waited_for_its_weights_does_not_price_rows(wait):
    curve = CostCurve()
    curve.record(BatchShape(40, 0, 0), 2 + wait)
    for rows in (1, 1, 2, 3, 1):
        curve.record(BatchShape(rows, 0, 0), 1 + 0.02 * (rows - 1))
    assert curve.seconds(BatchShape(16, 0, 0)) < (2.2 if wait else 1.6)


def test_acceptance_learns_each_drafters_true_rate():
    acceptance, chooser = Acceptance(), random.Random(0)
    guesses = {"boaster": [(1, 0.9)], "modest": [(2, 0.2)]}
    for _ in range(1000):
        acceptance.record(guesses, chooser.choices([1, 2, 3], [0.1, 0.6, 0.3])[0])
    assert acceptance.rates(guesses) == pytest.approx({1: 0.1, 2: 0.6}, abs=0.07)


def test_drafts_are_longer_where_rows_are_cheaper(tiny, replies):
    def drafted(row):
        llm, clock = with_oracle(
            tiny, Oracle(replies, lambda _, at: random.Random(at).random() < 0.75), row
        )
        llm.generate(prompt(1), PARAMS)
        return np.mean(target_rows(clock)[30:]) - 1

    cheap, middling, dear = drafted(0.01), drafted(0.2), drafted(0.95)
    assert cheap > 6 > middling > 1 > 0.2 > dear


def test_it_backs_off_from_a_useless_drafter_and_returns(tiny, replies):
    llm, clock = with_oracle(
        tiny, Oracle(replies, lambda reply, _: reply.prompt_length > 2), row=0.15
    )
    solo(llm, [prompt(1), prompt(2)], PARAMS)
    assert clock.now < 2 * LENGTH / 0.97
    assert np.mean(target_rows(clock)[50:]) < 1 + 0.01 / 0.15  # retries may take 1%
    assert llm.generate(prompt(3), PARAMS)[0].metrics.tokens_per_step > 2


def test_a_slow_useless_drafter_is_retried_within_a_small_share(tiny, replies):
    def tick():
        clock.now += 0.3
        tries.append(len(clock.passes))

    tries = []
    llm, clock = with_oracle(tiny, Oracle(replies, lambda *_: False, tick=tick), row=0.15)
    solo(llm, [prompt(1), prompt(2)], PARAMS)
    assert clock.now < 2 * LENGTH / 0.97 and tries[-1] > 1.8 * LENGTH


def test_the_budget_goes_to_the_request_whose_drafts_are_kept(tiny, replies):
    oracle = Oracle(
        replies,
        lambda reply, at: reply.prompt_length == 2 or at % 4 == 0,
        lambda reply: 0.95 if reply.prompt_length == 2 else 0.25,
    )
    llm, clock = with_oracle(tiny, oracle, row=0.02, max_num_batched_tokens=9)
    llm.generate([prompt(1), prompt(2), prompt(3)], PARAMS)
    shared = [rows for rows in target_rows(clock)[5:] if len(rows) == 3]
    assert (
        shared.count([1, 7, 1]) >= len(shared) - 3 > 30
    )  # a few steps time plain decoding, or end a reply
    assert np.mean([sum(rows) for rows in target_rows(clock) if len(rows) == 2]) > 3


def test_a_full_batch_is_not_slowed(tiny, replies):
    prompts = [prompt(length) for length in range(1, 17)]
    llm, clock = with_oracle(tiny, Oracle(replies, lambda _, at: at % 2), row=1)
    llm.generate(prompts, PARAMS)
    assert clock.now < (sum(range(17)) + 16 * (LENGTH - 1)) / 0.97


def test_the_ceiling_and_opting_out(tiny, replies):
    speculation = {"num_speculative_tokens": 3}
    llm, _ = with_oracle(
        tiny, Oracle(replies, lambda *_: True), 0.01, speculative_config=speculation
    )
    shy = SamplingParams(seed=1, max_tokens=LENGTH, ignore_eos=True, speculate=False)
    eager, plain = llm.generate([prompt(1), prompt(2)], [PARAMS, shy])
    assert sorted(eager.metrics.by_depth) == [1, 2, 3] and plain.metrics.drafted == 0


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("stranger"), seed=5)


def with_model(tiny, small, drafter, **speculation):
    llm = LLM(
        tiny,
        speculative_config={
            "model": small,
            "method": "draft_model",
            "quantization": "int8",
            **speculation,
        },
    )
    return llm, simulate_time(llm, row=0.06, drafter=drafter)


def test_a_good_draft_model_pays_and_lets_the_first_token_go_first(tiny):
    llm, clock = with_model(tiny, tiny, 0.08)
    stream = llm.stream(prompt(100), PARAMS)
    next(stream)
    assert clock.passes == [("target", [100])]
    metrics = list(stream)[-1].result.metrics
    assert metrics.decode_time < LENGTH / (0.75 * 3.6)  # 3.6 is the best for a fixed chain at 0.95


def test_num_model_steps_bounds_the_depth(tiny):
    llm, _ = with_model(tiny, tiny, 0.01, num_model_steps=2)
    assert sorted(llm.generate(prompt(9), PARAMS)[0].metrics.by_depth) == [1, 2]


def test_a_draft_model_skips_a_prompt_that_the_reply_cannot_repay(tiny):
    llm, clock = with_model(tiny, tiny, 0.3)
    llm.generate(prompt(20), PARAMS)
    assert ("drafter", [21]) in clock.passes
    clock.passes.clear()
    llm.generate(prompt(500), SamplingParams(max_tokens=5, ignore_eos=True))
    assert {who for who, _ in clock.passes} == {"target"}


@pytest.mark.parametrize(("small", "drafter"), [("stranger", 0.08), ("tiny", 1), ("tiny", 3)])
def test_a_useless_or_oversized_draft_model_costs_little(request, tiny, small, drafter):
    llm, _ = with_model(tiny, request.getfixturevalue(small), drafter)
    results = solo(
        llm,
        [prompt(50, seed) for seed in range(3)],
        SamplingParams(temperature=0, max_tokens=100, ignore_eos=True),
    )
    assert sum(result.metrics.decode_time for result in results) < 3 * 99 / 0.97


def test_a_draft_model_that_was_dropped_is_tried_again(tiny):
    llm, clock = with_model(tiny, tiny, 0.08)
    model = engine_of(llm).speculator.model
    embeddable = model._embeddable
    model._embeddable = lambda tokens: [7] * len(tokens)  # so that it reads nonsense
    llm.generate(prompt(5), SamplingParams(temperature=0, max_tokens=LENGTH, ignore_eos=True))
    assert sum(who == "drafter" for who, _ in clock.passes[50:]) < 30
    model._embeddable = embeddable
    assert solo(llm, [prompt(6), prompt(7)], PARAMS)[1].metrics.tokens_per_step > 3


def test_a_draft_model_returns_after_a_slow_spell(tiny):
    llm, clock = with_model(tiny, tiny, 0.1)
    llm.generate(prompt(5), PARAMS)
    clock.drafter = 1
    assert solo(llm, [prompt(6), prompt(7)], PARAMS)[1].metrics.tokens_per_step < 1.2
    clock.drafter = 0.1
    assert solo(llm, [prompt(8), prompt(9), prompt(10)], PARAMS)[2].metrics.tokens_per_step > 3


def test_a_draft_model_too_doubted_to_read_long_prompts_is_tried_again(tiny):
    llm, _ = with_model(tiny, tiny, 0.15)
    engine_of(llm).speculator._policy._agreement.rate = 0.22
    results = solo(llm, [prompt(300, seed) for seed in range(4)], PARAMS)
    assert results[3].metrics.tokens_per_step > 3


def test_a_pause_ends_even_when_bookkeeping_is_slow_beside_the_model(tiny, replies):
    llm, clock = with_oracle(tiny, Oracle(replies, lambda reply, _: reply.prompt_length > 1), 0.05)

    def ticking():
        clock.now += 0.03
        return clock.now

    engine_of(llm).speculator.clock = ticking
    assert solo(llm, [prompt(1), prompt(2), prompt(3)], PARAMS)[2].metrics.tokens_per_step > 3


def test_a_batch_is_not_slowed_when_only_some_replies_gain(tiny, replies):
    oracle = Oracle(
        replies,
        lambda reply, at: reply.prompt_length % 2 and random.Random(at).random() < 0.7,
        lambda reply: 0.7 if reply.prompt_length % 2 else 0.1,
    )
    prompts = [prompt(length) for length in range(1, 17)]
    params = SamplingParams(seed=1, max_tokens=96, ignore_eos=True)
    llm, clock = with_oracle(tiny, oracle, row=0.2)
    llm.generate(prompts, params)
    assert clock.now < (1 + 0.2 * (sum(range(17)) - 1) + 95 * (1 + 0.2 * 15)) / 0.97
