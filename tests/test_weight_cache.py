"""The cache of packed weights: a hit changes no bit, and a fault costs only time."""

import errno
import fcntl
import gc
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from forerun import LLM, OptionError, SamplingParams
from forerun.cli import advice
from forerun.config.weight_cache import WeightCache
from forerun.models import loader
from forerun.models.cache_layout import CacheLayout
from forerun.models.packed import entry, loading, store
from forerun.models.weights import Weights
from harness import engine_of, essence, plain_llm, prompt
from tiny_adapters import edit_adapter, write_adapter
from tiny_gguf import convert
from tiny_heads import write_with_mtp
from tiny_models import write_tiny, write_tiny_llama
from tiny_quantized import write_quantized

PLAIN = {"threads": 1, "speculative_config": {"method": "naive"}}
PARAMS = SamplingParams(seed=1, max_tokens=6, logprobs=3, ignore_eos=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("FORERUN_WEIGHT_CACHE")
    monkeypatch.setenv("FORERUN_WEIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "_MIN_BYTES", 0)
    monkeypatch.setattr(entry, "_CHUNK_BYTES", 3 * os.sysconf("SC_PAGE_SIZE"))
    return tmp_path / "cache"


@pytest.fixture
def packs(monkeypatch):
    return calls_to(Weights, "load", monkeypatch)


@pytest.fixture
def expected(tiny):
    return run(tiny, weight_cache=False)


def calls_to(owner, name, monkeypatch):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or real(*given))
    return calls


def reply(llm):
    return essence(llm.generate(prompt(20), PARAMS))


def run(model, **options):
    return reply(LLM(model, **PLAIN | options))


def entries(folder):
    return sorted(folder.glob("*.weights"))


def overwrite(path, at, data):
    """As a program would that hides its tracks."""
    before = path.stat()
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_second_start_packs_nothing(model, packs, **options):
    expected = run(model, weight_cache=False, **options)
    assert run(model, **options) == expected
    packs.clear()
    assert run(model, **options) == expected and not packs


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "deepseek_v3"])
def test_a_second_start_packs_nothing(tmp_path, packs, family, quantization):
    model = write_tiny(family, tmp_path / "model")
    assert_second_start_packs_nothing(model, packs, quantization=quantization)


def test_a_gguf(tiny, tmp_path, packs):
    assert_second_start_packs_nothing(convert(tiny).write(tmp_path / "m.gguf"), packs)


@pytest.mark.parametrize("format", ["gptq desc_act", "fp8 by block"])
def test_a_quantized_checkpoint(tiny, tmp_path, packs, format):
    stored, _ = write_quantized(tiny, tmp_path / "model", format)
    assert_second_start_packs_nothing(stored, packs)


def test_an_adapter_is_part_of_the_key(tiny, tmp_path, packs):
    run(tiny)
    lora, other = (write_adapter(tiny, tmp_path / f"{seed}", seed=seed) for seed in (0, 1))
    assert_second_start_packs_nothing(tiny, packs, lora=lora)
    edit_adapter(lora, lora_alpha=3)
    assert_second_start_packs_nothing(tiny, packs, lora=lora)
    (other / "adapter_model.safetensors").replace(lora / "adapter_model.safetensors")
    assert_second_start_packs_nothing(tiny, packs, lora=lora)


def test_heads_and_draft_models_are_kept_too(tiny, tmp_path, folder, packs):
    with_head = write_with_mtp("glm4_moe", tmp_path / "head")
    other = write_tiny_llama(tmp_path / "other", seed=1)
    for model, drafts in (with_head, {"method": "mtp"}), (tiny, {"model": other}):
        assert_second_start_packs_nothing(model, packs, speculative_config=drafts)
    assert len(entries(folder)) == 4


def test_each_instruction_set_has_its_own(tiny, folder, monkeypatch):
    best = plain_llm(tiny, quantization="int8").isa
    monkeypatch.setenv("FORERUN_ISA", "portable")
    assert run(tiny, quantization="int8") == run(tiny, quantization="int8", weight_cache=False)
    assert len(entries(folder)) == len({best, "portable"})


