"""Runs an engine in its callers' threads. `LLM` and the commands are both thin layers over this."""

import contextlib
import itertools
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FrameType

from forerun.config import EngineConfig
from forerun.config.defaults import Defaults
from forerun.config.foreign.names import explaining_name
from forerun.engine.engine import Event
from forerun.engine.loading import load_engine
from forerun.engine.loop import EngineLoop
from forerun.engine.request import Request
from forerun.errors import ForerunError
from forerun.models.weights import Progress
from forerun.outputs import Delta

CLOSED = "the LLM is closed; make a new one"
_INTERRUPTS = (signal.SIGINT, signal.SIGALRM, signal.SIGTERM)

OnFailure = Callable[[int, ForerunError], None]


def stream_requests(
    requests: Iterable[Request],
    max_open: int,
    add: Callable[[int, Request], None],
    poll: Callable[[], Iterable[Event]],
    on_failure: OnFailure | None,
) -> Iterator[Delta]:
    """Takes requests as room frees up, under their indexes as ids. One that fails midway raises its
    error, unless `on_failure` is there to hear it. Logprobs come packed, for an `Unpacker`."""
    pending, count = enumerate(requests), 0
    while True:
        for index, request in itertools.islice(pending, max_open - count):
            add(index, request)
            count += 1
        if not count:
            return
        for event in poll():
            count -= event.is_last
            if isinstance(event.outcome, ForerunError) and on_failure:
                on_failure(event.request_id, event.outcome)
            else:
                yield event.delta


class _Interrupt(BaseException):
    """Carries what a signal's handler raised, which the engine would take for a failed pass."""


class Driver:
    """Runs that overlap, in one thread or several, share their steps as one batch."""

    def __init__(
        self,
        config: EngineConfig,
        on_load: Progress | None = None,
        defaults: Defaults | None = None,
        chat_template: str | None = None,
    ) -> None:
        with explaining_name(config.model):
            self.engine, processor = load_engine(config, on_load, chat_template)
        self.processor = processor.with_defaults(defaults or Defaults())
        self.prepare = self.processor.prepare
        self.isa = self.engine.runner.backend.isa
        self._max_open = 2 * config.max_num_seqs
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._loop = EngineLoop(self.engine)
        self._is_closed = False

    def close(self) -> None:
        """Waits for a step in progress. A run that is still open raises at its next one."""
        with self._exclusive():
            self._is_closed = True
            self.engine.close()

    def run(
        self, requests: Iterable[Request], on_failure: OnFailure | None = None
    ) -> Generator[Delta, None, None]:
        """Closing the generator aborts the requests that are open. See `stream_requests`."""
        inbox: deque[Event] = deque()
        index_of: dict[int, int] = {}  # of the requests that are open

        def add(index: int, request: Request) -> None:
            index_of[id := next(self._ids)] = index
            self._loop.add(id, request, index, inbox.extend)

        def poll() -> Iterator[Event]:
            with self._exclusive():
                if self._is_closed:
                    raise ForerunError(CLOSED)
                if not inbox:
                    self._loop.step()
            while inbox:
                event = inbox.popleft()
                index = (
                    index_of.pop(event.request_id) if event.is_last else index_of[event.request_id]
                )
                yield Event(index, event.outcome)

        try:
            yield from stream_requests(requests, self._max_open, add, poll, on_failure)
        finally:
            for id in index_of:
                self._loop.abort(id)
            if not self._lock.locked():  # or the garbage collector closed this in another's step
                with self._exclusive():
                    pass

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Sole use of the loop, with its commands carried out."""
        with self._lock, self._interrupts_held():
            if not self._is_closed:
                self._loop.run_commands()
            yield

    @contextlib.contextmanager
    def _interrupts_held(self) -> Iterator[None]:
        """Ctrl-C or a timeout's alarm stops a pass at once, but waits for bookkeeping, which its
        exception would leave torn."""
        is_main = threading.current_thread() is threading.main_thread()
        found = ((number, signal.getsignal(number)) for number in _INTERRUPTS if is_main)
        handlers = {int(number): handler for number, handler in found if callable(handler)}
        held = []

        def hold(number: int, frame: FrameType | None) -> None:
            if any(runner.in_pass for runner in self.engine.runners):
                try:
                    handlers[number](number, frame)
                except Exception as error:
                    raise _Interrupt(error) from None
            else:
                held.append(number)

        def release() -> None:
            for number in held:
                handlers[number](number, None)

        with contextlib.ExitStack() as afterwards:
            afterwards.callback(release)
            for number, handler in handlers.items():
                afterwards.callback(signal.signal, number, handler)
                signal.signal(number, hold)
            try:
                yield
            except _Interrupt as interrupt:
                raise interrupt.args[0] from None
