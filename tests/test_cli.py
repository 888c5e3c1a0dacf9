"""The commands, run in this process against a tiny model."""

import dataclasses
import json
import shutil
import sys

import pytest
from tokenizers import Tokenizer

from forerun import LLM, SamplingParams
from forerun.cli import batch, flags
from forerun.config import EngineConfig
from forerun.driver import Driver
from forerun.engine.request import InputProcessor
from tiny_models import write_tiny_llama

SHORT = ["--seed", "1", "--max-tokens", "8", "--ignore-eos"]
PARAMS = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("cli"))


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model)


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


@pytest.fixture
def prompt_of(tokenizer):
    return lambda row: tokenizer.decode(row["prompt_token_ids"], skip_special_tokens=False)


def chatml(*turns):
    closed = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return closed + "<|im_start|>assistant\n"


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_every_option_is_a_flag(forerun, command):
    words = forerun(command, "--help").out.split()
    for group in EngineConfig, SamplingParams:
        names = {field.name for field in dataclasses.fields(group)}
        assert set(flags.FLAGS[group]) == names
        assert {"--" + name.replace("_", "-") for name in names - {"model"}} <= set(words)


def test_the_version_is_the_installed_one(forerun, monkeypatch, tmp_path):
    (info := tmp_path / "forerun-9.8.dist-info").mkdir()
    (info / "METADATA").write_text("Name: forerun\nVersion: 9.8\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert forerun("--version") == (0, "forerun 9.8\n", [])


def test_flags_reach_the_engine(forerun, monkeypatch, model):
    seen = []
    start, prepare = Driver.__init__, InputProcessor.prepare
    monkeypatch.setattr(Driver, "__init__", lambda s, c, **k: seen.append(c) or start(s, c, **k))
    monkeypatch.setattr(
        InputProcessor, "prepare", lambda s, p, o: seen.append(o) or prepare(s, p, o)
    )
    line = """--no-enable-prefix-caching --speculative-config {"method":"naive"} --threads 1
        --stop a --stop b --stop-token-ids 5 --logit-bias {"7":-1} --top-k -1 --max-tokens 2"""
    assert forerun("generate", model, "hi", *line.split()).status == 0
    naive = {"method": "naive"}
    assert seen == [
        EngineConfig(model=model, enable_prefix_caching=False, speculative_config=naive, threads=1),
        SamplingParams(
            stop=["a", "b"], stop_token_ids=[5], logit_bias={7: -1}, top_k=0, max_tokens=2
        ),
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["hi", "--top-p", "2"], 2, "--top-p must be"),
        (["hi", "--temperature", "nan"], 2, "--temperature must be"),
        (["hi", "--n", "many"], 2, "--n"),
        (["hi", "--temprature", "1"], 2, "--temperature"),
        (["hi", "--logit-bias", "{1: 2}"], 2, "--logit-bias: not valid JSON"),
        (["hi", "--speculative-config", '{"method": "eagle3"}'], 2, "needs a model"),
        (["hi", "--raw", "--system", "s"], 2, "--raw"),
        (["hi", "--input", "x"], 2, "not both"),
        (["hi", "--output", "x"], 2, "--output needs --input"),
        (["--input", "/absent/[bold]\x1b\n"], 1, "/absent/[bold]\\x1b : No such file"),
        (["caf\udce9"], 1, "not UTF-8 (byte 0xe9 at character 4)"),
        ([], 1, "the prompt is empty"),
        (["hi"], 1, "/absent/model"),
    ],
)
def test_bad_input_is_one_line_and_comes_before_the_model(forerun, arguments, status, words):
    ran = forerun("generate", "/absent/model", *arguments)
    assert (ran.status, ran.out, len(ran.err)) == (status, "", 1)
    assert words in ran.err[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["x" * 600], "512"), (["hi", "--logit-bias", '{"999": 1}'], "999")],
)
def test_input_that_the_model_refuses_is_one_line(forerun, model, arguments, words):
    ran = forerun("generate", model, *arguments, "--n", "2")
    assert ran.status != 0
    assert (ran.out, len(ran.err)) == ("", 1)
    assert words in ran.err[0]


