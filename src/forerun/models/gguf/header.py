"""A GGUF file's header. The gguf package's reader takes seconds over a large vocabulary."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from forerun.errors import ModelError
from forerun.models.gguf.metadata import Metadata

MAGIC = b"GGUF"
# Several times what published models need. They bound what a corrupt count can cost.
MAX_HEADER_BYTES = 64 << 20
_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 22
_MAX_DIMENSIONS = 4

_FEW, _RUN_BYTES = 64, 1 << 16

_STRING, _ARRAY = 8, 9
_NUMBERS: dict[int, np.dtype[Any]] = {
    code: np.dtype(f"<{letter}") for code, letter in enumerate("BbHhIif?  Qqd") if letter != " "
}
_LENGTH = struct.Struct("<Q")


class Listed(NamedTuple):
    """A tensor as the header lists it, unchecked."""

    name: str
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    type: int
    offset: int  # from the start of the data


class Header(NamedTuple):
    metadata: Metadata
    tensors: list[Listed]
    end: int


def read_header(name: str, chunks: Iterator[bytes], file_size: int) -> Header:
    """Takes no more of `chunks` than the header fills."""
    cursor = _Cursor(name, chunks, file_size)
    if (magic := cursor.take(min(len(MAGIC), file_size))) != MAGIC:
        found = f"starts with {magic!r}" if magic else "is empty"
        raise ModelError(f"{name} is not a GGUF file: it {found}")
    if (version := cursor.integer(4)) not in (2, 3):
        kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise ModelError(f"{name}: {kind} is not supported")
    tensor_count = cursor.count("tensors", 8, _MAX_ENTRIES)
    values: dict[str, object] = {}
    for _ in range(cursor.count("keys", 8, _MAX_ENTRIES)):
        [key] = cursor.strings(1)
        if key in values:
            raise cursor.corrupt(f"it has the key {key[:80]!r} twice")
        values[key] = _value(cursor)
    tensors = [_tensor(cursor) for _ in range(tensor_count)]
    return Header(Metadata(name, values), tensors, cursor.position)


def corrupt(name: str, reason: str) -> ModelError:
    return ModelError(f"{name} is truncated or corrupt: {reason}")


class _Cursor:
    def __init__(self, name: str, chunks: Iterator[bytes], file_size: int) -> None:
        self._name, self._chunks, self._file_size = name, chunks, file_size
        self._data = bytearray()
        self.position = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        self._reach(self.position)
        return bytes(self._data[start : self.position])

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, size: int, most: int) -> int:
        if (count := self.integer(size)) > most:
            raise self.corrupt(f"its header claims {count} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so they are taken in runs where they allow it."""
        strings: list[str] = []
        while left := count - len(strings):
            run = self._plain_run(left) if left > _FEW else []
            strings += run
            strings += self._one_by_one(min(left - len(run), 1 if len(run) > _FEW else 16 * _FEW))
        return strings

    def _plain_run(self, most: int) -> list[str]:
        """The next strings that have 1 to 255 bytes and no NUL, so that only lengths hold zeros."""
        data = np.frombuffer(self._data[self.position : self.position + _RUN_BYTES], np.uint8)
        places = np.flatnonzero(data == 0)
        zeros = places[: min(len(places) // 7, most) * 7].reshape(-1, 7)
        starts = zeros[:, 0] - 1
        ends = starts + _LENGTH.size + data[starts]
        fits = (starts == np.append(0, ends[:-1])) & (zeros[:, -1] == starts + 7)
        # The last has no successor to show that its text is free of zeros.
        if (count := int(np.argmin(np.append(fits, False))) - 1) < 1:
            return []
        data[starts[:count]] = 0
        try:
            text = data[_LENGTH.size : ends[count - 1]].tobytes().decode()
        except UnicodeDecodeError:
            return []
        self.position += int(ends[count - 1])
        return text.split("\0" * _LENGTH.size)

    def _one_by_one(self, count: int) -> list[str]:
        data, at, strings = self._data, self.position, []
        for _ in range(count):
            start = at + _LENGTH.size
            if start > len(data):
                self._reach(start)
            at = start + _LENGTH.unpack_from(data, at)[0]
            if at > len(data):
                self._reach(at)
            try:
                strings.append(data[start:at].decode())
            except UnicodeDecodeError:
                raise self.corrupt(f"the text at byte {start} is not UTF-8") from None
        self.position = at
        return strings

    def corrupt(self, reason: str) -> ModelError:
        return corrupt(self._name, reason)

    def _reach(self, end: int) -> None:
        if MAX_HEADER_BYTES < end <= self._file_size:
            raise self.corrupt(f"its header runs past {MAX_HEADER_BYTES >> 20} MiB")
        while len(self._data) < end:
            if end > self._file_size or (chunk := next(self._chunks, None)) is None:
                raise self.corrupt("its header runs past the end of the file")
            self._data += chunk


def _value(cursor: _Cursor) -> object:
    """A plain value, a list of strings, or an array of numbers."""
    code = cursor.integer(4)
    if code == _ARRAY:
        code = cursor.integer(4)
        return _items(cursor, code, cursor.count("items in one list", 8, _MAX_ITEMS))
    [value] = _items(cursor, code, 1)
    if isinstance(value, np.float32):
        return float(str(value))  # 0.6 as it was written, and not 0.60000002
    return value if isinstance(value, str) else value.item()


def _items(cursor: _Cursor, code: int, count: int) -> list[str] | np.ndarray:
    if code == _STRING:
        return cursor.strings(count)
    if code not in _NUMBERS:
        raise cursor.corrupt(f"a value before byte {cursor.position} has the unknown type {code}")
    return np.frombuffer(cursor.take(count * _NUMBERS[code].itemsize), _NUMBERS[code])


def _tensor(cursor: _Cursor) -> Listed:
    [name] = cursor.strings(1)
    if len(name) > 128 or not name.isprintable():
        raise cursor.corrupt(f"a tensor's name is {name[:40]!r}")
    rank = cursor.count(f"dimensions for {name}", 4, _MAX_DIMENSIONS)
    sizes = [cursor.integer(8) for _ in range(rank)]
    return Listed(name, tuple(reversed(sizes)), cursor.integer(4), cursor.integer(8))
