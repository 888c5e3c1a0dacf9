"""Runs the same requests with and without drafts."""

import dataclasses
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from forerun.config import SpeculativeConfig
from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.engine.scheduler import Scheduler
from forerun.logprobs import Unpacker
from forerun.outputs import RequestOutput
from forerun.speculation.speculator import Speculator
from forerun.text import Tokenizer


@dataclass(slots=True)
class Tally:
    """Of the steps that only decode, so from each reply's first token to its last."""

    tokens: int = 0
    steps: int = 0  # one for each sequence in a step
    seconds: float = 0.0
    target_seconds: float = 0.0
    draft_model_seconds: float = 0.0

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        return cls(*map(sum, zip(*map(dataclasses.astuple, tallies), strict=True)))


@dataclass(frozen=True, slots=True)
class Round:
    plain: Tally
    speculative: Tally
    results: list[RequestOutput]  # with drafts
    differing: int  # requests whose two results differ
    prefill: Tally  # of the prompts' tokens that were not cached


class _Side:
    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self.tally = Tally()
        self.results: dict[int, RequestOutput] = {}
        self._engine = engine
        self._unpack = Unpacker()
        self._count = len(requests)
        for id, request in enumerate(requests):
            engine.add(id, request, id)

    @property
    def finished(self) -> bool:
        return len(self.results) == self._count

    def step(self) -> bool:
        """False if the other side holds the pages that this one waits for."""
        engine, scheduler = self._engine, self._engine.scheduler
        decodes = not scheduler.waiting and all(seq.decoding for seq in scheduler.running)
        before = [runner.seconds for runner in engine.runners]
        start = time.perf_counter()
        deltas = [event.delta for event in engine.step()]
        seconds = time.perf_counter() - start
        self.results |= {
            it.prompt_index: it.result for it in map(self._unpack, deltas) if it.result
        }
        if decodes:
            target, *small = (
                now.seconds - then for now, then in zip(engine.runners, before, strict=True)
            )
            tokens = sum(len(delta.token_ids) for delta in deltas)
            self.tally = Tally.total(
                [self.tally, Tally(tokens, len(deltas), seconds, target, sum(small))]
            )
        return bool(deltas or scheduler.running)


class ABBenchmark:
    """Two engines over one loaded model take turns step by step, so that a machine whose speed
    drifts slows both alike. The plain one has no drafters, and so teaches them nothing."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        own = engine.scheduler
        scheduler = Scheduler(engine.runner.kv, own.max_sequences, own.max_tokens)
        no_drafts = Speculator(SpeculativeConfig(method="naive"), [])
        self._plain = Engine(engine.runner, tokenizer, scheduler, no_drafts)
        self._speculative = engine

    def run(self, requests: Sequence[Request]) -> Round:
        # Prompts are read once, before the clock starts. A draft model reads them on the clock.
        reading = _Side(self._plain, [_prompt_alone(request) for request in requests])
        start = time.perf_counter()
        while not reading.finished:
            reading.step()
        read = sum(
            len(it.prompt_token_ids) - it.metrics.cached_tokens for it in reading.results.values()
        )
        prefill = Tally(read, seconds=time.perf_counter() - start)
        plain, speculative = sides = (
            _Side(self._plain, requests),
            _Side(self._speculative, requests),
        )
        # One that runs ahead needs the device to itself, and a GPU's speed drifts little.
        while self._plain.runner.feeds_draws and not plain.finished:
            if not plain.step():
                break
        while open_sides := [side for side in sides if not side.finished]:
            any(side.step() for side in sorted(open_sides, key=lambda side: side.tally.tokens))
        results = [speculative.results[id] for id in range(len(requests))]
        differing = sum(
            result.outputs != plain.results[id].outputs for id, result in enumerate(results)
        )
        return Round(plain.tally, speculative.tally, results, differing, prefill)


def _prompt_alone(request: Request) -> Request:
    params = dataclasses.replace(request.params, n=1, max_tokens=0, min_tokens=0)
    return dataclasses.replace(request, params=params)
