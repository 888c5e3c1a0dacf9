"""`forerun generate --input`: runs a file's rows together and writes their results in order."""

import dataclasses
import itertools
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, TextIO

from forerun.cli import jsontext, results, rows, terminal
from forerun.cli.loading import Scale, load
from forerun.cli.prompts import Framing
from forerun.cli.resuming import Journal, Origin
from forerun.cli.saving import ResultFile
from forerun.cli.tasks import PromptTask, Task
from forerun.config import EngineConfig, SamplingParams
from forerun.config.defaults import Defaults
from forerun.errors import ForerunError, OptionError
from forerun.outputs import Metrics

if TYPE_CHECKING:
    from forerun.driver import Driver
    from forerun.engine.request import InputProcessor, Request
    from forerun.replicas.driver import ReplicaDriver

# Finished rows wait in memory behind a slow one. Reading pauses when this many are unwritten.
MAX_UNWRITTEN = 4096


def run(
    config: EngineConfig,
    defaults: Defaults,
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
        rows.require_rows(lines, source)
        is_shown, journal = not output.isatty(), None
        if target != "-" and stat.S_ISREG(written.st_mode):
            saved = files.enter_context(closing(ResultFile(output)))
            journal = Journal(saved, config, defaults, params, framing, lines)
        # Replicas end before the journal does, so that Ctrl-C while they stop costs no row.
        with (scale.driver if scale else load)(config, defaults) as driver:
            # A flag that this model refuses is one error, not one in every row.
            driver.processor.prepare({"prompt_token_ids": [0]}, params)
            if journal:
                batch = _Batch(driver, journal.file_for, journal.begin(lambda: Origin.of(driver)))
                files.enter_context(_saying_what_is_saved(batch, target, journal.can_resume))
            else:
                batch = _Batch(driver, lambda _: output, set())
            is_counted = sys.stderr.isatty() and lines.seekable()
            total = sum(1 for _ in rows.preview(lines)) if is_counted else None
            started = time.perf_counter()
            with terminal.progress("Generating", visible=is_shown) as advance:
                batch.run(
                    lines,
                    lambda line: _task(line, driver.processor, config, params, framing),
                    lambda count: advance(count, total),
                )
            rate = batch.totals.generated_tokens / (time.perf_counter() - started)
        if journal:
            journal.finish(has_bad_rows=bool(batch.failures))
    can_retry = batch.failures and journal and journal.can_resume
    terminal.note(
        f"{results.count(batch.good + batch.failures, 'row')} ({batch.failures} failed); "
        f"{results.speed(batch.totals, rate, driver.isa)}"
        f"{'; the same command tries the failed rows again' if can_retry else ''}"
    )
    return batch.failures


@contextmanager
def _saying_what_is_saved(batch: "_Batch", target: str, can_resume: bool) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, ForerunError):
        how = "the same command resumes" if can_resume else "only an --input file can be resumed"
        terminal.note(f"stopped with {results.count(batch.good, 'row')} saved in {target}; {how}")
        raise


def _task(
    line: str,
    processor: "InputProcessor",
    config: EngineConfig,
    params: SamplingParams,
    framing: Framing,
) -> Task:
    task = PromptTask()
    try:
        fields = rows.parse(line)
        if len(fields.keys() & {"custom_id", "url", "body"}) > 1:
            from forerun.cli.openai_rows import OpenAiTask  # the server's imports are slow

            has_flags = (params, framing) != (SamplingParams(), Framing(None))
            return OpenAiTask(fields, processor, config.model, has_flags)
        if "id" in fields:
            task.known["id"] = fields["id"]
        task.prepare(processor, *rows.interpret(fields, params, framing))
    except ForerunError as error:
        task.fail(error)
    return task


@dataclasses.dataclass
class _Row:
    number: int
    text: str | None = None  # once it is finished
    is_good: bool = True
    unfinished: int = 0  # requests


class _Batch:
    def __init__(
        self, driver: "Driver | ReplicaDriver", file_for: Callable[[int], TextIO], done: set[int]
    ) -> None:
        self.good, self.failures = len(done), 0  # that are written
        self.totals = Metrics()
        self._driver = driver
        self._file_for = file_for
        self._done = done
        self._unwritten: deque[_Row] = deque()
        self._more = True

    def run(
        self, lines: TextIO, task_of: Callable[[str], Task], advance: Callable[[int], None]
    ) -> None:
        self._advance = advance
        advance(self.good)
        numbered = (it for it in rows.numbered(lines) if it[0] not in self._done)
        try:
            while self._more:
                self._run_until_paused(self._read(numbered, task_of))
        finally:
            # If the run was cut short, keep the rows that finished ahead of their turn as well.
            self._unwritten = deque(row for row in self._unwritten if row.text)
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
            self._unwritten.append(row := _Row(number))
            if (task := task_of(line)).requests:
                yield row, task
            else:
                self._finish(row, task)
            if len(self._unwritten) >= MAX_UNWRITTEN:
                return
        self._more = False

    def _finish(self, row: _Row, task: Task) -> None:
        if task.error is not None:
            row.is_good = False
            terminal.error(f"line {row.number}: {task.error}")
        row.text = jsontext.line({"line": row.number} | task.fields())
        self._write_ready()

    def _write_ready(self) -> None:
        while self._unwritten and (text := self._unwritten[0].text):
            file = self._file_for(self._unwritten[0].number)  # if Ctrl-C stops it, the row stays
            row = self._unwritten.popleft()
            file.write(text)
            file.flush()
            self.good += row.is_good
            self.failures += not row.is_good
        self._advance(self.good + self.failures)
