"""`generate --input --output` a second time: with bad rows, another model, or after a crash."""

import itertools
import json
import os
import shutil
import stat
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from forerun import ForerunError, PromptError
from forerun.backends.cpu import _native
from forerun.cli import saving
from forerun.driver import Driver
from forerun.engine.engine import Engine
from forerun.engine.request import InputProcessor
from test_cli_jobs import SHORT, call, essence
from test_source import NAME, hub  # noqa: F401
from tiny_gguf import convert

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = [{"prompt_token_ids": [line], "max_tokens": 3 * line} for line in range(1, 8)]
BAD = (2, 3, 6)


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def target(tmp_path):
    (tmp_path / "results").mkdir()
    return tmp_path / "results" / "out.jsonl"


@pytest.fixture
def job(forerun, jsonl, target):
    """It takes the model."""
    return partial(forerun, "generate", "--input", jsonl(*ROWS), "--output", target, *SHORT)


@pytest.fixture
def expected(job, tiny, tmp_path):
    job(tiny, "--output", tmp_path / "unbroken.jsonl")
    return essence(tmp_path / "unbroken.jsonl")


@pytest.fixture
def stop(job, target, interrupt_after):
    def run(model):
        interrupt_after(lambda delta: delta.result and delta.prompt_index == 1)
        with pytest.raises(KeyboardInterrupt):
            job(model)
        return contents(target.parent)

    return run


@pytest.fixture
def ended(job, model, target, expected, monkeypatch):
    """A job whose BAD rows failed for a passing reason. Gives its good rows as they are written."""
    prepare = InputProcessor.prepare

    def failing(processor, prompt, params):
        if prompt["prompt_token_ids"][0] in BAD:
            raise PromptError("not now")
        return prepare(processor, prompt, params)

    with monkeypatch.context() as patch:
        patch.setattr(InputProcessor, "prepare", failing)
        ran = job(model)
    assert ran.status == 1 and ran.err[-1].endswith("the same command tries the failed rows again")
    return {line for line in target.read_text().splitlines() if "not now" not in line}


