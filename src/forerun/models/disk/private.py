"""Files that only their user can change, and that several of that user's processes share."""

import contextlib
import fcntl
import os
import stat
import time
from pathlib import Path


def make_private(folder: Path) -> str | None:
    """Makes the folder if there is none. Says why it cannot be trusted, if so."""
    if not folder.is_dir():
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return fault_of(folder)


def fault_of(folder: Path) -> str | None:
    found = folder.stat()
    if found.st_uid != os.geteuid():
        return "belongs to another user; give a folder of your own"
    return "can be written by others; run chmod 700 on it" if found.st_mode & 0o022 else None


def open_private(path: str | Path, flags: int, mode: int = 0o600) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)


def is_own_file(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()


def lock(file: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.monotonic() > deadline:
            raise TimeoutError("another process keeps it locked")
        time.sleep(0.001)


def reason_of(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
