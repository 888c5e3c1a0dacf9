"""The `forerun` command. This file imports little, so that Ctrl-C is handled from the start."""

import contextlib
import gc
import io
import os
import sys
import warnings

from forerun.cli import interrupts


def main() -> None:
    """Set up the process, run its command line, and exit."""
    interrupts.make_fatal()
    gc.disable()  # until `memory.settle`. Imports make many objects and little garbage
    _quiet_libraries()
    _prepare_streams()
    _escape_notices()

    from forerun.cli.app import run

    try:
        status = run(sys.argv[1:])
        interrupts.make_fatal()
    except KeyboardInterrupt:
        interrupts.leave()
    if status:
        # Text that a full disk or a closed pipe refused would be tried again at exit, loudly.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(status)


def _prepare_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # the shell closed it
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def _escape_notices() -> None:
    """They name files, and a name can hold control characters."""
    import logging

    from forerun.cli import terminal

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with contextlib.suppress(OSError):
                terminal.note(self.format(record))

    logging.lastResort = Notes(logging.WARNING)


def _quiet_libraries() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
