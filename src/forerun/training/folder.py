"""The output folder: a head, and while it is unfinished, the work that it can resume from."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forerun.config.checks import brief
from forerun.errors import ForerunError
from forerun.models.heads.trained import VERSION, VERSION_KEY, fingerprint_matches

_PARTIAL = ".partial"


class TrainingError(ForerunError):
    """A head cannot be trained as asked."""


def kind_of(config: dict[str, Any]) -> str:
    return "block" if "dflash_config" in config else "mtp"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.weights = path / "model.safetensors"
        self.work = path / "unfinished"
        self._discarded = path / ".forerun-discarded"
        self.checkpoint = self.work / "trainer.safetensors"

    @property
    def is_finished(self) -> bool:
        return self.weights.exists() and not self.work.exists()

    def stored_config(self) -> dict[str, Any] | None:
        """None if there is nothing here yet. Refuses a folder that holds anything but a head."""
        if self.path.is_symlink() and not self.path.exists():
            raise TrainingError(f"{self.path} is a link to nothing; give a new folder as --output")
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise TrainingError(f"{self.path} is a file; give a new folder as --output")
        if {it.name for it in self.path.iterdir()} <= {self.config.name + _PARTIAL, "lost+found"}:
            return None
        with contextlib.suppress(OSError, ValueError):
            config = json.loads(self.config.read_bytes())
            if isinstance(config, dict) and VERSION_KEY in config:
                if config[VERSION_KEY] != VERSION:
                    raise TrainingError(f"{self.path} holds a head from a newer Forerun")
                return config
        raise TrainingError(f"{self.path} already holds something else; give a new folder")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TrainingError(f"another train-head is using {self.path}") from None
            yield
        finally:
            os.close(descriptor)

    def check(self, config: dict[str, Any]) -> None:
        """Refuses a folder that holds another job than this one."""
        stored = self.stored_config() or config
        if not fingerprint_matches(stored.get("fingerprint"), config["fingerprint"]):
            raise TrainingError(
                f"{self.path} holds a head for another model, {brief(stored.get('target'))}; "
                "give a new folder"
            )
        if (kind := kind_of(stored)) != kind_of(config):
            raise TrainingError(f"{self.path} holds a head of --kind {kind}; give a new folder")
        if not self.is_finished and stored.get("prompts") != config["prompts"]:
            raise TrainingError(f"{self.path} holds a head from other prompts; give a new folder")

    def claim(self, config: dict[str, Any]) -> None:
        """A resumed job keeps its head's config, and may change its minutes."""
        if not self.is_finished:
            stored = (self.stored_config() or config) | {"minutes": config.get("minutes")}
            self.write(self.config, json.dumps(stored, indent=1).encode())
            self.work.mkdir(exist_ok=True)
        shutil.rmtree(self._discarded, ignore_errors=True)

    def write(self, path: Path, content: bytes) -> None:
        """Leaves either the old file or the new one, whatever happens."""
        partial = path.with_name(path.name + _PARTIAL)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            raise TrainingError(
                f"cannot write {path}: {error.strerror}. What was saved before is whole, "
                "and the same command resumes"
            ) from error
        finally:
            partial.unlink(missing_ok=True)

    def finish(self) -> None:
        """Renamed first, so that a crash leaves no half of the work to resume from."""
        shutil.rmtree(self.work.rename(self._discarded))
