"""Text on stdout; notes, errors and progress on stderr."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline

Advance = Callable[[int, int | None], None]  # (done, total if known)


def escape(text: str) -> str:
    """`text` with its control characters spelled out, so that they cannot drive a terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str, *, escaped: bool = False) -> None:
    sys.stdout.write(escape(text) if sys.stdout.isatty() and not escaped else text)
    sys.stdout.flush()


def note(message: str) -> None:
    print(escape(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def error(message: str) -> None:
    note(f"error: {message}")


@contextmanager
def progress(label: str, *, visible: bool = True) -> Iterator[Advance]:
    """A bar, on a terminal only. It appears at its first update and is erased at the end."""
    if not (visible and sys.stderr.isatty()):
        yield lambda done, total: None
        return

    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=None)

    def advance(done: int, total: int | None) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
