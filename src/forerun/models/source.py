"""Where a model's files come from: a folder, or the Hugging Face hub."""

import copy
import json
import logging
import os
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Self

import huggingface_hub as hub  # loads its parts on first use, so a folder does not pay for them

from forerun.errors import ModelError, OptionError
from forerun.models.hub_cache import stored_commit
from forerun.models.hub_errors import hub_errors

_CHUNK_BYTES = 1 << 20
_CONFIGS = ("config.json", "adapter_config.json")  # a repository has one or both


class FileVersion(NamedTuple):
    """A file as it now is. Any write changes its ctime, which no program can set back."""

    path: Path
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        found = path.stat()
        return cls(path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class ModelFiles:
    """The files of one model, in a folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.found: dict[str, Path] = {}  # so far
        self._folder = folder

    def afresh(self) -> Self:
        """For another model in the same place, which has found no file yet."""
        other = copy.copy(self)
        other.found = {}
        return other

    def find(self, filename: str) -> Path | None:
        """The file's place on disk, or None if the model has no such file."""
        # Windows rules read both kinds of separator. Links are followed: the hub's cache is links.
        relative = PureWindowsPath(filename)
        if relative.anchor or ".." in relative.parts:
            raise ModelError(f"{self.name}: {filename!r} is outside the model's folder")
        path = self._folder / filename
        if found := path if os.path.isfile(path) else self._fetch(filename):
            self.found[filename] = found
        return found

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

    def text(self, filename: str) -> str | None:
        path = self.find(filename)
        try:
            return None if path is None else path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"{self.name}: cannot read {filename}: {error}") from error

    def listing(self, suffix: str) -> list[str]:
        """The files with this suffix. Repositories keep a large model's parts one folder down."""
        paths = [*self._folder.glob(f"*{suffix}"), *self._folder.glob(f"*/*{suffix}")]
        return [path.relative_to(self._folder).as_posix() for path in paths]

    def is_on_disk(self, filename: str) -> bool:
        return os.path.isfile(self._folder / filename)

    def size(self, filename: str) -> int | None:
        """In bytes, or None if the model has no such file. It downloads nothing."""
        return os.path.getsize(self._folder / filename) if self.is_on_disk(filename) else None

    def chunks(self, filename: str, start: int, stop: int) -> Generator[bytes, None, None]:
        """A range of a file's bytes, read or downloaded only as far as they are taken."""
        try:
            with (self._folder / filename).open("rb") as file:
                file.seek(start)
                while chunk := file.read(min(_CHUNK_BYTES, stop - file.tell())):
                    yield chunk
        except OSError as error:
            raise ModelError(f"{self.name}: cannot read {filename}: {error.strerror}") from error

    def _fetch(self, filename: str) -> Path | None:
        return None


class _HubFiles(ModelFiles):
    """One commit of a hub repository, downloaded file by file.

    Only the commit's listing says that a file is absent, never a failed request. The hub's client
    keeps the listing on disk, so a downloaded model starts without any request.
    """

    def __init__(self, name: str, snapshot: Path, sizes: dict[str, int] | None = None) -> None:
        super().__init__(name, snapshot)
        self._commit = snapshot.name
        self._sizes = sizes or {
            file.path: file.size for file in hub.get_cached_repo_tree(name, revision=self._commit)
        }

    def listing(self, suffix: str) -> list[str]:
        return [filename for filename in self._sizes if filename.endswith(suffix)]

    def size(self, filename: str) -> int | None:
        return super().size(filename) if self.is_on_disk(filename) else self._sizes.get(filename)

    def chunks(self, filename: str, start: int, stop: int) -> Generator[bytes, None, None]:
        if self.is_on_disk(filename):
            yield from super().chunks(filename, start, stop)
            return
        from huggingface_hub import constants
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_stream_backoff,
        )

        url = hub.hf_hub_url(self.name, filename, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            hub_errors(self.name, filename),
            http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response,
        ):
            hf_raise_for_status(response)
            at = start if response.status_code == 206 else 0  # a mirror may ignore the range
            for chunk in response.iter_bytes(_CHUNK_BYTES):
                yield chunk[max(start - at, 0) : stop - at]
                at += len(chunk)
                if at >= stop:
                    return

    def _fetch(self, filename: str) -> Path | None:
        if filename not in self._sizes:
            return None
        with hub_errors(self.name, filename):
            return Path(hub.hf_hub_download(self.name, filename, revision=self._commit))


