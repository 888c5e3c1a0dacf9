"""`forerun generate --input`: runs a file's rows together and writes their results in order."""

import os
import stat
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TextIO

from forerun.cli import jsontext, results, rows, terminal
from forerun.cli.loading import load
from forerun.cli.prompts import Framing, explain
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import ForerunError, OptionError
from forerun.outputs import Metrics

if TYPE_CHECKING:
    from forerun.driver import Driver

# Finished rows wait in memory behind a slow one. Reading pauses when this many are unwritten.
MAX_UNWRITTEN = 4096


def run(
    config: EngineConfig, params: SamplingParams, framing: Framing, source: str, target: str
) -> int:
    """Run the file `source` into `target`, where "-" is stdin or stdout. Returns the bad rows."""
    with ExitStack() as files:
        lines = files.enter_context(rows.open_lines(source))
        output: TextIO = sys.stdout
        if target != "-":
            # Appending finds a bad path now, and spares an earlier result if the model fails.
            output = files.enter_context(open(target, "a", encoding="utf-8"))
        if _same_file(lines, output):
            raise OptionError("the output is the same file as --input; choose another")
        driver = load(config)
        # A flag that this model refuses is one error, not one in every row.
        driver.prepare({"prompt_token_ids": [0]}, params)
        if target != "-":
            output = files.enter_context(open(target, "w", encoding="utf-8"))
        started = time.perf_counter()
        with terminal.progress("Generating", visible=not output.isatty()) as advance:
            batch = _Batch(driver, params, framing, output, advance)
            batch.run(lines, _count_rows(lines) if sys.stderr.isatty() else None)
    rate = batch.totals.generated_tokens / (time.perf_counter() - started)
    terminal.note(
        f"{results.count(batch.written, 'row')} ({batch.failures} failed); "
        f"{results.speed(batch.totals, rate, driver.isa)}"
    )
    return batch.failures


def _same_file(lines: TextIO, output: TextIO) -> bool:
    read, written = os.fstat(lines.fileno()), os.fstat(output.fileno())
    return stat.S_ISREG(read.st_mode) and os.path.samestat(read, written)


def _count_rows(lines: TextIO) -> int | None:
    if not lines.seekable():
        return None
    start = lines.tell()
    total = sum(1 for _ in rows.numbered(lines))
    lines.seek(start)
    return total


@dataclass
class _Row:
    fields: dict[str, Any]
    done: bool = False


class _Batch:
    def __init__(
        self,
        driver: "Driver",
        params: SamplingParams,
        framing: Framing,
        output: TextIO,
        advance: terminal.Advance,
    ) -> None:
        self.written = 0
        self.failures = 0
        self.totals = Metrics()
        self._driver = driver
        self._params = params
        self._framing = framing
        self._output = output
        self._advance = advance
        self._unwritten: deque[_Row] = deque()
        self._total: int | None = None
        self._more = True

    def run(self, lines: TextIO, total: int | None) -> None:
        self._total = total
        self._advance(0, total)
        numbered = rows.numbered(lines)
        try:
            while self._more:
                self._run_until_paused(numbered)
        finally:
            # If the run was cut short, keep the rows that finished ahead of their turn as well.
            self._unwritten = deque(row for row in self._unwritten if row.done)
            self._write_ready()

    def _run_until_paused(self, numbered: Iterator[tuple[int, str]]) -> None:
        running: dict[int, _Row] = {}

        def requests() -> Iterator[Any]:
            for index, (row, request) in enumerate(self._read(numbered)):
                running[index] = row
                yield request

        with closing(self._driver.run(requests())) as deltas:
            for delta in deltas:
                if delta.result is not None:
                    self.totals.generated_tokens += delta.result.metrics.generated_tokens
                    self.totals.steps += delta.result.metrics.steps
                    self._finish(running.pop(delta.prompt_index), results.as_row(delta.result))

    def _read(self, numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[_Row, Any]]:
        """The good rows, with their requests. Bad ones are finished on the way."""
        for number, line in numbered:
            row = _Row({"line": number})
            self._unwritten.append(row)
            try:
                fields = rows.parse(line)
                if "id" in fields:
                    row.fields["id"] = fields["id"]
                request = self._driver.prepare(*rows.interpret(fields, self._params, self._framing))
            except ForerunError as error:
                self.failures += 1
                terminal.error(f"line {number}: {explain(error)}")
                self._finish(row, {"error": explain(error)})
            else:
                yield row, request
            if len(self._unwritten) >= MAX_UNWRITTEN:
                return
        self._more = False

    def _finish(self, row: _Row, fields: dict[str, Any]) -> None:
        row.fields |= fields
        row.done = True
        self._write_ready()

    def _write_ready(self) -> None:
        while self._unwritten and self._unwritten[0].done:
            line = jsontext.line(self._unwritten[0].fields)  # Ctrl-C in here must not lose the row
            self._unwritten.popleft()
            self._output.write(line)
            self._output.flush()
            self.written += 1
        self._advance(self.written, self._total)
