"""The front's rules, on real replicas in this process. Ray itself is in test_ray.py."""

import asyncio
import contextlib
import dataclasses
import pickle
import shutil
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from forerun import ForerunError, ModelError, SamplingParams
from forerun.backends.cpu import _native
from forerun.config import EngineConfig
from forerun.engine.engine import Engine
from forerun.logprobs import Unpacker
from forerun.replicas import registry as registry_module
from forerun.replicas import relay as relay_module
from forerun.replicas.driver import ReplicaDriver
from forerun.replicas.registry import Registry
from forerun.replicas.relay import MAX_LEAD, NoReplica, Placement, Relay
from forerun.replicas.replica import Replica
from forerun.server import streams
from harness import essence, plain_llm, prompt

LONG = SamplingParams(seed=1, n=2, max_tokens=60, logprobs=1, ignore_eos=True)


class Fleet:
    """A replica that is in `dying` is lost after that many messages of a call."""

    def __init__(self):
        self.replicas, self.dying, self.dead, self.calls = {}, {}, set(), []
        self.gap_seconds = 0

    def add(self, model, **options):
        name = f"r{len(self.replicas)}"
        self.replicas[name] = Replica(EngineConfig(model=model, threads=1, **options), name)
        return name

    def reports(self):
        alive = [it for name, it in list(self.replicas.items()) if name not in self.dead]
        return [asyncio.run(it.status()) for it in alive]

    async def call(self, request, name):
        self.calls.append((name, sum(len(it.token_ids) for it in request.prior_output)))
        if name in self.dead:
            return
        request = pickle.loads(pickle.dumps(request))
        sent = self.replicas[name].generate(request, self.gap_seconds, to=name)
        left = self.dying.get(name, -1)
        async with contextlib.aclosing(sent):
            async for message in sent:
                yield pickle.loads(pickle.dumps(message))
                if not (left := left - 1):
                    self.dead.add(name)
                    return

    def open(self):
        self.registry = Registry(self.reports(), self.reports)
        self.relay = Relay(self.registry, self.call, 100)
        return ReplicaDriver(self.relay, self.replicas["r0"]._processor, 8)

    def close(self):
        if hasattr(self, "registry"):
            self.registry.close()
        for replica in self.replicas.values():
            if not replica._error:
                replica._service.close()


@pytest.fixture
def fleet(monkeypatch):
    step = Engine.step  # slowed, or on a fast processor a reply could end before it is first read
    monkeypatch.setattr(Engine, "step", lambda engine: time.sleep(0.003) or step(engine))
    with contextlib.closing(Fleet()) as made:
        yield made


def run(driver, prompts, params):
    failures = {}
    deltas = driver.run(
        (driver.processor.prepare(it, params) for it in prompts), failures.__setitem__
    )
    results = {it.prompt_index: it.result for it in map(Unpacker(), deltas) if it.result}
    return [results[at] for at in sorted(results)], failures


@pytest.mark.parametrize(
    "options", [{}, {"structured_outputs": {"regex": "[ab]{200}"}, "ignore_eos": False}]
)
def test_a_reply_survives_two_deaths(fleet, tiny, options, monkeypatch):
    params = dataclasses.replace(LONG, **{"max_tokens": 200} | options)
    monkeypatch.setattr(streams, "MAX_UNREAD", 8)  # so that no message holds the whole reply
    fleet.dying = {fleet.add(tiny): 2, fleet.add(tiny): 2}
    fleet.add(tiny)
    results, failures = run(fleet.open(), [prompt(9)], params)
    assert essence(results) == essence(plain_llm(tiny).generate(prompt(9), params))
    names, given = zip(*fleet.calls[:3], strict=True)
    assert not failures and names == ("r0", "r1", "r2") and 0 == given[0] < given[1] < given[2]
    assert 0 < results[0].metrics.time_to_first_token < results[0].metrics.total_time


