"""The cache's folder: which entries it holds, which can be trusted, and its bound.

`KEY.weights` is renamed into place and never changed. `KEY.json` beside it says what it holds and
how it stood when its checksum was last right, and its modification time is the entry's last use.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from forerun.models.disk.private import is_own_file, lock, make_private, open_private
from forerun.models.packed.entry import Entry
from forerun.models.weights import Progress

_OURS = re.compile(r"([0-9a-f]{64})\.(weights|json)")
_LOCK, _PARTIAL = "forerun.lock", "forerun.partial"
_STALLED_SECONDS = 10.0  # a process that was suspended must not hold up another's start


class Listed(NamedTuple):
    name: str
    bytes: int
    used_at: float
    is_in_use: bool
    label: Mapping[str, Any]


class Store:
    """Any method may raise OSError. The matrices are then as they were, or hold the same bits."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self.max_bytes = folder, max_bytes

    def prepare(self) -> None:
        if fault := make_private(self.folder):
            raise OSError(f"it {fault}")

    def adopt(self, entry: Entry, label: Mapping[str, str], on_progress: Progress | None) -> bool:
        """False if it has no such entry, or has deleted a damaged one."""
        try:
            file = open_private(self._weights(entry.name), os.O_RDONLY)
        except OSError:
            return False
        try:
            found = os.fstat(file)
            is_checked = self._record(entry.name).get("checked") == _stamp(found)
            is_sound = is_own_file(found) and entry.adopt(file, is_checked, on_progress)
        finally:
            os.close(file)
        with contextlib.suppress(OSError):  # a folder that is read-only still serves
            if not is_sound:
                self._remove(entry.name)
            elif is_checked:
                os.utime(self._json(entry.name))
            else:
                self._write_record(entry.name, label, found)
        return is_sound

    def save(self, entry: Entry, label: Mapping[str, str], on_progress: Progress | None) -> None:
        with self._locked():
            if self.adopt(entry, label, on_progress):  # another process was quicker
                return
            (partial := self.folder / _PARTIAL).unlink(missing_ok=True)  # of one that was killed
            self._make_room(entry.bytes)
            with contextlib.ExitStack() as afterwards:
                file = open_private(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400)
                afterwards.callback(partial.unlink, missing_ok=True)
                afterwards.callback(os.close, file)
                afterwards.callback(os.close, reader := open_private(partial, os.O_RDONLY))
                entry.write(file, reader, on_progress)
                # There is no fsync, since the first use after a power cut reads the checksum.
                partial.replace(self._weights(entry.name))
                self._write_record(entry.name, label, os.fstat(reader))

    def entries(self) -> list[Listed]:
        """The last to be used comes first."""
        listed = []
        for name in self._names():
            with contextlib.suppress(FileNotFoundError):
                found = self._weights(name).lstat()
                used_at = found.st_mtime
                with contextlib.suppress(OSError):
                    used_at = self._json(name).stat().st_mtime
                in_use = _is_in_use(self._weights(name))
                listed.append(Listed(name, found.st_size, used_at, in_use, self._record(name)))
        return sorted(listed, key=lambda it: -it.used_at)

    def clear(self) -> None:
        for name in self._names():
            self._remove(name)
        (self.folder / _PARTIAL).unlink(missing_ok=True)

    def _make_room(self, needed: int) -> None:
        entries = self.entries()
        for name in self._names() - {it.name for it in entries}:
            self._remove(name)
        used = sum(it.bytes for it in entries)
        half_of_disk = (shutil.disk_usage(self.folder).free + used) // 2
        excess = used + needed - min(self.max_bytes, half_of_disk)
        idle = [it for it in entries if not it.is_in_use]  # deleting the others would free nothing
        if excess > sum(it.bytes for it in idle):
            bound = "weight_cache_gb" if self.max_bytes < half_of_disk else "half of the free disk"
            raise OSError(f"{needed / 1e9:.2g} gigabytes more would pass {bound}")
        while excess > 0:
            self._remove((oldest := idle.pop()).name)
            excess -= oldest.bytes

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """It waits for as long as another writer advances."""
        self.prepare()  # the user may have deleted the folder
        file = open_private(self.folder / _LOCK, os.O_RDWR | os.O_CREAT)
        try:
            while True:
                before = self._last_write()
                try:
                    lock(file, _STALLED_SECONDS)
                    break
                except TimeoutError:
                    if self._last_write() == before:
                        raise
            yield
        finally:
            os.close(file)

    def _last_write(self) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / _PARTIAL).lstat().st_mtime_ns
        return None

    def _names(self) -> set[str]:
        with contextlib.suppress(FileNotFoundError):
            return {ours[1] for it in os.listdir(self.folder) if (ours := _OURS.fullmatch(it))}
        return set()

    def _record(self, name: str) -> dict[str, Any]:
        with (
            contextlib.suppress(OSError, ValueError, RecursionError),
            open(self._json(name), "rb", opener=open_private) as file,
        ):
            if isinstance(record := json.loads(file.read(1 << 16) or ""), dict):
                return record
        return {}

    def _write_record(self, name: str, label: Mapping[str, str], found: os.stat_result) -> None:
        """One that is torn costs a reading of the checksum."""
        with open(self._json(name), "w", opener=open_private) as file:
            file.write(json.dumps({**label, "checked": _stamp(found)}))

    def _remove(self, name: str) -> None:
        self._weights(name).unlink(missing_ok=True)
        self._json(name).unlink(missing_ok=True)

    def _weights(self, name: str) -> Path:
        return self.folder / f"{name}.weights"

    def _json(self, name: str) -> Path:
        return self.folder / f"{name}.json"


def _stamp(found: os.stat_result) -> list[int]:
    """Any write changes the ctime. After a reboot the bytes come from the disk, which may have
    lost some, and beside which the checksum costs little."""
    booted = int(psutil.boot_time())
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns, booted]


def _is_in_use(path: Path) -> bool:
    try:
        with open(path, "rb", opener=open_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
