"""Writes a checkpoint of random weights for any config that Forerun can run."""

import json
import math
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from forerun.backends import open_backend
from forerun.conformance.checking import Array
from forerun.models.checkpoint import Checkpoint
from forerun.models.heads.mtp import MtpHead
from forerun.models.loader import build_model
from forerun.models.source import ModelFiles
from forerun.models.tensors import StoredTensor
from forerun.models.weights import Weights

_TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
_SHARD_WEIGHTS = 1 << 28
_POOL = 1_000_003  # a prime, so that no two rows of a tensor repeat each other


class _Unwritten:
    dtype = "bf16"

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def read(self, start: int, stop: int) -> Array:
        return np.zeros((stop - start, *self.shape[1:]), np.float32)

    floats = read


class RandomCheckpoint(Checkpoint):
    """Learns its tensors' names and shapes from the model that asks for them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(ModelFiles(str(folder), folder))
        self.shapes: dict[str, tuple[int, ...]] = {}
        model, weights = build_model(self), Weights(self, open_backend("cpu", 1), None)
        model.declare(weights)
        if model.mtp and self.config.get("num_nextn_predict_layers"):
            MtpHead(self, model, model.mtp).declare(weights)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        self.shapes[name] = shape
        return _Unwritten(shape)


def write_random_model(folder: Path, config: dict[str, Any], dtype: str = "bfloat16") -> Path:
    """With a tokenizer that has a word for each id. Memory holds one shard at a time."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": dtype}))
    words = {f"w{token}": token for token in range(config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))

    shapes, homes, count = RandomCheckpoint(folder).shapes, {}, 0
    for name, shape in shapes.items():
        homes[name] = f"model-{count // _SHARD_WEIGHTS:05}.safetensors"
        count += math.prod(shape)
    for shard in set(homes.values()):
        names = [name for name, home in homes.items() if home == shard]
        save_file({name: _random(name, shapes[name], dtype) for name in names}, folder / shard)
    index = {"metadata": {"total_parameters": count}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _random(name: str, shape: tuple[int, ...], dtype: str) -> Array:
    """Sized so that logits and attention are far from flat. Drawing billions would take minutes."""
    if name.endswith("A_log"):
        pool = _pool(-3.0, 1.0, dtype)  # a slow decay, so that old tokens matter
    elif len(shape) == 1:
        pool = _pool(1.0, 0.2, dtype) if "norm" in name else _pool(0.0, 0.01, dtype)
    else:
        pool = _pool(0.0, 1.4 / shape[-1] ** 0.5, dtype)
    return np.resize(np.roll(pool, zlib.crc32(name.encode())), shape)


@cache
def _pool(mean: float, deviation: float, dtype: str) -> Array:
    return np.random.default_rng(0).normal(mean, deviation, _POOL).astype(_TYPES[dtype])
