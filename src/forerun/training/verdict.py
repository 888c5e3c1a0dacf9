"""Measures a finished head in the engine."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from forerun.bench.ab import ABBenchmark
from forerun.bench.report import summarize
from forerun.config import EngineConfig, SpeculativeConfig
from forerun.driver import Driver
from forerun.engine.request import Request
from forerun.outputs import DraftCounts
from forerun.speculation.loading import load_speculator
from forerun.training.author import GREEDY
from forerun.training.clock import Clock
from forerun.training.replies import MAX_TOKENS, Sample

DEPTH = 3
_AT_ONCE = 8
_MIN_TOKENS = 8
EXIT_SECONDS = 3  # for Python to start before the clock does, and to unload torch


class Verdict(NamedTuple):
    by_depth: dict[int, DraftCounts]
    speedup: float  # over plain decoding, with the head and the default drafters
    timed_tokens: int


def load(config: EngineConfig, head: Path) -> Driver:
    chains = SpeculativeConfig(model=str(head), adaptive=False, num_speculative_tokens=DEPTH)
    rows = _AT_ONCE * MAX_TOKENS  # so that no prompt crowds out a chain
    room = dataclasses.replace(config, max_num_seqs=_AT_ONCE, max_num_batched_tokens=rows)
    return Driver(dataclasses.replace(room, speculative_config=chains))


def measure(
    driver: Driver, config: EngineConfig, head: Path, held_out: Sequence[Sample], clock: Clock
) -> Verdict:
    def request(sample: Sample, most: int = 2**30) -> Request:
        count = min(most, len(sample.tokens) - sample.reply)
        prompt = {"prompt_token_ids": sample.tokens[: sample.reply]}
        return driver.prepare(prompt, dataclasses.replace(GREEDY, max_tokens=count))

    deltas = driver.run(map(request, held_out))
    metrics = [delta.result.metrics for delta in deltas if delta.result]
    by_depth = {
        depth: DraftCounts(sum(it.drafted for it in own), sum(it.accepted for it in own))
        for depth in range(1, DEPTH + 1)
        for own in [[each.by_depth.get(depth, DraftCounts()) for each in metrics]]
    }

    # As `--draft` runs it. New drafters know nothing of the replies above.
    usual = dataclasses.replace(config, speculative_config=SpeculativeConfig(model=str(head)))
    driver.engine.speculator = load_speculator(None, driver.engine.runner, usual, None)
    benchmark, rounds, most = (
        ABBenchmark(driver.engine, driver.processor.tokenizer),
        [],
        _MIN_TOKENS,
    )
    for sample in held_out:
        start = clock.spent
        rounds.append(("", one := benchmark.run([request(sample, most)])))
        rate = one.results[0].metrics.generated_tokens / (clock.spent - start)
        if (most := int(rate * (clock.left - EXIT_SECONDS) / 2)) < _MIN_TOKENS:
            break
    total = summarize(rounds)["total"]
    return Verdict(by_depth, total["speedup"], total["plain"]["tokens"])
