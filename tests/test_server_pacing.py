"""A long prompt is read in steps that keep running replies moving."""

import pytest

from forerun import SamplingParams
from forerun.config import EngineConfig
from forerun.engine.loading import load_engine
from forerun.engine.scheduler import Scheduler
from live_server import COMPLETIONS, held, serve, wait_until

ENDLESS = {"max_tokens": 200, "ignore_eos": True}


def test_a_step_gets_the_rows_that_fit_its_time():
    scheduler = Scheduler(None, 64, 512)
    scheduler.record(rows=500, seconds=9)
    assert scheduler.max_prompt_tokens == 512
    scheduler.pace_prefill()
    assert scheduler.max_prompt_tokens == 32
    scheduler.running = [None] * 10
    scheduler.record(rows=500, seconds=0.5)
    assert scheduler.max_prompt_tokens == 190
    scheduler.record(rows=2, seconds=0.1)  # too small to say what a row costs
    scheduler.record(rows=500, seconds=0)
    assert scheduler.max_prompt_tokens == 190
    scheduler.record(rows=32, seconds=5)
    assert scheduler.max_prompt_tokens == 32


@pytest.mark.parametrize(
    ("replies", "prompts", "tokens", "draft_budget"),
    [
        (0, [150], [100], 0),
        (2, [], [1, 1], 98),
        (1, [150], [1, 40], 0),
        (1, [25, 25], [1, 25, 15], 0),
        (1, [30], [1, 30], 10),
    ],
)
def test_prompts_and_drafts_share_the_cap_while_a_reply_waits(
    tiny, replies, prompts, tokens, draft_budget
):
    config = EngineConfig(model=tiny, threads=1, max_num_batched_tokens=100)
    engine, processor = load_engine(config, None, None)

    def add(id, length):
        prompt = {"prompt_token_ids": [5 + id] * length}
        engine.add(id, processor.prepare(prompt, SamplingParams(**ENDLESS)))

    for id in range(replies):
        add(id, 3)
    engine.step()
    for id, length in enumerate(prompts, replies):
        add(id, length)
    engine.scheduler.paced_token_budget = 40 + replies
    assert [chunk.num_tokens for chunk in engine.scheduler.schedule()] == tokens
    assert engine.scheduler.draft_budget == draft_budget


def test_the_server_paces_a_prompt(tiny, monkeypatch):
    monkeypatch.setattr("forerun.engine.scheduler._PACED_SECONDS", 0)
    reply = ENDLESS | {"prompt": [5]}
    with serve(tiny) as served, held(served) as run, served.start(COMPLETIONS, reply):
        wait_until(lambda: served.engine._requests)
        run(1)
        with served.start(COMPLETIONS, {"prompt": [6] * 400}):
            wait_until(lambda: len(served.open_streams) == 2)
            run(3)
            _, reading = served.engine.scheduler.running
            assert 0 < reading.table.cached <= 3 * 32
