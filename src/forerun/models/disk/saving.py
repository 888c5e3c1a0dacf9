"""Copies the pages of prompts out of the cache, for another thread to write."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from forerun.backends.contract import Bytes
from forerun.errors import type_and_message
from forerun.models.disk.folder import Folder
from forerun.models.disk.shelves import Shelf
from forerun.models.disk.worker import Worker
from forerun.pages import PAGE_TOKENS, PagePool, PageTable
from forerun.recurrent import StatePool
from forerun.sliding import SlidingPool

_MAX_QUEUED_BYTES = 256 << 20
_PAGE_NS = 1000  # by which a page counts as older than the one before, so that it is evicted first


@dataclass(slots=True)
class _Prompt:
    pages: int  # that it fills
    used_at: int
    offered: int = 0  # leading pages
    overwrites: bool = False
    is_refused: bool = False  # by the folder, and what follows a missing page is of no use


class _File(NamedTuple):
    shelf: Shelf
    page_hash: bytes
    used_at: int
    prompt: _Prompt


class Saver:
    """A page is copied as it is committed. While the disk is behind, its name waits in a backlog
    instead, and it is copied later if the cache still has it. So no step waits for the disk."""

    def __init__(
        self, folder: Folder, shelves: Sequence[Shelf], pool: PagePool, states: StatePool | None
    ) -> None:
        self._folder, self._shelves, self._pool, self._states = folder, shelves, pool, states
        self._prompts: dict[PageTable, _Prompt] = {}
        self._backlog: OrderedDict[str, _File] = OrderedDict()
        self._queued: OrderedDict[str, tuple[Future[None], int]] = OrderedDict()  # with its size
        self._queued_bytes = 0
        self._writer = Worker("forerun-cache-writer")
        self._writer.submit(folder.trim)

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def begin(self, table: PageTable, tokens: int) -> None:
        self._prompts[table] = _Prompt(tokens // PAGE_TOKENS, time.time_ns())

    def overwrite(self, table: PageTable) -> None:
        """One of its files was damaged, so those that it has not read may be too."""
        self._prompts[table].overwrites = True

    def end(self, table: PageTable) -> None:
        self._prompts.pop(table, None)

    def save(self, table: PageTable, tokens: Sequence[int], cached: int) -> None:
        """The table is about to advance to `cached`, which may free its sliding pages."""
        if not (prompt := self._prompts.get(table)):
            return
        pages = range(prompt.offered, min(cached // PAGE_TOKENS, prompt.pages))
        if not pages:
            return
        prompt.offered, hit = pages.stop, table.cached // PAGE_TOKENS
        files = [
            (at, _File(shelf, table.page_hash(tokens, at), prompt.used_at - at * _PAGE_NS, prompt))
            for at in pages
            for shelf in self._shelves
            if shelf.kind != "state" or at + 1 == hit or self._is_milestone(table, at + 1)
        ]
        uses = [(file.shelf.name(file.page_hash), file.used_at) for _, file in files]
        self._writer.submit(partial(self._folder.touch, uses))
        for (at, file), (name, _) in zip(files, uses, strict=True):
            is_new = at >= hit
            if not (is_new and prompt.overwrites) and self._folder.has(name, file.shelf.size):
                continue
            if is_new and self._has_room():
                self._copy(name, file, table.pages[at])
            else:
                self._backlog[name] = file

    def catch_up(self) -> None:
        """By one file, which replies hardly notice."""
        while self._backlog and self._has_room():
            name, file = self._backlog.popitem(last=False)
            if self._copy(name, file, self._pool.page_named(file.page_hash)):
                return

    def wait(self, seconds: float | None) -> None:
        """Until there is room to catch up."""
        if self._backlog and not self._has_room():
            self._writer.wait(next(iter(self._queued.values()))[0], seconds)

    def close(self) -> None:
        self._prompts.clear()
        while self._backlog:
            self.wait(None)
            name, file = self._backlog.popitem(last=False)
            self._copy(name, file, self._pool.page_named(file.page_hash))
        self._writer.close()

    def _is_milestone(self, table: PageTable, pages: int) -> bool:
        assert self._states
        return self._states.is_milestone(table, pages)

    def _has_room(self) -> bool:
        while self._queued and next(iter(self._queued.values()))[0].done():
            _, (_, size) = self._queued.popitem(last=False)
            self._queued_bytes -= size
        return not self._queued or self._queued_bytes < _MAX_QUEUED_BYTES

    def _place(self, file: _File, page: int | None) -> int | None:
        if self._states and file.shelf.kind == "state":
            return self._states.snapshots.state_named(file.page_hash)
        if page is not None and isinstance(self._pool, SlidingPool) and file.shelf.kind == "window":
            return self._pool.attached_to(page)
        return page

    def _copy(self, name: str, file: _File, page: int | None) -> bool:
        place = self._place(file, page)
        if place is None or name in self._queued or file.prompt.is_refused:
            return False
        try:
            parts = file.shelf.read(place)
        except Exception as error:  # such as for memory, and no reason to end a request
            self._folder.report_failure(type_and_message(error))
            file.prompt.is_refused = True
            return False
        written = self._writer.submit(partial(self._write, name, file, parts))
        self._queued[name] = written, file.shelf.size
        self._queued_bytes += file.shelf.size
        return True

    def _write(self, name: str, file: _File, parts: Sequence[Bytes]) -> None:
        """In the writer's thread."""
        if not (file.prompt.is_refused or self._folder.write(name, parts, file.used_at)):
            file.prompt.is_refused = True
