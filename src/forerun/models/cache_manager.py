"""The one owner of cached state: a model's, and its drafter's. Nothing else edits a pool."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import (
    Backend,
    Cache,
    CacheShape,
    RecurrentBackend,
    RecurrentCache,
    RecurrentShape,
    Releasing,
    States,
)
from forerun.batch import Slot, SlotTable
from forerun.models.cache_layout import CacheLayout, CacheSpec, KvSpec, LayerCache
from forerun.models.disk.cache import DiskCache
from forerun.models.disk.folder import Folder
from forerun.models.disk.shelves import Kind, Shelf
from forerun.pages import PAGE_TOKENS, PagePool, PageTable
from forerun.recurrent import StatePool
from forerun.sliding import SlidingPool

# A later prompt may leave this one anywhere, and then computes from the snapshot before.
_DISK_SNAPSHOT_PAGES = 16
# Free ones that keep their memory, so that a short request waits for none.
_READY_PAGES, _READY_STATES = 4, 2
# Of pages, until the engine has long been idle. A virtual machine takes up to a second for a
# gigabyte that it has given back, which is a tenth of the time of the prefill that fills it.
_WARM_BYTES = 256 << 20


class StateGroup(Protocol):
    """Cached state that is no keys and values, such as a draft head's hidden states."""

    def commit(self, table: PageTable, first_state: int, rows: Sequence[int]) -> None:
        """These rows of the last pass are about to follow the table's cached tokens."""

    def fork(self, source: PageTable, table: PageTable) -> None: ...