@pytest.fixture
def started(monkeypatch):
    """The first prompt token of each request that reaches an engine, which is its line in ROWS."""
    seen, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda *it: seen.append(it[2].prompt_ids[0]) or add(*it))
    return seen


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def retrain(model):
    """One weight changes. The file's size and date do not."""
    before = (path := model / "model.safetensors").stat()
    weights = load_file(path)
    weights["model.layers.1.mlp.up_proj.weight"][5, 5] += 1
    save_file(weights, path, {"format": "pt"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def set_key(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


CHANGES = {
    "model.safetensors": lambda path: retrain(path.parent),
    "config.json": partial(set_key, rms_norm_eps=0.1),
    "tokenizer.json": partial(set_key, normalizer={"type": "Lowercase"}),
    "tokenizer_config.json": partial(set_key, eos_token="<|endoftext|>"),
    "chat_template.jinja": lambda path: path.write_text("{{ messages[0].content }}"),
    "generation_config.json": Path.unlink,
    "special_tokens_map.json": lambda path: path.write_text('{"eos_token": "<|endoftext|>"}'),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_job_does_not_go_on_with_another_model(job, stop, model, tiny, target, expected, name):
    before = stop(model)
    CHANGES[name](model / name)
    status, _, [line] = job(model)
    assert status == 1 and f"holds an unfinished job of another model ({name} differs)" in line
    assert contents(target.parent) == before
    assert job(tiny).err[0] == "resuming with 2 rows done" and essence(target) == expected


def test_copied_and_touched_files_are_the_same_model(job, stop, model, tiny, target, expected):
    stop(model)
    shutil.rmtree(model)
    shutil.copytree(tiny, model, copy_function=shutil.copyfile)
    (model / "README.md").write_text("Notes")
    assert job(model).err[:-1] == ["resuming with 2 rows done"] and essence(target) == expected
    assert list(contents(target.parent)) == ["out.jsonl"]


def test_a_gguf_may_be_renamed_and_not_replaced(job, stop, tiny, tmp_path):
    gguf = convert(tiny)
    stop(path := gguf.write(tmp_path / "m.gguf"))
    copy = shutil.copy(path, tmp_path / "copy.gguf")
    gguf.tensors["blk.1.ffn_up.weight"][5, 5] += 1
    gguf.write(path)
    assert "another model (m.gguf differs)" in job(path).err[0]
    assert job(copy).err[0] == "resuming with 2 rows done"


def test_a_branch_that_moved_is_another_model(job, stop, hub, model, tmp_path):  # noqa: F811
    hub.files = contents(model)
    stop(NAME)
    retrain(model)
    hub.commit, hub.files = "b" * 40, contents(model)
    shutil.rmtree(tmp_path / "cache")
    assert "another model (model.safetensors differs)" in job(NAME).err[-1]


def test_another_instruction_set_gets_a_notice(job, stop, tiny, monkeypatch):
    if len(_native.supported_kernels()) == 1:
        pytest.skip("this processor has one instruction set")
    monkeypatch.setenv("FORERUN_ISA", "portable")
    stop(tiny)
    monkeypatch.delenv("FORERUN_ISA")
    status, _, [notice, resuming, closing] = job(tiny)
    assert (status, resuming) == (0, "resuming with 2 rows done")
    assert "on portable, and" in notice and f"on {closing.rpartition(' ')[2]}, whose" in notice


def test_another_release_gets_a_notice(job, stop, tiny, tmp_path, monkeypatch):
    stop(tiny)
    (info := tmp_path / "forerun-9.8.dist-info").mkdir()
    (info / "METADATA").write_text("Name: forerun\nVersion: 9.8\n")
    monkeypatch.syspath_prepend(tmp_path)
    status, _, [notice, resuming, _] = job(tiny)
    assert (status, resuming) == (0, "resuming with 2 rows done") and "from 9.8 on" in notice


def test_a_job_of_format_1_resumes(forerun, tmp_path, monkeypatch):
    """Release 0.1.0 left these files when Ctrl-C stopped this command."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "job-v1", tmp_path / "job"))
    shutil.copytree(FIXTURES / "head-v1" / "target", "model")
    line = """generate model --input in.jsonl --output out.jsonl --raw --seed 1 --max-tokens 3
        --ignore-eos --top-p 0.9 --stop zzz --logit-bias {"7":-1} --max-model-len 60"""
    job, target = partial(forerun, *line.split()), Path("out.jsonl")
    before = target.read_bytes().splitlines()
    assert "with another input, model or options" in job("--seed", 2).err[0]
    notice, resuming, *_ = job().err
    assert "an earlier release began" in notice and resuming == "resuming with 2 rows done"
    assert [target.read_bytes().splitlines()[at] for at in (0, 1, 3)] == before
    job("--output", "unbroken.jsonl")
    assert essence(target) == essence(Path("unbroken.jsonl")) and len(essence(target)) == 5


def test_a_job_of_format_2_from_before_the_newer_options_resumes(forerun, tmp_path, monkeypatch):
    """The digest is the one that commit b5e5c81 gives this command."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "job-v1", tmp_path / "job"))
    line = """--input in.jsonl --output out.jsonl --raw --seed 1 --max-tokens 3 --ignore-eos
        --top-p 0.9 --stop zzz --presence-penalty 0.5 --frequency-penalty 0 --max-model-len 60"""
    digest = "f5443d0ef6ccd8b6554373c546c6ac5c01692fbee3fdf7ef63663005606b3cb8"
    entry = {"version": 2, "job": digest, "files": {}, "isa": "avx2", "release": "0.0.9"}
    Path("out.jsonl.unfinished").write_text(json.dumps(entry))
    job = partial(forerun, "generate", FIXTURES / "head-v1" / "target", *line.split())
    for newer in [
        "--special-tokens-in-messages",
        "--no-skip-special-tokens",
        "--thinking-token-budget=5",
        "--rope-theta=99",
        "--generation-config=vllm",
    ]:
        assert "with another input, model or options" in job(newer).err[0], newer
    assert "resuming with 2 rows done" in job("--skip-special-tokens", "--dtype", "auto").err


def test_the_switch_for_thinking_is_a_part_of_the_job(job, stop, tiny):
    stop(tiny)
    assert "with another input, model or options" in job(tiny, "--no-thinking").err[0]


@pytest.mark.parametrize("journal", [b"", b"\xff", b"[]", b'{"version": 3, "job": "a"}'])
def test_a_journal_that_cannot_be_read_protects_its_rows(job, stop, tiny, target, journal):
    before = stop(tiny)["out.jsonl"]
    target.with_name("out.jsonl.unfinished").write_bytes(journal)
    status, _, [line] = job(tiny)
    assert status == 1 and "this release cannot read" in line and target.read_bytes() == before


def test_only_the_bad_rows_run_again(job, model, ended, target, expected, started):
    target.chmod(0o600)
    ran = job(model)
    assert started == list(BAD) and essence(target) == expected
    assert ended < set(target.read_text().splitlines())
    assert ran.status == 0 and ran.err[-1].startswith("7 rows (0 failed)")
    assert list(contents(target.parent)) == ["out.jsonl"]
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_rows_that_stay_bad_cost_no_good_one(forerun, tiny, jsonl, target):
    rows = [b"bad", call("/v1/completions", prompt="a", max_tokens=4), call("/v1/embeddings")]
    source = jsonl(*rows, {"prompt": "a", "max_tokens": 4}, {})
    (link := source.with_name("link")).symlink_to(target)
    seen = set()
    for _ in range(3):
        ran = forerun("generate", tiny, "--input", source, "--output", link)
        assert ran.status == 1 and ran.err[-1].startswith("5 rows (3 failed)")
        assert [line for line, *_ in essence(target)] == [1, 2, 3, 4, 5]
        seen.update(target.read_text().splitlines()[1::2])
    assert len(seen) == 2 and link.is_symlink()


@pytest.mark.parametrize("change", ["input", "option", "model", "output"])
def test_a_changed_job_starts_afresh(job, model, ended, target, jsonl, started, change):
    if change == "input":
        jsonl(*ROWS[:-1], ROWS[-1] | {"id": 1})
    elif change == "model":
        retrain(model)
    elif change == "output":
        target.write_text('{"line": 1, "outputs": "of another job"}\n')
    ran = job(model, *(["--top-k", 3] if change == "option" else []))
    assert ran.status == 0 and started == [line for line, *_ in essence(target)] == [*range(1, 8)]
    assert ("starting afresh" in ran.err[0]) == (change in ("model", "output"))
    assert list(contents(target.parent)) == ["out.jsonl"]


def restore(folder, files):
    for path in folder.iterdir():
        path.unlink()
    for name, data in files.items():
        (folder / name).write_bytes(data)


def around_each_change(patch, act):
    """Calls `act` before and after each call that makes a change last."""
    calls = [(os, "fsync"), (os, "replace"), (Path, "unlink"), (saving.ResultFile, "file_for")]
    for owner, name in calls:

        def wrapped(*arguments, real=getattr(owner, name), **options):  # noqa: B008
            act()
            result = real(*arguments, **options)
            act()
            return result

        patch.setattr(owner, name, wrapped)


def test_a_crash_at_any_moment_of_a_retry(job, model, ended, target, expected, monkeypatch):
    states = []
    with monkeypatch.context() as patch:
        around_each_change(patch, lambda: states.append(contents(target.parent)))
        job(model)
    states = [state for state, _ in itertools.groupby(states)][:-1]  # the last is the job's end
    assert len(states) > 8
    inserts = "out.jsonl.forerun-inserts"
    states += [it | {inserts: it[inserts][:-9]} for it in states if it.get(inserts)][:2]
    for state in states:
        restore(target.parent, state)
        assert [line for line, *_ in essence(target)] == [*range(1, 8)]
        saved = (state["out.jsonl"] + state.get(inserts, b"")).decode().splitlines()
        good = {line for line in saved if "not now" not in line and line.endswith("}}")}
        assert job(model).status == 0 and essence(target) == expected
        assert ended <= good <= set(target.read_text().splitlines())
        assert list(contents(target.parent)) == ["out.jsonl"]


def test_ctrl_c_at_any_moment_of_a_retry(job, model, ended, target, expected, monkeypatch):
    before = contents(target.parent)
    for moment in itertools.count():
        restore(target.parent, before)

        def act(calls=itertools.count(), moment=moment):  # noqa: B008
            if next(calls) == moment:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            around_each_change(patch, act)
            job(model)
        assert ended < set(target.read_text().splitlines())
        if list(contents(target.parent)) == ["out.jsonl"]:
            break
        assert job(model).status == 0 and essence(target) == expected
        assert ended < set(target.read_text().splitlines())
    assert moment > 16 and essence(target) == expected


def test_a_torn_row_costs_no_other(job, stop, tiny, target, expected, started):
    first, second = stop(tiny)["out.jsonl"].splitlines(keepends=True)
    target.write_bytes(first[:20] + b"\0\xff\n" + second)
    started.clear()
    job(tiny)
    assert essence(target) == expected and started == [1, *range(3, 8)]


def test_a_merged_output_is_still_locked(job, model, ended, target, monkeypatch):
    merge, errors = saving.ResultFile._merge, []

    def merge_and_intrude(self):
        merge(self)
        errors.extend(job(model).err)

    monkeypatch.setattr(saving.ResultFile, "_merge", merge_and_intrude)
    assert job(model).status == 0 and errors == [f"error: another run is writing {target}"]


def test_ctrl_c_says_what_was_saved(stop, tiny, target, capfd):
    assert stop(tiny)["out.jsonl"].count(b"\n") == 2
    said = capfd.readouterr().err
    assert said == f"stopped with 2 rows saved in {target}; the same command resumes\n"


def test_an_engine_that_gives_up_leaves_a_job_to_resume(job, tiny, target, expected, monkeypatch):
    real = Driver.run

    def run(*arguments):
        for delta in real(*arguments):
            yield delta
            if delta.result:
                raise ForerunError("the device is lost")

    with monkeypatch.context() as patch:
        patch.setattr(Driver, "run", run)
        status, _, [saved, error] = job(tiny)
    assert (status, error) == (1, "error: the device is lost") and "1 row saved" in saved
    assert job(tiny).err[0] == "resuming with 1 row done" and essence(target) == expected