Needed = Callable[[ModelFiles], list[str]]


def locate(model: str, revision: str | None = None, needed: Needed | None = None) -> ModelFiles:
    """Open a folder or, if there is none of that name, a hub repository.

    `needed` picks the files of a model that has no config.json, or raises a ModelError.
    """
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        if revision is not None:
            raise OptionError(f"revision is for hub models, and {model} is a folder", "revision")
        return ModelFiles(model, Path(path).absolute())
    if os.path.exists(path):
        raise ModelError(f"{model} is a file; give the folder that holds config.json")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ModelError(f"{model}: no such folder")
    if stored := stored_commit(model, revision):
        files = _HubFiles(model, *stored)
        with suppress(ModelError):
            if all(map(files.is_on_disk, needed(files) if needed else ["config.json"])):
                return files
    with hub_errors(model, revision=revision):
        if needed:
            return _open_for(model, revision, needed)
        return _open_repository(model, revision)


def _open_for(name: str, revision: str | None, needed: Needed) -> ModelFiles:
    """The commit on disk if it has the needed files, and otherwise the hub's newest."""
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

    def listed(local_files_only: bool) -> ModelFiles:
        snapshot = _snapshot(name, revision, ignore_patterns="*", local_files_only=local_files_only)
        try:
            return _HubFiles(name, snapshot)
        except CachedRepoTreeNotFoundError:  # another program downloaded it, with no listing
            return ModelFiles(name, snapshot)

    with suppress(LocalEntryNotFoundError, ModelError):
        files = listed(local_files_only=True)
        if all(map(files.is_on_disk, needed(files))):
            return files
    files = listed(local_files_only=False)
    if not isinstance(files, _HubFiles):
        raise ModelError(f"{name}: that file is not downloaded, and the hub is out of reach")
    return files


def _open_repository(name: str, revision: str | None) -> ModelFiles:
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

    cached = (hub.try_to_load_from_cache(name, it, revision=revision) for it in _CONFIGS)
    wanted, config = revision, next((it for it in cached if isinstance(it, str)), None)
    if isinstance(config, str):
        try:
            return _HubFiles(name, Path(config).parent)
        except CachedRepoTreeNotFoundError:
            wanted = Path(config).parent.name  # stay with the commit that is on disk
    try:
        snapshot = _snapshot(name, wanted, allow_patterns="config.json")
    except LocalEntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        if response and response.status_code == 404 and "/tree/" in response.url.path:
            return _open_served_commit(name, revision)
        raise
    with suppress(CachedRepoTreeNotFoundError):
        return _HubFiles(name, snapshot)
    # There is no listing to be had, and another program downloaded this model with none.
    has_weights = any(snapshot.glob("*.safetensors"))
    if not (has_weights and (snapshot / "tokenizer.json").exists()):
        with suppress(CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
            return _open_served_commit(name, revision)
    if not has_weights:
        raise ModelError(f"{name} is only partly downloaded, and the hub is out of reach")
    return ModelFiles(name, snapshot)


def _open_served_commit(name: str, revision: str | None) -> ModelFiles:
    """A mirror may name a newer commit than it can list. Its files say which one it has."""
    commit = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent.name
    return _HubFiles(name, _snapshot(name, commit, allow_patterns="config.json"))


def _snapshot(name: str, revision: str | None, **options: Any) -> Path:
    """Stores a commit's listing. The client warns if no file is fetched too, which is no fault."""
    log = logging.getLogger(hub.snapshot_download.__module__)

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")

    log.addFilter(is_news)
    try:
        return Path(str(hub.snapshot_download(name, revision=revision, **options)))
    finally:
        log.removeFilter(is_news)
