"""What only a real process shows: signals, pipes, terminals and imports."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from subprocess import PIPE

import pytest

from tiny_models import write_tiny, write_tiny_llama

ENDLESS = ["--ignore-eos", "--threads", "1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("cli"), max_position_embeddings=32768)


@contextmanager
def start(*arguments, python=("-m", "forerun"), env=os.environ, **streams):
    # A test run in the background ignores SIGINT, and its children would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        [sys.executable, *python, *map(str, arguments)],
        env=env | {"PYTHONUNBUFFERED": "", "TERM": "xterm"},
        **{"stdin": subprocess.DEVNULL, "stdout": PIPE, "stderr": PIPE} | streams,
    )
    signal.signal(signal.SIGINT, inherited)
    with process:
        try:
            yield process
        finally:
            process.kill()


def imports(*arguments) -> set[str]:
    with start(*arguments, python=["-X", "importtime", "-m", "forerun"]) as process:
        _, log = process.communicate()
    assert process.returncode == 0
    return {line.rpartition("|")[2].strip().split(".")[0] for line in log.decode().splitlines()}


@pytest.mark.parametrize("command", [[], ["generate"]])
def test_help_imports_nothing_slow(command):
    loaded = imports(*command, "--help")
    assert "typer" in loaded
    assert not loaded & {"numpy", "rich", "pydantic", "tokenizers", "huggingface_hub"}


def test_generating_never_imports_torch(model):
    loaded = imports("generate", model, "hi", "--max-tokens", "2")
    assert "tokenizers" in loaded
    assert not loaded & {"torch", "transformers"}


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_during_an_import_that_would_swallow_it(model, module):
    script = f"""
import contextlib, signal, sys
class Finder:
    def find_spec(name, *_):
        if name == {module!r}:
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Finder)
from forerun.cli import main
main()
"""
    with start("generate", model, "hi", "--max-tokens", "1", python=["-c", script]) as process:
        assert (*process.communicate(), process.returncode) == (b"", b"", 130)


def test_ctrl_c_while_text_streams(model):
    with start("generate", model, "hi", *ENDLESS) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)


def test_rows_from_stdin_are_flushed_as_they_finish(model, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "a", "max_tokens": 1}\n"endless"\n')
    with (
        source.open() as stdin,
        start("generate", model, "--input", "-", *ENDLESS, stdin=stdin) as process,
    ):
        assert json.loads(process.stdout.readline())["line"] == 1
        process.send_signal(signal.SIGINT)
        assert (*process.communicate(), process.returncode) == (b"", b"", 130)


def test_a_notice_cannot_drive_the_terminal(tmp_path):
    headless = write_tiny("glm4_moe", tmp_path / "a\x1b[2Jb", num_nextn_predict_layers=1)
    with start("generate", headless, "hi", "--max-tokens", "1") as process:
        _, log = process.communicate()
    assert b"a\\x1b[2Jb: the config declares an MTP head" in log and b"\x1b" not in log


def test_a_closed_pipe_ends_quietly(model):
    with start("generate", model, "hi", *ENDLESS) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line(model):
    with open("/dev/full", "w") as full, start("generate", model, "hi", stdout=full) as process:
        assert (process.stderr.read(), process.wait()) == (b"error: No space left on device\n", 1)


def test_a_chat_on_a_terminal(model):
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with start("chat", model, "--max-tokens", "2", **streams) as process:
        os.close(terminal)
        os.write(screen, b"hi\n/exit\n")
        shown = b""
        with suppress(OSError):  # how Linux reports that the other end has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert process.wait() == 0
    assert all(part in shown for part in [b"Loading", b"> ", b"tokens/step"])
