"""`generate --input`: resuming, and rows in OpenAI's form."""

import errno
import fcntl
import json
import os
from functools import partial

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from forerun import LLM, SamplingParams
from forerun.cli.prompts import Framing
from forerun.cli.rows import read_cases
from forerun.engine.engine import Engine
from harness import FAILS_MIDWAY

SHORT = ["--seed", "1", "--max-tokens", "8", "--ignore-eos"]
ROWS = ["a", b"bad", b"", {"prompt": "slow", "max_tokens": 200}, {"prompt": "b", "max_tokens": 30}]
USER = [{"role": "user", "content": "hi"}]


def essence(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [(row["line"], row.get("outputs"), row.get("error")) for row in rows]


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def job(forerun, tiny, jsonl, target):
    return partial(forerun, "generate", tiny, "--input", jsonl(*ROWS), "--output", target, *SHORT)


@pytest.fixture
def whole(job, target, interrupt_after):
    """The result of an unbroken run. The output is left as Ctrl-C leaves it."""
    job()
    expected = essence(target)
    target.unlink()
    interrupt_after(lambda delta: delta.result and delta.prompt_index == 2)
    with pytest.raises(KeyboardInterrupt):
        job()
    assert [line for line, *_ in essence(target)] == [1, 2, 5]
    return expected


def test_the_same_command_runs_only_the_missing_rows(job, whole, target, monkeypatch):
    added, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda *it: added.append(it[2]) or add(*it))
    ran = job("--max-num-seqs", 1, "--threads", 1)
    assert essence(target) == whole
    assert [request.params.max_tokens for request in added] == [200]
    assert ran.status == 1 and ran.err[-1].startswith("4 rows (1 failed)")
    left = sorted(path.name for path in target.parent.iterdir())
    assert left == ["in.jsonl", "out.jsonl", "out.jsonl.forerun-retry"]


def test_a_second_interrupt_loses_nothing(job, whole, target, interrupt_after):
    before = target.read_bytes()
    interrupt_after(lambda _: True)
    with pytest.raises(KeyboardInterrupt):
        job("--max-num-seqs", 1)
    assert target.read_bytes() == before
    job()
    assert essence(target) == whole


def test_a_crash_at_any_byte(job, whole, target):
    written, marker = target.read_bytes(), target.with_name("out.jsonl.unfinished")
    name, first = marker.read_bytes(), written.index(b"\n")
    for left in (b"", written[:9], written[:first], written[: first + 1] + b"\0\0\n", written[:-1]):
        target.write_bytes(left)
        marker.write_bytes(name)
        job()
        assert essence(target) == whole


def test_another_job_leaves_an_unfinished_one_alone(job, whole, target, jsonl):
    before = target.read_bytes()
    refused = [job(*flags) for flags in (["--top-k", 3], ["--raw"], ["--quantization", "int8"])]
    jsonl(*ROWS, "one more")
    for ran in [*refused, job()]:
        assert ran.status == 1 and "holds an unfinished job" in ran.err[0]
    assert target.read_bytes() == before
    target.unlink()
    job()
    assert essence(target)[:-1] == whole


def test_two_runs_cannot_share_an_output(job, target):
    with target.open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert job().err == [f"error: another run is writing {target}"]


