"""Crowds, clients that leave or stall, and an engine that fails."""

import contextlib
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import llguidance
import openai
import pytest

from forerun.cli.serve import _read_vocabulary
from forerun.engine.engine import Engine
from forerun.engine.sequence import Sequence
from forerun.errors import ModelError
from forerun.logprobs import PackedLogprobs
from forerun.sampling.grammar import Grammars
from forerun.server import limits
from forerun.server.streams import MAX_UNREAD
from forerun.text import Tokenizer
from harness import FAILS_MIDWAY
from live_server import CHAT, COMPLETIONS, HELLO, RESPONSES, SHORT, held, serve, wait_until
from tiny_models import write_tiny_llama

ENDLESS = {"prompt": "The sky", "max_tokens": 30_000, "ignore_eos": True}
WORDY = {"messages": HELLO, "ignore_eos": True, "logprobs": True, "top_logprobs": 10}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)


@pytest.fixture(scope="module")
def narrow_server(model):
    """One request runs at a time, and one may wait."""
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "kv_cache_tokens": 32000}
    with serve(model, max_queued=1, **options) as served:
        yield served


@pytest.fixture
def narrow(narrow_server):
    yield narrow_server
    wait_until(lambda: narrow_server.is_idle() and not narrow_server.open_streams)
    narrow_server.engine.audit()


def test_a_seeded_request_is_the_same_in_a_crowd(tiny):
    def ask(seed):
        [choice] = served.chat(
            [{"role": "user", "content": "The sky is blue. " * (seed % 7)}],
            seed=seed,
            max_tokens=40,
            logprobs=True,
            top_logprobs=2,
            presence_penalty=seed % 2,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        ).choices
        return choice

    with serve(tiny) as served, ThreadPoolExecutor(33) as pool:
        alone = list(map(ask, range(33)))
        with held(served) as run:
            crowd = pool.map(ask, range(33))
            wait_until(lambda: len(served.open_streams) == 33)
            run(2)
            assert served.service.gauges().running > 1
        assert list(crowd) == alone


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefilling", "decoding"])
def test_a_disconnect_frees_its_work_within_two_steps(narrow, stage, stream):
    body = ENDLESS | {"stream": stream, "prompt": [5] * (999 if stage == "prefilling" else 3)}
    with contextlib.ExitStack() as stack, held(narrow) as run:
        others = int(stage == "queued")
        if others:
            stack.enter_context(narrow.start(COMPLETIONS, ENDLESS))
            wait_until(lambda: narrow.open_streams)
        with narrow.start(COMPLETIONS, body):
            wait_until(lambda: len(narrow.open_streams) == others + 1 and narrow.engine._requests)
            run(3)
            [choice] = list(narrow.engine._requests.values())[-1].group.seqs
            assert (choice in narrow.engine.scheduler.waiting) == (stage == "queued")
            assert choice.decoding == (stage == "decoding")
        wait_until(lambda: len(narrow.open_streams) == others)
        run(2)
        assert len(narrow.engine._requests) == others
        assert not choice.table.pages


def test_a_full_queue_answers_429(narrow):
    with narrow.start(COMPLETIONS, ENDLESS), narrow.start(COMPLETIONS, ENDLESS):
        wait_until(lambda: len(narrow.open_streams) == 2)
        with pytest.raises(openai.RateLimitError) as refused:
            narrow.chat(stream=True)
        assert refused.value.response.headers["retry-after"] == "1"
        assert narrow.send("/health").status == 200
    wait_until(lambda: not narrow.open_streams)
    assert narrow.send(CHAT, SHORT[CHAT]).status == 200


def test_a_request_that_never_fits_is_refused_at_once(narrow):
    with pytest.raises(openai.BadRequestError, match="KV cache"):
        narrow.complete(max_tokens=32500)


def test_a_slow_reader_is_paused_and_loses_nothing(narrow):
    body = WORDY | {"seed": 0, "max_tokens": 2000, "speculate": False}
    with narrow.start(CHAT, body | {"stream": True}) as connection:
        wait_until(lambda: narrow.engine.scheduler._paused and not narrow.service.gauges().running)
        [stream] = narrow.open_streams
        assert len(stream._unread) < 2 * MAX_UNREAD
        [expected] = narrow.send(CHAT, body).json["choices"]  # in the slot that it gave up
        answer = narrow.finish(connection)
    deltas = [event["choices"][0]["delta"] for event in answer.events]
    assert "".join(delta.get("content", "") for delta in deltas) == expected["message"]["content"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("headers", ["", "Connection: close\r\n"], ids=["kept", "closing"])
def test_a_client_that_reads_nothing_is_dropped(narrow, monkeypatch, stream, headers):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.3)
    connections = narrow.server.server_state.connections
    earlier = set(connections)
    with narrow.start(CHAT, WORDY | {"max_tokens": 500, "stream": stream}, headers=headers):
        wait_until(lambda: connections - earlier)
        wait_until(lambda: not connections - earlier)


def test_a_body_that_stops_coming_is_answered_408(narrow, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.05)
    with narrow.start(CHAT, {}, length=100) as connection:
        assert narrow.finish(connection).status == 408