def test_running_out_of_memory_is_one_line(forerun, monkeypatch, model):
    monkeypatch.setattr(InputProcessor, "prepare", lambda *_: bytes(2**62))
    status, _, [line] = forerun("generate", model, "hi")
    assert status == 1
    assert "out of memory" in line


def test_generate_prints_the_reply_and_one_closing_line(forerun, model, llm):
    [expected] = llm.chat(user("Why?"), PARAMS)
    status, out, [closing] = forerun("generate", model, "Why?", *SHORT)
    assert (status, out) == (0, expected.outputs[0].text + "\n")
    assert all(part in closing for part in ["8 tokens,", "tokens/s", "tokens/step", "length limit"])


@pytest.mark.parametrize(
    ("arguments", "stdin", "expected"),
    [
        (["a", "--system", "s"], b"unread", chatml(("system", "s"), ("user", "a"))),
        ([], "\ufeffé\nb\r\n".encode(), chatml(("user", "é\nb"))),
        (["-", "--raw"], b"a\n", "a\n"),
        (["--", "-a"], b"", chatml(("user", "-a"))),
    ],
)
def test_how_a_prompt_is_framed(forerun, model, prompt_of, arguments, stdin, expected):
    [row] = forerun("generate", model, *SHORT, "--json", *arguments, stdin=stdin).rows
    assert prompt_of(row) == expected