def test_a_request_that_kills_replicas_stops_at_the_third(fleet, tiny):
    fleet.dying = {fleet.add(tiny): 1 for _ in range(4)}
    results, failures = run(fleet.open(), [prompt(9)], LONG)
    assert not results and "3 replicas in a row died" in str(failures[0])
    assert len(fleet.dead) == 3


def test_replicas_that_were_already_dead_do_not_count(fleet, tiny):
    names = [fleet.add(tiny) for _ in range(5)]
    driver = fleet.open()
    fleet.dead.update(names[:4])
    results, failures = run(driver, [prompt(9)], LONG)
    assert len(results) == 1 and not failures


def test_with_no_replica_left_a_job_stops_and_blames_no_row(fleet, tiny, monkeypatch):
    monkeypatch.setattr(relay_module, "WAIT_SECONDS", 0.3)
    fleet.dying = {fleet.add(tiny): 1}
    with pytest.raises(NoReplica, match="no replica has been available"):
        run(fleet.open(), [prompt(9)], LONG)
    fleet.registry.hear(fleet.reports())
    assert not fleet.relay.alive


def test_a_slow_reader_gives_up_its_replica_and_loses_nothing(fleet, tiny, monkeypatch):
    monkeypatch.setattr(streams, "MAX_UNREAD", 4)
    fleet.add(tiny)
    request = fleet.open().processor.prepare(prompt(9), LONG)

    async def read():
        with fleet.relay.submit([request]) as stream:
            while not (stream._paused and not fleet.replicas["r0"]._service._streams):
                await asyncio.sleep(0.005)
            return [delta async for deltas in stream for delta in deltas]

    deltas = list(map(Unpacker(), asyncio.run(asyncio.wait_for(read(), 60))))
    [expected] = plain_llm(tiny).generate(prompt(9), LONG)
    assert essence([deltas[-1].result]) == essence([expected]) and len(fleet.calls) > 1
    first = [token for it in deltas if it.index == 0 for token in it.token_ids]
    assert first == expected.outputs[0].token_ids


def test_a_fast_reply_is_not_taken_for_a_slow_reader(fleet, tiny, monkeypatch):
    fleet.add(tiny)
    fleet.gap_seconds, sizes, deliver = 600, [], Relay.deliver
    monkeypatch.setattr(Relay, "deliver", lambda *it: sizes.append(len(it[1])) or deliver(*it))
    run(fleet.open(), [prompt(9)], dataclasses.replace(LONG, n=10, speculate=False))
    assert max(sizes) <= streams.MAX_UNREAD < sum(sizes)


def test_counters_outlive_a_replica(fleet, tiny):
    names = [fleet.add(tiny), fleet.add(tiny)]
    run(fleet.open(), [prompt(9), prompt(8)], LONG)
    fleet.registry.close()
    fleet.registry.hear(fleet.reports())
    before = fleet.relay.gauges()
    fleet.dead.add(names[0])
    fleet.registry.hear(fleet.reports())
    after = fleet.relay.gauges()
    assert (before.engines, after.engines, before.generated, after.generated) == (2, 1, 240, 240)


def test_failed_polls_keep_the_last_known_replicas_for_a_while(fleet, tiny, monkeypatch):
    first, second = fleet.add(tiny), fleet.add(tiny)
    clock, failing = SimpleNamespace(monotonic=lambda: now), False

    def ask():
        if failing:
            raise TimeoutError
        return fleet.reports()

    registry = Registry(fleet.reports(), ask)
    registry.close()
    monkeypatch.setattr(registry_module, "time", clock)
    for now, failing, dead, members in [  # noqa: B007
        (1000, True, [], [first, second]),
        (1029, True, [], [first, second]),
        (1030, False, [first], [second]),
        (1031, True, [], [second]),
        (1061, True, [], []),
        (1062, False, [], [second]),
        (1063, False, [second], []),
    ]:
        fleet.dead.update(dead)
        registry.poll()
        assert list(registry.members) == members