class KVCacheManager:
    """One page table names a sequence's part of every group, so they cannot fall out of step.

    A draft head is one more group. A draft model lags behind its target, so it has a pool of its
    own, `draft`, and its tables are freed and audited with those that they belong to.
    """

    def __init__(
        self, backend: Backend, layout: CacheLayout, pool: PagePool, states: StatePool | None = None
    ) -> None:
        self.layout, self.pool, self.states = layout, pool, states
        self.draft: KVCacheManager | None = None
        self.disk: DiskCache | None = None
        self.state_groups: list[StateGroup] = []
        self._backend = backend
        self._sliding_pool = pool if isinstance(pool, SlidingPool) else None
        self._caches: list[Cache] = []
        self._page_states: list[States] = []
        self._sliding_caches: list[Cache] = []
        self._recurrent_caches: list[RecurrentCache] = []
        groups = {
            spec: iter(self._new_group(spec, count))
            for spec, count in Counter(layout.specs).items()
        }
        self.layers = [next(groups[spec]) for spec in layout.specs]

    @property
    def capacity(self) -> int:
        """In tokens."""
        return self.pool.count * PAGE_TOKENS

    def usage(self) -> tuple[int, int, int]:
        """The pages in all, those held and those idle: the full layers', if there are any."""
        if self._sliding_pool and not self.layout.page_bytes:
            return self._sliding_pool.sliding_usage()
        return self.pool.usage()

    def new_cache(self, shape: CacheShape) -> Cache:
        self._caches.append(self._backend.cache(shape, self.layout.format, self.pool.count))
        return self._caches[-1]

    def new_states(self, more_rows: int, width: int) -> States:
        """Its leading rows belong to the pages, one to each."""
        self._page_states.append(self._backend.states(self.pool.count + more_rows, width))
        return self._page_states[-1]

    @property
    def is_persistent(self) -> bool:
        """Whether its backend lets it go to a disk."""
        parts = [part for own in self._parts().values() for part in own]
        return all(hasattr(part, "read") and hasattr(part, "write") for part in parts)

    def use_disk(self, folder: Folder, key: bytes) -> DiskCache:
        shelves = [Shelf(key, kind, parts) for kind, parts in self._parts().items()]
        if self.states:
            is_cheap = self.layout.state_bytes <= self.layout.page_bytes
            self.states.snapshots.stride = 1 if is_cheap else _DISK_SNAPSHOT_PAGES
        self.disk = DiskCache(folder, shelves, self.pool, self.states)
        return self.disk

    def slot_table(self, slots: Sequence[Slot]) -> SlotTable:
        """For a pass of the model that is about to run."""
        layout = self.layout
        pages = self._sliding_pool.attach(slots) if self._sliding_pool else None
        if pages and layout.batch_window:
            slots = [slot._replace(pages=own) for slot, own in zip(slots, pages, strict=True)]
        table = SlotTable.of(slots, layout.batch_window)
        if layout.layer_windows:
            table = table.with_sliding(pages or [it.pages for it in slots], layout.layer_windows)
        return replace(table, recurrence=self.states.recurrence(slots)) if self.states else table

    def pages_of(self, spec: KvSpec, pages: Sequence[int]) -> Sequence[int]:
        """Where layers of this kind keep what a table's pages hold."""
        pool = self._sliding_pool
        return pool.sliding_pages(pages) if pool and self.layout.is_sliding(spec) else pages

    def chunk_slot(self, table: PageTable, tokens: Sequence[int], outputs: int) -> Slot:
        """For a pass of this chunk alone, while nothing else is reserved."""
        if not self.reserve_state(table, rows=0):
            raise AssertionError("another sequence holds the spare state")
        return Slot(tokens, table.cached, table.pages, outputs, table=table)

    def prefix_hit(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> int:
        """How many of `tokens[:max_hit_tokens]` an empty table would start with."""
        pages = len(self.pool.hits(table, tokens, max_hit_tokens))
        return (self.states.snapshots.longest(table, pages) if self.states else pages) * PAGE_TOKENS

    def is_restoring(self, table: PageTable) -> bool:
        """While it is, the rest of its prefix hit is coming from the disk, and it must not run."""
        return self.disk is not None and table in self.disk.restorer

    def defers(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> bool:
        """Whether an empty table should wait, for a longer prefix hit."""
        if self.disk and self.disk.restorer.brings(table, tokens, max_hit_tokens):
            return True
        return self._defers_for_snapshot(table, tokens, max_hit_tokens)

    def allocate(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int = 0) -> bool:
        """Makes room for `tokens`, or changes nothing. An empty table takes its prefix hit."""
        if table.pages:
            return self.pool.grow(table, len(tokens))
        if not self._admit(table, tokens, max_hit_tokens):
            return False
        if self.disk:
            self.disk.begin(table, tokens, max_hit_tokens)
        return True

    def reserve_state(self, table: PageTable, rows: int) -> bool:
        """What recurrent layers need for a draft of `rows`, or with none for a chunk."""
        return not self.states or self.states.reserve(table, rows)

    def reserve(self, table: PageTable, rows: int) -> bool:
        """Makes room for a draft's rows past the cached tokens, if there is any."""
        return self.reserve_pages(table, rows) and self.reserve_state(table, rows)

    def reserve_pages(self, table: PageTable, rows: int) -> bool:
        """The same for rows that no recurrent layer takes."""
        return self.pool.grow(table, table.cached + rows)

    def reserve_up_to(self, table: PageTable, rows: int) -> int:
        """The same for as many as fit, which it returns. The first has its room already."""
        rows = min(rows, self.states.max_rows(table)) if self.states else rows
        rows = self.pool.grow_towards(table, table.cached + rows) - table.cached
        self.reserve_state(table, rows)
        return rows

    def commit(
        self, table: PageTable, tokens: Sequence[int], rows: Sequence[int], first_state: int = 0
    ) -> None:
        """Makes these rows, which lie past the cached tokens, the next of them. A tree's are
        compacted into a chain, and the pages that only drafts used go back."""
        if rows and rows[-1] >= len(rows):
            moves = [(row, depth) for depth, row in enumerate(rows) if row != depth]
            self._copy(
                table.entries(table.cached + row for row, _ in moves),
                table.entries(table.cached + depth for _, depth in moves),
            )
        for group in self.state_groups:
            group.commit(table, first_state, rows)
        if self.states:
            self.states.commit(table, tokens, rows, self._replay)
        if self.disk:
            self.disk.saver.save(table, tokens, table.cached + len(rows))
        self.pool.advance(table, tokens, table.cached + len(rows))

    def fork(self, source: PageTable, table: PageTable, tokens: int) -> bool:
        """Gives `table` all that `source` has cached and room for `tokens`, if pages allow."""
        if (self.states and not self.states.has_room) or not self.pool.fork(source, table, tokens):
            return False
        if self.states:
            self.states.fork(source, table)
        rest = range(table.cached, source.cached)
        self._copy(source.entries(rest), table.entries(rest))
        for group in self.state_groups:
            group.fork(source, table)
        table.cached = source.cached
        return True

    def trim(self, table: PageTable, tokens: int) -> None:
        """Gives back all that was reserved for a pass."""
        self.pool.trim(table, tokens)
        if self.states:
            self.states.abandon(table)

    def free(self, table: PageTable) -> None:
        if self.disk:
            self.disk.end(table)
        self.pool.release(table)
        if self.states:
            self.states.release(table)
        if self.draft and table.draft:
            self.draft.free(table.draft)

    def release_memory(self, evicts: bool) -> None:
        """Gives the system what is free. If it `evicts`, that includes surplus prefixes."""
        if evicts:
            self.pool.evict_surplus()
        warm = _WARM_BYTES // (self.layout.page_bytes + self.layout.sliding_page_bytes or 1)
        ready = _READY_PAGES if evicts else max(_READY_PAGES, warm)
        _release(self._caches, self.pool.free[:-ready])
        if self._sliding_pool:
            _release(self._sliding_caches, self._sliding_pool.sliding_free[:-ready])
        if self.states:
            _release(self._recurrent_caches, self.states.free[:-_READY_STATES])
        if self.draft:
            self.draft.release_memory(evicts)

    def audit(self, tables: Sequence[PageTable]) -> None:
        """Raises unless exactly these tables hold pages."""
        self.pool.audit(tables)
        if self.states:
            self.states.audit(tables)
        if self.draft:
            self.draft.audit([table.draft for table in tables if table.draft])

    def _defers_for_snapshot(
        self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int
    ) -> bool:
        """Whether an empty table should wait for a running prompt, which is then asked for a
        snapshot. Otherwise each would have to read a shared prefix for its recurrent state."""
        states = self.states
        if not (
            states
            and states.takes_snapshots
            and states.is_prefilling
            and max_hit_tokens >= PAGE_TOKENS
        ):
            return False
        table.page_hash(tokens, (pages := max_hit_tokens // PAGE_TOKENS) - 1)
        hit_pages = self.prefix_hit(table, tokens, max_hit_tokens) // PAGE_TOKENS
        return states.request_snapshot(table, pages, hit_pages)

    def _admit(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> bool:
        if not self.states:
            return self.pool.admit(table, tokens, max_hit_tokens)
        shared_pages = len(self.pool.hits(table, tokens, max_hit_tokens))
        max_hit_tokens = self.states.snapshots.longest(table, shared_pages) * PAGE_TOKENS
        if not (self.states.has_room and self.pool.admit(table, tokens, max_hit_tokens)):
            return False
        self.states.admit(table, tokens, shared_pages)
        return True

    def _parts(self) -> dict[Kind, list[Any]]:
        """Of each kind of file that it has on a disk."""
        parts: dict[Kind, list[Any]] = {
            "page": [*self._caches, *self._page_states],
            "window": self._sliding_caches,
            "state": self._recurrent_caches,
        }
        return {kind: own for kind, own in parts.items() if own or kind == "page"}

    def _new_group(self, spec: CacheSpec, layers: int) -> list[LayerCache]:
        if isinstance(spec, RecurrentShape):
            assert self.states
            backend, sizes = (
                cast(RecurrentBackend, self._backend),
                (self.states.count, self.states.log_rows),
            )
            self._recurrent_caches.append(backend.recurrent_cache(spec, layers, *sizes))
            return [LayerCache(self._recurrent_caches[-1], layer) for layer in range(layers)]
        layout, shape = self.layout, spec.shape(layers)
        if self._sliding_pool and layout.is_sliding(spec):
            cache = self._backend.cache(shape, layout.format, self._sliding_pool.sliding_count)
            self._sliding_caches.append(cache)
        else:
            cache = self.new_cache(shape)
        windows = layout.layer_windows
        sliding = windows.index(spec.window) if spec.window in windows else None
        return [LayerCache(cache, layer, sliding) for layer in range(layers)]

    def _replay(self, steps: NDArray[np.int32]) -> None:
        for cache in self._recurrent_caches:
            cache.replay(steps)

    def _copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for cache in self._caches:
            cache.copy(sources, targets)
        if pool := self._sliding_pool:
            sources, targets = pool.sliding_entries(sources), pool.sliding_entries(targets)
            for cache in self._sliding_caches:
                cache.copy(sources, targets)


def _release(caches: Sequence[Any], indices: Sequence[int]) -> None:
    """In runs, since the system takes only whole pages of its own."""
    releasing: list[Releasing] = [it for it in caches if hasattr(it, "release")]
    for _, run in itertools.groupby(enumerate(sorted(indices)), lambda it: it[1] - it[0]):
        own = [index for _, index in run]
        for cache in releasing:
            cache.release(own[0], own[-1] + 1)
