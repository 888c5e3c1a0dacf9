"""Places each request on a replica, and on another when one dies."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, Callable, Collection, Iterator

from forerun.engine.engine import Event
from forerun.engine.request import Request
from forerun.errors import ForerunError
from forerun.pages import PAGE_TOKENS, PageTable
from forerun.replicas.registry import Registry
from forerun.replicas.replica import Message
from forerun.server.gathering import Gathered
from forerun.server.streams import Dispatcher, Gauges

MAX_LEAD = 8  # sequences that a replica may have beyond the idlest, and still take its prefix
_MAX_PAGES = 1 << 16  # of the prefixes that are remembered for each replica

# Runs a request on the named replica. It ends without a result if that replica is lost.
Call = Callable[[Request, str], AsyncGenerator[Message, None]]

WAIT_SECONDS = 600.0  # for a replica, which may have to load its model first
MAX_LOSSES = 3  # with no token since the first, since the request itself may be what kills them
_SHUN_SECONDS = 15.0  # by when a dead replica has left the registry
_RETRY_SECONDS = 0.2

_log = logging.getLogger("forerun.replicas")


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
        pages = [table.page_hash(ids, page) for page in range(len(ids) // PAGE_TOKENS)]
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


class NoReplica(ForerunError):
    """It says nothing against the request, which may be tried again."""


@dataclasses.dataclass
class _Passage:
    request: Request
    prompt_index: int
    given: Gathered = dataclasses.field(default_factory=lambda: Gathered(logprobs=False))
    losses: int = 0  # of replicas that accepted it, since its last token
    task: asyncio.Task[None] | None = None  # while it is not paused
    began: float = dataclasses.field(default_factory=time.monotonic)
    time_to_first_token: float = 0.0


class Relay(Dispatcher):
    """A paused request leaves its replica, and is continued just as if that had died."""

    def __init__(self, registry: Registry, call: Call, capacity: int) -> None:
        super().__init__(capacity)
        self.registry = registry
        self._call = call
        self._placement = Placement()
        self._passages: dict[int, _Passage] = {}

    @property
    def alive(self) -> bool:
        return bool(self.registry.members)

    def add(self, id: int, request: Request, prompt_index: int) -> None:
        self._passages[id] = _Passage(dataclasses.replace(request, compiled=None), prompt_index)
        self.resume(range(id, id + 1))

    def abort(self, ids: range) -> None:
        self.pause(ids)
        for id in ids:
            self._passages.pop(id, None)

    def pause(self, ids: range) -> None:
        for id in ids:
            if (passage := self._passages.get(id)) and passage.task:
                passage.task.cancel()
                passage.task = None

    def resume(self, ids: range) -> None:
        for id in ids:
            if (passage := self._passages.get(id)) and not passage.task:
                passage.task = asyncio.create_task(self._see_through(id, passage))

    def gauges(self) -> Gauges:
        return self.registry.gauges()

    async def _see_through(self, id: int, passage: _Passage) -> None:
        try:
            shunned: dict[str, float] = {}
            while True:
                members, avoided = await self._wait_for_another(shunned)
                with self._placement.place(passage.request, members, avoided) as replica:
                    await self._follow(id, passage, replica)
                if id not in self._passages:
                    return
                if passage.losses == MAX_LOSSES:
                    raise ForerunError(f"{MAX_LOSSES} replicas in a row died on this request")
                _log.warning("a request lost its replica, and goes on with another")
                shunned[replica] = time.monotonic() + _SHUN_SECONDS
        except ForerunError as error:
            self._fail(id, error)
        except Exception:  # or its client would wait for ever
            _log.exception("a request was lost on its way")
            self._fail(id, NoReplica("a replica could not be reached; the log gives the cause"))

    async def _wait_for_another(self, shunned: dict[str, float]) -> tuple[list[str], set[str]]:
        """Gives the replicas and those that are still shunned, once some replica is not."""
        deadline = time.monotonic() + WAIT_SECONDS
        while (now := time.monotonic()) < deadline:
            avoided = {name for name, until in shunned.items() if until > now}
            members = list(self.registry.members)  # read once, since another thread replaces them
            if not avoided.issuperset(members):
                return members, avoided
            await asyncio.sleep(_RETRY_SECONDS)
        raise NoReplica(f"no replica has been available for {WAIT_SECONDS:.0f} seconds")

    async def _follow(self, id: int, passage: _Passage, replica: str) -> None:
        request = dataclasses.replace(passage.request, prior_output=passage.given.choices())
        losses = passage.losses
        async with contextlib.aclosing(self._call(request, replica)) as messages:
            async for message in messages:
                if isinstance(message, ForerunError):
                    raise message
                losses = 1 if message else losses + 1
                elapsed = time.monotonic() - passage.began
                for delta in message:
                    passage.given.add(delta)
                    passage.time_to_first_token = passage.time_to_first_token or elapsed
                    if delta.result:
                        del self._passages[id]
                    if delta.result and request.prior_output:  # its replica saw only the end of it
                        delta.result.metrics.time_to_first_token = passage.time_to_first_token
                        delta.result.metrics.total_time = elapsed
                own = (dataclasses.replace(it, prompt_index=passage.prompt_index) for it in message)
                self.deliver([Event(id, it) for it in own])
        passage.losses = losses  # which a pause does not reach

    def _fail(self, id: int, error: ForerunError) -> None:
        self._passages.pop(id, None)
        self.deliver([Event(id, error)])
