"""The engine in a thread of its own, with its deltas carried to an event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence

from forerun.engine.engine import Engine, Event
from forerun.engine.loop import EngineLoop
from forerun.engine.request import Request
from forerun.errors import ForerunError, type_and_message
from forerun.server.streams import Dispatcher, Gauges, Stream

_log = logging.getLogger("forerun.server")


class Service(Dispatcher):
    def __init__(self, engine: Engine, max_queued: int) -> None:
        super().__init__(engine.scheduler.max_sequences + max_queued)
        self.engine = engine
        self.error: ForerunError | None = None  # that stopped the engine
        self._engine_loop = EngineLoop(engine)
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._has_stopped = False
        self._thread = threading.Thread(target=self._work, name="forerun-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return not self._has_stopped

    def close(self) -> None:
        self._engine_loop.stop()
        self._thread.join()
        self.engine.close()

    def submit(self, requests: Sequence[Request]) -> Stream:
        self._event_loop = asyncio.get_running_loop()
        if not self.alive:
            raise _stopped()
        return super().submit(requests)

    def add(self, id: int, request: Request, prompt_index: int) -> None:
        self._engine_loop.add(id, request, prompt_index, self._on_events)

    def abort(self, ids: range) -> None:
        for id in ids:
            self._engine_loop.abort(id)

    def pause(self, ids: range) -> None:
        for id in ids:
            self._engine_loop.pause(id)

    def resume(self, ids: range) -> None:
        for id in reversed(ids):  # so that they keep their order
            self._engine_loop.resume(id)

    def gauges(self) -> Gauges:
        scheduler, loop, pages = (
            self.engine.scheduler,
            self._engine_loop,
            self.engine.runner.kv.usage(),
        )
        queues = len(scheduler.running), len(scheduler.waiting)
        return Gauges(*queues, *pages, loop.steps, loop.generated_tokens)

    def _work(self) -> None:
        try:
            self.engine.scheduler.pace_prefill()
            self._engine_loop.run()
        except BaseException as error:
            _log.exception("the engine stopped")
            self.error = ForerunError(f"the engine stopped: {type_and_message(error)}")
        self._has_stopped = True
        self._call_soon(lambda: self.deliver([Event(id, _stopped()) for id in self._streams]))
        self.on_stop()

    def _on_events(self, events: list[Event]) -> None:
        self._call_soon(lambda: self.deliver(events))

    def _call_soon(self, callback: Callable[[], None]) -> None:
        if self._event_loop and not self._event_loop.is_closed():
            self._event_loop.call_soon_threadsafe(callback)


def _stopped() -> ForerunError:
    return ForerunError("the engine has stopped; the server's log gives the cause")
