"""Fills a model's matrices from the cache, or from its checkpoint and then saves them."""

import hashlib
import importlib.util
import json
import logging
import platform
from pathlib import Path
from typing import cast

import numpy as np

from forerun.backends.contract import Backend, MappableMatrix
from forerun.config.weight_cache import WeightCache
from forerun.models.disk.code import digest_of_code
from forerun.models.disk.private import reason_of
from forerun.models.model import Model
from forerun.models.packed.entry import Entry
from forerun.models.packed.store import Store
from forerun.models.source import FileVersion
from forerun.models.weights import Progress, Quantization, Weights

_MIN_BYTES = 16 << 20  # less is packed in a few milliseconds

_log = logging.getLogger("forerun")


def load_weights(
    weights: Weights,
    quantization: Quantization,
    model: Model,
    backend: Backend,
    cache: WeightCache,
    on_load: Progress | None,
) -> None:
    """No fault of the cache raises."""
    is_wanted = cache.is_on and weights.bytes >= _MIN_BYTES
    if not (is_wanted and all(hasattr(it, "adopt") for it in weights.matrices)):
        return weights.load(on_load)
    checkpoint, store = weights.checkpoint, Store(cache.folder, cache.max_bytes)
    label = {"model": checkpoint.name, "format": quantization or "as stored", "isa": backend.isa}
    try:
        files = checkpoint.weight_files()
        key = _key(weights, files, quantization, model, backend)
        entry = Entry(key, cast(list[MappableMatrix], weights.matrices))
        store.prepare()
    except OSError as error:
        _report(store, error)
        return weights.load(on_load)
    try:
        if store.adopt(entry, label, on_load):
            return
    except OSError as error:
        _report(store, error)
        return weights.load(on_load)
    weights.load(on_load)
    try:
        if any(FileVersion.of(it.path) != it for it in files):
            raise OSError("the model changed while it loaded")
        store.save(entry, label, on_load)
    except OSError as error:
        _report(store, error)


def _key(
    weights: Weights,
    files: list[FileVersion],
    quantization: Quantization,
    model: Model,
    backend: Backend,
) -> str:
    # A family chooses the rows of its matrices, and its pass is what int4 is fitted to.
    code = digest_of_code(type(backend), type(model), model.built_by)
    facts = {
        "files": [it._replace(path=it.path.resolve()) for it in files],
        "config": weights.checkpoint.config,
        "matrices": [quantization, weights.recipe, weights.splits, model.spellings],
        "device": [type(backend).__name__, backend.isa, platform.machine()],
        "code": [code, np.__version__, _dequantizers()],
    }
    return hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()


def _dequantizers() -> str | None:
    """The gguf package's, without the time that its import or its version would take."""
    spec = importlib.util.find_spec("gguf")
    source = spec and spec.origin and Path(spec.origin).with_name("quants.py")
    return hashlib.sha256(source.read_bytes()).hexdigest() if source and source.exists() else None


def _report(store: Store, error: OSError) -> None:
    _log.warning(
        "the weight cache %s is not used, so the next start is no quicker: %s",
        store.folder,
        reason_of(error),
    )
