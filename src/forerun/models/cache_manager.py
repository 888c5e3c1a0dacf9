"""The one owner of cached state: a model's, and its drafter's. Nothing else edits a pool."""

from collections.abc import Sequence
from typing import Protocol

from forerun.backends.contract import Backend, Cache, CacheShape
from forerun.batch import Slot, SlotTable
from forerun.models.cache_layout import CacheLayout, KvSpec, LayerCache
from forerun.pages import PAGE_TOKENS, PagePool, PageTable
from forerun.sliding import SlidingPool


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

    def __init__(self, backend: Backend, layout: CacheLayout, pool: PagePool) -> None:
        self.layout, self.pool = layout, pool
        self.draft: KVCacheManager | None = None
        self.state_groups: list[StateGroup] = []
        self._backend = backend
        self._sliding_pool = pool if isinstance(pool, SlidingPool) else None
        self._caches: list[Cache] = []
        self._sliding_caches: list[Cache] = []
        groups = {spec: iter(self._new_group(spec, count)) for spec, count in layout.groups.items()}
        self.layers = [next(groups[spec]) for spec in layout.specs]

    @property
    def capacity(self) -> int:
        """In tokens."""
        return self.pool.count * PAGE_TOKENS

    def new_cache(self, shape: CacheShape) -> Cache:
        self._caches.append(self._backend.cache(shape, self.layout.format, self.pool.count))
        return self._caches[-1]

    def slot_table(self, slots: Sequence[Slot]) -> SlotTable:
        """For a pass of the model that is about to run."""
        layout = self.layout
        if not self._sliding_pool:
            return SlotTable.of(slots, layout.batch_window)
        pages = self._sliding_pool.attach(slots)
        if layout.other_windows:
            return SlotTable.of(slots).with_sliding(pages, layout.other_windows)
        slots = [slot._replace(pages=own) for slot, own in zip(slots, pages, strict=True)]
        return SlotTable.of(slots, layout.batch_window)

    def prefix_hit(self, table: PageTable, tokens: Sequence[int], reusable: int) -> int:
        """How many of `tokens[:reusable]` an empty table would start with."""
        return len(self.pool.hits(table, tokens, reusable)) * PAGE_TOKENS

    def allocate(self, table: PageTable, tokens: Sequence[int], reusable: int = 0) -> bool:
        """Makes room for `tokens`, or changes nothing. An empty table takes its prefix hit."""
        if table.pages:
            return self.pool.grow(table, len(tokens))
        return self.pool.admit(table, tokens, reusable)

    def reserve(self, table: PageTable, rows: int) -> bool:
        """Makes room for a draft's rows past the cached tokens, or changes nothing."""
        return self.pool.grow(table, table.cached + rows)

    def reserve_up_to(self, table: PageTable, rows: int) -> int:
        """The same for as many as pages allow, which it returns."""
        return self.pool.grow_towards(table, table.cached + rows) - table.cached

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
        self.pool.advance(table, tokens, table.cached + len(rows))

    def fork(self, source: PageTable, table: PageTable, tokens: int) -> bool:
        """Gives `table` all that `source` has cached and room for `tokens`, if pages allow."""
        if not self.pool.fork(source, table, tokens):
            return False
        rest = range(table.cached, source.cached)
        self._copy(source.entries(rest), table.entries(rest))
        for group in self.state_groups:
            group.fork(source, table)
        table.cached = source.cached
        return True

    def trim(self, table: PageTable, tokens: int) -> None:
        self.pool.trim(table, tokens)

    def free(self, table: PageTable) -> None:
        self.pool.release(table)
        if self.draft and table.draft:
            self.draft.free(table.draft)

    def audit(self, tables: Sequence[PageTable]) -> None:
        """Raises unless exactly these tables hold pages."""
        self.pool.audit(tables)
        if self.draft:
            self.draft.audit([table.draft for table in tables if table.draft])

    def _new_group(self, spec: KvSpec, layers: int) -> list[LayerCache]:
        layout, shape = self.layout, spec.shape(layers)
        if self._sliding_pool and layout.is_sliding(spec):
            cache = self._backend.cache(shape, layout.format, self._sliding_pool.sliding_count)
            self._sliding_caches.append(cache)
        else:
            cache = self.new_cache(shape)
        windows = layout.other_windows
        sliding = windows.index(spec.window) if spec.window in windows else None
        return [LayerCache(cache, layer, sliding) for layer in range(layers)]

    def _copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for cache in self._caches:
            cache.copy(sources, targets)
        if pool := self._sliding_pool:
            sources, targets = pool.sliding_entries(sources), pool.sliding_entries(targets)
            for cache in self._sliding_caches:
                cache.copy(sources, targets)
