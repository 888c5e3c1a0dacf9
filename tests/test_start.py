"""What a start leaves unimported, and the short cuts that let it."""

import random
import struct
import subprocess
import sys
import threading
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from forerun import SamplingParams
from forerun.cli import serve
from forerun.errors import ModelError
from forerun.models.gguf import types
from forerun.models.gguf.header import read_header
from forerun.models.hub_cache import stored_commit
from forerun.models.source import locate
from forerun.server.streams import Gauges
from harness import plain_llm
from test_source import NAME, hub  # noqa: F401


def modules_after(program):
    program += "\nimport sys; print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return set(ran.stdout.split())


def test_the_server_and_a_ggufs_header_need_no_slow_package():
    ours = "server.app", "server.listening", "models.gguf.layout", "models.gguf.vocabulary"
    loaded = modules_after("\n".join(f"import forerun.{name}" for name in ours))
    assert not loaded & {"fastapi", "gguf", "llguidance", "huggingface_hub.hf_api"}


def test_a_downloaded_model_needs_no_client(tmp_path, monkeypatch):
    locate(NAME)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program = f"from forerun.models.source import locate; locate({NAME!r}).json('config.json')"
    assert "huggingface_hub.errors" not in modules_after(program)


def test_the_hubs_cache_is_read_as_its_client_reads_it(hub):  # noqa: F811
    assert stored_commit(NAME, None) is None
    config = locate(NAME).find("config.json")
    expected = config.parent, {name: len(data) for name, data in hub.files.items()}
    assert stored_commit(NAME, None) == stored_commit(NAME, hub.commit) == expected
    assert stored_commit(NAME, "v9") is stored_commit(NAME.replace("/", "--"), None) is None
    [listing] = config.parents[2].glob("trees/*")
    for text in "", "[]", '{"format_version": 2, "files": {}}', '{"format_version": 1, "files": 1}':
        listing.write_text(text)
        assert stored_commit(NAME, None) is None


@pytest.mark.parametrize("theirs", gguf.GGMLQuantizationType, ids=lambda it: it.name)
def test_types_agree_with_the_gguf_package(theirs):
    assert types.block_of(theirs.value) == gguf.GGML_QUANT_SIZES[theirs]
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[theirs][1], np.uint8), theirs)
    except NotImplementedError:
        assert types.readable_type(theirs.value) is None
    else:
        ours = types.readable_type(theirs.value)
        assert (ours, ours.name) == (theirs, theirs.name)


def test_a_server_prepares_for_grammars_only_once_it_is_idle(monkeypatch):
    monkeypatch.setattr(serve, "_IDLE_SECONDS", 0)
    # As (running, steps): a long step, then replies that end between two looks, then nothing.
    states, done = [(1, 0), (1, 0), (0, 5), (0, 9), (0, 9)], threading.Event()

    def gauges():
        running, steps = states.pop(0)
        return Gauges(running, 0, 0, 0, 0, steps, 0)

    with serve._once_idle(SimpleNamespace(gauges=gauges), done.set):
        assert done.wait(60)
    assert not states


ODD_STRINGS = "", "\0", "a\0", "\0" * 7, "\x01" + "\0" * 7 + "a", "x" * 255, "x" * 256, "é" * 300


@pytest.mark.parametrize("share", [0, 0.002, 0.3])
@pytest.mark.parametrize("chunk_bytes", [999, 1 << 20])
def test_a_long_list_of_strings_is_read_in_runs(share, chunk_bytes):
    def read(encoded):
        items = b"".join(struct.pack("<Q", len(it)) + it for it in encoded)
        data = struct.pack("<4sIQQQcIIQ", b"GGUF", 3, 0, 2, 1, b"k", 9, 8, len(encoded)) + items
        data += struct.pack("<QcII", 1, b"n", 4, 7)
        chunks = (data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes))
        return read_header("m", chunks, len(data)).metadata

    rng = random.Random(0)
    words = ("".join(rng.choices("ab Ġ▁\n😀", k=rng.randint(1, 40))) for _ in range(9000))
    texts = [rng.choice(ODD_STRINGS) if rng.random() < share else it for it in words]
    metadata = read(encoded := [it.encode() for it in texts])
    assert (metadata.texts("k"), metadata.integer("n")) == (texts, 7)
    with pytest.raises(ModelError, match="is not UTF-8"):
        read([*encoded[:5000], b"\xc3", b"\xa9", *encoded[5000:]])


def test_a_short_chat_never_copies_the_vocabulary(tiny):
    llm = plain_llm(tiny)
    llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=4, logprobs=2))
    assert not {"size", "longest_token_chars"} & vars(llm._driver.processor.tokenizer).keys()
