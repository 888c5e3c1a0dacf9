"""Extends a prefix hit from the files, which another thread reads while the steps go on."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.backends.contract import Bytes
from forerun.models.disk.folder import Folder
from forerun.models.disk.shelves import Shelf
from forerun.models.disk.worker import Worker
from forerun.pages import PAGE_TOKENS, PagePool, PageTable
from forerun.recurrent import StatePool
from forerun.sliding import SlidingPool

_READ_AHEAD_BYTES = 64 << 20  # which also bounds what one step copies


class _File(NamedTuple):
    shelf: Shelf
    page: int  # counted from the start of the sequence


@dataclass(slots=True)
class _Restore:
    table: PageTable
    tokens: Sequence[int]
    filled: int  # leading pages that have their bytes
    end: int  # the pages that the hit will have. Before a plan, the most that it may
    unread: deque[_File] = field(default_factory=deque)
    reading: deque[tuple[_File, Future[Bytes | None]]] = field(default_factory=deque)
    held: dict[_File, Bytes] = field(default_factory=dict)  # the window, or the snapshot
    failed: set[_File] = field(default_factory=set)

    @property
    def start(self) -> int:
        return self.table.cached // PAGE_TOKENS

    def name_of(self, file: _File) -> str:
        return file.shelf.name(self.table.page_hash(self.tokens, file.page))

    def stop_reading(self) -> None:
        while self.reading:
            self.reading.pop()[1].cancel()


class Restorer:
    """Files go into the table's own pages, past its cached tokens, and the table advances only
    once all have come. Until then it can give up at any point, and compute the tokens instead."""

    def __init__(
        self,
        folder: Folder,
        shelves: Sequence[Shelf],
        pool: PagePool,
        states: StatePool | None,
        on_damage: Callable[[PageTable], None],
    ) -> None:
        self._folder, self._pool, self._states, self._on_damage = folder, pool, states, on_damage
        self._pages, *self._others = shelves
        self._restores: dict[PageTable, _Restore] = {}  # served in this order
        self._reader = Worker("forerun-cache-reader")

    def __contains__(self, table: PageTable) -> bool:
        return table in self._restores

    @property
    def current(self) -> PageTable | None:
        return next(iter(self._restores), None)

    def begin(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> None:
        """The table has its hit from memory, and pages for all of `tokens`."""
        restore = _Restore(
            table, tokens, table.cached // PAGE_TOKENS, max_hit_tokens // PAGE_TOKENS
        )
        self._restores[table] = restore
        self._plan(restore)

    def end(self, table: PageTable) -> None:
        if restore := self._restores.pop(table, None):
            restore.stop_reading()

    def brings(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> bool:
        """Whether another table is reading pages that this one could share."""
        return any(
            it.start < max_hit_tokens // PAGE_TOKENS
            and table.page_hash(tokens, it.start) == it.table.page_hashes[it.start]
            for it in self._restores.values()
        )

    def advance(self, table: PageTable) -> None:
        restore = self._restores[table]
        while restore.reading and restore.reading[0][1].done():
            file, read = restore.reading.popleft()
            if read.exception() or (data := read.result()) is None:
                restore.failed.add(file)
                self._on_damage(table)
                return self._plan(restore)
            if file.shelf is self._pages:
                file.shelf.write(data, table.pages[file.page])
                restore.filled += 1
            else:
                restore.held[file] = data
        self._read_ahead(restore)
        if not restore.reading:
            self._finish(restore)

    def wait(self, table: PageTable, seconds: float) -> None:
        if reading := self._restores[table].reading:
            self._reader.wait(reading[0][1], seconds)

    def close(self) -> None:
        for table in list(self._restores):
            self.end(table)
        self._reader.close()

    def _plan(self, restore: _Restore) -> None:
        """Finds the longest hit that has all of its files."""

        @functools.cache
        def exists(file: _File) -> bool:
            is_there = self._folder.has(restore.name_of(file), file.shelf.size)
            return is_there and file not in restore.failed

        restore.stop_reading()
        restore.held.clear()
        shared = min(restore.filled, restore.end)
        while shared < restore.end and exists(_File(self._pages, shared)):
            shared += 1
        end = shared
        while end > restore.start and not all(map(exists, self._needs(restore, end))):
            end -= 1
        if self._states and shared > end + 1:  # so that the next prompt to part here need not wait
            self._states.branch(restore.table, shared)
        if end == restore.start:
            return self.end(restore.table)
        pages = (_File(self._pages, page) for page in range(restore.filled, end))
        restore.end, restore.unread = end, deque(itertools.chain(pages, self._needs(restore, end)))

    def _needs(self, restore: _Restore, end: int) -> Iterator[_File]:
        """What a hit of `end` pages needs beside them: a window, or a snapshot."""
        first = end - 1
        if isinstance(self._pool, SlidingPool):
            first = max(self._pool.pages_before_window(end * PAGE_TOKENS), restore.start)
        return (_File(shelf, page) for shelf in self._others for page in range(first, end))

    def _read_ahead(self, restore: _Restore) -> None:
        ahead = sum(file.shelf.size for file, _ in restore.reading)
        while restore.unread and (not restore.reading or ahead < _READ_AHEAD_BYTES):
            file = restore.unread.popleft()
            read = functools.partial(self._folder.read, restore.name_of(file), file.shelf.size)
            restore.reading.append((file, self._reader.submit(read)))
            ahead += file.shelf.size

    def _finish(self, restore: _Restore) -> None:
        """A sequence has reserved only one window, so it leaves the old before it takes the new."""
        table, tokens, pool = restore.table, restore.tokens, self._pool
        fills = {
            file.page: functools.partial(file.shelf.write, data)
            for file, data in restore.held.items()
        }
        if self._states and not self._states.skip(
            table, tokens, restore.end, fills[restore.end - 1]
        ):
            return  # until a state is free
        pool.advance(table, tokens, restore.end * PAGE_TOKENS)
        if isinstance(pool, SlidingPool):
            for page, fill in fills.items():
                pool.fill(table.pages[page], fill)
        self.end(table)
