"""A GGUF behind the interface of a Hugging Face checkpoint."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from forerun.backends.levels import LAYOUTS
from forerun.errors import ModelError
from forerun.models.checkpoint import ADAPTER, Checkpoint
from forerun.models.gguf.architectures import translate
from forerun.models.gguf.blocks import BlockTensor
from forerun.models.gguf.fusions import Part, fused_part
from forerun.models.gguf.layout import FLOAT_TYPES, Layout, Placed
from forerun.models.gguf.metadata import Metadata
from forerun.models.gguf.names import LONGROPE_FACTORS, ROPE_DIVISORS, Stored
from forerun.models.gguf.vocabulary import Vocabulary
from forerun.models.source import ModelFiles
from forerun.models.tensors import FloatTensor, SelectedRows, StoredTensor

_LEAST_BITS = min(layout.bits for layout in LAYOUTS.values())
_SAMPLING_NUMBERS = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


@dataclass(frozen=True, slots=True)
class _LogRates:
    """DeltaNet's A_log, of which a GGUF holds -exp."""

    stored: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> str:
        return "f32"

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.floats(start, stop)

    def floats(self, start: int, stop: int) -> np.ndarray:
        rates = -self.stored.floats(start, stop).astype(np.float64)
        least = np.finfo(np.float32).smallest_subnormal  # the exp may have underflowed
        return np.asarray(np.log(rates.clip(min=least)), np.float32)


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, files: ModelFiles, filename: str) -> None:
        self._layout = layout = Layout(name, files, filename)
        self._architecture, config = translate(layout)
        super().__init__(_ImpliedFiles(name, layout.metadata, config))
        self.read_from, self.home = files.found, (files, filename)
        self.has_adapter = files.size(ADAPTER) is not None
        sizes = [(math.prod(each.shape), each.bytes) for each in layout.tensors.values()]
        bits = sum(max(8 * stored, _LEAST_BITS * size) for size, stored in sizes)
        self.least_bits = bits / sum(size for size, _ in sizes)

    @property
    def has_weights(self) -> bool:
        return True

    def ids(self, name: str, size: int) -> np.ndarray:
        """Only `d2t`, which a GGUF holds as ids and a checkpoint as offsets."""
        self._asked.add(name)
        return self._layout.peek(name, size).astype(np.int64) - np.arange(size)

    def end_of_turn_ids(self, tokenizer_eos: int | None) -> frozenset[int]:
        """The vocabulary's rule is complete, and may leave out the eos token."""
        return super().end_of_turn_ids(None)

    def __contains__(self, name: str) -> bool:
        stored, tensors = self._stored_as(name), self._layout.tensors
        return stored is not None and (
            stored.name in tensors or fused_part(stored.name, tensors, self) is not None
        )

    def unread(self) -> set[str]:
        return (
            self._layout.tensors.keys() - self._asked - {ROPE_DIVISORS, *LONGROPE_FACTORS.values()}
        )

    def skip(self, names: Iterable[str]) -> None:
        self._asked.update(stored.name for stored in map(self._stored_as, names) if stored)

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self._stored_as(name)
        if stored is None:
            raise ModelError(f"{self.name} has no tensor for {name}")
        tensor = self._open(self._locate(stored, shape))
        if name.endswith(".A_log"):
            if not (tensor.floats(0, shape[0]) <= 0).all():
                raise ModelError(f"{self.name}: tensor {stored.name} must be negative")
            return _LogRates(tensor)
        if self._architecture.interleaves_heads and (".q_proj." in name or ".k_proj." in name):
            # GGUF interleaves the two halves of each head, which RoPE pairs.
            pairs = np.arange(shape[0]).reshape(-1, self.integer("head_dim") // 2, 2)
            return SelectedRows(tensor, pairs.swapaxes(1, 2).flatten())
        return tensor

    def _stored_as(self, name: str) -> Stored | None:
        return self._architecture.names.stored_as(name, self.integer("num_hidden_layers"))

    def _locate(self, stored: Stored, shape: tuple[int, ...]) -> Placed:
        part = fused_part(stored.name, self._layout.tensors, self)
        name, first_row, rows = part or Part(stored.name, 0, shape[0])
        self._asked.add(name)
        placed = self._layout.tensor(name)
        stacked = () if stored.place is None else (self._count(stored.count_key),)
        whole = (*stacked, rows, *shape[1:])
        # ERNIE stores a bias as a row, and the converter squeezes convolutions and gates.
        if _squeezed(placed.shape) != _squeezed(whole):
            raise self._layout.wrong_shape(name, whole)
        before = placed._replace(shape=((stored.place or 0) * rows + first_row, *shape[1:]))
        return placed._replace(shape=shape, offset=placed.offset + before.bytes)

    def _count(self, key: str) -> int:
        metadata = self._layout.metadata
        return metadata.under(metadata.text("general.architecture")).integer(key)

    def _open(self, tensor: Placed) -> StoredTensor:
        path = self._layout.files.find(tensor.file)
        if path is None:
            raise ModelError(f"{self.name}: {tensor.file} has gone")
        if tensor.type in FLOAT_TYPES:
            return FloatTensor(tensor.shape, tensor.type.name.lower(), path, tensor.offset)
        if len(tensor.shape) != 2:
            raise ModelError(
                f"{self.name}: a bias, a norm or a convolution is in {tensor.type.name}; "
                "only matrices may be quantized"
            )
        row_bytes = tensor._replace(shape=tensor.shape[-1:]).bytes
        return BlockTensor(tensor.shape, tensor.type.name.lower(), path, tensor.offset, row_bytes)


class _ImpliedFiles(ModelFiles):
    """The small files of a checkpoint, made from the metadata. Those beside it are ignored."""

    def __init__(self, name: str, metadata: Metadata, config: dict[str, Any]) -> None:
        super().__init__(name, Path())
        self._vocabulary = Vocabulary(metadata, config["vocab_size"])
        self._documents = {
            "config.json": config
            | {
                "bos_token_id": self._vocabulary.bos_id(),
                "eos_token_id": self._vocabulary.end_of_turn_ids(),
            },
            "generation_config.json": _sampling_defaults(metadata.under("general.sampling"))
            | {"suppress_tokens": metadata.integers("tokenizer.ggml.suppress_tokens")},
            "tokenizer_config.json": self._vocabulary.tokenizer_config(),
        }

    def find(self, filename: str) -> Path | None:
        return None

    def size(self, filename: str) -> int | None:
        return None

    def json(self, filename: str) -> dict[str, Any] | None:
        if filename == "tokenizer.json":
            return self._vocabulary.tokenizer()
        return self._documents.get(filename)

    def text(self, filename: str) -> str | None:
        from pydantic_core import to_json  # eight times as quick as json on a vocabulary

        document = self.json(filename)
        return None if document is None else to_json(document).decode()


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _sampling_defaults(keys: Metadata) -> dict[str, Any]:
    top_k = {"top_k": max(keys.integer("top_k", least=-1), 0)} if "top_k" in keys else {}
    return top_k | {
        name: keys.number(key) for name, key in _SAMPLING_NUMBERS.items() if key in keys
    }
