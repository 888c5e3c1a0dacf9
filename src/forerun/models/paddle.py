"""ERNIE 4.5 as PaddlePaddle stores it, behind the names and shapes of its -PT repositories."""

import copy
import re
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from forerun.models.checkpoint import _INDEX, _SINGLE_FILE, Checkpoint, _Entry
from forerun.models.source import ModelFiles
from forerun.models.tensors import NUMPY_TYPES, SelectedRows, StoredTensor

HEAD_FOLDER = "mtp"
_PREFIX = "ernie."
_FUSED = re.compile(r"(.+\.)(q|k|v|gate|up)_proj\.(weight|bias)")
_HEADER_BYTES = 1 << 14  # of a file's start, which name a hundred tensors
_MAPPED_ROWS, _TILE_ROWS = 1024, 16
# FastDeploy's, where they differ from those of transformers.
_DEFAULTS = {
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "moe_num_shared_experts": 0,
    "moe_layer_start_index": 0,
}


def open_ernie(checkpoint: Checkpoint) -> Checkpoint:
    """The two layouts share their configs' keys, so only the tensors' names tell them apart."""
    _refuse_quantized(checkpoint)
    files = checkpoint.files
    if index := files.json(_INDEX):
        homes = index.get("weight_map")
        names = homes if isinstance(homes, dict) else {}
        is_paddle = any(name.startswith(_PREFIX) for name in names)
        checkpoint.require(
            not any(name.endswith(".quant_weight") for name in names), _quantized("quant_weight")
        )
    elif files.size(_SINGLE_FILE):
        is_paddle = f'"{_PREFIX}'.encode() in b"".join(files.chunks(_SINGLE_FILE, 0, _HEADER_BYTES))
    else:
        is_paddle = False
    return PaddleCheckpoint(files) if is_paddle else checkpoint


def _refuse_quantized(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    scheme = config.get("quantization_config")
    scheme = scheme if isinstance(scheme, dict) and "quant_method" not in scheme else {}
    kinds = [scheme.get(f"{it}_quant_type") for it in ("dense", "moe", "kv_cache")]
    names = dict.fromkeys(str(it) for it in (scheme.get("quantization"), *kinds) if it)
    names |= dict.fromkeys(it for it in ("is_quantized", "is_moe_quantized") if config.get(it))
    checkpoint.require(not names, _quantized(", ".join(names)))


def _quantized(kind: str) -> str:
    return (
        f"Paddle's quantized checkpoints ({kind}) are not supported; use the unquantized "
        "repository with quantization int8 or int4"
    )


class PaddleCheckpoint(Checkpoint):
    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self.only("compression_ratio", 1)  # it would stretch positions
        self.only("remove_tail_layer", 0)
        own = {}
        match self.config:
            case {"hidden_size": int(hidden), "num_attention_heads": int(heads)} if heads > 0:
                own = {"head_dim": hidden // heads, "num_key_value_heads": heads}
        self.config = _DEFAULTS | own | self.config

    @property
    def head_files(self) -> ModelFiles | None:
        files = HeadFolder(self.files)
        has_weights = any(map(files.size, (_INDEX, _SINGLE_FILE)))
        return files if has_weights and files.size("config.json") else None

    def __contains__(self, name: str) -> bool:
        return super().__contains__(self._fused_name(name) or name)

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored, first, total = name, 0, shape[0]
        if fused := self._fused_name(name):
            stored, (first, total) = fused, self._place_in_fused(name, shape[0])
        if len(shape) == 1:
            vector = super().tensor(stored, (total,))
            return SelectedRows(vector, np.arange(first, first + shape[0])) if fused else vector
        if self._is_upright(name, shape):
            return super().tensor(name, shape)
        return _Columns(super().tensor(stored, (shape[1], total)), first, shape[0])

    def _fused_name(self, name: str) -> str | None:
        if not (match := _FUSED.fullmatch(name)):
            return None
        fused = f"{match[1]}{'qkv' if match[2] in 'qkv' else 'up_gate'}_proj.{match[3]}"
        return None if name in self._entries else fused

    def _place_in_fused(self, name: str, rows: int) -> tuple[int, int]:
        """Its first output, and how many the whole has. The gate is first, despite the name."""
        part = name.split(".")[-2].removesuffix("_proj")
        if part in ("gate", "up"):
            return rows * (part == "up"), 2 * rows
        queries, keys = (self.integer(f"num_{it}_heads") for it in ("attention", "key_value"))
        head_dim = rows // (queries if part == "q" else keys)
        first = {"q": 0, "k": queries, "v": queries + keys}[part]
        return first * head_dim, (queries + 2 * keys) * head_dim

    def _is_upright(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether it has a row for each output, where Paddle's linear layers have a column."""
        if name == "lm_head.weight":
            return self.flag("tie_word_embeddings", False)
        if ".mtp_linear_proj." in name:  # FastDeploy takes it either way up
            return name in self._entries and self._entries[name].shape == shape
        return name.endswith(".embed_tokens.weight")

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        """Paddle saves through numpy, in which it holds bf16 as uint16."""
        return {
            re.sub(r"^ernie\.", "model.", name): (
                replace(entry, dtype="BF16") if entry.dtype == "U16" else entry
            )
            for name, entry in super()._entries.items()
        }


@dataclass(frozen=True, slots=True)
class _Columns:
    """Some columns of a stored matrix, as rows. A slab copies no more than its own."""

    stored: StoredTensor
    first: int
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, self.stored.shape[0]

    @property
    def dtype(self) -> str:
        return self.stored.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        own = range(self.first, self.first + self.count)[start:stop]
        slab = np.empty((len(own), self.shape[1]), NUMPY_TYPES[self.dtype])
        bits = f"u{slab.itemsize}"  # which numpy copies faster than bf16
        for first in range(0, self.shape[1], _MAPPED_ROWS):
            part = self.stored.read(first, first + _MAPPED_ROWS)[:, own.start : own.stop].view(bits)
            out = slab.view(bits)[:, first : first + _MAPPED_ROWS]
            # Turning a few rows at a time keeps them in the cache, and is four times as fast.
            for at in range(0, len(part), _TILE_ROWS):
                out[:, at : at + _TILE_ROWS] = part[at : at + _TILE_ROWS].copy().T
        return slab

    def floats(self, start: int, stop: int) -> np.ndarray:
        return self.read(start, stop).astype(np.float32, copy=False)


class HeadFolder(ModelFiles):
    """The folder in which a repository keeps its MTP head, as a model of its own."""

    def __init__(self, model: ModelFiles) -> None:
        super().__init__(f"{model.name.rstrip('/')}/{HEAD_FOLDER}", Path())
        self._model = copy.copy(model)
        self._model.found = {}  # a head is no part of what identifies its model

    def find(self, filename: str) -> Path | None:
        if path := self._model.find(f"{HEAD_FOLDER}/{filename}"):
            self.found[filename] = path
        return path

    def size(self, filename: str) -> int | None:
        return self._model.size(f"{HEAD_FOLDER}/{filename}")

    def chunks(self, filename: str, start: int, stop: int) -> Generator[bytes, None, None]:
        return self._model.chunks(f"{HEAD_FOLDER}/{filename}", start, stop)
