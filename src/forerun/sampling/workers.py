"""The few processes in which heavy grammars take turns."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from forerun import sandbox
from forerun.config import StructuredOutputsParams
from forerun.text.lark import unenforceable

MAX_PROCESSES = 4  # each within the sandbox's memory
_TURN_SECONDS = 1.0  # that a busy grammar keeps its process while others wait
_GRACE_SECONDS = 0.1  # and an idle one, since its replies may be between two steps
_IDLE_SECONDS = 10.0  # after which a process ends
_INDEXING_SECONDS = 60.0

Source = tuple[list[bytes], list[int], str]  # what a process makes the vocabulary from
_Question = tuple[Future[bytes], Callable[["_Process"], bytes]]


class Worker:
    """One grammar's questions. A process that takes the grammar up compiles it and reads each
    reply again, so no answer depends on which process gives it."""

    def __init__(self, processes: "Processes", shape: StructuredOutputsParams) -> None:
        self.shape, self._processes = shape, processes
        self._ended: list[int] = []

    def first_mask(self) -> Future[bytes]:
        return self._processes.submit(self, lambda process: process.first_mask)

    def mask(self, key: int, reply: Sequence[int]) -> Future[bytes]:
        """`key` names a reply, until it is given to `forget`."""
        from forerun.sampling.matchers import Heavy

        def call(process: _Process) -> bytes:
            ended, self._ended = self._ended, []
            with _refusing("the grammar is too ambiguous or too large to follow: it"):
                return process.sandbox.call(Heavy.mask, key, reply, ended)

        return self._processes.submit(self, call)

    def forget(self, key: int) -> None:
        self._ended.append(key)


class _Process:
    def __init__(self, source: Source) -> None:
        from forerun.sampling.matchers import Heavy

        self.sandbox = sandbox.Sandbox(limits_memory=False)  # until it has the vocabulary
        self.first_mask = b""
        self._worker: Worker | None = None
        try:
            with _refusing("the model's vocabulary"):
                self.sandbox.call(Heavy.index, *source, seconds=_INDEXING_SECONDS)
        except Exception:
            self.sandbox.close()
            raise

    def take_up(self, worker: Worker) -> None:
        from forerun.sampling.matchers import Heavy

        if worker is not self._worker:
            self._worker = None
            with _refusing("the grammar cannot be compiled: it"):
                self.first_mask = self.sandbox.call(Heavy.compile, worker.shape)
            self._worker = worker


class Processes:
    """Each has a thread here, which puts one grammar's questions to it at a time."""

    def __init__(self, source: Callable[[], Source]) -> None:
        self._source = source
        self._start_afresh()

    def submit(self, worker: Worker, call: Callable[[_Process], bytes]) -> Future[bytes]:
        if self._pid != os.getpid():  # a fork has none of the threads
            self._start_afresh()
        answer: Future[bytes] = Future()
        with self._changed:
            if worker not in self._questions:
                if self._threads < MAX_PROCESSES:
                    threading.Thread(target=self._work, name="forerun-grammar", daemon=True).start()
                    self._threads += 1
                self._questions[worker] = deque()
                self._waiting.append(worker)
            self._questions[worker].append((answer, call))
            self._changed.notify_all()
        return answer

    def _start_afresh(self) -> None:
        self._pid, self._threads, self._changed = os.getpid(), 0, threading.Condition()
        self._questions: dict[Worker, deque[_Question]] = {}  # of all that wait or have a turn
        self._waiting: deque[Worker] = deque()

    def _work(self) -> None:
        process: _Process | None = None
        for worker, (answer, call) in self._turns():
            if answer.set_running_or_notify_cancel():
                try:
                    if not (process and process.sandbox.is_alive):
                        process = _Process(self._source())
                    process.take_up(worker)
                    answer.set_result(call(process))
                except Exception as error:
                    answer.set_exception(error)
        if process:
            process.sandbox.close()

    def _turns(self) -> Iterator[tuple[Worker, _Question]]:
        worker: Worker | None = None
        while worker := self._next_turn(worker):
            began = None  # with the first answer, which may have taken long to reach
            while question := self._next_question(worker, began):
                yield worker, question
                began = began or time.monotonic()

    def _next_turn(self, last: Worker | None) -> Worker | None:
        with self._changed:
            if last and self._questions[last]:
                self._waiting.append(last)
            elif last:
                del self._questions[last]
            self._threads -= not self._waiting
            return self._waiting.popleft() if self._waiting else None

    def _next_question(self, worker: Worker, began: float | None) -> _Question | None:
        with self._changed:
            own, wait = self._questions[worker], self._changed.wait_for
            if self._waiting and began and time.monotonic() - began > _TURN_SECONDS:
                return None
            if not wait(lambda: own, _GRACE_SECONDS):
                wait(lambda: own or self._waiting, _IDLE_SECONDS)
            return own.popleft() if own else None


@contextlib.contextmanager
def _refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except sandbox.Exceeded as error:
        raise unenforceable(f"{subject} {error}") from None
