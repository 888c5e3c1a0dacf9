import dataclasses
import itertools
import random
from collections import Counter

import pytest

from forerun import SamplingParams
from forerun.config import EngineConfig, SpeculativeConfig
from simulation import engines, workload
from simulation.scenario import simulate

QUICK_SEEDS = range(108)
LOOKUPS = "grammar", "prediction", "oracle", "ngram", "suffix", "recycle"
EVENTS = {
    *(
        f"kept from {name}"
        for name in (*LOOKUPS, "draft_model", "mtp", "eagle3", "dflash", "dspark")
    ),
    "drafts from primed",  # a random model has no habits for it to learn
    *("paused planner", "retried model", "catching up", "drafter switched off"),
    *("pause", "resume", "abort", "takeover", "preemption", "prefix hit"),
    *("late mask", "abandoned pass", "failed request", "pass run ahead", "late delta"),
    *("page from disk", "window from disk", "state from disk", "damaged file", "disk backlog"),
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return engines.write_zoo(tmp_path_factory.mktemp("zoo"))


def run(zoo, seed):
    try:
        return simulate(zoo, seed)
    except BaseException as error:
        error.add_note(f"to repeat it: pytest -k long --simulated-tokens 1 --first-seed {seed}")
        raise


def test_every_reply_equals_that_request_run_alone(zoo):
    seen = sum((run(zoo, seed) for seed in QUICK_SEEDS), Counter())
    assert EVENTS - set(seen) == set()


def test_the_long_simulation(zoo, request):
    if not (wanted := request.config.getoption("--simulated-tokens")):
        pytest.skip("give --simulated-tokens")
    seen, seeds = Counter(), itertools.count(request.config.getoption("--first-seed"))
    while seen["tokens"] < wanted:
        seen += run(zoo, next(seeds)) + Counter(scenarios=1)
    print(dict(seen))


def test_every_option_is_drawn(zoo):
    def names(kind):
        return {field.name for field in dataclasses.fields(kind)}

    rng = random.Random(0)
    drawn = [engines.draw_engine(rng, zoo, it) for it in zoo.models.values() for _ in range(9)]
    speculative = {key for it in drawn for key in it["speculative_config"]}
    assert names(EngineConfig) - set(drawn[0]) == {
        "revision",
        "device",
        "hf_overrides",
        "special_tokens_in_messages",
    }
    assert names(SpeculativeConfig) - speculative == {"verify_strategy"}  # which has one value
    by_kind = {"ignore_eos", "structured_outputs", "stop", "prediction"}  # in `draw_case`
    assert names(SamplingParams) - set(workload.draw_options(rng, 9)) == by_kind
