"""Runs one seed's workload, and compares each reply with the same request run alone."""

import contextlib
import dataclasses
import functools
import random
from collections import Counter, deque
from types import SimpleNamespace
from unittest.mock import patch

from forerun.config import EngineConfig, SamplingParams
from forerun.engine.loading import load_engine
from forerun.errors import ForerunError
from forerun.sampling.constraint import Budget
from forerun.server.gathering import Gathered
from forerun.speculation.speculator import Speculator
from live_server import HERMES
from simulation import faults
from simulation.disk import Disk
from simulation.engines import DECISIVE, draw_engine
from simulation.queuing import feed_draws
from simulation.workload import draw_case

ALONE = {"speculative_config": {"method": "naive"}, "enable_prefix_caching": False, "threads": 1}
MAX_STEPS = 100_000  # beyond which the engine is taken to be stuck


class Outcome:
    """All that a request's caller has been given."""

    def __init__(self):
        self.gathered, self.error = Gathered(), None

    @property
    def has_ended(self):
        return bool(self.error or self.gathered.results)

    def hear(self, event):
        assert not self.has_ended
        if isinstance(event.outcome, ForerunError):
            self.error = event.outcome
        else:
            self.gathered.add(event.delta)

    def tokens(self):
        """For each choice, what came with each token."""
        return {
            it.index: [
                (id, it.token_texts[at], it.logprobs and dict(it.logprobs[at]))
                for at, id in enumerate(it.token_ids)
            ]
            for it in self.gathered.choices()
        }

    def ending(self):
        if self.error:
            return type(self.error), str(self.error)
        return [
            (one.token_ids, one.text, one.finish_reason, one.stop_reason, heard.prompt_logprobs)
            for one, heard in zip(
                self.gathered.results[0].outputs, self.gathered.choices(), strict=True
            )
        ]


def simulate(zoo, seed):
    """Gives a count of what happened. No real time has a say in it."""
    seen = Counter()  # what happened, so that a test can tell what was never tried
    with (
        (disk := Disk(random.Random(f"disk {seed}"), zoo.cache, seen)).scripted(),
        patch("forerun.models.packed.loading._MIN_BYTES", 0),
    ):
        _run(Scenario(zoo, seed, disk, seen))
    return seen


def _run(scenario):
    with (
        contextlib.closing(scenario.engine),
        patch("forerun.engine.engine._MASK_SECONDS", 0),
        patch("forerun.engine.recovery._PROBE_SECONDS", 0),
        patch(
            "forerun.sampling.grammar.Worker",
            functools.partial(faults.LateWorker, scenario),
        ),
        patch.object(Budget, "is_spent", property(lambda _: scenario.is_budget_spent)),
    ):
        scenario.run()


