"""From what a user calls a model to its checkpoint."""

import os
from pathlib import Path

from forerun.errors import ModelError, OptionError
from forerun.models.checkpoint import Checkpoint
from forerun.models.gguf.choice import choose, parts_of, unchosen
from forerun.models.gguf.header import MAGIC
from forerun.models.source import ModelFiles, locate

_GGUF = ".gguf"


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """`model` is a folder, a hub name, either with `:QUANT` after it, or a GGUF file."""
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        return _open_file(model, path.absolute(), revision)
    place, _, quant = model.rpartition(":")
    if place and quant and not os.path.isdir(path) and not os.path.isabs(quant):
        return _open_quant(model, place, quant, revision)
    if model.lower().endswith(_GGUF) and not os.path.isdir(path):
        raise ModelError(f"{model}: no such file; for one on the hub, write owner/repo:QUANT")
    files = locate(model, revision)
    if not files.listing(".safetensors") and (ggufs := files.listing(_GGUF)):
        raise unchosen(model, ggufs)
    return Checkpoint(files)


def _open_file(model: str, path: Path, revision: str | None) -> Checkpoint:
    if revision is not None:
        raise OptionError(f"revision is for hub models, and {model} is a file", "revision")
    files = ModelFiles(model, path.parent)
    # Other programs keep GGUFs under a hash, with no suffix.
    if path.suffix.lower() != _GGUF and b"".join(files.chunks(path.name, 0, len(MAGIC))) != MAGIC:
        raise ModelError(
            f"{model} is a file, and not a GGUF; give the folder that holds config.json"
        )
    return _open_gguf(model, files, path.name)


def _open_quant(model: str, place: str, quant: str, revision: str | None) -> Checkpoint:
    def needed(files: ModelFiles) -> list[str]:
        return parts_of(choose(place, quant, files.listing(_GGUF)))

    files = locate(place, revision, needed)
    return _open_gguf(model, files, needed(files)[0])


def _open_gguf(model: str, files: ModelFiles, filename: str) -> Checkpoint:
    from forerun.models.gguf.checkpoint import GgufCheckpoint  # the gguf package is slow to import

    return GgufCheckpoint(model, files, filename)
