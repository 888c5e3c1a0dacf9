"""A thread that does jobs in order."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Unlike a `ThreadPoolExecutor`, it takes jobs at exit, and from the garbage collector."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return future

    def wait(self, future: Future[Any], seconds: float | None = None) -> None:
        if threading.current_thread() is not self._thread:  # where a finalizer may run too
            wait([future], seconds)

    def close(self) -> None:
        """After the jobs that it has."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _work(self) -> None:
        while taken := self._jobs.get():
            _run(*taken)
            del taken  # or an idle thread would keep its last job's data


def _run(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
