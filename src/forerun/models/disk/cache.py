"""The files as the cache manager and the engine see them."""

import threading
from collections.abc import Sequence

from forerun.models.disk.folder import Folder
from forerun.models.disk.restoring import Restorer
from forerun.models.disk.saving import Saver
from forerun.models.disk.shelves import Shelf
from forerun.pages import PagePool, PageTable
from forerun.recurrent import StatePool

_WAIT_SECONDS = 0.02  # after which an idle engine looks for new requests


class DiskCache:
    """Only the engine's thread touches the device. Other threads move bytes to and from files."""

    def __init__(
        self, folder: Folder, shelves: Sequence[Shelf], pool: PagePool, states: StatePool | None
    ) -> None:
        """The shelf of pages comes first."""
        self.in_step = threading.RLock()  # `close` copies pages, which a step might reuse
        self.saver = Saver(folder, shelves, pool, states)
        self.restorer = Restorer(folder, shelves, pool, states, self.saver.overwrite)
        self._is_open = True

    def begin(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> None:
        if self._is_open:
            self.saver.begin(table, len(tokens))
            self.restorer.begin(table, tokens, max_hit_tokens)

    def end(self, table: PageTable) -> None:
        self.saver.end(table)
        self.restorer.end(table)

    def exchange(self) -> dict[PageTable, Exception]:
        """Between steps, moves what is ready. A table that the device fails must be freed."""
        self.saver.catch_up()
        if table := self.restorer.current:
            try:
                self.restorer.advance(table)
            except Exception as error:
                self.restorer.end(table)
                return {table: error}
        return {}

    def wait(self) -> None:
        """For an engine that has nothing to compute."""
        if table := self.restorer.current:
            self.restorer.wait(table, _WAIT_SECONDS)
        else:
            self.saver.wait(_WAIT_SECONDS)

    def close(self) -> None:
        with self.in_step:
            self._is_open = False
            self.restorer.close()
            self.saver.close()
