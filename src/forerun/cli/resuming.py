"""Lets an interrupted `generate --input --output` go on where it stopped."""

import dataclasses
import fcntl
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from forerun.cli import rows
from forerun.cli.prompts import Framing
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import ForerunError

# The other engine options change only speed and memory, so a job may go on under new ones.
_DECISIVE = ("model", "revision", "quantization", "device", "kv_cache_dtype", "max_model_len")


@dataclasses.dataclass
class Earlier:
    """What an interrupted run wrote."""

    rows: int = 0  # the first of the input, which stay where they are
    bytes: int = 0  # that those take
    ahead: dict[int, str] = dataclasses.field(default_factory=dict)  # the others, by line number
    failures: int = 0


class Journal:
    """A file beside the output names the job for as long as that is unfinished."""

    def __init__(self, output: TextIO) -> None:
        self._output, self._results = output, Path(output.name).resolve()
        self._path = self._results.with_name(self._results.name + ".unfinished")
        self._text = ""
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ForerunError(f"another run is writing {output.name}") from None
        except OSError:
            pass  # some network file systems have no locks

    def read(
        self, config: EngineConfig, params: SamplingParams, framing: Framing, lines: TextIO
    ) -> Earlier:
        if lines.seekable():  # or else there is no telling which job this is
            settings = {name: getattr(config, name) for name in _DECISIVE} | _given(params)
            digest = hashlib.sha256(ascii([settings, framing.system, framing.raw]).encode())
            for numbered in rows.preview(lines):
                digest.update(ascii(numbered).encode())
            self._text = json.dumps({"version": 1, "job": digest.hexdigest()}) + "\n"
        if not (self._path.exists() and self._results.stat().st_size):
            return Earlier()
        if self._path.read_bytes() != self._text.encode():
            raise ForerunError(
                f"{self._output.name} holds an unfinished job with another input, model or "
                "options; repeat that command, delete the file, or choose another --output"
            )
        with self._results.open("rb") as written:
            return _earlier(written, iter([number for number, _ in rows.preview(lines)]))

    def begin(self, earlier: Earlier) -> None:
        self._output.truncate(earlier.bytes)
        if not self._text:
            self.finish()  # or the job that a stale file names would take these rows for its own
        elif not earlier.bytes:
            self._path.write_text(self._text)

    def finish(self) -> None:
        self._path.unlink(missing_ok=True)


def _given(params: SamplingParams) -> dict[str, Any]:
    """Without the defaults, so that a release with more options still knows the job."""
    usual, names = SamplingParams(), sorted(it.name for it in dataclasses.fields(params))
    return {it: getattr(params, it) for it in names if getattr(params, it) != getattr(usual, it)}


def _earlier(written: Iterable[bytes], numbers: Iterator[int]) -> Earlier:
    earlier = Earlier()
    for line in written:
        try:
            row = json.loads(line)
            number, text = int(row["line"]), line.decode()
        except (ValueError, LookupError, TypeError):
            break  # a crash or a full disk cut it short
        if not text.endswith("\n"):
            break
        earlier.failures += bool(row.get("error"))
        if not earlier.ahead and number == next(numbers, None):
            earlier.rows, earlier.bytes = earlier.rows + 1, earlier.bytes + len(line)
        else:
            earlier.ahead[number] = text
    return earlier
