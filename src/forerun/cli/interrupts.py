"""Ctrl-C exits at once during start-up, and raises KeyboardInterrupt once there is work to tidy.

Imports are the reason: they can swallow KeyboardInterrupt, or turn it into another error.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any, NoReturn


def leave(*_: object) -> NoReturn:
    """Exit without waiting for threads, such as a download's. Output is flushed as it is made."""
    if os.isatty(2):
        os.write(2, b"\n")  # past the ^C that the terminal echoed
    os._exit(128 + signal.SIGINT)


def make_fatal() -> None:
    _handle(leave)


def make_catchable() -> None:
    _handle(signal.default_int_handler)


@contextlib.contextmanager
def catchable() -> Iterator[None]:
    before = signal.getsignal(signal.SIGINT)
    make_catchable()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _handle(handler: Callable[..., Any]) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as in a script's background job
        signal.signal(signal.SIGINT, handler)