def test_a_file_system_with_no_locks(job, target, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    job()
    assert len(essence(target)) == 4


def test_rows_from_a_pipe_are_not_taken_for_a_deleted_job(job, whole, target, interrupt_after):
    target.unlink()
    read, write = os.pipe()
    os.write(write, b'"other"\n{"prompt": "slow", "max_tokens": 200}')
    os.close(write)
    interrupt_after(lambda delta: delta.result)
    with open(read), pytest.raises(KeyboardInterrupt):
        job("--input", f"/dev/fd/{read}")
    assert len(essence(target)) == 1
    job()
    assert essence(target) == whole


def test_a_table_as_pandas_writes_it(forerun, tiny, jsonl):
    row = {"prompt": "a", "seed": 7, "max_tokens": 3, "temperature": 1, "top_k": None}
    rows = [row, row | {"seed": 7.0, "max_tokens": 3.0, "temperature": 1.0}]
    rows += [row | {"max_tokens": 3.5}, row | {"seed": 2.0**53}]
    exact, padded, half, rounded = forerun("generate", tiny, "--input", jsonl(*rows)).rows
    assert padded["outputs"] == exact["outputs"]
    assert "max_tokens" in half["error"] and "seed" in rounded["error"]


def test_an_indented_array_is_named(forerun, tiny, jsonl):
    source = jsonl(json.dumps([{"prompt": "a"}], indent=2).encode())
    assert "no array around the rows" in forerun("generate", tiny, "--input", source).err[0]


def call(url, **body):
    return {"custom_id": url, "method": "POST", "url": url, "body": {"model": "gpt", **body}}


def test_rows_in_openais_form(forerun, tiny, jsonl):
    options = {"seed": 1, "ignore_eos": True}
    source = jsonl(
        call("/v1/chat/completions", messages=USER, max_completion_tokens=8, n=2, **options),
        call("/v1/completions", prompt=["a", "b"], max_tokens=8, **options),
        call("/v1/responses", input="hi", max_output_tokens=8, **options),
    )
    ran = forerun("generate", tiny, "--input", source)
    assert ran.status == 0
    assert [(row["custom_id"], row["error"]) for row in ran.rows] == [
        (f"/v1/{route}", None) for route in ("chat/completions", "completions", "responses")
    ]
    chat, texts, response = (
        kind.model_validate(row["response"]["body"])
        for kind, row in zip((ChatCompletion, Completion, Response), ran.rows, strict=True)
    )
    llm, params = LLM(tiny), partial(SamplingParams, max_tokens=8, **options)
    said = [it.text for it in llm.chat(USER, params(n=2))[0].outputs]
    assert [it.message.content for it in chat.choices] == said
    assert response.output_text == said[0]
    continued = [it.outputs[0].text for it in llm.generate(["a", "b"], params())]
    assert [it.text for it in texts.choices] == continued and texts.usage.completion_tokens == 16


def test_bad_rows_in_openais_form(forerun, tiny, jsonl):
    good = call("/v1/chat/completions", messages=USER, max_tokens=2)
    bad = {
        "url": call("/v1/embeddings", input="a"),
        "method": good | {"method": "GET"},
        "JSON object": good | {"body": []},
        "body": good | {"body": None},
        "stream": call("/v1/completions", prompt="a", stream=True),
        "top_p": call("/v1/completions", prompt="a", top_p=2),
        "Unicode": call("/v1/completions", prompt="\ud800"),
    }
    ran = forerun("generate", tiny, "--input", jsonl(*bad.values(), good))
    assert ran.status == 1
    assert [row["response"]["status_code"] for row in ran.rows] == [400] * len(bad) + [200]
    for words, row in zip(bad, ran.rows, strict=False):
        assert words in row["error"]["message"]
    assert "sampling flags" in forerun("generate", tiny, "--input", jsonl(good), *SHORT).err[0]


def test_bench_takes_prompts_in_openais_form(jsonl):
    bodies = [{"messages": USER}, {"prompt": "hi"}, {"input": "hi"}, {"input": USER}]
    source = jsonl(*(call("/v1", **body) for body in bodies))
    cases = read_cases(str(source), SamplingParams(), Framing(None))
    assert [case.prompt for case in cases] == [{"messages": USER}] * 4


def test_a_row_that_fails_midway_ends_alone(forerun, tiny, jsonl):
    source = jsonl(
        {"prompt": "a", "structured_outputs": {"grammar": FAILS_MIDWAY}},
        call("/v1/completions", prompt=["a", "b"], guided_grammar=FAILS_MIDWAY),
        {"prompt": "a", "max_tokens": 5},
    )
    own, theirs, good = forerun("generate", tiny, "--input", source).rows
    assert "be enforced" in own["error"] and "be enforced" in theirs["error"]["message"]
    assert good["outputs"]
