"""Who runs in which event, and with what settings. An engine's best in a row is what counts."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from peer import FORMATS, Peer, model_name
from racing.engines import Engine, llama_server, worker

DRAFT_SIZE = "135M"
SPECULATIVE = ("general", "edit")
UNDRAFTED = ("prefill", "decode", "crowd", "long")
PLAIN = (*UNDRAFTED, *SPECULATIVE)
# The closest rival comes first, so that it shares Forerun's heat where memory is short.
PEERS = ("openvino", "ik", "vllm", "llama", "transformers")
# Faster in ik_llama.cpp than Q8_0 and Q4_K_M.
_IK_FORMATS = {"int8": "Q8_K_R8", "int4": "Q4_0"}
_LOOKED_UP = {"general": 3, "edit": 15}  # tokens in a draft
_ONE_SLOT = ("-np", 1, "-c", 1536)


@dataclass(frozen=True)
class Entry:
    engine: str
    setting: str
    events: tuple[str, ...]
    open: Callable[[], AbstractContextManager[Engine]]
    drafts: bool = False


@dataclass(frozen=True)
class Field:
    peer: Path
    size: str
    quantization: str
    threads: int

    def entries(self, peers: Sequence[str]) -> list[Entry]:
        return [entry for name in ("forerun", *peers) for entry in getattr(self, name)()]

    def forerun(self) -> Iterator[Entry]:
        def entry(setting: str, events: tuple[str, ...], **options: Any) -> Entry:
            common = {"model": folder_of(self.size), "quantization": self.quantization}
            options = common | {"threads": self.threads} | options
            start = partial(worker, sys.executable, "forerun", **options)
            return Entry("Forerun", setting, events, start, setting != "plain")

        yield entry("plain", PLAIN, speculative_config={"method": "naive"})
        yield entry("default drafters", ("start", *SPECULATIVE))
        yield entry("draft model", SPECULATIVE, speculative_config={"model": folder_of(DRAFT_SIZE)})
        yield entry("from GGUF", ("start",), model=self._gguf().weights, quantization=None)

    def llama(self) -> Iterator[Entry]:
        lookup = (
            "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m {}"
        )
        model = "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.75"
        yield from _plain_server("llama.cpp", self._gguf())
        yield from self._drafting_server("llama.cpp", self._gguf(), lookup, model)

    def ik(self) -> Iterator[Entry]:
        peer = Peer(self.peer / "ik", self.size, _IK_FORMATS[self.quantization], self.threads)
        lookup = "--spec-type ngram-simple:ngram_size_n=3,ngram_size_m={0},n_max={0}"
        model = "--spec-type draft:n_max=7,p_min=0.75"
        yield from _plain_server("ik_llama.cpp", peer)
        yield from self._drafting_server("ik_llama.cpp", peer, lookup, model)

    def vllm(self) -> Iterator[Entry]:
        home = self.peer / "vllm"
        libraries = (home / "lib" / it for it in ("libtcmalloc_minimal.so.4", "libiomp5.so"))
        environment = {
            "LD_PRELOAD": ":".join(map(str, libraries)),
            "OMP_NUM_THREADS": str(self.threads),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # its other processes would take these cores
            "VLLM_HOST_IP": "127.0.0.1",
        }

        def entry(setting: str, events: tuple[str, ...], context: int, **drafts: Any) -> Entry:
            options = {"model": self.peer / f"{self.size}-vllm-{self.quantization}"}
            options |= {"context": context, "speculative_config": drafts or None}
            # Compiling takes minutes for each entry, and would lose it the start.
            options |= {"enforce_eager": setting != "compiled"}
            start = partial(worker, home / "bin/python", "vllm", environment, **options)
            return Entry("vLLM", setting, events, start, bool(drafts))

        yield entry("plain", ("start", *SPECULATIVE), 1536)
        yield entry("compiled", UNDRAFTED, 8192)
        for event, tokens in _LOOKED_UP.items():
            lookup = {"method": "ngram", "prompt_lookup_max": 3, "num_speculative_tokens": tokens}
            yield entry("lookup", (event,), 1536, **lookup)
        draft = {"method": "draft_model", "model": self.peer / f"{DRAFT_SIZE}-vllm-int8"}
        yield entry("draft model", SPECULATIVE, 1536, **draft, num_speculative_tokens=3)

    def openvino(self) -> Iterator[Entry]:
        is_held = os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"  # where quantizing inputs fails
        properties = {
            "INFERENCE_NUM_THREADS": self.threads,
            "INFERENCE_PRECISION_HINT": "f32",  # bf16 turns its integer products off
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0 if is_held else 128,
        }

        def entry(setting: str, events: tuple[str, ...], **options: Any) -> Entry:
            model = openvino_folder(self.peer, self.size, self.quantization)
            start = partial(self._worker, "openvino", model=model, properties=properties, **options)
            return Entry("OpenVINO", setting, events, start, setting != "plain")

        draft = openvino_folder(self.peer, DRAFT_SIZE, "int8")
        yield entry("plain", ("start", *PLAIN), generation={})
        for event, tokens in _LOOKED_UP.items():
            lookup = {"num_assistant_tokens": tokens, "max_ngram_size": 3}
            yield entry("lookup", (event,), generation=lookup, lookup=True)
        yield entry("draft model", SPECULATIVE, generation={"num_assistant_tokens": 3}, draft=draft)

    def transformers(self) -> Iterator[Entry]:
        common = {"model": folder_of(self.size), "bits": int(self.quantization[-1])}

        def entry(setting: str, events: tuple[str, ...], **generation: int) -> Entry:
            options = common | {"threads": self.threads, "generation": generation}
            start = partial(
                self._worker, "transformers", readable=events[0] in SPECULATIVE, **options
            )
            return Entry("transformers", setting, events, start, setting != "plain")

        yield entry("plain", ("start", *UNDRAFTED))
        yield entry("plain", SPECULATIVE)
        for event, tokens in _LOOKED_UP.items():
            yield entry("lookup", (event,), prompt_lookup_num_tokens=tokens)

    def _drafting_server(self, name: str, peer: Peer, lookup: str, model: str) -> Iterator[Entry]:
        draft = Peer(self.peer, DRAFT_SIZE, "Q8_0", self.threads).weights
        entry = partial(_server_entry, name, peer)
        yield entry("plain", SPECULATIVE, *_ONE_SLOT)
        for event, tokens in _LOOKED_UP.items():
            yield entry("lookup", (event,), *_ONE_SLOT, *lookup.format(tokens).split())
        yield entry("draft model", SPECULATIVE, *_ONE_SLOT, *model.split(), "-md", draft)

    def _gguf(self) -> Peer:
        return Peer(self.peer, self.size, FORMATS[self.quantization], self.threads)

    def _worker(self, name: str, **settings: Any) -> AbstractContextManager[Engine]:
        return worker(self.peer / "python/bin/python", name, **settings)


def gguf_entries(folder: Path, file: str, threads: int, peers: Sequence[str]) -> list[Entry]:
    """One file in every engine that reads it, with no drafts, since its weights may be random."""
    peer = Peer(folder, *file.rsplit("-", 1), threads)
    options = {"model": peer.weights, "threads": threads, "speculative_config": {"method": "naive"}}
    start = partial(worker, sys.executable, "forerun", **options)
    entries = [Entry("Forerun", "plain", ("start", *UNDRAFTED), start)]
    if "ik" in peers:
        own = _plain_server("ik_llama.cpp", replace(peer, folder=folder / "ik"))
        entries += [it for it in own if "crowd" not in it.events]  # a hybrid's crowd crashes it
    if "llama" in peers:
        entries += _plain_server("llama.cpp", peer)
    return entries


def _plain_server(name: str, peer: Peer) -> Iterator[Entry]:
    entry = partial(_server_entry, name, peer, "plain")
    yield entry(("start",), "-np", 1, "-c", 768)  # it fills its whole cache at start
    yield entry(("prefill", "decode", "long"), "-np", 1, "-c", 8192)
    yield entry(("crowd",), "-np", 16, "-c", 4096)


def _server_entry(
    name: str, peer: Peer, setting: str, events: tuple[str, ...], *flags: object
) -> Entry:
    repacks = ["-rtr"] if name == "ik_llama.cpp" and events != ("start",) else []
    start = partial(llama_server, peer, "-fa", "on", "--no-warmup", *repacks, *flags)
    return Entry(name, setting, events, start, setting != "plain")


def openvino_folder(peer: Path, size: str, quantization: str) -> Path:
    return peer / f"{size}-openvino-{quantization}"


def folder_of(size: str) -> str:
    wanted = ["*.json", "*.txt", "*.safetensors"]
    return snapshot_download(model_name(size), allow_patterns=wanted, ignore_patterns=["*/*"])
