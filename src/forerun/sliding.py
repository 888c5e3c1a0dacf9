"""The pages of a model with layers that attend to a sliding window. Integers only."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from forerun.batch import MAX_DRAFT_ROWS, Slot
from forerun.pages import PAGE_TOKENS, PagePool, PageTable, pages_for

_DRAFT_PAGES = 1 + pages_for(MAX_DRAFT_ROWS)  # with the page that is being filled


class SlidingPool(PagePool):
    """A sequence holds pages as in any pool, for any full layers. Each of those has a page of the
    sliding layers attached, from when it is written until it has left every window.

    A prefix hit needs a whole window of attached pages, so some stay attached, while there is room,
    where a request is likely to resume: at the end of a prompt and of a reply, and where a prompt
    left an earlier one. Each sequence reserves a window, so that attaching a page never fails.
    """

    def __init__(
        self, count: int, idle_limit: int, window: int, sliding_count: int, pass_tokens: int
    ) -> None:
        super().__init__(count, idle_limit)
        self.window, self.sliding_count = window, sliding_count
        self.sliding_used = 0  # pages that have ever been written, and so take memory
        self._max_reserved = pages_for(window) + _DRAFT_PAGES  # the most that one sequence reserves
        is_short = sliding_count < count
        self._unreserved = sliding_count - pages_for(pass_tokens) if is_short else 2**62
        self._attached: dict[int, int] = {}
        self._detached: list[int] = []
        self._in_windows: Counter[int] = Counter()  # for each page, those that have yet to leave it
        self._resumable: set[int] = set()  # pages that stay attached when all have left
        self._retained: OrderedDict[int, None] = OrderedDict()  # those that did, the oldest first
        self._uncommitted: set[int] = set()  # attached for the latest pass's chunks

    @staticmethod
    def pages_needed(window: int, sequences: int, pass_tokens: int) -> int:
        return sequences * (pages_for(window) + _DRAFT_PAGES) + pages_for(pass_tokens)

    @property
    def sliding_free(self) -> Sequence[int]:
        return self._detached

    def sliding_usage(self) -> tuple[int, int, int]:
        retained = len(self._retained)
        return self.sliding_count, len(self._attached) - retained, retained

    def attach(self, slots: Sequence[Slot]) -> list[list[int]]:
        """Each slot's sliding pages, for a pass that is about to write them."""
        while self._uncommitted:  # the last pass failed, or was abandoned
            self._detach(self._uncommitted.pop())
        for slot in slots:
            end = pages_for(slot.cached + len(slot.tokens))
            for page in slot.pages[slot.cached // PAGE_TOKENS : end]:
                if page not in self._attached:
                    self._attach(page)
                    if slot.parents is None:
                        self._uncommitted.add(page)
            assert slot.pages[self.pages_before_window(slot.cached)] in self._attached, (
                "it was not committed"
            )
        return [self.sliding_pages(slot.pages) for slot in slots]

    def attached_to(self, page: int) -> int | None:
        return self._attached.get(page)

    def fill(self, page: int, write: Callable[[int], None]) -> None:
        """Attaches a sliding page that no pass writes, to a page in a table's window."""
        try:
            write(self._attach(page))
        except BaseException:
            self._detach(page)
            raise

    def sliding_pages(self, pages: Iterable[int]) -> list[int]:
        return [self._attached.get(page, 0) for page in pages]

    def sliding_entries(self, entries: Iterable[int]) -> list[int]:
        """Where the sliding layers keep what the full ones keep at these entries."""
        return [
            self._attach(page) * PAGE_TOKENS + offset
            for page, offset in (divmod(entry, PAGE_TOKENS) for entry in entries)
        ]

    def admit(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> bool:
        shared = len(super().hits(table, tokens, max_hit_tokens))
        if not super().admit(table, tokens, max_hit_tokens):
            return False
        last = (len(tokens) - 1) // PAGE_TOKENS
        # The next turn's template may rewrite the prompt's last few tokens.
        for end in (shared, max(last - 1, 0), last):
            self._resumable.update(table.pages[self.pages_before_window(end * PAGE_TOKENS) : end])
        return True

    def hits(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> list[int]:
        hits, first_attached, longest = super().hits(table, tokens, max_hit_tokens), 0, 0
        for end, page in enumerate(hits, 1):
            if page not in self._attached:
                first_attached = end
            if first_attached <= self.pages_before_window(end * PAGE_TOKENS):
                longest = end
        return hits[:longest]

    def grow(self, table: PageTable, tokens: int) -> bool:
        held = len(table.pages)
        if not super().grow(table, tokens):
            return False
        self._enter(table, held, held)
        return True

    def advance(self, table: PageTable, tokens: Sequence[int], cached: int) -> None:
        before = table.cached
        self._uncommitted.difference_update(table.pages[before // PAGE_TOKENS : pages_for(cached)])
        super().advance(table, tokens, cached)
        for page in table.pages[
            self.pages_before_window(before) : self.pages_before_window(cached)
        ]:
            self._leave(page)

    def trim(self, table: PageTable, tokens: int) -> None:
        if (kept := pages_for(tokens)) < len(table.pages):
            self._unreserved += min(len(table.pages), self._max_reserved) - min(
                kept, self._max_reserved
            )
            for page in table.pages[max(kept, self.pages_before_window(table.cached)) :]:
                self._leave(page)
            super().trim(table, tokens)

    def release(self, table: PageTable) -> None:
        self._resumable.update(
            table.pages[self.pages_before_window(table.cached) : table.published]
        )
        super().release(table)

    def audit(self, tables: Iterable[PageTable]) -> None:
        super().audit(tables := list(tables))
        windows = Counter(
            page for it in tables for page in it.pages[self.pages_before_window(it.cached) :]
        )
        written = {
            page
            for it in tables
            for page in it.pages[self.pages_before_window(it.cached) : pages_for(it.cached)]
        }
        if (
            windows != self._in_windows
            or not written <= self._attached.keys()
            or self._attached.keys() - windows.keys() != self._retained.keys()
            or sorted([*self._attached.values(), *self._detached]) != list(range(self.sliding_used))
        ):
            raise AssertionError("sliding pages were lost or are owned twice")

    def pages_before_window(self, cached: int) -> int:
        """The leading pages that no token sees, from the start of the page being filled."""
        return max(cached // PAGE_TOKENS * PAGE_TOKENS - self.window + 1, 0) // PAGE_TOKENS

    def _room(self, table: PageTable) -> int:
        has_a_window = self._max_reserved - len(table.pages) <= self._unreserved
        return self.available if has_a_window else min(self.available, self._unreserved)

    def _start(self, table: PageTable, shared: list[int], tokens: int) -> bool:
        return min(pages_for(tokens), self._max_reserved) <= self._unreserved and super()._start(
            table, shared, tokens
        )

    def _share_pages(self, table: PageTable, shared: list[int]) -> None:
        super()._share_pages(table, shared)
        self._enter(table, 0, self.pages_before_window(table.cached))

    def _publish(self, name: bytes, page: int) -> None:
        """It also takes the name of a held page that can no longer give a hit."""
        older = self._page_of_hash.get(name, page)
        if older != page and older not in self._attached and older not in self._idle:
            del self._page_of_hash[name], self._hash_of_page[older]
        super()._publish(name, page)

    def _take(self) -> int:
        self._detach(page := super()._take())
        self._resumable.discard(page)
        return page

    def _evict(self) -> int:
        self._detach(page := super()._evict())
        return page

    def _enter(self, table: PageTable, held: int, first: int) -> None:
        """The table has grown from `held` pages, and its window has those from `first` on."""
        self._unreserved -= min(len(table.pages), self._max_reserved) - min(
            held, self._max_reserved
        )
        for page in table.pages[first:]:
            self._in_windows[page] += 1
            self._retained.pop(page, None)

    def _leave(self, page: int) -> None:
        self._in_windows[page] -= 1
        if self._in_windows[page]:
            return
        del self._in_windows[page]
        if page in self._resumable and page in self._hash_of_page and page in self._attached:
            self._retained[page] = None
        else:
            self._detach(page)

    def _attach(self, page: int) -> int:
        if page not in self._attached:
            if not self._detached and self.sliding_used < self.sliding_count:
                self._detached.append(self.sliding_used)
                self.sliding_used += 1
            elif not self._detached:
                self._detach(next(iter(self._retained)))
            self._attached[page] = self._detached.pop()
        return self._attached[page]

    def _detach(self, page: int) -> None:
        if page in self._attached:
            self._detached.append(self._attached.pop(page))
            self._retained.pop(page, None)
            self._uncommitted.discard(page)
