"""A private folder of checksummed files, within a bound that several processes may share.

A file is its bytes and then a checksum of them and of its name. Its modification time is its last
use. Writers take turns under a lock, and rename each file into place, so readers need none.
"""

import contextlib
import errno
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import mmh3
import numpy as np

from forerun.backends.contract import Bytes
from forerun.errors import OptionError
from forerun.models.disk.private import is_own_file, lock, make_private, open_private, reason_of

_FILES = "entries"  # inside the user's folder, which may let others list it
_LEDGER, _PARTIAL = "usage", "partial"
_ENTRY = re.compile("[0-9a-f]{64}")
_CHECKSUM_BYTES = 16
_BLOCK_BYTES = 4096
_SLICE_BYTES = 1 << 20  # hashed at a time, since that holds the GIL
_REFILL = 0.9  # of the bound, to which eviction goes, so that the folder is seldom listed
_LOCK_SECONDS = 10.0  # a process that was suspended must not hold up another's exit
_CLOCK_SKEW_NS = 3600 * 10**9
_UNWRITABLE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT)

_log = logging.getLogger("forerun")


class Folder:
    """Once it is open, no fault of the disk raises: a read misses, and a write is dropped."""

    def __init__(self, path: str, max_bytes: int) -> None:
        self._root = Path(os.path.expanduser(path)).absolute()
        self._files = self._root / _FILES
        self._max_bytes = max_bytes
        self._reported: set[str] = set()
        try:
            self._prepare()
        except OSError as error:
            if error.errno not in _UNWRITABLE and not os.path.isdir(self._root):
                reason = "it is a file" if os.path.isfile(self._root) else reason_of(error)
                raise self._refusal(f"cannot be made: {reason}") from None
            self.report_failure(reason_of(error))

    def has(self, name: str, size: int) -> bool:
        try:
            return _fits(os.lstat(f"{self._files}/{name}"), size)
        except OSError:
            return False

    def read(self, name: str, size: int) -> Bytes | None:
        """A damaged file is deleted."""
        path, data = self._files / name, np.empty(size, np.uint8)
        try:
            with open(path, "rb", opener=open_private) as file:
                if not _fits(os.fstat(file.fileno()), size):
                    return None
                checksum = mmh3.mmh3_x64_128(name.encode())
                for part in _slices([data]):
                    file.readinto(part)
                    checksum.update(part)
                if file.read() == checksum.digest():
                    return data
            self._report("damage", "has a damaged file, whose tokens are computed again")
            path.unlink()
        except OSError:
            pass
        return None

    def write(self, name: str, parts: Sequence[Bytes], used_at: int) -> bool:
        """It evicts only files that were last used before `used_at`, in nanoseconds."""
        size = _on_disk(sum(map(len, parts)) + _CHECKSUM_BYTES)
        with self._faults_reported(), self._ledger() as ledger:
            used = _read_count(ledger)
            if used is None or used + size > self._max_bytes:
                used = self._evict(size, used_at)
            fits = used + size <= self._max_bytes
            _write_count(ledger, used + size * fits)  # first, so that a crash leaves it too high
            if fits:
                self._put(name, parts, used_at)
                return True
            self._report("bound", "has no room for all of a prompt; raise prefix_cache_gb")
        return False

    def touch(self, uses: Iterable[tuple[str, int]]) -> None:
        for name, used_at in uses:
            with contextlib.suppress(OSError):
                if _last_use(os.lstat(path := f"{self._files}/{name}")) < used_at:
                    os.utime(path, ns=(used_at, used_at), follow_symlinks=False)

    def trim(self) -> None:
        """Counts the files anew, and obeys a bound that is lower than the last one."""
        with self._faults_reported(), self._ledger() as ledger:
            _write_count(ledger, self._evict(0, time.time_ns() + _CLOCK_SKEW_NS))

    def report_failure(self, reason: str) -> None:
        self._report("write", f"cannot be written, so new prompts may not be kept: {reason}")

    def _prepare(self) -> None:
        for folder in (self._root, self._files):
            if fault := make_private(folder):
                which = "" if folder == self._root else f"holds {_FILES}/, which "
                raise self._refusal(which + fault)

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        """The locked file that counts the bytes in use."""
        self._prepare()  # the user may have cleared the cache
        ledger = open_private(self._files / _LEDGER, os.O_RDWR | os.O_CREAT)
        try:
            lock(ledger, _LOCK_SECONDS)
            yield ledger
        finally:
            os.close(ledger)

    @contextlib.contextmanager
    def _faults_reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.report_failure(reason_of(error))
        except OptionError as error:
            self.report_failure(str(error))

    def _evict(self, needed: int, before: int) -> int:
        """Makes room for `needed` bytes if it can, and gives the bytes then in use."""
        (self._files / _PARTIAL).unlink(missing_ok=True)  # of a writer that was killed
        files = []
        for entry in os.scandir(self._files):
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    found = entry.stat()
                    files.append((_last_use(found), _on_disk(found.st_size), entry.path))
        used = _BLOCK_BYTES + sum(size for _, size, _ in files)
        older = sorted(file for file in files if file[0] < before)
        if 0 < used + needed - self._max_bytes <= sum(size for _, size, _ in older):
            for _, size, path in older:
                Path(path).unlink(missing_ok=True)
                used -= size
                if used + needed <= _REFILL * self._max_bytes:
                    break
        return used

    def _put(self, name: str, parts: Sequence[Bytes], used_at: int) -> None:
        """There is no fsync, since the checksum finds what a power cut leaves."""
        partial, checksum = self._files / _PARTIAL, mmh3.mmh3_x64_128(name.encode())
        try:
            with open(partial, "wb", opener=open_private) as file:
                for part in _slices(parts):
                    checksum.update(part)
                    file.write(part)
                file.write(checksum.digest())
            os.utime(partial, ns=(used_at, used_at))
            partial.replace(self._files / name)
        finally:
            partial.unlink(missing_ok=True)

    def _report(self, kind: str, message: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            _log.warning("prefix_cache_dir %s %s", self._root, message)

    def _refusal(self, message: str) -> OptionError:
        return OptionError(f"prefix_cache_dir {self._root} {message}", "prefix_cache_dir")


def _read_count(ledger: int) -> int | None:
    text = os.pread(ledger, 20, 0)
    return int(text) if len(text) == 20 and text.isdigit() else None


def _write_count(ledger: int, count: int) -> None:
    os.pwrite(ledger, b"%020d" % count, 0)


def _fits(found: os.stat_result, size: int) -> bool:
    return is_own_file(found) and found.st_size == size + _CHECKSUM_BYTES


def _last_use(found: os.stat_result) -> int:
    """A time in the future would otherwise keep its file for ever."""
    return found.st_mtime_ns if found.st_mtime_ns < time.time_ns() + _CLOCK_SKEW_NS else 0


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _slices(parts: Iterable[Bytes]) -> Iterator[memoryview]:
    for part in parts:
        for start in range(0, len(part), _SLICE_BYTES):
            yield part.data[start : start + _SLICE_BYTES]
