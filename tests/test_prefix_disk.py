"""The prefix cache on disk: a hit has the same bits, and anything doubtful is a miss."""

import errno
import gc
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from forerun import LLM, DeviceError, OptionError, SamplingParams
from forerun.backends.cpu import _native, backend
from forerun.config import EngineConfig
from forerun.engine.loading import load_engine
from forerun.models.disk import folder as folders
from forerun.models.disk import key, saving
from forerun.models.disk.folder import Folder
from forerun.models.weights import Weights
from forerun.training.replies import RecordingRunner
from harness import assert_idle, engine_of, essence, plain_llm, prompt
from head_harness import HEADS, chains, params, record_logits
from tiny_gguf import convert
from tiny_heads import write_every_head
from tiny_models import write_tiny

SEEDED = SamplingParams(seed=1, max_tokens=6, logprobs=3, ignore_eos=True)
LONG = prompt(200)
KINDS = {
    "plain": "llama",
    "sliding": "mistral",
    "sliding and full": "gemma3_text",
    "shared layers": "gemma4_text",
    "latent": "deepseek_v3",
    "delta rule": "qwen3_5_text",
    "convolution": "lfm2",
}


def parting(after, seed=1):
    """A prompt that begins as `LONG` does."""
    ids = LONG["prompt_token_ids"][:after] + prompt(40, seed)["prompt_token_ids"]
    return {"prompt_token_ids": ids}


class Cache:
    def __init__(self, model, path):
        self.model, self.path = model, path

    def start(self, **options):
        options = {"threads": 1, "speculative_config": {"method": "naive"}} | options
        return LLM(options.pop("model", self.model), prefix_cache_dir=self.path, **options)

    def hits(self, *prompts, params=SEEDED, **options):
        """Of each prompt in turn, in a new engine. Replies must equal those with no cache."""
        llm = self.start(**options)
        results = [llm.generate(each, params)[0] for each in prompts]
        engine_of(llm).close()
        assert_idle(llm)
        options.pop("speculative_config", None)
        plain = plain_llm(options.pop("model", self.model), **options)
        assert essence(results) == essence(plain.generate(list(prompts), params))
        return [it.metrics.cached_tokens for it in results]

    def files(self):
        """Those of pages and snapshots, the ones that begin a prompt first."""
        found = [it for it in self.path.glob("entries/*") if it.stat().st_size > 100]
        return sorted(found, key=lambda it: -it.stat().st_mtime_ns)

    def size(self):
        return sum(it.stat().st_size for it in self.path.glob("entries/*"))


@pytest.fixture
def cache(tiny, tmp_path):
    return Cache(tiny, tmp_path / "cache")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: write_tiny(it, tmp_path_factory.mktemp(it)) for kind, it in KINDS.items()}


@pytest.fixture(params=["plain", "sliding and full", "delta rule"])
def each_shelf(request, models, tmp_path):
    return Cache(models[request.param], tmp_path / "cache")


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return write_every_head(tmp_path_factory.mktemp("heads"))


@pytest.fixture
def gate(monkeypatch):
    """Holds up a method of `Folder` in the cache's own threads, until the event is set."""
    opened = threading.Event()

    def hold(name):
        method = getattr(Folder, name)

        def held(*arguments):
            if threading.current_thread().name.startswith("forerun-cache"):
                opened.wait()
            return method(*arguments)

        monkeypatch.setattr(Folder, name, held)
        return opened

    yield hold
    opened.set()


@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_hit_after_a_restart_has_the_same_bits(models, kind, device, tmp_path):
    cache = Cache(models[kind], tmp_path)
    assert cache.hits(LONG, device=device) == [0]
    assert cache.hits(prompt(40), LONG, device=device, max_num_batched_tokens=17) == [0, 192]


def test_a_hit_from_the_disk_extends_one_from_memory(each_shelf):
    start = {"prompt_token_ids": LONG["prompt_token_ids"][:70]}
    assert each_shelf.hits(start, LONG) == [0, 64]
    assert each_shelf.hits(start, LONG, LONG) == [64, 192, 192]


@pytest.mark.parametrize("kind", ["plain", "sliding", "sliding and full", "convolution"])
def test_a_prompt_may_part_from_a_stored_one_at_any_page(models, kind, tmp_path):
    cache = Cache(models[kind], tmp_path)
    cache.hits(LONG)
    assert cache.hits(parting(100), parting(40)) == [96, 32]


