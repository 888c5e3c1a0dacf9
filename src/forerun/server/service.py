"""The engine in a thread of its own, with its deltas carried to an event loop."""

import asyncio
import functools
import itertools
import logging
import queue
import threading
from collections.abc import Callable, Sequence

from forerun.engine.engine import Engine, Event
from forerun.engine.recovery import blame
from forerun.engine.request import Request
from forerun.errors import ForerunError, describe
from forerun.outputs import Delta
from forerun.server.streams import Dispatcher, Gauges, Stream

_log = logging.getLogger("forerun.server")


class Service(Dispatcher):
    def __init__(self, engine: Engine, max_queued: int) -> None:
        super().__init__(engine.scheduler.max_sequences + max_queued)
        self.engine = engine
        self.error: ForerunError | None = None  # that stopped the engine
        self._steps = self._generated = 0
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_stopped = False
        self._thread = threading.Thread(target=self._work, name="forerun-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return not self._has_stopped

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def submit(self, requests: Sequence[Request]) -> Stream:
        self._loop = asyncio.get_running_loop()
        if not self.alive:
            raise _stopped()
        return super().submit(requests)

    def add(self, id: int, request: Request, prompt_index: int) -> None:
        self._commands.put(functools.partial(self._add, id, request, prompt_index))

    def abort(self, ids: range) -> None:
        self._command(self.engine.abort, ids)

    def pause(self, ids: range) -> None:
        self._command(self.engine.pause, ids)

    def resume(self, ids: range) -> None:
        self._command(self.engine.resume, ids[::-1])

    def gauges(self) -> Gauges:
        pool, running = self.engine.runner.kv.pool, len(self.engine.scheduler.running)
        waiting = len(self.engine.scheduler.waiting)
        held = pool.count - pool.available
        return Gauges(running, waiting, pool.count, held, pool.idle, self._steps, self._generated)

    def _command(self, method: Callable[[int], None], ids: range) -> None:
        """Has the engine's thread call `method` for each request, before its next step."""
        for id in ids:
            self._commands.put(functools.partial(method, id))

    def _add(self, id: int, request: Request, prompt_index: int) -> None:
        try:
            self.engine.add(id, request, prompt_index)
        except Exception as error:
            self._call_on_loop(functools.partial(self.deliver, [Event(id, blame(error))]))

    def _fail_all(self) -> None:
        self.deliver([Event(id, _stopped()) for id in self._streams])

    def _work(self) -> None:
        try:
            self._run_steps()
        except BaseException as error:
            _log.exception("the engine stopped")
            self.error = ForerunError(f"the engine stopped: {describe(error)}")
        self._has_stopped = True
        self._call_on_loop(self._fail_all)
        self.on_stop()

    def _run_steps(self) -> None:
        engine = self.engine
        engine.scheduler.pace_prompts()
        for self._steps in itertools.count():
            while not (self._commands.empty() and engine.has_work):
                if (command := self._commands.get()) is None:
                    return
                command()
            events = engine.step()
            self._generated += sum(len(it.token_ids) for _, it in events if isinstance(it, Delta))
            if events:
                self._call_on_loop(functools.partial(self.deliver, events))

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback)


def _stopped() -> ForerunError:
    return ForerunError("the engine has stopped; the server's log gives the cause")
