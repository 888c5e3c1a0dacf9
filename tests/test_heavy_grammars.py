"""Grammars that would crash the engine, exhaust it, or hold up a step."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading

import pytest

from forerun import LLM, ForerunError, OptionError, SamplingParams, StructuredOutputsParams, sandbox
from forerun.sampling import grammar as grammar_module
from forerun.sampling import workers
from forerun.sampling.constraint import Budget, Constraint
from forerun.sampling.matchers import Heavy, Vocabulary
from forerun.text.lark import grammar_of, longest_lexeme
from harness import FAILS_MIDWAY, assert_idle, engine_of, essence, plain_llm, prompt
from live_server import CHAT, HERMES, PATIENCE, SHORT, serve
from test_structured import PERSON, shaped

FREE = SamplingParams(seed=2, max_tokens=300, ignore_eos=True)


def chained(length):
    links = {
        f"d{at}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{at + 1}"}}}
        for at in range(length)
    }
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


LARK_CHAIN = "start: r0\n" + "".join(f'r{at}: "a" r{at + 1}\n' for at in range(20_000))
UNCOMPILABLE = {
    "definitions": {"json": chained(5000)},
    "rules": {"grammar": LARK_CHAIN + 'r20000: "b"'},
    "optionals": {"regex": "a?" * 50_000},
}


@pytest.fixture(scope="module")
def plain(tiny):
    return plain_llm(tiny)


@pytest.mark.parametrize(
    ("function", "arguments", "kind", "cause"),
    [
        (signal.raise_signal, [signal.SIGSEGV], sandbox.Exceeded, "nested too deeply"),
        (sum, [range(10**12)], sandbox.Exceeded, "takes too long"),
        (bytearray, [10**9], sandbox.Exceeded, "more than 300 MB"),
        (os.abort, [], sandbox.Exceeded, "more than 300 MB"),
        (os._exit, [3], ForerunError, "ended with status 3"),
        (int, ["x"], ForerunError, "ValueError"),
    ],
    ids=["crash", "runaway", "python's memory", "rust's memory", "exit", "exception"],
)
def test_a_sandbox_contains(function, arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        sandbox.run(function, *arguments, seconds=0.2)
    assert sandbox.run(os.getpid) == sandbox.run(os.getpid) != os.getpid()


def test_a_sandbox_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(ForerunError, match="cannot start a process"):
        sandbox.Sandbox()


@pytest.mark.parametrize("name", UNCOMPILABLE)
def test_what_cannot_be_compiled_is_refused(plain, name):
    with pytest.raises(OptionError, match=r"cannot be compiled: it (is nested|takes|needs)"):
        plain.generate(prompt(5), shaped(UNCOMPILABLE[name]))
    assert plain.generate(prompt(5), shaped({"choice": ["yes"]}))[0].outputs[0].text == "yes"


def test_a_tools_schema_is_contained_too(tiny):
    tool = {"type": "function", "function": {"name": "f", "parameters": chained(5000)}}
    with serve(tiny, chat_template=HERMES) as served:
        answer = served.send(CHAT, SHORT[CHAT] | {"tools": [tool], "tool_choice": "required"})
        assert (answer.status, answer.json["error"]["param"]) == (400, "tools")
        assert served.send(CHAT, SHORT[CHAT]).status == 200


def test_in_a_job_it_is_an_error_row(forerun, tiny, jsonl):
    source = jsonl(
        {"prompt": "a", "structured_outputs": UNCOMPILABLE["definitions"]},
        {"prompt": "a", "max_tokens": 5},
    )
    bad, good = forerun("generate", tiny, "--input", source).rows
    assert "nested too deeply" in bad["error"] and good["outputs"]


def test_a_grammar_that_fails_alone_in_the_batch_leaves_the_engine_sound(tiny, plain):
    llm = LLM(tiny)
    with pytest.raises(OptionError, match="cannot be enforced"):
        llm.generate(prompt(6), shaped({"grammar": FAILS_MIDWAY}))
    assert essence(llm.generate(prompt(5), FREE)) == essence(plain.generate(prompt(5), FREE))
    assert len(engine_of(llm).speculator.drafters) == len(engine_of(LLM(tiny)).speculator.drafters)


def test_a_grammar_that_fails_midway_ends_only_its_own_request(tiny, plain):
    llm = LLM(tiny)
    other = llm.stream(prompt(5), FREE)
    first = next(other)
    stream = llm.stream(prompt(6), shaped({"grammar": FAILS_MIDWAY}))
    assert next(stream).text.isdigit()
    with pytest.raises(OptionError, match="cannot be enforced"):
        list(stream)
    *_, last = first, *other
    assert essence([last.result]) == essence(plain.generate(prompt(5), FREE))
    assert_idle(llm)


def stall(key, reply, ended):
    sandbox.allow_seconds(0.01)
    return sum(range(10**12))


def test_a_mask_that_takes_too_long_ends_its_request(tiny, monkeypatch):
    llm = plain_llm(tiny)
    monkeypatch.setattr(Budget, "is_spent", True)
    monkeypatch.setattr(Heavy, "mask", stall)
    with pytest.raises(OptionError, match=r"too ambiguous .* takes too long"):
        llm.generate(prompt(5), shaped({"regex": "a{9}b+"}))
    assert_idle(llm)


@pytest.mark.parametrize("light_calls", [None, 0, 7], ids=["heavy", "at once", "midway"])
def test_a_process_of_its_own_gives_the_same_reply(tiny, plain, monkeypatch, light_calls):
    params = shaped({"json": PERSON}, n=3, logprobs=1, temperature=3)
    expected = plain.generate(prompt(5), params)
    if light_calls is None:
        monkeypatch.setattr(grammar_module.Grammar, "_compile_light", lambda _: None)
    else:
        verdicts = iter([False] * light_calls)
        monkeypatch.setattr(Budget, "is_spent", property(lambda _: next(verdicts, True)))
    asked, mask = [], workers.Worker.mask
    monkeypatch.setattr(workers.Worker, "mask", lambda *it: asked.append(it) or mask(*it))
    assert essence(LLM(tiny).generate(prompt(5), params)) == essence(expected)
    assert asked


@pytest.mark.parametrize(
    ("grammar", "least"),
    [
        ('start: x{2000}\nx: "' + "é" * 1000 + '"', 2000),
        ('start: X\nX: Y Y\nY: Z Z\n  Z: "abcdefghij"{100}', 4000),
        ("start: /((ab){30}){50}/ | /a|bc/", 3000),
        ('start: %json {"const": {"title": "' + "a" * 3000 + '"}}', 3000),
        ('start: %json {"type": "string", "pattern": "^a{5000}$"}', 5000),
    ],
    ids=["literal", "terminals", "repeats", "constant", "pattern"],
)
def test_a_lexemes_length_is_not_underrated(grammar, least):
    assert least <= longest_lexeme(grammar) < 50_000


@pytest.mark.parametrize(
    "shape",
    [
        {"json": PERSON | {"description": "word " * 9999}},
        {"json": {"type": "string", "pattern": "^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{12}$"}},
        {"choice": [f"item {number}" for number in range(3000)]},
    ],
    ids=["notes", "pattern", "choices"],
)
def test_ordinary_grammars_have_short_lexemes(shape):
    assert longest_lexeme(grammar_of(StructuredOutputsParams(**shape))) < 100


def test_megabytes_of_forced_text_are_never_worked_out_in_a_step(tiny, monkeypatch):
    lengths, tokenize = [0], Vocabulary.__call__
    monkeypatch.setattr(
        Vocabulary, "__call__", lambda *it: lengths.append(len(it[1])) or tokenize(*it)
    )
    shape = {"grammar": 'start: /[0-9]/ x{4000}\nx: "' + "abcdefghij" * 2000 + '"'}
    with pytest.raises(OptionError, match="too large to follow"):
        LLM(tiny).generate(prompt(5), shaped(shape))
    assert max(lengths) < 500_000


def test_more_heavy_grammars_than_processes_take_turns(tiny, plain, monkeypatch):
    params = [shaped({"regex": f"[a-z]{{{length}}}"}) for length in (9, 10, 11)]
    expected = plain.generate([prompt(5)] * 3, params)
    monkeypatch.setattr(grammar_module.Grammar, "_compile_light", lambda _: None)
    monkeypatch.setattr(workers, "MAX_PROCESSES", 1)
    monkeypatch.setattr(workers, "_TURN_SECONDS", 0)
    assert essence(LLM(tiny).generate([prompt(5)] * 3, params)) == essence(expected)


def test_a_worker_that_cannot_be_asked_ends_only_its_request(tiny, plain, monkeypatch):
    llm = LLM(tiny)
    other = llm.stream(prompt(5), FREE)
    first = next(other)
    monkeypatch.setattr(Budget, "is_spent", True)
    monkeypatch.setattr(workers.Worker, "mask", lambda *_: 1 / 0)
    with pytest.raises(ForerunError, match="ZeroDivisionError"):
        llm.generate(prompt(5), shaped({"regex": "[a-z]{9}"}))
    *_, last = first, *other
    assert essence([last.result]) == essence(plain.generate(prompt(5), FREE))


def test_grammars_that_wait_hold_up_no_plain_request(tiny, monkeypatch):
    may_go, compile = threading.Event(), grammar_module.Grammars.compile
    with serve(tiny) as served, contextlib.ExitStack() as stack:
        monkeypatch.setattr(
            grammar_module.Grammars, "compile", lambda *it: may_go.wait() and compile(*it)
        )
        stack.callback(may_go.set)
        for _ in range(50):
            stack.enter_context(served.start(CHAT, SHORT[CHAT] | {"guided_regex": "a"}))
        assert served.send(CHAT, SHORT[CHAT]).status == 200


USERS_PROGRAM = """
import os, sys
from forerun import LLM, SamplingParams
from forerun.sampling.grammar import Grammar

