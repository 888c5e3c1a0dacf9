"""Text on stdout; notes, errors and progress on stderr."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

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

    with ExitStack() as afterwards:

        @functools.cache  # rich is slow to import, and a start from cached weights has no update
        def shown() -> Callable[..., None]:
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            task = bar.add_task(label, total=None)
            return functools.partial(afterwards.enter_context(bar).update, task)

        yield lambda done, total: shown()(completed=done, total=total)