def test_large_snapshots_are_stored_at_intervals_and_where_prompts_part(tmp_path):
    sizes = {"max_position_embeddings": 1024, "linear_value_head_dim": 128}
    model = write_tiny("qwen3_5_text", tmp_path / "model", **sizes)
    cache, ids = Cache(model, tmp_path / "cache"), prompt(900)["prompt_token_ids"]
    cache.hits({"prompt_token_ids": ids})
    hits = [cache.hits({"prompt_token_ids": ids[:700] + [last] * 99}) for last in (1, 2)]
    assert hits == [[512], [672]]


def test_the_next_turn_stores_the_reply_before_it(each_shelf):
    llm = each_shelf.start()
    [first] = llm.generate(prompt(40), params(max_tokens=100))
    ids = first.prompt_token_ids + first.outputs[0].token_ids + [7] * 30
    llm.generate({"prompt_token_ids": ids}, SEEDED)
    engine_of(llm).close()
    assert each_shelf.hits({"prompt_token_ids": ids}) == [160]


@pytest.mark.parametrize(
    ("name", "device"), [*((name, "cpu") for name in HEADS), ("glm", "torch:cpu")]
)
def test_a_head_gives_the_same_logits_after_a_restart(heads, name, device, tmp_path):
    model, head = heads[name]
    runs = []
    for _ in range(2):
        llm = Cache(model, tmp_path).start(speculative_config=head | chains(), device=device)
        seen = record_logits(llm)
        [result] = llm.generate(prompt(65), params(max_tokens=8))
        engine_of(llm).close()
        logits = {(text, path): it.tobytes() for text in seen for path, it in seen[text].items()}
        runs.append((result.metrics.cached_tokens, logits))
    assert (runs[0][0], runs[1][0]) == (0, 64) and runs[0][1] == runs[1][1] != {}


def test_what_changes_no_bit_keeps_the_hit(cache, tmp_path):
    cache.hits(LONG)
    copy = shutil.copytree(cache.model, tmp_path / "copy")
    limits = {"max_model_len": 230, "kv_cache_tokens": 256, "max_num_seqs": 1, "threads": 2}
    drafts = {"model": cache.model} | chains()
    assert cache.hits(LONG, model=copy, speculative_config=drafts, **limits) == [192]


def test_prompt_logprobs_are_complete(cache):
    cache.hits(LONG)
    assert cache.hits(LONG, params=SamplingParams(max_tokens=0, prompt_logprobs=1)) == [0]


def test_a_salt_has_its_own_files(cache):
    def hits(salt):
        return cache.hits(LONG, params=SamplingParams(seed=1, max_tokens=2, cache_salt=salt))

    assert [hits(salt) for salt in ("a", "b", None, "a")] == [[0], [0], [0], [192]]


@pytest.fixture
def no_probe(monkeypatch):
    """It would notice most changes by itself, and so hide a part that the key lacks."""
    monkeypatch.setattr(key, "_probe", lambda runner: "")


@pytest.mark.parametrize(
    "options", [{"quantization": "int8"}, {"kv_cache_dtype": "float32"}, {"device": "torch:cpu"}]
)
def test_another_format_or_device_misses(cache, options, no_probe):
    assert [cache.hits(LONG, **it) for it in ({}, options, {})] == [[0], [0], [192]]


def test_another_instruction_set_misses(cache, monkeypatch, no_probe):
    if len(_native.supported_kernels()) < 2:
        pytest.skip("this machine has one instruction set")
    monkeypatch.delenv("FORERUN_ISA", raising=False)
    cache.hits(LONG)
    monkeypatch.setenv("FORERUN_ISA", "portable")
    assert cache.hits(LONG) == [0]


@pytest.mark.parametrize("format", ["safetensors", "gguf"])
def test_weights_that_change_in_place_miss(tiny, format, tmp_path, no_probe):
    model = shutil.copytree(tiny, tmp_path / "model")
    if format == "gguf":
        model = file = convert(model).write(tmp_path / "model.gguf")
    else:
        [file] = model.glob("*.safetensors")
    cache, before = Cache(model, tmp_path / "cache"), file.stat()
    assert [cache.hits(LONG) for _ in range(2)] == [[0], [192]]
    np.memmap(file, np.uint8, "r+")[-400] ^= 1
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.hits(LONG) == [0]