class Scenario:
    def __init__(self, zoo, seed, disk, seen):
        self.rng = rng = random.Random(seed)
        self.disk, self.seen = disk, seen
        name = list(zoo.models)[seed % len(zoo.models)]
        self.model = zoo.models[name]
        self.options = draw_engine(rng, zoo, self.model)
        with faults.few_states(rng):
            self.engine, self.processor = load_engine(EngineConfig(**self.options), None, HERMES)
        decisive = {option: self.options[option] for option in DECISIVE}
        self.reference, self.reference_processor = load_engine(
            EngineConfig(**decisive, **ALONE), None, HERMES
        )
        self.oracle = faults.Oracle(random.Random(seed), self.processor.vocab_size)
        self._script_speculation()
        self._script_failures()
        if random.Random(f"queue {seed}").random() < 0.6:
            feed_draws(self.engine.runner, seen)
        self.cases, self.expected = [], []
        self.unanswered, self.is_budget_spent = deque(), False

    def run(self):
        rng, engine = self.rng, self.engine
        for _ in range(rng.randint(4, 10)):
            self._add_case()
        if self.options["prefix_cache_dir"]:
            self._fill_disk()
        slowness = rng.choice([0, 0, 0.03])  # of grammars
        unsent, outcomes, paused = list(range(len(self.cases))), {}, set()

        def hear_late(events):
            self.seen["late delta"] += len(events)
            for event in events:
                outcomes[event.request_id].hear(event)

        engine.on_late_events = hear_late
        arrivals = rng.choice([1, 0.1, 0.002])  # a crowd, a trickle, or mostly one at a time
        for _ in range(MAX_STEPS):
            if unsent and (not outcomes or rng.random() < arrivals):
                outcomes[id := unsent.pop(0)] = Outcome()
                engine.add(id, self.cases[id].request(self.processor))
                continue
            if not outcomes:
                break
            if rng.random() < 0.02:
                self._interfere(rng.choice(list(outcomes)), outcomes, paused)
            if rng.random() < 0.004:
                self._change_prices()
            self.is_budget_spent = rng.random() < slowness
            while self.unanswered and rng.random() < 0.7:
                self.unanswered.popleft()()
                self.seen["late mask"] += 1
            if disk := engine.runner.kv.disk:
                self.disk.between_steps()
                self.seen["disk backlog"] += disk.saver.has_backlog
            for event in self._step():
                outcomes[event.request_id].hear(event)
            for id in [id for id, outcome in outcomes.items() if outcome.has_ended]:
                self._compare(id, outcomes.pop(id))
            engine.audit()
        assert not outcomes and not engine.scheduler.running and not engine.scheduler.waiting
        self._check_drafters()
        assert all(runner.kv.pool.available == runner.kv.pool.count for runner in engine.runners)

    def _fill_disk(self):
        """Another engine reads most of the prompts, or their starts, and ends."""
        engine, processor = load_engine(EngineConfig(**self.options), None, HERMES)
        if self.poison:  # or a hit would pass over the token that fails the request alone
            faults.fail_passes(engine.runner, self.poison)
        with contextlib.closing(engine):
            for id, case in enumerate(self.cases):
                ids = case.prompt["prompt_token_ids"][: self.rng.choice([1, 70, 999, 999])]
                params = SamplingParams(max_tokens=1, seed=0, cache_salt=case.options["cache_salt"])
                engine.add(id, processor.prepare({"prompt_token_ids": ids}, params))
            while engine.has_work:
                engine.step()
        for _ in range(self.rng.choice([0, 0, 3])):
            self.disk.damage()

    def _check_drafters(self):
        """Since a drafter that raises is only switched off, a fault in one would go unseen."""
        speculator = self.engine.speculator
        left = {it.name for it in speculator.drafters}
        lost = self.drafters - left
        assert lost <= self.may_raise and not speculator._views
        self.seen["drafter switched off"] += len(lost)

    def _step(self):
        try:
            return self.engine.step()
        except KeyboardInterrupt:
            self.seen["abandoned pass"] += 1
            return []

    def _interfere(self, id, outcomes, paused):
        engine = self.engine
        action = (
            "resume" if id in paused else self.rng.choice(["pause", "takeover"] * 4 + ["abort"])
        )
        self.seen[action] += 1
        if action == "pause":
            engine.pause(id)
            paused.add(id)
        elif action == "resume":
            engine.resume(id)
            paused.remove(id)
        elif action == "abort":
            engine.abort(id)
            self._compare(id, outcomes.pop(id))
        else:
            engine.abort(id)
            request, prior_output = (
                self.cases[id].request(self.processor),
                outcomes[id].gathered.choices(),
            )
            engine.add(id, dataclasses.replace(request, prior_output=prior_output))

    def _compare(self, id, found):
        expected, case = self.expected[id], f"{self.cases[id]}"[:1000]
        whole = expected.tokens()
        for index, tokens in found.tokens().items():
            own = whole.get(index, [])
            shared = len(own) if expected.error else None  # a sibling's failure cuts it anywhere
            assert tokens[:shared] == own[: len(tokens)], case
            self.seen["tokens"] += len(tokens)
        if found.has_ended:
            assert found.ending() == expected.ending(), case
        self.seen["failed request"] += bool(found.error)
        for result in found.gathered.results.values():
            self.seen["preemption"] += result.metrics.preemptions
            self.seen["prefix hit"] += bool(result.metrics.cached_tokens)
            for name, counts in result.metrics.by_drafter.items():
                self.seen[f"kept from {name}"] += counts.accepted
                self.seen[f"drafts from {name}"] += counts.drafted

    def _add_case(self):
        def rehearse(case):
            return "".join(text for _, text, _ in self._alone(case).tokens().get(0, []))

        case = draw_case(self.rng, self.processor, self.model, self.cases, rehearse)
        self.cases.append(case)
        self.expected.append(expected := self._alone(case))
        for tokens in expected.tokens().values():
            self.oracle.texts.append(case.prompt["prompt_token_ids"] + [it[0] for it in tokens])

    def _alone(self, case):
        outcome = Outcome()
        self.reference.add(0, case.request(self.reference_processor, speculate=False))
        while not outcome.has_ended:
            while self.unanswered:
                self.unanswered.popleft()()
            for event in self.reference.step():
                outcome.hear(event)
        return outcome

    def _script_speculation(self):
        """Only passes advance the clock, at prices that change, so the planner's choices repeat."""
        rng, old = self.rng, self.engine.speculator
        self.prices = prices = SimpleNamespace(now=0.0)
        self._change_prices()

        def charge(is_target, slots):
            rows = sum(len(slot.tokens) - slot.held for slot in slots)
            prices.now += (1 + prices.row * (rows - 1)) * (1 if is_target else prices.drafter)
            if is_target:
                self.seen["paused planner"] += not self.engine.speculator._auto_disable.is_enabled
            elif slots[0].parents is None:
                self.seen["retried model" if slots[0].outputs else "catching up"] += 1

        for runner in self.engine.runners:
            faults.fail_passes(runner, functools.partial(charge, runner is self.engine.runner))
        if old.model:
            old.model.relative_size = prices.drafter
        drafters = [*old.drafters, *[self.oracle] * (rng.random() < 0.4)]
        if harm := rng.random() < 0.4 and rng.choice(faults.Vandal.HARMS):
            drafters.append(faults.Vandal(harm, rng.choice([0, 3, 30])))
        self.drafters = {it.name for it in drafters}
        self.may_raise = {faults.Vandal.name}
        self.engine.speculator = Speculator(
            old.config, drafters, lambda: prices.now, old.active_experts
        )

    def _change_prices(self):
        self.prices.row = self.rng.choice([0.003, 0.02, 0.02, 0.2, 1])
        self.prices.drafter = self.rng.choice([0.002, 0.02, 0.1, 0.6])
        self.oracle.skill = self.rng.choice([0, 0.7, 1])

    def _script_failures(self):
        rng, target = random.Random(self.rng.random()), self.engine.runner
        self.poison = None
        if rng.random() < 0.15:  # first, so that no other failure hides its cause
            self.poison = faults.poisoned(rng.randrange(1, self.processor.vocab_size))
            faults.fail_passes(target, self.poison)
            faults.fail_passes(self.reference.runner, self.poison)
        if rng.random() < 0.3:
            error = rng.choice([faults.Injected, KeyboardInterrupt])
            faults.fail_passes(target, faults.now_and_then(rng, 0.03, error))
        if rng.random() < 0.15:
            faults.fail_passes(target, faults.out_of_memory_above(rng.choice([1, 4, 20])))
        for runner in self.engine.runners[1:] * (rng.random() < 0.2):
            error = rng.choice([faults.Injected, KeyboardInterrupt])
            faults.fail_passes(runner, faults.now_and_then(rng, 0.02, error))
            self.may_raise.add(self.engine.speculator.model.name)