def test_a_model_with_no_template_points_to_raw(forerun, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    status, _, [line] = forerun("generate", base, "hi")
    assert status == 1
    assert "--raw" in line
    assert forerun("generate", base, "hi", "--raw", *SHORT).status == 0


def test_choices_are_printed_one_after_another(forerun, model, llm):
    [expected] = llm.chat(user("hi"), dataclasses.replace(PARAMS, n=2))
    first, second = (output.text for output in expected.outputs)
    out = forerun("generate", model, "hi", "--n", "2", *SHORT).out
    assert out == f"--- choice 1 of 2 ---\n{first}\n--- choice 2 of 2 ---\n{second}\n"


def test_logprobs_imply_json(forerun, model, llm):
    [expected] = llm.chat(user("hi"), dataclasses.replace(PARAMS, logprobs=0))
    token = expected.outputs[0].token_ids[0]
    [row] = forerun("generate", model, "hi", "--logprobs", "0", *SHORT).rows
    wanted = dataclasses.asdict(expected.outputs[0].logprobs[0][token])
    assert row["outputs"][0]["logprobs"][0] == {str(token): wanted}

    scoring = ["--prompt-logprobs", "0", "--max-tokens", "0"]
    [row] = forerun("generate", model, "hi", *scoring).rows
    assert len(row["prompt_logprobs"]) == len(expected.prompt_token_ids)


def test_control_characters_are_escaped_only_on_a_terminal(forerun, monkeypatch, model, tokenizer):
    [escape] = tokenizer.encode("\x1b").ids
    arguments = ["generate", model, "hi", "--logit-bias", f'{{"{escape}": 100}}', *SHORT]
    assert forerun(*arguments).out == "\x1b" * 8 + "\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert forerun(*arguments).out == "\\x1b" * 8 + "\n"


def test_rows_come_back_in_order_and_equal_their_solo_runs(forerun, model, llm, jsonl):
    source = jsonl(
        {"id": ["a\u2028\x9b\ud800"], "prompt": "slow", "max_tokens": 40},
        "bare",
        {"id": 0, "messages": user("hi"), "prompt": None, "seed": None, "n": 2},
        {"prompt_token_ids": [5, 6], "max_tokens": 1},
    )
    expected = [
        *llm.chat(user("slow"), dataclasses.replace(PARAMS, max_tokens=40)),
        *llm.chat(user("bare"), PARAMS),
        *llm.chat(user("hi"), dataclasses.replace(PARAMS, n=2)),
        *llm.generate({"prompt_token_ids": [5, 6]}, dataclasses.replace(PARAMS, max_tokens=1)),
    ]
    ran = forerun("generate", model, "--input", source, *SHORT)
    assert ran.status == 0
    assert [row["line"] for row in ran.rows] == [1, 2, 3, 4]
    assert [row.get("id") for row in ran.rows] == [["a\u2028\x9b\ud800"], None, 0, None]
    assert [row["outputs"] for row in ran.rows] == [
        [dataclasses.asdict(output) for output in result.outputs] for result in expected
    ]
    [closing] = ran.err
    assert closing.startswith("4 rows (0 failed); 65 tokens")


def test_system_applies_to_rows_without_their_own(forerun, model, jsonl, prompt_of):
    own = [{"role": "system", "content": "own"}, *user("c")]
    source = jsonl("a", {"messages": user("b")}, {"messages": own})
    rows = forerun("generate", model, "--input", source, "--system", "s", *SHORT).rows
    assert [prompt_of(row) for row in rows] == [
        chatml(("system", system), ("user", text)) for system, text in ["sa", "sb", ("own", "c")]
    ]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_marks_line_ends_and_blank_lines(forerun, model, jsonl, prompt_of, newline):
    source = jsonl(newline.join([b'\xef\xbb\xbf"a"', b"", b" \t", '"b\u2028c"'.encode(), b""]))
    rows = forerun("generate", model, "--input", source, "--raw", *SHORT).rows
    assert [(row["line"], prompt_of(row)) for row in rows] == [(1, "a"), (4, "b\u2028c")]


def test_bad_rows_are_reported_by_line_and_the_rest_complete(forerun, model, jsonl):
    bad = [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b'{"prompt": "a", "prompt": "b"}', "repeated"),
        (b'{"prompt": "a", "id": NaN}', "finite"),
        (b"[" * 100_000, "nested"),
        ([1], "object or string"),
        ({"id": "kept", "promt": "a"}, "did you mean 'prompt'"),
        ({}, "exactly one"),
        ({"prompt": "a", "messages": user("a")}, "exactly one"),
        ("", "empty"),
        ({"prompt": [1]}, "must be a string"),
        ({"prompt": "a", "top_p": 2}, "top_p"),
        ({"prompt": "x" * 600}, "512"),
        ({"prompt": "\ud800"}, "Unicode"),
        ({"messages": "a"}, "messages"),
        ({"prompt_token_ids": [999]}, "999"),
        ({"prompt_token_ids": "ab"}, "prompt_token_ids"),
    ]
    ran = forerun("generate", model, "--input", jsonl("a", *(row for row, _ in bad), "z"), *SHORT)
    first, *failed, last = ran.rows
    assert ran.status == 1
    assert len(first["outputs"]) == len(last["outputs"]) == 1
    assert failed[6]["id"] == "kept"
    for number, (row, line, (_, words)) in enumerate(
        zip(failed, ran.err[:-1], bad, strict=True), 2
    ):
        assert row["line"] == number
        assert words in row["error"]
        assert line == f"error: line {number}: {row['error']}"


def test_reading_pauses_behind_a_slow_row(forerun, monkeypatch, model, jsonl, tmp_path):
    target, written = tmp_path / "out.jsonl", []
    parse = batch.rows.parse
    monkeypatch.setattr(batch, "MAX_UNWRITTEN", 4)
    monkeypatch.setattr(
        batch.rows,
        "parse",
        lambda line: written.append(target.read_text().count("\n")) or parse(line),
    )
    source = jsonl({"prompt": "slow", "max_tokens": 100}, *["a", b"bad"] * 8)
    forerun("generate", model, "--input", source, "--output", target, *SHORT)
    assert max(read - done for read, done in enumerate(written, 1)) == 4
    rows = [json.loads(line) for line in target.read_text().splitlines()]
    assert [(row["line"], "error" in row) for row in rows] == [
        (line, line > 1 and line % 2 == 1) for line in range(1, 18)
    ]


