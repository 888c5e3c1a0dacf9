"""Which pages of the KV cache belong to whom. Integers only."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's part of one model's cache."""

    salt: str | None = None
    cached: int = 0  # tokens whose keys and values are stored
    pages: list[int] = field(default_factory=list)
    published: int = 0  # leading pages already offered to others
    page_hashes: list[bytes] = field(default_factory=list)
    draft: "PageTable | None" = None  # the same sequence's part of a draft model's cache

    def entries(self, places: Iterable[int]) -> list[int]:
        """Where in the cache the given places of the sequence lie."""
        return [self.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in places]

    def page_hash(self, tokens: Sequence[int], page: int) -> bytes:
        """Names a full page by the salt and by every token up to the page's end."""
        while len(self.page_hashes) <= page:
            start = len(self.page_hashes) * PAGE_TOKENS
            before = (
                self.page_hashes[-1]
                if start
                else hashlib.sha256(ascii(self.salt).encode()).digest()
            )
            own = array("i", tokens[start : start + PAGE_TOKENS]).tobytes()
            self.page_hashes.append(hashlib.sha256(before + own).digest())
        return self.page_hashes[page]


class PagePool:
    """Each page is held by sequences, idle (kept for a later prefix hit), free, or never used.

    A page that was never used takes no memory, so it is taken only while fewer than `idle_limit`
    pages are idle. An `idle_limit` of 0 turns prefix caching off.
    """

    def __init__(self, count: int, idle_limit: int) -> None:
        self.count = count
        self._idle_limit = idle_limit
        self._used = 0
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused comes first
        self._ref_counts: Counter[int] = Counter()
        self._page_of_hash: dict[bytes, int] = {}
        self._hash_of_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._ref_counts)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def free(self) -> Sequence[int]:
        """The next to be taken comes last."""
        return self._free

    def usage(self) -> tuple[int, int, int]:
        """The pages in all, those held and those idle."""
        return self.count, len(self._ref_counts), len(self._idle)

    def admit(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> bool:
        """Gives an empty table room for `tokens`, starting from its prefix hit."""
        return self._start(table, self.hits(table, tokens, max_hit_tokens), len(tokens))

    def hits(self, table: PageTable, tokens: Sequence[int], max_hit_tokens: int) -> list[int]:
        """The pages that already hold the longest prefix of `tokens[:max_hit_tokens]`."""
        hits: list[int] = []
        while self._idle_limit and (len(hits) + 1) * PAGE_TOKENS <= max_hit_tokens:
            page = self._page_of_hash.get(table.page_hash(tokens, len(hits)))
            if page is None:
                break
            hits.append(page)
        return hits

    def page_named(self, page_hash: bytes) -> int | None:
        return self._page_of_hash.get(page_hash)

    def fork(self, source: PageTable, table: PageTable, tokens: int) -> bool:
        """Like `admit`, sharing the full pages that `source` has cached."""
        table.page_hashes = source.page_hashes[: source.cached // PAGE_TOKENS]
        return self._start(table, source.pages[: source.cached // PAGE_TOKENS], tokens)

    def grow(self, table: PageTable, tokens: int) -> bool:
        """Makes room for `tokens` in all, or changes nothing."""
        missing = pages_for(tokens) - len(table.pages)
        if missing > self._room(table):
            return False
        table.pages += [self._take() for _ in range(missing)]
        return True

    def grow_towards(self, table: PageTable, tokens: int) -> int:
        """Makes room for as many of `tokens` as pages allow, and returns that many."""
        tokens = min(tokens, (len(table.pages) + self._room(table)) * PAGE_TOKENS)
        self.grow(table, tokens)
        return tokens

    def advance(self, table: PageTable, tokens: Sequence[int], cached: int) -> None:
        """Records that `tokens[:cached]` are stored, and gives back pages that only drafts used."""
        table.cached = cached
        while self._idle_limit and table.published < cached // PAGE_TOKENS:
            self._publish(table.page_hash(tokens, table.published), table.pages[table.published])
            table.published += 1
        self.trim(table, len(tokens))

    def trim(self, table: PageTable, tokens: int) -> None:
        # From the end, so that a prefix outlives what follows it.
        while len(table.pages) > pages_for(tokens):
            self._drop(table.pages.pop())

    def release(self, table: PageTable) -> None:
        self.trim(table, 0)
        table.cached = table.published = 0

    def evict_surplus(self) -> None:
        """A burst leaves more idle pages than the limit, which only stops the pool from growing."""
        self._free[:0] = [self._evict() for _ in range(len(self._idle) - self._idle_limit)]

    def audit(self, tables: Iterable[PageTable]) -> None:
        """Raises unless exactly these tables hold pages, and every other page is accounted for."""
        held = Counter(page for table in tables for page in table.pages)
        everything = sorted([*held, *self._idle, *self._free])
        if held != self._ref_counts or everything != list(range(self._used)):
            raise AssertionError("pages were lost or are owned twice")

    def _start(self, table: PageTable, shared: list[int], tokens: int) -> bool:
        if pages_for(tokens) - sum(page in self._ref_counts for page in shared) > self.available:
            return False
        self._share_pages(table, shared)
        return self.grow(table, tokens)

    def _share_pages(self, table: PageTable, shared: list[int]) -> None:
        for page in shared:
            self._idle.pop(page, None)
            self._ref_counts[page] += 1
        table.pages = shared
        table.published = len(shared)
        table.cached = len(shared) * PAGE_TOKENS

    def _room(self, table: PageTable) -> int:
        """The pages that this table may still take."""
        return self.available

    def _publish(self, name: bytes, page: int) -> None:
        """A page that was read again takes the place of an idle one, which would go sooner."""
        if (older := self._page_of_hash.get(name, page)) in self._idle:
            del self._idle[older], self._page_of_hash[name], self._hash_of_page[older]
            self._free.append(older)
        if self._page_of_hash.setdefault(name, page) == page:
            self._hash_of_page[page] = name

    def _take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._idle and (len(self._idle) >= self._idle_limit or self._used == self.count):
            page = self._evict()
        else:
            page, self._used = self._used, self._used + 1
        self._ref_counts[page] = 1
        return page

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of_hash[self._hash_of_page.pop(page)]
        return page

    def _drop(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        del self._ref_counts[page]
        if page in self._hash_of_page:
            self._idle[page] = None
        else:
            self._free.append(page)
