"""Who runs in which event, and with what settings. An engine's best in a row is what counts."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from peer import FORMATS, Peer, model_name
from racing.engines import Engine, llama_server, worker

DRAFT_SIZE = "135M"
SPECULATIVE = ("general", "edit")
ALONE = ("prefill", "decode", *SPECULATIVE)
PLAIN = (*ALONE, "crowd", "long")
# The closest rival comes first, so that it shares Forerun's heat where memory is short.
PEERS = ("openvino", "llama", "transformers")
_LOOKED_UP = {"general": 3, "edit": 15}  # tokens in a draft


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
        peer = self._gguf()
        draft = Peer(self.peer, DRAFT_SIZE, "Q8_0", self.threads).weights

        def entry(setting: str, events: tuple[str, ...], *flags: object) -> Entry:
            start = partial(llama_server, peer, "-fa", "on", "--no-warmup", *flags)
            return Entry("llama.cpp", setting, events, start, "--spec-type" in flags)

        one = ("-np", 1, "-c", 1536)
        lookup = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m"
        model = "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.75"
        yield entry("plain", ("start",), "-np", 1, "-c", 768)  # it fills its whole cache at start
        yield entry("plain", ALONE, *one)
        for event, tokens in _LOOKED_UP.items():
            yield entry("lookup", (event,), *one, *lookup.split(), tokens)
        yield entry("draft model", SPECULATIVE, *one, *model.split(), "-md", draft)
        yield entry("plain", ("crowd",), "-np", 16, "-c", 4096)
        yield entry("plain", ("long",), "-np", 1, "-c", 4096)

    def openvino(self) -> Iterator[Entry]:
        properties = {
            "INFERENCE_NUM_THREADS": self.threads,
            "INFERENCE_PRECISION_HINT": "f32",  # bf16 turns its integer products off
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128,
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

        yield entry("plain", ("start", "prefill", "decode", "crowd", "long"))
        yield entry("plain", SPECULATIVE)
        for event, tokens in _LOOKED_UP.items():
            yield entry("lookup", (event,), prompt_lookup_num_tokens=tokens)

    def _gguf(self) -> Peer:
        return Peer(self.peer, self.size, FORMATS[self.quantization], self.threads)

    def _worker(self, name: str, **settings: Any) -> AbstractContextManager[Engine]:
        return worker(self.peer / "python/bin/python", name, **settings)


def openvino_folder(peer: Path, size: str, quantization: str) -> Path:
    return peer / f"{size}-openvino-{quantization}"


def folder_of(size: str) -> str:
    wanted = ["*.json", "*.txt", "*.safetensors"]
    return snapshot_download(model_name(size), allow_patterns=wanted, ignore_patterns=["*/*"])
