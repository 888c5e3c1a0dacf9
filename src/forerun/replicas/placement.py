"""Which replica takes a request: the one that holds its prefix, while its load allows."""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator

from forerun.engine.request import Request
from forerun.pages import PAGE_TOKENS, PageTable

MAX_LEAD = 8  # choices, over the idlest replica
_MAX_PAGES = 1 << 16  # remembered for each replica


class Placement:
    """Each page of the prompt that a replica has seen excuses one choice of its load."""

    def __init__(self) -> None:
        self._loads: Counter[str] = Counter()
        self._seen: dict[str, OrderedDict[bytes, None]] = {}

    @contextlib.contextmanager
    def place(
        self, request: Request, replicas: Collection[str], shunned: Collection[str] = ()
    ) -> Iterator[str]:
        """The request counts as the chosen replica's load until the block ends."""
        table, ids = PageTable(request.params.cache_salt), request.prompt_ids
        pages = [table.digest(ids, page) for page in range(len(ids) // PAGE_TOKENS)]
        self._seen = {name: self._seen.get(name) or OrderedDict() for name in replicas}

        def cost(name: str) -> tuple[int, int, int]:
            held = sum(page in self._seen[name] for page in pages)
            return self._loads[name] - min(held, MAX_LEAD), -held, len(self._seen[name])

        chosen = min((name for name in replicas if name not in shunned), key=cost)
        seen = self._seen[chosen]
        for page in reversed(pages):  # so that a prefix outlives what follows it
            seen[page] = None
            seen.move_to_end(page)
        while len(seen) > _MAX_PAGES:
            seen.popitem(last=False)
        self._loads[chosen] += request.params.n
        try:
            yield chosen
        finally:
            self._loads -= Counter({chosen: request.params.n})
