"""Runs a file's requests on replicas, as `Driver` does on one engine."""

import asyncio
import contextlib
import dataclasses
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future

from forerun.engine.engine import Failure
from forerun.engine.request import Intake, Request
from forerun.errors import ForerunError
from forerun.outputs import Delta
from forerun.replicas.identity import ISA
from forerun.replicas.relay import NoReplica, Relay


class ReplicaDriver:
    def __init__(self, relay: Relay, intake: Intake, most_open: int) -> None:
        self.intake = intake
        self.identity = relay.roster.identity
        self.isa = relay.roster.identity[ISA]
        self._relay, self._most_open = relay, most_open

    def run(
        self, requests: Iterable[Request], on_failure: Callable[[int, ForerunError], None]
    ) -> Generator[Delta, None, None]:
        """A lack of replicas ends the run, so that no row is blamed for it."""
        pending = enumerate(requests)
        inbox: queue.SimpleQueue[list[Delta | Failure]] = queue.SimpleQueue()
        following: dict[int, Future[None]] = {}

        async def follow(index: int, request: Request) -> None:
            try:
                with self._relay.submit([request]) as stream:
                    async for deltas in stream:
                        inbox.put_nowait(
                            [dataclasses.replace(it, prompt_index=index) for it in deltas]
                        )
            except ForerunError as error:
                inbox.put_nowait([Failure(index, error)])

        with _loop_in_a_thread() as loop:
            while True:
                for index, request in itertools.islice(pending, self._most_open - len(following)):
                    following[index] = asyncio.run_coroutine_threadsafe(
                        follow(index, request), loop
                    )
                if not following:
                    return
                for event in inbox.get():
                    if isinstance(event, Failure) or event.result:
                        del following[event.prompt_index]
                    if not isinstance(event, Failure):
                        yield event
                    elif isinstance(event.error, NoReplica):
                        raise event.error
                    else:
                        on_failure(*event)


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
