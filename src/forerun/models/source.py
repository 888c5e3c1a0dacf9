"""Where a model's files come from: a folder, or the Hugging Face hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub as hub  # loads its parts on first use, so a folder does not pay for them

from forerun.errors import ModelError, OptionError


class ModelFiles:
    """The files of one model, in a folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self._folder = folder

    def find(self, filename: str) -> Path | None:
        """The file's place on disk, or None if the model has no such file."""
        # Windows rules read both kinds of separator. Links are followed: the hub's cache is links.
        relative = PureWindowsPath(filename)
        if relative.anchor or ".." in relative.parts:
            raise ModelError(f"{self.name}: {filename!r} is outside the model's folder")
        path = self._folder / filename
        return path if os.path.isfile(path) else self._fetch(filename)

    def json(self, filename: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if the model has no such file."""
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"{self.name}: cannot read {filename}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.name}: {filename} must hold a JSON object")
        return content

    def _fetch(self, filename: str) -> Path | None:
        return None


class _HubFiles(ModelFiles):
    """One commit of a hub repository, downloaded file by file.

    Only the commit's listing says that a file is absent, never a failed request. The hub's client
    keeps the listing on disk, so a downloaded model starts without any request.
    """

    def __init__(self, name: str, snapshot: Path) -> None:
        super().__init__(name, snapshot)
        self._commit = snapshot.name
        self._listing = {
            file.path for file in hub.get_cached_repo_tree(name, revision=self._commit)
        }

    def _fetch(self, filename: str) -> Path | None:
        if filename not in self._listing:
            return None
        with _hub_errors(self.name, f"cannot download {filename}"):
            return Path(hub.hf_hub_download(self.name, filename, revision=self._commit))


def locate(model: str, revision: str | None = None) -> ModelFiles:
    """Open a folder or, if there is none of that name, a hub repository."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        if revision is not None:
            raise OptionError(f"revision is for hub models, and {model} is a folder", "revision")
        return ModelFiles(model, Path(path).absolute())
    if os.path.exists(path):
        raise ModelError(f"{model} is a file; give the folder that holds config.json")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ModelError(f"{model}: no such folder")
    with _hub_errors(model, "no such folder, and the hub request failed"):
        return _open_repository(model, revision)


def _open_repository(name: str, revision: str | None) -> ModelFiles:
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config, str):
        try:
            return _HubFiles(name, Path(config).parent)
        except CachedRepoTreeNotFoundError:
            revision = Path(config).parent.name  # stay with the commit that is on disk
    snapshot = Path(hub.snapshot_download(name, revision=revision, allow_patterns="config.json"))
    try:
        return _HubFiles(name, snapshot)
    except CachedRepoTreeNotFoundError:
        # The hub is out of reach, and another program downloaded this model with no listing.
        if any(snapshot.glob("*.safetensors")):
            return ModelFiles(name, snapshot)
        raise ModelError(f"{name} is only partly downloaded, and the hub is out of reach") from None


@contextmanager
def _hub_errors(name: str, failure: str) -> Iterator[None]:
    """Turn the hub client's errors, which run to many lines, into one line."""
    from huggingface_hub import errors

    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError as error:
        raise ModelError(f"{name!r} is neither a folder nor a hub name (owner/model)") from error
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name} is gated: accept its terms on the hub, then run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"{name}: no such folder or hub model (for a private one, run `hf auth login`)"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no such revision on the hub") from error
    except Exception as error:  # its HTTP and storage libraries share no narrower base
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = str(cause or error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"{name}: {failure}: {reason}") from error