@pytest.fixture
def retrained(tiny, tmp_path):
    """One weight differs, of a token that the probe does not read."""
    [shard] = (folder := shutil.copytree(tiny, tmp_path / "other")).glob("*.safetensors")
    weights = load_file(shard)
    weights["model.embed_tokens.weight"][1, 0] += 1
    save_file(weights, shard)
    return folder


@pytest.mark.parametrize("cause", ["model.safetensors", "instruction set", "arithmetic"])
def test_replicas_that_differ_are_refused(fleet, tiny, retrained, cause, monkeypatch):
    monkeypatch.delenv("FORERUN_ISA", raising=False)
    fleet.add(tiny)
    if cause == "instruction set":
        if len(_native.supported_kernels()) == 1:
            pytest.skip("this processor has one instruction set")
        monkeypatch.setenv("FORERUN_ISA", "portable")
    options = {"quantization": "int8"} if cause == "arithmetic" else {}
    fleet.add(retrained if cause == "model.safetensors" else tiny, **options)
    with pytest.raises(ForerunError, match=f"would give different results.* differ in {cause}"):
        fleet.open()


def test_a_later_replica_that_differs_gets_no_work(fleet, tiny, retrained, caplog):
    fleet.add(tiny)
    driver = fleet.open()
    fleet.add(retrained), fleet.add(tiny, kv_cache_tokens=32), fleet.add(tiny / "absent")
    good = fleet.add(tiny)
    fleet.registry.hear(fleet.reports())
    run(driver, [prompt(length) for length in range(1, 9)], LONG)
    assert Counter(name for name, _ in fleet.calls) == {"r0": 4, good: 4}
    for cause in ("differs in model.safetensors", "differs in KV cache", "cannot start"):
        assert cause in caplog.text


def test_a_model_that_cannot_load_gives_its_own_error(fleet, tiny):
    fleet.add(tiny), fleet.add(tiny / "absent")
    with pytest.raises(ModelError, match="absent"):
        fleet.open()


def test_a_prefix_stays_on_its_replica_while_the_load_allows(tiny):
    prepare, placement = plain_llm(tiny)._driver.prepare, Placement()

    def place(shared, seed, salt=None):
        ids = prompt(shared, 1)["prompt_token_ids"] + prompt(20, seed)["prompt_token_ids"]
        request = prepare({"prompt_token_ids": ids}, SamplingParams(cache_salt=salt))
        return placement.place(request, ["a", "b", "c"])

    homes = {}
    for seed in range(12):
        shared = 32 * (1 + seed % 3)
        with place(shared, seed) as chosen:
            assert homes.setdefault(shared, chosen) == chosen
    assert len(set(homes.values())) == 3

    with contextlib.ExitStack() as running:
        burst = [running.enter_context(place(64, seed)) for seed in range(4)]
        assert burst[:3] == [homes[64]] * 3 and burst[3] != homes[64]
    with contextlib.ExitStack() as running:
        burst = [running.enter_context(place(320, seed)) for seed in range(MAX_LEAD + 2)]
        assert sorted(Counter(burst).values()) == [1, MAX_LEAD + 1]
    with place(96, 0), place(96, 0, salt="another user") as chosen:
        assert chosen != homes[96]


def test_a_replica_that_one_request_shuns_keeps_its_prefixes(tiny):
    prepare, placement = plain_llm(tiny)._driver.prepare, Placement()
    short, long, other = (prepare(prompt(*it), LONG) for it in [(32, 1), (200, 2), (64, 3)])
    for request, shunned, expected in [(short, "b", "a"), (long, "a", "b"), (other, "b", "a")]:
        with placement.place(request, "ab", shunned) as chosen:
            assert chosen == expected
    with placement.place(other, "ab", "a"), placement.place(other, "ab", "a"):
        pass
    with placement.place(short, "ba") as chosen:
        assert chosen == "a"
