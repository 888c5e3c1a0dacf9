"""A digest of all that fixes a cache's bits. A page's hash adds its tokens and its salt."""

import hashlib
import json
import logging
import platform
import time
from typing import cast

import mmh3
import numpy as np

from forerun.backends.contract import PersistentBackend
from forerun.models.attention import AttentionShape
from forerun.models.disk.code import digest_of_code
from forerun.models.disk.folder import Folder
from forerun.models.runner import Runner
from forerun.models.source import FileVersion
from forerun.pages import PageTable

_DIGEST_BYTES = 16
_CHUNK_BYTES = 1 << 20
_PROBE_TOKENS = 4

_log = logging.getLogger("forerun")


def key_of(runner: Runner, folder: Folder) -> bytes | None:
    """None if a file has changed since it was loaded, which leaves no telling what was."""
    backend, model = cast(PersistentBackend, runner.backend), runner.model
    try:
        weights = [
            (it.config, it.quantization, [_digest(file, folder) for file in it.files])
            for it in runner.origins
        ]
    except OSError as error:
        _log.warning("prefix_cache_dir is not used: %s", error)
        return None
    mixers = dict.fromkeys(map(model.mixer_at, range(model.depth)))
    facts = {
        "weights": weights,
        "head": runner.head and type(runner.head.head).__name__,
        "cache": runner.kv.layout.format,
        "rope": [it.frequencies.tolist() for it in mixers if isinstance(it, AttentionShape)],
        "device": [type(backend).__name__, backend.isa, backend.arithmetic, platform.machine()],
        "code": [digest_of_code(type(model), type(backend)), np.__version__],
        "probe": _probe(runner),
    }
    return hashlib.sha256(json.dumps(facts, default=repr).encode()).digest()


def _digest(file: FileVersion, folder: Folder) -> str:
    """Of its contents, so that a copy has the same. The folder remembers it for the next start."""
    name, now = hashlib.sha256(ascii(file).encode()).hexdigest(), time.time_ns()
    if (known := folder.read(name, _DIGEST_BYTES)) is None:
        hasher = mmh3.mmh3_x64_128()
        with file.path.open("rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                hasher.update(chunk)
    if FileVersion.of(file.path) != file:
        raise OSError(f"{file.path} changed while the model loaded")
    if known is None:
        folder.write(name, [known := np.frombuffer(hasher.digest(), np.uint8)], now)
    folder.touch([(name, now)])
    return known.tobytes().hex()


def _probe(runner: Runner) -> str:
    """A few tokens' logits, for whatever rounds differently under the same names."""
    kv, table, count = runner.kv, PageTable(), min(_PROBE_TOKENS, runner.max_len)
    tokens = [at * runner.model.vocab_size // count for at in range(count)]
    try:
        kv.allocate(table, tokens)
        logits = runner.run([kv.chunk_slot(table, tokens, count)]).numpy()
        return hashlib.sha256(logits.tobytes()).hexdigest()
    finally:
        kv.free(table)
