"""A job's output file, which stays in order and loses no row, at whatever moment the job stops."""

import contextlib
import fcntl
import heapq
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, TextIO

from forerun.errors import ForerunError

_TEMPORARY = "forerun-tmp"


class ResultFile:
    """Rows are appended. Those that belong further up, in a gap or in place of a bad row, collect
    in a second file, and a merged copy then replaces the output in one step."""

    def __init__(self, file: TextIO) -> None:
        self.name, self.path = file.name, Path(file.name).resolve()
        self._file, self._last = file, 0
        self._inserts: TextIO | None = None
        self._inserts_path = self.beside("forerun-inserts")
        self._lock(file)
        if not os.path.samestat(os.fstat(file.fileno()), self.path.stat()):  # merged meanwhile
            raise self._taken()

    def beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{suffix}")

    def clear(self) -> None:
        self._file.truncate(0)
        os.fsync(self._file.fileno())  # before a journal can name another job
        self._inserts_path.unlink(missing_ok=True)
        self.beside(_TEMPORARY).unlink(missing_ok=True)

    def recover(self) -> set[int]:
        """Tidies what a crash left, and gives the line numbers of the good rows."""
        good, size, end = set(), 0, 0
        if self._inserts_path.exists():
            self._merge()
        for row in _read(self.path):
            self._last, size, end = row.number, size + len(row.line), row.end
            if row.is_good:
                good.add(row.number)
        if size == end:
            self._file.truncate(end)
        else:
            self._merge()
        return good

    def file_for(self, number: int) -> TextIO:
        """Where to append the result of this line. Numbers must come in rising order."""
        if number > self._last:
            self.settle()
            return self._file
        if not self._inserts:
            self._inserts = self._inserts_path.open("a", encoding="utf-8")
            shutil.copymode(self.path, self._inserts_path)
        return self._inserts

    def settle(self) -> None:
        if self._inserts:
            self._inserts.close()
            self._merge()
            self._inserts = None

    def close(self) -> None:
        try:
            self.settle()
        finally:
            self._file.close()

    def _merge(self) -> None:
        sources = [_read(path) for path in (self.path, self._inserts_path) if path.exists()]
        by_number = attrgetter("number")
        with contextlib.ExitStack() as undo:
            with replacing(self.path) as copy:
                file = undo.enter_context(open(copy.name, "a", encoding="utf-8"))
                self._lock(file)  # before it has the output's name
                for _, rows in itertools.groupby(heapq.merge(*sources, key=by_number), by_number):
                    *_, newest = rows
                    copy.write(newest.line.decode())
            undo.pop_all()
        self._file, replaced = file, self._file
        replaced.close()
        self._inserts_path.unlink(missing_ok=True)

    def _lock(self, file: TextIO) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._taken() from None
        except OSError:
            pass  # some network file systems have no locks

    def _taken(self) -> ForerunError:
        return ForerunError(f"another run is writing {self.name}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    temporary = path.with_name(f"{path.name}.{_TEMPORARY}")
    try:
        with temporary.open("w", encoding="utf-8") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


class _Row(NamedTuple):
    number: int
    is_good: bool
    line: bytes
    end: int  # in its file


def _read(path: Path) -> Iterator[_Row]:
    last = 0
    with path.open("rb") as file:
        for line in file:
            try:
                fields = json.loads(line.decode())
                number = int(fields["line"])
            except (ValueError, LookupError, TypeError):
                continue  # a crash or a full disk tore it
            if line.endswith(b"\n") and number > last:
                yield _Row(last := number, not fields.get("error"), line, file.tell())