def test_weights_that_change_while_they_load_are_not_cached(tiny, tmp_path, monkeypatch, caplog):
    model, load = shutil.copytree(tiny, tmp_path / "model"), Weights.load

    def replaced_after(*arguments):
        load(*arguments)
        os.replace(shutil.copy(tiny / "model.safetensors", tmp_path), model / "model.safetensors")

    monkeypatch.setattr(Weights, "load", replaced_after)
    (cache := Cache(model, tmp_path / "cache")).hits(LONG)
    assert not cache.files() and "changed while the model loaded" in caplog.text


def test_another_config_misses(tiny, tmp_path, no_probe):
    cache = Cache(shutil.copytree(tiny, tmp_path / "model"), tmp_path / "cache")
    cache.hits(LONG)
    config = json.loads((file := cache.model / "config.json").read_text())
    file.write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    assert cache.hits(LONG) == [0]


def test_a_limit_that_changes_rope_misses(tmp_path, no_probe):
    factors = {"short_factor": [1.0] * 6, "long_factor": [3.0] * 6}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = write_tiny(
        "phi3", tmp_path / "model", original_max_position_embeddings=64, rope_parameters=rope
    )
    cache = Cache(model, tmp_path / "cache")
    hits = [cache.hits(prompt(40), max_model_len=it) for it in (64, 65, 99, 60)]
    assert hits == [[0], [0], [32], [32]]


def test_another_head_misses(heads, tmp_path, no_probe):
    model, head = heads["eagle3"]
    cache, drafters = Cache(model, tmp_path), [head, head | {"quantization": "int4"}]
    drafters += [heads["windowed"][1], {"method": "naive"}, head]
    assert [cache.hits(LONG, speculative_config=it)[0] for it in drafters] == [0, 0, 0, 0, 192]


def test_other_code_misses(cache, tmp_path, monkeypatch, no_probe):
    monkeypatch.setattr(_native, "__file__", str(module := tmp_path / "native"))
    hits = []
    for build in ("one", "two", "one"):
        module.write_text(build)
        hits += cache.hits(LONG)
    assert hits == [0, 0, 192]


def test_other_arithmetic_under_the_same_names_misses(cache, monkeypatch):
    cache.hits(LONG)
    monkeypatch.setattr(backend.CpuLogits, "numpy", lambda it: np.nextafter(it._values, 9))
    assert cache.hits(LONG) == [0]


def flip_a_bit(file, other):
    np.memmap(file, np.uint8, "r+")[99] ^= 1


def replace_by_link(file, other):
    file.symlink_to(file.rename(file.parents[2] / "moved"))


def replace_by_pipe(file, other):
    file.unlink()
    os.mkfifo(file)


@pytest.mark.parametrize(
    "harm",
    [
        flip_a_bit,
        replace_by_link,
        replace_by_pipe,
        pytest.param(lambda file, other: file.unlink(), id="delete"),
        pytest.param(lambda file, other: os.truncate(file, 999), id="truncate"),
        pytest.param(lambda file, other: file.write_bytes(file.read_bytes() + b"0"), id="extend"),
        pytest.param(lambda file, other: shutil.copy(other, file), id="another page"),
    ],
)
def test_a_hit_ends_at_a_bad_file_which_is_then_written_again(cache, harm):
    cache.hits(LONG)
    files = cache.files()
    harm(files[3], files[2])
    assert [cache.hits(LONG) for _ in range(2)] == [[96], [192]]


def test_any_one_file_may_be_damaged(each_shelf):
    each_shelf.hits(prompt(100))
    hits = []
    for file in each_shelf.files():
        flip_a_bit(file, None)
        hits += each_shelf.hits(prompt(100))
    assert min(hits) == 0 and 64 in hits


def test_one_run_mends_every_file(each_shelf, caplog):
    each_shelf.hits(LONG)
    for file in each_shelf.files():
        flip_a_bit(file, None)
    assert [each_shelf.hits(LONG) for _ in range(2)] == [[0], [192]]
    assert caplog.text.count("has a damaged file") == 1


def test_the_least_recently_used_prompt_gives_way_from_its_end(cache):
    first, second, third = (prompt(200, seed) for seed in range(3))
    cache.hits(first, second)
    bound = 1.4 * cache.size()
    assert cache.hits(first, third, prefix_cache_gb=bound / 1e9) == [192, 0]
    assert cache.size() <= bound
    *kept, cut = cache.hits(first, third, second)
    assert kept == [192, 192] and 0 < cut < 192


