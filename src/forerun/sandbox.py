"""Calls functions in another process, where a crash or a runaway harms no other request.

It contains mistakes and extremes in data, such as a grammar. It is no barrier against hostile code.
"""

import atexit
import contextlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from forerun.errors import ForerunError, type_and_message

T = TypeVar("T")

MAX_SECONDS = 2.0  # of processor time, so that a busy machine refuses nothing more
MAX_MEGABYTES = 300  # beyond what the process holds when it has been set up
_STACK_BYTES = 8 << 20
_MAX_SHARED = 4
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from forerun.sandbox import serve; serve()"
_PATH = [os.path.abspath(it) for it in sys.path]  # as now, since the program may change folder


class Exceeded(Exception):
    """A call passed a limit. The message reads on from its subject: "takes too long"."""


class Sandbox:
    """One process, for one thread at a time. Functions, arguments and results are pickled."""

    def __init__(self, limits_memory: bool = True) -> None:
        """Without `limits_memory`, its memory has no limit until it calls `allow_memory`."""
        try:
            ours, theirs = socket.socketpair()  # not stdout, to which any import may print
            with ours, theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), *_PATH],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # out of the way of Ctrl-C. It ends with its socket
                )
                ours.setblocking(True)
                self._channel = ours.makefile("rwb")
        except OSError as error:
            raise ForerunError(f"cannot start a process for grammars: {error}") from error
        if limits_memory:
            self.call(allow_memory)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self,
        function: Callable[..., T],
        *arguments: object,
        seconds: float = MAX_SECONDS,
        stack_bytes: int = _STACK_BYTES,
    ) -> T:
        """Raises what the function raises, or `Exceeded`."""
        message = pickle.dumps((function, arguments, seconds, stack_bytes))
        try:
            self._channel.write(message)
            self._channel.flush()
            error, result = pickle.load(self._channel)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            status = self._process.wait()
            self.close()
            raise _cause_of(status) from None
        except BaseException:
            self.close()  # or the next call would read this one's answer
            raise
        if error:
            raise error
        answer: T = result
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(ConnectionError):  # from what it had yet to send
            self._channel.close()


_idle: list[Sandbox] = []
_turns = threading.Semaphore(_MAX_SHARED)


def _start_afresh() -> None:
    global _turns
    _idle.clear()
    _turns = threading.Semaphore(_MAX_SHARED)


os.register_at_fork(after_in_child=_start_afresh)


def run(function: Callable[..., T], *arguments: object, **limits: Any) -> T:
    """`Sandbox.call`, from any thread, in a process that is kept for the next caller."""
    with _turns:
        sandbox = _take()
        try:
            return sandbox.call(function, *arguments, **limits)
        finally:
            _idle.append(sandbox)


def _take() -> Sandbox:
    with contextlib.suppress(IndexError):
        while not (sandbox := _idle.pop()).is_alive:
            sandbox.close()
        return sandbox
    return Sandbox()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def _cause_of(status: int) -> Exception:
    match -status:
        case signal.SIGPROF:
            return Exceeded("takes too long")
        case signal.SIGSEGV | signal.SIGBUS:
            return Exceeded("is nested too deeply")
        case signal.SIGABRT:  # as Rust ends when an allocation fails
            return Exceeded(f"needs more than {MAX_MEGABYTES} MB")
    return ForerunError(f"the process for grammars ended with status {status}")


def allow_seconds(seconds: float) -> None:
    """Within a call, sets the processor time that is left to it."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def allow_memory() -> None:
    """Within a call, counts `MAX_MEGABYTES` from what the process holds now."""
    import psutil

    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    with contextlib.suppress(ValueError, AttributeError):  # a lower limit is set, or not Linux
        held = psutil.Process().memory_info().data
        resource.setrlimit(resource.RLIMIT_DATA, (held + MAX_MEGABYTES * 10**6, hard))


def serve() -> None:
    """The other process's side."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.setblocking(True)
    calls = channel.makefile("rb")
    while True:
        function, arguments, seconds, stack_bytes = pickle.load(calls)
        allow_seconds(seconds)
        threading.stack_size(stack_bytes)
        with ThreadPoolExecutor(1) as thread:
            answer = thread.submit(_answer, function, arguments).result()
        allow_seconds(0)
        channel.sendall(answer)


def _answer(function: Callable[..., object], arguments: tuple[object, ...]) -> bytes:
    failure: Exception
    try:
        return pickle.dumps((None, function(*arguments)))
    except MemoryError:
        failure = _cause_of(-signal.SIGABRT)
    except RecursionError:
        failure = _cause_of(-signal.SIGSEGV)
    except ForerunError as error:
        failure = error
    except BaseException as error:  # Rust's panics are no `Exception`, and cannot be pickled
        failure = ForerunError(f"the process for grammars failed: {type_and_message(error)}")
    return pickle.dumps((failure, None))