llm, params = LLM(sys.argv[1], threads=1), SamplingParams(structured_outputs={"choice": ["yes"]})
Grammar._compile_light = lambda _: None
os.chdir(sys.argv[2])
assert llm.generate("a", params)[0].outputs[0].text == "yes"
if not os.fork():
    os._exit(llm.generate("a", params)[0].outputs[0].text != "yes")
sys.exit(os.wait()[1] != 0)
"""


def test_a_program_may_print_at_start_change_its_folder_and_fork(tiny, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("print('a banner', flush=True)")
    (tmp_path / "queue.py").write_text("raise SystemExit")
    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-c", USERS_PROGRAM, tiny, tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=PATIENCE)


def test_others_go_on_while_a_mask_is_awaited(tiny, plain, monkeypatch):
    monkeypatch.setattr(Constraint, "is_ready", lambda self, tokens: len(tokens) == 6)
    llm = LLM(tiny)
    waiting = llm.stream(prompt(6), shaped({"regex": "[0-9]{9}"}))
    text = next(waiting).text
    assert essence(llm.generate(prompt(5), FREE)) == essence(plain.generate(prompt(5), FREE))
    [choice] = engine_of(llm).scheduler.running
    assert choice.generated == 1
    monkeypatch.undo()
    assert re.fullmatch("[0-9]{9}", text + "".join(delta.text for delta in waiting))


def test_a_mask_never_comes_from_the_branch_that_was_left(plain):
    processor = plain._driver.processor
    shape = StructuredOutputsParams(grammar='start: "1" WORD "!" | "2" WORD "?"\nWORD: /[a-c]+/')
    grammar = processor.grammars.compile(shape)
    first, second = (processor.encode(text, False) for text in ("1abc", "2abc"))
    constraint = Constraint(grammar, Budget(), 0)
    masks = [constraint.allowed([], path).tobytes() for path in (first, second)]
    assert masks[0] != masks[1] == Constraint(grammar, Budget(), 0).allowed([], second).tobytes()


def test_forced_text_that_passes_a_limit_gives_no_mask(plain):
    processor = plain._driver.processor
    grammar = processor.grammars.compile(StructuredOutputsParams(grammar=FAILS_MIDWAY))
    reply = processor.encode("12345!", False)
    assert not Constraint(grammar, Budget(), 0).allowed([], reply).any()
    assert not Constraint(grammar, Budget(), 0).allowed(reply, []).any()


def test_a_vocabulary_is_not_held_to_a_grammars_memory():
    with contextlib.closing(sandbox.Sandbox(limits_memory=False)) as process:
        assert process.call(allocate, 400_000_000)
        process.call(sandbox.allow_memory)
        with pytest.raises(sandbox.Exceeded):
            process.call(allocate, 400_000_000)


def allocate(size):
    return len(bytes(size))


def test_a_committed_token_that_the_grammar_rejects_is_an_error(plain):
    processor = plain._driver.processor
    grammar = processor.grammars.compile(StructuredOutputsParams(regex="[0-9]+"))
    constraint = Constraint(grammar, Budget(), 0)
    assert not constraint.allowed(processor.encode("1x", False), []).any()
    with pytest.raises(OptionError, match="cannot be enforced"):
        constraint.check()