def test_a_prompt_beyond_the_bound_keeps_its_start(each_shelf, caplog):
    each_shelf.hits(LONG)
    bound = each_shelf.size() * 0.7
    shutil.rmtree(each_shelf.path)
    hits = [each_shelf.hits(LONG, prefix_cache_gb=bound / 1e9)[0] for _ in range(3)]
    assert each_shelf.size() <= bound and "raise prefix_cache_gb" in caplog.text
    assert 0 < hits[1] == hits[2] < 192


WRITER = """
import sys, time, numpy as np
from forerun.models.disk.folder import Folder
folder, own = Folder(sys.argv[1], 300_000), int(sys.argv[2])
for index in range(400):
    name, data = f"{own * 1000 + index:064x}", np.full(20_000, index % 256, np.uint8)
    folder.write(name, [data], time.time_ns())
    with folder._ledger():
        assert sum(it.stat().st_size for it in folder._files.iterdir()) <= 300_000
    found = folder.read(name, len(data))
    assert found is None or (found == data).all()
"""


def test_processes_share_the_bound(cache):
    def run(index):
        command = [sys.executable, "-c", WRITER, cache.path, str(index)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stderr

    with ThreadPoolExecutor() as pool:
        logs = "".join(pool.map(run, range(3)))
    assert "damaged" not in logs and "cannot be written" not in logs
    assert 200_000 < cache.size() <= 300_000


def test_eviction_spares_other_files_and_takes_what_a_killed_writer_left(cache):
    cache.hits(LONG)
    for name in ("notes", "entries/notes", "entries/partial"):
        (cache.path / name).write_text("mine")
    os.utime(cache.files()[0], (2**33, 2**33))
    cache.hits(prompt(5), prefix_cache_gb=1e-5)
    left = {it.name for it in cache.path.glob("entries/*") if len(it.name) < 64}
    assert left == {"notes", "usage"} and not cache.files() and (cache.path / "notes").exists()


def test_it_is_private_under_any_umask(cache):
    before = os.umask(0)
    try:
        cache.hits(LONG)
    finally:
        os.umask(before)
    paths = [cache.path, *cache.path.rglob("*")]
    modes = {(it.is_dir(), stat.S_IMODE(it.stat().st_mode)) for it in paths}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
@pytest.mark.parametrize("inner", ["", "entries"])
def test_a_folder_that_others_can_write_is_refused(cache, mode, inner):
    cache.hits(prompt(5))
    (cache.path / inner).chmod(mode)
    with pytest.raises(OptionError, match="can be written by others; run chmod 700"):
        cache.start()


def test_what_belongs_to_another_user_is_refused(cache, monkeypatch):
    folder, name = Folder(str(cache.path), 10**6), "0" * 64
    assert folder.write(name, [np.zeros(9, np.uint8)], 1) and folder.has(name, 9)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not folder.has(name, 9) and folder.read(name, 9) is None
    with pytest.raises(OptionError, match="belongs to another user"):
        cache.start()


def test_bad_options_are_refused(cache):
    with pytest.raises(OptionError, match="needs prefix caching"):
        cache.start(enable_prefix_caching=False)
    with pytest.raises(OptionError, match="prefix_cache_gb must be"):
        cache.start(prefix_cache_gb=0)
    cache.path.touch()
    with pytest.raises(OptionError, match="it is a file"):
        cache.start()


@pytest.mark.parametrize(
    ("owner", "member"), [(backend.CpuBackend, "arithmetic"), (backend.CpuCache, "read")]
)
def test_an_older_backend_is_refused_only_with_a_folder(cache, owner, member, monkeypatch):
    monkeypatch.delattr(owner, member)
    assert LLM(cache.model).generate(LONG, SEEDED)
    with pytest.raises(DeviceError, match="prefix_cache_dir cannot be used on auto"):
        cache.start()


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(("call", "number"), [("utime", errno.ENOSPC), ("pwrite", errno.EROFS)])
def test_a_disk_that_takes_nothing_logs_once_and_still_gives_hits(
    cache, call, number, monkeypatch, caplog
):
    cache.hits(LONG)
    before = set(cache.path.rglob("*"))
    monkeypatch.setattr(os, call, failing(number))
    assert cache.hits(prompt(100), prompt(101), LONG) == [0, 0, 192]
    [record] = caplog.records
    assert os.strerror(number).lower() in record.message and set(cache.path.rglob("*")) == before


def test_a_read_only_disk_needs_no_folder(cache, monkeypatch, caplog):
    monkeypatch.setattr(os, "mkdir", failing(errno.EROFS))
    assert cache.hits(LONG) == [0] and len(caplog.records) == 1


def test_a_process_that_keeps_the_lock_holds_up_nothing(cache, monkeypatch, caplog):
    monkeypatch.setattr(folders, "_LOCK_SECONDS", 0)
    with Folder(str(cache.path), 10**9)._ledger():
        assert cache.hits(LONG) == [0]
    assert not cache.files() and caplog.text.count("keeps it locked") == 1


def test_the_folder_may_be_deleted_while_in_use(cache):
    llm = cache.start()
    engine_of(llm)._disk.saver._writer.submit(lambda: shutil.rmtree(cache.path)).result()
    llm.generate(LONG, SEEDED)
    engine_of(llm).close()
    assert cache.hits(LONG) == [192]


def test_a_device_that_fails_a_copy_ends_at_most_that_request(cache, monkeypatch, caplog):
    cache.hits(LONG)
    llm = cache.start()
    for method in ("read", "write"):
        monkeypatch.setattr(backend.CpuCache, method, lambda *_: 1 / 0)
    with pytest.raises(DeviceError, match="ZeroDivisionError"):
        llm.generate(LONG, SEEDED)
    assert llm.generate(prompt(99), SEEDED) and "cannot be written" in caplog.text
    assert_idle(llm)


@pytest.mark.parametrize("ending", ["close", "drop", "idle"])
def test_no_reply_waits_for_a_slow_disk(each_shelf, ending, gate, monkeypatch):
    monkeypatch.setattr(saving, "_MAX_QUEUED_BYTES", 1)
    opened, llm = gate("write"), each_shelf.start()
    llm.generate(LONG, SEEDED)
    assert not each_shelf.files() and len(engine_of(llm)._disk.saver._queued) == 1
    opened.set()
    if ending == "close":
        engine_of(llm).close()
    elif ending == "drop":
        del llm
        gc.collect()
    else:
        while engine_of(llm).has_work:
            engine_of(llm).step()
        engine_of(llm)._disk.saver._writer.submit(int).result()
    assert each_shelf.hits(LONG) == [192]


def test_others_go_on_while_a_hit_is_read_and_those_that_share_it_wait(cache, gate, monkeypatch):
    cache.hits(LONG)
    opened, llm = gate("read"), cache.start()
    engine, reads, read = engine_of(llm), [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda *it: reads.append(it) or read(*it))
    for id, each in enumerate([LONG, parting(199), prompt(50)]):
        engine.add(id, llm._driver.prepare(each, SEEDED))
    ended = {}
    while len(ended) < 3:
        ended |= {it.request_id: it.delta.result for it in engine.step() if it.is_last}
        if ended:
            opened.set()
    assert [(id, it.metrics.cached_tokens) for id, it in ended.items()] == [
        (2, 0),
        (0, 192),
        (1, 192),
    ]
    assert len(reads) == 6


def test_an_engine_goes_on_without_the_disk_once_closed(cache, gate):
    cache.hits(LONG)
    opened, llm, before = gate("read"), cache.start(), set(cache.files())
    (engine := engine_of(llm)).add(0, llm._driver.prepare(LONG, SEEDED))
    assert engine.step() == engine.step() == []
    opened.set()
    engine.close()
    engine.close()
    while not (ended := [it.delta.result for it in engine.step() if it.is_last]):
        pass
    llm.generate(prompt(99), SEEDED)
    assert ended[0].metrics.cached_tokens == 0 and set(cache.files()) == before


SLOW_DISK = """
import time
from forerun.models.disk import folder, saving
write, saving._MAX_QUEUED_BYTES = folder.Folder.write, 1
folder.Folder.write = lambda *arguments: time.sleep(0.2) or write(*arguments)
"""


def test_what_is_pending_is_written_at_exit(cache):
    program = f"""{SLOW_DISK}
from forerun import LLM, SamplingParams
llm = LLM({str(cache.model)!r}, prefix_cache_dir={str(cache.path)!r})
llm.generate({LONG}, SamplingParams(max_tokens=1))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert cache.hits(LONG) == [192]


def test_training_reads_every_token(cache):
    config = EngineConfig(model=cache.model, prefix_cache_dir=cache.path)
    engine, _ = load_engine(config, runner_type=RecordingRunner)
    assert engine.runner.kv.disk is None
