"""Runs a file's requests on replicas, as `Driver` does on one engine."""

import asyncio
import contextlib
import dataclasses
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future

from forerun.driver import OnFailure, stream_requests
from forerun.engine.engine import Event
from forerun.engine.request import InputProcessor, Request
from forerun.errors import ForerunError
from forerun.outputs import Delta
from forerun.replicas.identity import ISA
from forerun.replicas.relay import NoReplica, Relay


class ReplicaDriver:
    def __init__(self, relay: Relay, processor: InputProcessor, max_open: int) -> None:
        self.processor = processor
        self.identity = relay.registry.identity
        self.isa = relay.registry.identity[ISA]
        self._relay, self._max_open = relay, max_open

    def run(
        self, requests: Iterable[Request], on_failure: OnFailure
    ) -> Generator[Delta, None, None]:
        inbox: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()

        async def follow(index: int, request: Request) -> None:
            try:
                with self._relay.submit([request]) as stream:
                    async for deltas in stream:
                        indexed = (dataclasses.replace(it, prompt_index=index) for it in deltas)
                        inbox.put_nowait([Event(index, it) for it in indexed])
            except ForerunError as error:
                inbox.put_nowait([Event(index, error)])

        def add(index: int, request: Request) -> None:
            future = asyncio.run_coroutine_threadsafe(follow(index, request), loop)
            following.add(future)  # since a loop does not keep its tasks alive
            future.add_done_callback(following.discard)

        def fail(index: int, error: ForerunError) -> None:
            if isinstance(error, NoReplica):  # it ends the run, so that no row is blamed
                raise error
            on_failure(index, error)

        following: set[Future[None]] = set()
        with _loop_in_a_thread() as loop:
            yield from stream_requests(requests, self._max_open, add, inbox.get, fail)


@contextlib.contextmanager
def _loop_in_a_thread() -> Iterator[asyncio.AbstractEventLoop]:
    """Ctrl-C inside a loop can leave it unable to cancel its tasks."""
    loop, closing = asyncio.new_event_loop(), asyncio.Event()

    def work() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(closing.wait())

    thread = threading.Thread(target=work, name="forerun-relay", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(closing.set)
        thread.join()
