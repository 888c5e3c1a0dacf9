"""`forerun generate --input`: runs a file's rows together and writes their results in order."""

import dataclasses
import itertools
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, TextIO

from forerun.cli import jsontext, results, rows, terminal
from forerun.cli.loading import load
from forerun.cli.prompts import Framing
from forerun.cli.resuming import Earlier, Journal
from forerun.cli.scaling import Scale
from forerun.cli.tasks import PromptTask, Task
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import ForerunError, OptionError
from forerun.outputs import Metrics

if TYPE_CHECKING:
    from forerun.driver import Driver
    from forerun.engine.request import Intake, Request
    from forerun.replicas.driver import ReplicaDriver

# Finished rows wait in memory behind a slow one. Reading pauses when this many are unwritten.
MAX_UNWRITTEN = 4096


def run(
    config: EngineConfig,
    scale: Scale | None,
    params: SamplingParams,
    framing: Framing,
    source: str,
    target: str,
) -> int:
    """Run the file `source` into `target`, where "-" is stdin or stdout. Returns the bad rows."""
    with ExitStack() as files:
        lines = files.enter_context(rows.open_lines(source))
        output: TextIO = sys.stdout
        if target != "-":
            # Appending finds a bad path now, and spares an earlier result if the model fails.
            output = files.enter_context(open(target, "a", encoding="utf-8"))
        read, written = os.fstat(lines.fileno()), os.fstat(output.fileno())
        if stat.S_ISREG(read.st_mode) and os.path.samestat(read, written):
            raise OptionError("the output is the same file as --input; choose another")
        journal = Journal(output) if target != "-" and stat.S_ISREG(written.st_mode) else None
        earlier = journal.read(config, params, framing, lines) if journal else Earlier()
        driver = files.enter_context(scale.driver(config)) if scale else load(config)
        # A flag that this model refuses is one error, not one in every row.
        driver.intake.prepare({"prompt_token_ids": [0]}, params)
        if journal:
            journal.begin(earlier)
        if done := earlier.rows + len(earlier.ahead):
            terminal.note(f"resuming with {results.count(done, 'row')} done")
        is_counted = sys.stderr.isatty() and lines.seekable()
        total = sum(1 for _ in rows.preview(lines)) if is_counted else None
        started = time.perf_counter()
        with terminal.progress("Generating", visible=not output.isatty()) as advance:
            batch = _Batch(driver, output, earlier, lambda count: advance(count, total))
            batch.run(lines, lambda line: _task(line, driver.intake, config, params, framing))
        if journal:
            journal.finish()
    rate = batch.totals.generated_tokens / (time.perf_counter() - started)
    terminal.note(
        f"{results.count(batch.written, 'row')} ({batch.failures} failed); "
        f"{results.speed(batch.totals, rate, driver.isa)}"
    )
    return batch.failures


def _task(
    line: str, intake: "Intake", config: EngineConfig, params: SamplingParams, framing: Framing
) -> Task:
    task = PromptTask()
    try:
        fields = rows.parse(line)
        if len(fields.keys() & {"custom_id", "url", "body"}) > 1:
            from forerun.cli.openai_rows import OpenAiTask  # the server's imports are slow

            has_flags = (params, framing) != (SamplingParams(), Framing(None))
            return OpenAiTask(fields, intake, config.model, has_flags)
        if "id" in fields:
            task.known["id"] = fields["id"]
        task.requests = [intake.prepare(*rows.interpret(fields, params, framing))]
    except ForerunError as error:
        task.fail(error)
    return task


@dataclasses.dataclass
class _Row:
    number: int
    text: str | None = None  # once it is finished
    unfinished: int = 0  # requests


class _Batch:
    def __init__(
        self,
        driver: "Driver | ReplicaDriver",
        output: TextIO,
        earlier: Earlier,
        advance: Callable[[int], None],
    ) -> None:
        self.written = earlier.rows
        self.failures = earlier.failures
        self.totals = Metrics()
        self._driver = driver
        self._output = output
        self._ahead = earlier.ahead
        self._advance = advance
        self._unwritten: deque[_Row] = deque()
        self._more = True

    def run(self, lines: TextIO, task_of: Callable[[str], Task]) -> None:
        self._advance(self.written)
        numbered = itertools.islice(rows.numbered(lines), self.written, None)
        try:
            while self._more:
                self._run_until_paused(self._read(numbered, task_of))
        finally:
            # If the run was cut short, keep the rows that finished ahead of their turn as well.
            self._unwritten = deque(row for row in self._unwritten if row.text)
            self._unwritten.extend(itertools.starmap(_Row, self._ahead.items()))
            self._write_ready()

    def _run_until_paused(self, work: Iterator[tuple[_Row, Task]]) -> None:
        running: dict[int, tuple[_Row, Task, int]] = {}

        def requests() -> Iterator["Request"]:
            indices = itertools.count()
            for row, task in work:
                row.unfinished = len(task.requests)
                for place, request in enumerate(task.requests):
                    running[next(indices)] = row, task, place
                    yield request

        def end(index: int, error: ForerunError | None = None) -> None:
            row, task, _ = running.pop(index)
            if error:
                task.fail(error)
            row.unfinished -= 1
            if not row.unfinished:
                self._finish(row, task)

        with closing(self._driver.run(requests(), end)) as deltas:
            for delta in deltas:
                _, task, place = running[delta.prompt_index]
                task.hear(dataclasses.replace(delta, prompt_index=place))
                if delta.result is not None:
                    self.totals.generated_tokens += delta.result.metrics.generated_tokens
                    self.totals.steps += delta.result.metrics.steps
                    end(delta.prompt_index)

    def _read(
        self, numbered: Iterator[tuple[int, str]], task_of: Callable[[str], Task]
    ) -> Iterator[tuple[_Row, Task]]:
        """The rows that need the engine. The others are finished on the way."""
        for number, line in numbered:
            self._unwritten.append(row := _Row(number, self._ahead.pop(number, None)))
            if row.text:
                self._write_ready()
            elif (task := task_of(line)).requests:
                yield row, task
            else:
                self._finish(row, task)
            if len(self._unwritten) >= MAX_UNWRITTEN:
                return
        self._more = False

    def _finish(self, row: _Row, task: Task) -> None:
        if task.error is not None:
            self.failures += 1
            terminal.error(f"line {row.number}: {task.error}")
        row.text = jsontext.line({"line": row.number} | task.fields())
        self._write_ready()

    def _write_ready(self) -> None:
        while self._unwritten and (text := self._unwritten[0].text):
            self._unwritten.popleft()
            self._output.write(text)
            self._output.flush()
            self.written += 1
        self._advance(self.written)
