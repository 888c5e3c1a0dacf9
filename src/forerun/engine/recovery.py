"""What becomes of a step that fails, such as for a GPU's memory.

Nothing has changed by then, so its work is tried again without drafts, in ever smaller parts. Only
a request that fails by itself, on one token, is ended.
"""

import logging
import time
from collections import deque

from forerun.engine.scheduler import Chunk
from forerun.errors import DeviceError, ForerunError, InsufficientMemoryError, type_and_message
from forerun.models.runner import Runner
from forerun.pages import PageTable

MAX_BROKEN_SECONDS = 10.0  # for which a device may fail every pass, before the engine gives up
_PROBE_SECONDS = 0.1
_ATTEMPTS = 2  # at one token

_log = logging.getLogger("forerun.engine")


class Recovery:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._retries: deque[tuple[list[Chunk], int]] = deque()  # each with its count of failures
        self._failures = 0  # of the work that is being tried
        self._broken_since: float | None = None
        self._reported = ""

    @property
    def is_broken(self) -> bool:
        return self._broken_since is not None

    def next_retry(self) -> list[Chunk]:
        while self._retries:
            chunks, self._failures = self._retries.popleft()
            # One that was aborted or paused meanwhile has given up its pages.
            if chunks := [
                chunk for chunk in chunks if chunk.seq.table.pages and self._reserve(chunk)
            ]:
                return chunks
        self._failures = -1  # a step's first attempt has drafts, which may be the cause
        return []

    def retry(self, chunks: list[Chunk], error: Exception) -> bool:
        """False if they are one token that has had its attempts."""
        if (cause := type_and_message(error)) != self._reported:
            self._reported = cause
            _log.warning("a step failed, and is tried again in parts: %s", cause)
        if len(chunks) > 1:
            half = len(chunks) // 2
            self._retries.extendleft([(chunks[half:], 0), (chunks[:half], 0)])
        elif chunks[0].num_tokens > 1:
            self._retries.appendleft(([chunks[0].truncated(chunks[0].num_tokens // 2)], 0))
        elif self._failures + 1 < _ATTEMPTS:
            self._retries.appendleft((chunks, self._failures + 1))
        else:
            return False
        return True

    def _reserve(self, chunk: Chunk) -> bool:
        return self._runner.kv.reserve_state(chunk.seq.table, rows=int(chunk.seq.decoding))

    def probe(self) -> None:
        """Tells a broken device from a request that breaks a pass, by a pass that is nobody's."""
        if self.is_broken:
            time.sleep(_PROBE_SECONDS)
        kv, table = self._runner.kv, PageTable()
        try:
            if kv.allocate(table, [0]):
                self._runner.run([kv.chunk_slot(table, [0], 1)]).numpy()
            self._broken_since = None
        except Exception as error:
            self._broken_since = self._broken_since or time.monotonic()
            if time.monotonic() - self._broken_since >= MAX_BROKEN_SECONDS:
                raise DeviceError(f"every pass fails: {type_and_message(error)}") from error
        finally:
            kv.free(table)


def as_request_error(error: Exception) -> ForerunError:
    """The error for the request that `error` has ended."""
    if isinstance(error, ForerunError):
        return error
    _log.error("a request failed", exc_info=error)
    kind = InsufficientMemoryError if isinstance(error, MemoryError) else DeviceError
    failure = kind(f"generation failed: {type_and_message(error)}")
    failure.__cause__ = error
    return failure
