"""Ends a private Ray's processes with ours. Its agents would stay for a minute after a SIGKILL,
or after a `ray.shutdown` that finds Ray still starting or slow to stop."""

import contextlib
import subprocess
import sys
from collections.abc import Iterable

import psutil


class Reaper:
    """It ends only descendants of this process that are younger than itself."""

    def __init__(self) -> None:
        self._older = _descendants()
        self._known: set[psutil.Process] = set()
        self._watcher: subprocess.Popen[bytes] | None = None

    def note(self) -> None:
        """Remembers those that run now, since one whose parent ends is no descendant any more."""
        self._known |= _descendants() - self._older

    def watch(self) -> None:
        """Starts a process that ends those that run now, should this one be killed."""
        self.note()
        self._watcher = subprocess.Popen(
            [sys.executable, "-P", __file__, *(str(it.pid) for it in self._known)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )

    def reap(self) -> None:
        self.note()
        _kill(self._known)
        if self._watcher:
            self._watcher.communicate()


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # also if another has its id by now
            process.kill()


if __name__ == "__main__":
    watched = [it for it in psutil.process_iter() if str(it.pid) in sys.argv[1:]]
    sys.stdin.read()  # which ends when the parent does
    _kill(watched)
