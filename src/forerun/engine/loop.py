"""The loop that drives an engine: for `LLM` in its callers' threads, and for a server or a
replica in a thread of its own."""

import contextlib
import functools
import queue
from collections import defaultdict
from collections.abc import Callable

from forerun.engine.engine import Engine, Event
from forerun.engine.recovery import as_request_error
from forerun.engine.request import Request
from forerun.outputs import Delta

IDLE_SECONDS = 600.0  # longer than an agent usually waits for a tool

Listener = Callable[[list[Event]], None]


class EngineLoop:
    """Commands take effect before the next step. They may come from any thread, or from a
    finalizer that the garbage collector runs in the middle of a step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.steps = self.generated_tokens = 0
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._listeners: dict[int, Listener] = {}
        self._is_stopped = False

    def add(self, id: int, request: Request, prompt_index: int, listener: Listener) -> None:
        """A listener hears each step's events at once, for all the requests that it follows."""
        self._commands.put(functools.partial(self._add, id, request, prompt_index, listener))

    def abort(self, id: int) -> None:
        self._commands.put(functools.partial(self._abort, id))

    def pause(self, id: int) -> None:
        self._commands.put(functools.partial(self.engine.pause, id))

    def resume(self, id: int) -> None:
        self._commands.put(functools.partial(self.engine.resume, id))

    def stop(self) -> None:
        self._commands.put(functools.partial(setattr, self, "_is_stopped", True))

    def run(self) -> None:
        """Until it is stopped. It sleeps while there is no work."""
        while not self._is_stopped:
            if self._commands.empty() and self.engine.has_work:
                self.step()
            else:
                self._next_command()()

    def run_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def step(self) -> None:
        self.engine.on_late_events = self._tell
        try:
            events = self.engine.step()
        finally:
            self.engine.on_late_events = None  # others may step it, and a cycle would keep it alive
        self.steps += 1
        self._tell(events)

    def _tell(self, given: list[Event]) -> None:
        events_of: dict[Listener, list[Event]] = defaultdict(list)
        for event in given:
            events_of[self._listeners[event.request_id]].append(event)
            if event.is_last:
                del self._listeners[event.request_id]
            if isinstance(event.outcome, Delta):
                self.generated_tokens += len(event.outcome.token_ids)
        for listener, events in events_of.items():
            listener(events)

    def _next_command(self) -> Callable[[], None]:
        with contextlib.suppress(queue.Empty):
            return self._commands.get(timeout=IDLE_SECONDS)
        self.engine.runner.kv.release_memory(evicts=True)
        return self._commands.get()

    def _add(self, id: int, request: Request, prompt_index: int, listener: Listener) -> None:
        try:
            self.engine.add(id, request, prompt_index)
        except Exception as error:
            listener([Event(id, as_request_error(error))])
        else:
            self._listeners[id] = listener

    def _abort(self, id: int) -> None:
        self.engine.abort(id)
        self._listeners.pop(id, None)