@pytest.mark.parametrize(("owner", "method"), [(Tokenizer, "encode"), (Grammars, "compile")])
def test_slow_preparation_stalls_no_other_request(narrow, monkeypatch, owner, method):
    entered, may_go = threading.Event(), threading.Event()
    original = getattr(owner, method)

    def slow(*arguments, **options):
        entered.set()
        may_go.wait()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, slow)
    with ThreadPoolExecutor(1) as pool:
        stalled = pool.submit(narrow.complete, extra_body={"guided_choice": ["yes"]})
        try:
            wait_until(entered.is_set)
            assert narrow.complete([5, 6], max_tokens=2).usage.prompt_tokens == 2
        finally:
            may_go.set()
        assert stalled.result().choices[0].text == "yes"


def test_no_grammar_indexes_the_vocabulary_after_the_servers_idle_work(tiny, monkeypatch):
    with serve(tiny) as served:
        _read_vocabulary(served.processor)
        monkeypatch.delattr(llguidance, "LLTokenizer")
        assert served.complete(extra_body={"guided_choice": ["yes"]}).choices[0].text == "yes"


def test_a_failed_generation_is_reported_and_the_next_is_served(narrow, monkeypatch):
    def fail(*_):
        raise ModelError("the logits are not numbers")

    with monkeypatch.context() as patch:
        patch.setattr(Sequence, "verify", fail)
        with pytest.raises(openai.InternalServerError, match="not numbers"):
            narrow.chat()
        with pytest.raises(openai.APIError, match="not numbers"):
            list(narrow.chat(stream=True))
        last = narrow.send(RESPONSES, SHORT[RESPONSES] | {"stream": True}).events[-1]
        assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    assert narrow.send(CHAT, SHORT[CHAT]).status == 200


def test_a_grammar_that_fails_in_mid_reply_is_named(narrow):
    body = {"messages": HELLO, "guided_grammar": FAILS_MIDWAY, "seed": 0}
    whole, streamed = narrow.send(CHAT, body), narrow.send(CHAT, body | {"stream": True})
    assert (whole.status, whole.json["error"]["param"]) == (400, "guided_grammar")
    assert streamed.events[-1] == whole.json


def test_the_tokens_of_a_cancelled_reply_are_counted(narrow):
    def generated():
        return float(
            re.search(r"\nforerun_generated_tokens_total (.*)", narrow.send("/metrics").text)[1]
        )

    before = generated()
    with held(narrow) as run:
        with narrow.start(COMPLETIONS, ENDLESS):
            wait_until(lambda: narrow.engine._requests)
            run(3)
            [choice] = narrow.engine.scheduler.running
        wait_until(lambda: not narrow.open_streams)
        run(2)
    assert generated() - before == choice.generated >= 3


def test_a_fast_reader_of_many_prompts_is_never_paused(tiny):
    with serve(tiny, max_num_seqs=1024, max_num_batched_tokens=1024, kv_cache_tokens=32768) as it:
        pauses = []
        it.service.pause = pauses.append
        body = {"prompt": [[5]] * 600, "max_tokens": 6, "ignore_eos": True}
        assert it.send(COMPLETIONS, body).json["usage"]["completion_tokens"] == 3600
        assert not pauses


def test_only_logprobs_that_are_really_held_count(narrow, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOGPROB_BYTES", 10_000)
    body = WORDY | {"max_tokens": 100}
    refused = narrow.send(CHAT, body)
    assert (refused.status, refused.json["error"]["param"]) == (400, "logprobs")
    assert narrow.send(CHAT, body | {"max_tokens": 30}).status == 200
    early = {"max_tokens": 30_000, "ignore_eos": False, "guided_choice": ["yes"]}
    assert narrow.send(CHAT, body | early).status == 200
    choices = [event["choices"][0] for event in narrow.send(CHAT, body | {"stream": True}).events]
    assert sum(len(it["logprobs"]["content"]) for it in choices[1:]) == 100


def test_the_size_of_logprobs_is_what_they_take():
    tracemalloc.start()
    held = [PackedLogprobs([(id, -1.5, id) for id in range(101)]) for _ in range(500)]
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(it.size for it in held) == pytest.approx(taken, rel=0.05)


def test_a_requests_options_are_worked_out_once(tiny, monkeypatch):
    seen, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda *it: seen.append(it[2].compiled) or add(*it))
    body = {"prompt": ["a", "b", "c"], "n": 2, "stop": "x", "prediction": {"content": "the sky"}}
    with serve(tiny) as served:
        assert served.send(COMPLETIONS, body | {"guided_regex": "a+"}).status == 200
    for part in ("stop", "prediction", "grammar", "biases"):
        first, *others = (getattr(it, part) for it in seen)
        assert first and [it is first for it in others] == [True, True]


def test_the_seed_minus_one_is_random(narrow):
    def reply(seed):
        return narrow.complete(seed=seed, temperature=2, extra_body={"ignore_eos": True}).choices

    assert reply(-1) != reply(-1) and reply(-2) == reply(-2)


def test_a_dead_engine_is_unhealthy(tiny):
    with serve(tiny) as served:
        served.engine.step = lambda: 1 / 0
        assert served.send(CHAT, SHORT[CHAT]).status == 500
        assert served.send("/health").status == served.send(CHAT, SHORT[CHAT]).status == 503
