"""One file of packed matrices: each starts on a page, and a checksum of it and its name ends it."""

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Sequence

import mmh3
import numpy as np

from forerun.backends.contract import Bytes, MappableMatrix
from forerun.models.weights import Progress

_PAGE_BYTES = 4096
# Linux caches a file in huge pages only where one write covers a whole one.
_CHUNK_BYTES = 8 << 20
_CHECKSUM_BYTES = 16
_HUGEPAGE, _POPULATE_READ, _COLLAPSE = 14, 22, 25  # Linux's advice; Python lacks the last two

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def mapped_bytes() -> int:
    """In this process. The system counts them as free memory."""
    return sum(map(len, _mappings))


class Entry:
    def __init__(self, name: str, matrices: Sequence[MappableMatrix]) -> None:
        self.name, self._matrices = name, matrices
        sizes = (it.bytes + -it.bytes % _PAGE_BYTES for it in matrices)
        *self._starts, self._end = itertools.accumulate(sizes, initial=0)
        self.bytes = self._end + _CHECKSUM_BYTES

    def adopt(self, file: int, is_checked: bool, on_progress: Progress | None) -> bool:
        """Gives the matrices their weights, or leaves them as they were if the file is damaged."""
        if os.fstat(file).st_size != self.bytes:
            return False
        mapping = _map(file)
        _read_in(mapping)
        data = np.frombuffer(mapping, np.uint8)
        if not (is_checked or self._is_sound(data, on_progress)):
            return False
        for matrix, start in zip(self._matrices, self._starts, strict=True):
            matrix.adopt(data[start : start + matrix.bytes])
        return True

    def write(self, file: int, reader: int, on_progress: Progress | None) -> None:
        """Each matrix moves into the file once it is there, so that none is in memory twice."""
        if hasattr(os, "posix_fallocate"):  # so that a full disk shows before any has moved
            os.posix_fallocate(file, 0, self.bytes)
        os.ftruncate(file, self.bytes)
        mapping, checksum = _map(reader), mmh3.mmh3_x64_128(self.name.encode())
        data, written, moved = np.frombuffer(mapping, np.uint8), 0, 0
        for chunk in self._chunks():
            checksum.update(chunk.data)
            _write_all(file, chunk.data)
            written += len(chunk)
            for matrix, start in zip(self._matrices[moved:], self._starts[moved:], strict=True):
                if start + matrix.bytes > written:
                    break
                matrix.adopt(data[start : start + matrix.bytes])
                moved += 1
            if on_progress:
                on_progress(written, self._end)
        _write_all(file, memoryview(checksum.digest()))
        _read_in(mapping)

    def _chunks(self) -> Iterator[Bytes]:
        chunk, filled = np.empty(_CHUNK_BYTES, np.uint8), 0
        for matrix in self._matrices:
            for rest in matrix.packed, np.zeros(-matrix.bytes % _PAGE_BYTES, np.uint8):
                while count := min(len(rest), _CHUNK_BYTES - filled):
                    chunk[filled : filled + count], rest = rest[:count], rest[count:]
                    if not (filled := (filled + count) % _CHUNK_BYTES):
                        yield chunk
        yield chunk[:filled]

    def _is_sound(self, data: Bytes, on_progress: Progress | None) -> bool:
        checksum = mmh3.mmh3_x64_128(self.name.encode())
        for start in range(0, self._end, _CHUNK_BYTES):
            checksum.update(data[start : (stop := min(start + _CHUNK_BYTES, self._end))].data)
            if on_progress:
                on_progress(stop, self._end)
        return checksum.digest() == data[self._end :].tobytes()


def _map(file: int) -> mmap.mmap:
    with contextlib.suppress(OSError):  # it lasts as long as the mapping, and says "in use"
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    _mappings.add(mapping := mmap.mmap(file, 0, access=mmap.ACCESS_READ))
    return mapping


def _read_in(mapping: mmap.mmap) -> None:
    """In huge pages where the system can. An error of the disk raises here, and not in a pass."""
    if sys.platform != "linux":
        return
    for advice in _HUGEPAGE, _POPULATE_READ, _COLLAPSE:
        try:
            for start in range(0, len(mapping), _CHUNK_BYTES):  # each call holds the GIL
                mapping.madvise(advice, start, _CHUNK_BYTES)
        except OSError as error:
            if advice == _POPULATE_READ and error.errno in (errno.EFAULT, errno.EIO):
                raise


def _write_all(file: int, data: memoryview) -> None:
    while data:
        data = data[os.write(file, data) :]
    os.close(os.dup(file))  # a network's file system reports a failed write only at a close
