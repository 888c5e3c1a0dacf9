"""The one owner of a model's cached state, and of its draft head's. Nothing else edits a pool."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from forerun.backends.contract import Backend, Cache, CacheShape, Format
from forerun.batch import Slot, SlotTable
from forerun.pages import PAGE_TOKENS, PagePool, PageTable
from forerun.sliding import SlidingPool


class StateGroup(Protocol):
    """Cached state that is no keys and values, such as a draft head's hidden states."""

    def commit(self, table: PageTable, first_state: int, rows: Sequence[int]) -> None:
        """These rows of the last pass are about to follow the table's cached tokens."""

    def fork(self, source: PageTable, table: PageTable) -> None: ...


class KVCacheManager:
    """One page table names a sequence's part of every group, so they cannot fall out of step."""

    def __init__(self, backend: Backend, pool: PagePool, format: Format) -> None:
        self.pool = pool
        self.state_groups: list[StateGroup] = []
        self._backend, self._format = backend, format
        self._caches: list[Cache] = []
        self._sliding: tuple[SlidingPool, Cache] | None = None

    @property
    def capacity(self) -> int:
        """In tokens."""
        return self.pool.count * PAGE_TOKENS

    def new_cache(self, shape: CacheShape) -> Cache:
        self._caches.append(self._backend.cache(shape, self._format, self.pool.count))
        return self._caches[-1]

    def new_sliding_cache(self, shape: CacheShape) -> Cache:
        assert isinstance(self.pool, SlidingPool)
        self._sliding = self.pool, self._backend.cache(shape, self._format, self.pool.sliding_count)
        return self._sliding[1]

    def with_sliding_pages(self, table: SlotTable, slots: Sequence[Slot]) -> SlotTable:
        """For a pass that is about to run."""
        if not self._sliding:
            return table
        pool, _ = self._sliding
        return table.with_sliding(pool.attach(slots), pool.window)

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

    def audit(self, tables: Iterable[PageTable]) -> None:
        self.pool.audit(tables)

    def _copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for cache in self._caches:
            cache.copy(sources, targets)
        if self._sliding:
            pool, cache = self._sliding
            cache.copy(pool.sliding_entries(sources), pool.sliding_entries(targets))