def test_what_is_a_miss(tmp_path, packs, monkeypatch):
    run(model := write_tiny_llama(tmp_path / "model"))
    (tmp_path / "link").symlink_to(model)
    run(tmp_path / "link", threads=2, max_model_len=100)
    assert len(packs) == 1
    run(model, quantization="int8")
    run(model, hf_overrides={"rms_norm_eps": 0.1})
    monkeypatch.setattr(loading, "digest_of_code", lambda *_: "another release")
    before = run(model)
    assert len(packs) == 4
    other = write_tiny_llama(tmp_path / "other", seed=1)
    overwrite(model / "model.safetensors", 0, (other / "model.safetensors").read_bytes())
    assert run(model) == run(other, weight_cache=False) != before


FAMILY = """
from forerun.models import Attention, Decoder, Mlp

def family(settings):
    return Decoder(settings, Attention(interleaved_rope={}), lambda _: Mlp(160))
"""


def test_an_edited_family_from_outside_is_fitted_again(tiny, tmp_path, packs, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for is_interleaved in False, True:
        (tmp_path / "edited_family.py").write_text(FAMILY.format(is_interleaved))
        family = importlib.import_module("edited_family").family
        monkeypatch.setitem(loader._families, "LlamaForCausalLM", family)
        assert_second_start_packs_nothing(tiny, packs, quantization="int4")
        del sys.modules["edited_family"]


def test_another_split_of_a_fused_tensor_is_a_miss(tmp_path, packs, monkeypatch):
    before, split = run(model := write_tiny("phi3", tmp_path / "model")), Weights.split

    def backwards(self, layer, parts, inputs):
        split(self, layer, dict(reversed(parts.items())), inputs)

    monkeypatch.setattr(Weights, "split", backwards)
    assert run(model) == run(model, weight_cache=False) != before


def test_ctrl_c_while_a_server_saves_leaves_no_file(tiny, folder):
    program = (
        "import signal; from forerun import cli; from forerun.models.packed import entry, loading\n"
        "loading._MIN_BYTES = 0\n"
        "entry._write_all = lambda *_: signal.raise_signal(signal.SIGINT)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); cli.main()"
    )
    command = [sys.executable, "-c", program, "serve", str(tiny), "--port", "0"]
    assert subprocess.run(command, timeout=100).returncode == 130
    assert os.listdir(folder) == ["forerun.lock"]


def test_a_model_that_changes_as_it_loads_is_not_kept(tmp_path, folder, monkeypatch, caplog):
    model, load = write_tiny_llama(tmp_path / "model"), Weights.load
    monkeypatch.setattr(
        Weights, "load", lambda *given: load(*given) or os.utime(model / "model.safetensors")
    )
    run(model)
    assert not entries(folder) and "changed while it loaded" in caplog.text


@pytest.mark.parametrize(
    "harm", ["first", "middle", "last", "cut", "empty", "swap", "link", "fifo"]
)
def test_a_damaged_entry_is_made_again(tiny, folder, expected, packs, harm):
    run(tiny)
    [path] = entries(folder)
    sound = path.read_bytes()
    if harm in (places := {"first": 0, "middle": len(sound) // 2, "last": len(sound) - 1}):
        overwrite(path, places[harm], bytes([sound[places[harm]] ^ 1]))
    elif harm == "swap":  # for a sound entry of the same size
        run(tiny, hf_overrides={"rms_norm_eps": 0.1})
        [other] = {*entries(folder)} - {path}
        other.replace(path)
    else:
        path.unlink()
        {
            "cut": lambda: path.write_bytes(sound[:-4096]),
            "empty": path.touch,
            "link": lambda: path.symlink_to(tiny / "model.safetensors"),
            "fifo": lambda: os.mkfifo(path),
        }[harm]()
    packs.clear()
    assert run(tiny) == run(tiny) == expected
    assert len(packs) == 1 and path.read_bytes() == sound


def test_contents_are_checked_only_when_they_may_have_changed(tiny, folder, packs, monkeypatch):
    checks = calls_to(entry.Entry, "_is_sound", monkeypatch)
    monkeypatch.setattr(store.psutil, "boot_time", lambda: 1)
    run(tiny), run(tiny)
    assert not checks
    [path] = entries(folder)
    record = path.with_suffix(".json")
    changes = [
        lambda: monkeypatch.setattr(store.psutil, "boot_time", lambda: 2),
        lambda: path.chmod(0o600),
        record.unlink,
        lambda: record.write_bytes(b"\xff["),
        lambda: record.write_text("[]"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        run(tiny), run(tiny)
        assert (len(checks), len(packs)) == (count, 1)


@pytest.mark.parametrize("successes", [0, 1, 9])
def test_a_disk_that_fills(tiny, folder, expected, monkeypatch, caplog, successes):
    real, writes = entry._write_all, iter(range(successes))

    def write(file, data):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(file, data)

    monkeypatch.setattr(entry, "_write_all", write)
    assert run(tiny) == expected
    assert [it.name for it in folder.iterdir()] == ["forerun.lock"]
    assert caplog.text.count("no space left") == 1


def test_a_folder_that_cannot_be_made(tiny, tmp_path, expected, caplog):
    (tmp_path / "file").touch()
    assert run(tiny, weight_cache_dir=tmp_path / "file/cache") == expected
    assert "is not used" in caplog.text


def test_a_read_only_folder_still_gives_hits(tiny, folder, expected, packs, monkeypatch, caplog):
    run(tiny)
    real = store.open_private

    def read_only(path, flags, *mode):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, flags, *mode)

    monkeypatch.setattr(store, "open_private", read_only)
    entries(folder)[0].with_suffix(".json").unlink()
    assert run(tiny) == expected and len(packs) == 1 and not caplog.text
    run(tiny, quantization="int8")
    assert "read-only" in caplog.text


def test_it_is_private(tiny, folder, packs, caplog):
    run(tiny)
    assert not any(it.stat().st_mode & 0o077 for it in [folder, *folder.iterdir()])
    folder.chmod(0o777)
    run(tiny)
    assert len(packs) == 2 and "can be written by others" in caplog.text


@pytest.mark.parametrize("is_hit", [False, True])
def test_deleting_it_leaves_a_running_model_alone(tiny, folder, expected, is_hit):
    if is_hit:
        run(tiny)
    llm = plain_llm(tiny)
    output = engine_of(llm).runner.model.output.packed
    assert any(np.shares_memory(output, np.frombuffer(it, np.uint8)) for it in entry._mappings)
    shutil.rmtree(folder)
    assert reply(llm) == run(tiny) == expected and entries(folder)


def test_the_oldest_entry_that_is_not_in_use_gives_way(tiny, folder, caplog):
    def start(number):
        before = {*entries(folder)}
        llm = plain_llm(tiny, hf_overrides={"rms_norm_eps": number / 10}, weight_cache_gb=bound)
        return llm, next(iter({*entries(folder)} - before), None)

    bound = None
    running, first = start(1)
    bound = 3.5 * first.stat().st_size / 1e9
    second, third = start(2)[1], start(3)[1]
    for age, path in enumerate([first, second, third]):
        os.utime(path.with_suffix(".json"), (age, age))
    start(2)
    gc.collect()
    fourth = start(4)[1]
    assert {*entries(folder)} == {first, second, fourth}
    bound /= 2
    gc.collect()
    assert start(5)[1] is None and len(entries(folder)) == 3 and running
    assert "would pass weight_cache_gb" in caplog.text


def test_it_leaves_half_of_the_disk(tiny, folder, monkeypatch, caplog):
    size = engine_of(plain_llm(tiny, weight_cache=False)).runner.weight_bytes
    usage = shutil.disk_usage(tiny)._replace(free=2 * size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    run(tiny)
    assert not entries(folder) and "half of the free disk" in caplog.text


def test_writers_that_are_stopped_or_killed(tiny, folder, expected, monkeypatch, caplog):
    monkeypatch.setattr(store, "_STALLED_SECONDS", 0)
    folder.mkdir(0o700)
    (folder / "forerun.partial").write_text("half")
    with (folder / "forerun.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert run(tiny) == expected and "keeps it locked" in caplog.text
    assert run(tiny) == expected and not (folder / "forerun.partial").exists()


def test_processes_that_start_at_once_share_one_file(tiny, folder, expected):
    program = """
import sys
from forerun import LLM
from forerun.models.packed import loading, store
loading._MIN_BYTES, save = 0, store.Store.save
store.Store.save = lambda *given: (print(flush=True), input(), save(*given))
llm = LLM(sys.argv[1], threads=1)
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        subprocess.Popen([sys.executable, "-c", program, tiny], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", program, tiny], **pipes) as other,
    ):
        assert one.stdout.readline() and other.stdout.readline()  # both have missed, and packed
        one.stdin.write(b"\n"), other.stdin.write(b"\n")
        assert one.stdout.readline() and other.stdout.readline()
        [path] = entries(folder)
        for process in one, other:
            if (maps := Path(f"/proc/{process.pid}/maps")).exists():
                assert f"{path}\n" in maps.read_text()
            process.stdin.write(b"\n")
    assert one.returncode == other.returncode == 0 and run(tiny) == expected


def test_mapped_weights_are_not_free_memory(tiny, monkeypatch):
    running, needs, real = plain_llm(tiny), [], CacheLayout.fit_pools
    monkeypatch.setattr(CacheLayout, "fit_pools", lambda *it: needs.append(it[2]) or real(*it))
    plain_llm(tiny)
    assert needs[-1] >= 2 * engine_of(running).runner.weight_bytes


def test_turning_it_off(tiny, folder, forerun, monkeypatch):
    assert forerun("generate", tiny, "hi", "--max-tokens", 1, "--no-weight-cache").status == 0
    monkeypatch.setenv("FORERUN_WEIGHT_CACHE", "0")
    run(tiny)
    monkeypatch.setattr(loading, "_MIN_BYTES", 16 << 20)
    run(tiny, weight_cache=True)
    assert not folder.exists()
    monkeypatch.setattr(loading, "_MIN_BYTES", 0)
    run(tiny, weight_cache=True)
    assert entries(folder)


@pytest.mark.parametrize(("ending", "value"), [("", "maybe"), ("_GB", "lots"), ("_GB", "nan")])
def test_a_bad_variable_is_refused_by_name(tiny, monkeypatch, ending, value):
    monkeypatch.setenv(name := f"FORERUN_WEIGHT_CACHE{ending}", value)
    with pytest.raises(OptionError, match=f"^{name} must be"):
        plain_llm(tiny)


def test_its_usual_place(monkeypatch):
    monkeypatch.delenv("FORERUN_WEIGHT_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/me")
    for variable, parent in ("", "/home/me/.cache"), ("here", "/home/me/.cache"), ("/var", "/var"):
        monkeypatch.setenv("XDG_CACHE_HOME", variable)
        assert WeightCache.of(None, None, None) == (True, Path(parent, "forerun/weights"), 64e9)


def test_listing_and_clearing(tiny, folder, forerun):
    assert forerun("cache") == (0, "", [f"0 models, 0.00 GB, in {folder}"])
    assert forerun("cache", "--clear").status == 0 and not folder.exists()
    llm = plain_llm(tiny, quantization="int8")
    (folder / "notes.json").touch()
    assert forerun("cache").out.split()[2:] == ["in", "use", "int8", llm.isa, str(tiny)]
    assert forerun("cache", "--clear").err == [f"deleted 1 model, 0.00 GB, from {folder}"]
    assert {it.name for it in folder.iterdir()} == {"forerun.lock", "notes.json"}


def test_a_model_in_floats_is_told_what_quantizing_gains(tmp_path, forerun, monkeypatch):
    model = write_tiny_llama(tmp_path / "model", hidden_size=256, intermediate_size=512)
    monkeypatch.setattr(advice, "_WORTHWHILE_BYTES", 0)
    monkeypatch.setattr(advice, "_size", lambda count: f"<{count:.0f}>")
    line, _ = forerun("generate", model, "hi", "--max-tokens", 1).err
    said = [int(it.partition(">")[0]) for it in line.split("<")[1:]]
    runners = [engine_of(plain_llm(model, quantization=it)).runner for it in (None, "int8", "int4")]
    assert said == pytest.approx([it.weight_bytes for it in runners], rel=0.06)
    assert len(forerun("generate", model, "hi", "--max-tokens", 1, "--quantization=int8").err) == 1