def test_files_survive_a_run_that_cannot_start(forerun, model, jsonl, tmp_path):
    source, target, link = jsonl("a"), tmp_path / "out.jsonl", tmp_path / "link"
    target.write_text("earlier\n")
    link.hardlink_to(source)
    for arguments in [
        [model, "--input", source, "--output", link],
        [model, "--input", tmp_path / "absent", "--output", target],
        [tmp_path / "absent", "--input", source, "--output", target],
        [model, "--input", source, "--output", target, "--stop-token-ids", "999"],
    ]:
        assert forerun("generate", *arguments, *SHORT).status != 0
        assert (source.read_text(), target.read_text()) == ('"a"', "earlier\n")
    assert forerun("generate", model, "--input", source, "--output", target, *SHORT)[:2] == (0, "")
    assert json.loads(target.read_text())["line"] == 1


def test_an_interrupt_keeps_rows_that_finished_early(forerun, model, jsonl, interrupt_after):
    source = jsonl("a", {"prompt": "slow", "max_tokens": 400}, {"prompt": "b", "max_tokens": 30})
    target = source.with_name("out.jsonl")
    interrupt_after(lambda delta: delta.result and delta.prompt_index == 2)
    with pytest.raises(KeyboardInterrupt):
        forerun("generate", model, "--input", source, "--output", target, *SHORT)
    assert [
        row["line"] for row in [json.loads(line) for line in target.read_text().splitlines()]
    ] == [1, 3]


def test_chat_keeps_and_clears_the_conversation(forerun, model, prompt_of):
    question = "x" * 150
    stdin = f"{question}\r\n\nb\n/clear\nc\n/exit\nunread\n".encode()
    ran = forerun("chat", model, "--system", "s", "--json", *SHORT, stdin=stdin)
    first, second, third = ran.rows
    said = ("assistant", first["outputs"][0]["text"])
    assert prompt_of(second) == chatml(("system", "s"), ("user", question), said, ("user", "b"))
    assert prompt_of(third) == chatml(("system", "s"), ("user", "c"))
    assert second["metrics"]["cached_tokens"] > 100
    assert f"({second['metrics']['cached_tokens']} cached)" in ran.err[1]
    assert (ran.status, len(ran.err)) == (0, 3)


def test_chat_goes_on_without_a_refused_turn(forerun, model, prompt_of):
    stdin = b"a\n" + b"x" * 600 + b"\n\xff\n/context\nb\n"
    ran = forerun("chat", model, "--json", *SHORT, stdin=stdin)
    first, second = ran.rows
    said = ("assistant", first["outputs"][0]["text"])
    assert prompt_of(second) == chatml(("user", "a"), said, ("user", "b"))
    for line, words in zip(ran.err[1:-1], ["/clear forgets", "UTF-8", "no command"], strict=True):
        assert line.startswith("error: ")
        assert words in line
    assert "/clear forgets" not in ran.err[-2]
    assert ran.status == 1


def test_an_interrupt_stops_one_reply(forerun, model, tokenizer, prompt_of, interrupt_after):
    [letter] = tokenizer.encode("z").ids
    options = ["--logit-bias", f'{{"{letter}": 100}}', "--json", *SHORT]
    interrupt_after(lambda delta: delta.text)
    ran = forerun("chat", model, *options, stdin=b"a\nb\n", keyboard=True)
    expected = chatml(("user", "a"), ("assistant", "z"), ("user", "b"))
    assert (ran.status, prompt_of(json.loads(ran.out))) == (0, expected)
