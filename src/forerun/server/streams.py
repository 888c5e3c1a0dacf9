"""Requests as an event loop sees them, wherever their engine runs."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from forerun.engine.engine import Event
from forerun.engine.request import Request
from forerun.errors import ForerunError
from forerun.logprobs import size_of
from forerun.outputs import Delta

# A stream is paused when its reader is this far behind: in deltas, or in steps if that is more.
MAX_UNREAD = 512
_MAX_UNREAD_STEPS = 8
_DELTA_BYTES = 8192  # of logprobs, which count as one more delta


class QueueFull(Exception):
    pass


class Gauges(NamedTuple):
    running: int
    waiting: int
    pages_total: int
    pages_held: int
    pages_cached: int
    steps: int
    generated: int
    engines: int = 1


class Stream:
    """The deltas of requests that were submitted together. It belongs to the event loop."""

    def __init__(self, dispatcher: "Dispatcher", ids: range, choices: int) -> None:
        self.ids = ids
        self.choices = choices
        self._dispatcher = dispatcher
        self._unfinished = len(ids)
        self._unread: list[Delta] = []
        self._error: ForerunError | None = None
        self._arrived = asyncio.Event()
        self._is_awaited = False
        self._backlog = 0
        self._paused = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        """All that arrived since the last read."""
        while not self._unread:
            if self._error:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._arrived.clear()
            self._is_awaited = True
            try:
                await self._arrived.wait()
            finally:  # the wait may be cancelled, and begun again
                self._is_awaited = False
        if self._paused:
            self._paused = False
            self._dispatcher.resume(self.ids)
        deltas, self._unread, self._backlog = self._unread, [], 0
        return deltas

    def close(self) -> None:
        """Aborts whatever is unfinished."""
        if self._unfinished:
            self._dispatcher.abort(self.ids)
        self._unfinished, self._unread = 0, []
        self._dispatcher.release(self)
        self._arrived.set()

    def receive(self, outcome: Delta | ForerunError) -> None:
        if isinstance(outcome, ForerunError):
            self._error = outcome
        else:
            self._unread.append(outcome)
            self._unfinished -= outcome.result is not None
            if not (self._is_awaited or self._paused):  # the reader is busy with earlier deltas
                self._fall_behind(outcome)
        self._arrived.set()

    def _fall_behind(self, delta: Delta) -> None:
        self._backlog += 1 + size_of(delta) // _DELTA_BYTES
        if self._backlog > max(MAX_UNREAD, _MAX_UNREAD_STEPS * self.choices):
            self._paused = True
            self._dispatcher.pause(self.ids)


class Dispatcher(ABC):
    """Each choice takes one of `capacity` places until its stream closes."""

    def __init__(self, capacity: int) -> None:
        self.on_stop: Callable[[], None] = lambda: None  # for when it can never work again
        self._capacity = capacity
        self._streams: dict[int, Stream] = {}
        self._open_choices = 0
        self._next_id = 0

    @property
    @abstractmethod
    def alive(self) -> bool: ...

    @abstractmethod
    def add(self, id: int, request: Request, prompt_index: int) -> None:
        """What comes of it goes to `deliver`."""

    @abstractmethod
    def abort(self, ids: range) -> None: ...

    @abstractmethod
    def pause(self, ids: range) -> None: ...

    @abstractmethod
    def resume(self, ids: range) -> None: ...

    @abstractmethod
    def gauges(self) -> Gauges: ...

    def check_room(self) -> None:
        if self._open_choices >= self._capacity:
            raise QueueFull

    def submit(self, requests: Sequence[Request]) -> Stream:
        self.check_room()
        ids = range(self._next_id, self._next_id + len(requests))
        stream = Stream(self, ids, sum(request.params.n for request in requests))
        self._next_id = ids.stop
        self._open_choices += stream.choices
        for id, request in zip(ids, requests, strict=True):
            self._streams[id] = stream
            self.add(id, request, id - ids.start)
        return stream

    def release(self, stream: Stream) -> None:
        self._open_choices -= stream.choices
        stream.choices = 0
        for id in stream.ids:
            self._streams.pop(id, None)

    def deliver(self, events: Sequence[Event]) -> None:
        for id, outcome in events:
            if stream := self._streams.get(id):
                stream.receive(outcome)
