"""A scenario's prefix cache on disk: an earlier engine's files, a slow disk, and damage."""

import contextlib
import itertools
import os
import shutil
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import patch

from forerun.models.disk import restoring, saving
from forerun.models.disk.shelves import Shelf
from forerun.models.disk.worker import _run


class LateWorker:
    """Its jobs run in this thread, when the scenario releases them or the engine waits."""

    def __init__(self):
        self.jobs = deque()

    def submit(self, job):
        self.jobs.append((future := Future(), job))
        return future

    def release(self):
        _run(*self.jobs.popleft())

    def wait(self, future, seconds=None):
        while not future.done():
            self.release()

    def close(self):
        while self.jobs:
            self.release()


class Disk:
    def __init__(self, rng, folder, seen):
        self.rng, self.folder, self.seen = rng, folder, seen
        self.workers, self.speed = [], rng.choice([0.1, 0.6, 0.95])

    @contextlib.contextmanager
    def scripted(self):
        rng, write, clock = self.rng, Shelf.write, itertools.count(10**9, 10**9)

        def worker(name):
            self.workers.append(LateWorker())
            return self.workers[-1]

        def counted(shelf, data, place):
            self.seen[f"{shelf.kind} from disk"] += 1
            write(shelf, data, place)

        with (
            patch.multiple(
                saving,
                Worker=worker,
                time=SimpleNamespace(time_ns=clock.__next__),
                _MAX_QUEUED_BYTES=rng.choice([1, 2**30]),
            ),
            patch.multiple(restoring, Worker=worker, _READ_AHEAD_BYTES=rng.choice([1, 2**30])),
            patch.object(Shelf, "write", counted),
        ):
            try:
                yield
            finally:
                shutil.rmtree(self.folder, ignore_errors=True)

    def between_steps(self):
        for worker in self.workers:
            while worker.jobs and self.rng.random() < self.speed:
                worker.release()
        if self.rng.random() < 0.01:
            self.damage()

    def damage(self):
        files = [(it.stat(), it) for it in self.folder.glob("entries/*")]
        if files := sorted((at.st_mtime_ns, at.st_size, it) for at, it in files if at.st_size > 99):
            *_, file = self.rng.choice(files)
            data, used_at = file.read_bytes(), file.stat().st_mtime_ns
            file.write_bytes(self.rng.choice([data[:-1], bytes(len(data)), data[1:] + data[:1]]))
            os.utime(file, ns=(used_at, used_at))
            self.seen["damaged file"] += 1
