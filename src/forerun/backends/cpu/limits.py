"""How many cores and how much memory this process may use."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from forerun.backends.cpu.topology import fast_cores


def usable_cores(root: Path = Path("/")) -> int:
    """Threads beyond a cgroup's quota would get the whole pool throttled."""
    limits = [fast_cores(root)]
    for group in _groups(root, "cpu"):
        match _words(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def free_memory(root: Path = Path("/")) -> int:
    """Cached files count as free, since the system gives their memory up."""
    limits = [psutil.virtual_memory().available]
    for group in _groups(root, "memory"):
        match _words(group / "memory.max", group / "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                words = _words(group / "memory.stat")
                usage = dict(zip(words[::2], words[1::2], strict=True))
                limits.append(int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(0, min(limits))


def trim() -> None:
    """glibc keeps what parsing a vocabulary and packing weights have freed, tens of megabytes."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2."""
    for line in _words(root / "proc/self/cgroup"):
        match line.split(":", 2):
            case [_, controllers, path] if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                own = Path(path.lstrip("/"))
                yield from (mount / group for group in (own, *own.parents))


def _words(*files: Path) -> list[str]:
    return [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]
