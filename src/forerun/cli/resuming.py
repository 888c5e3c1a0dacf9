"""Lets `generate --input --output` go on where it stopped, or try its bad rows again."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from forerun.cli import results, rows, terminal
from forerun.cli.prompts import Framing
from forerun.cli.saving import ResultFile, replacing
from forerun.config import EngineConfig, SamplingParams
from forerun.config.defaults import Defaults
from forerun.errors import ForerunError

if TYPE_CHECKING:
    from forerun.driver import Driver
    from forerun.replicas.driver import ReplicaDriver


_VERSION = 2
# The other engine options change only speed and memory, so a job may go on under new ones.
# Format 1 knows the model by its name, and format 2 by its files.
_DECISIVE = {
    1: ("model", "revision", "quantization", "device", "kv_cache_dtype", "max_model_len"),
    2: ("quantization", "device", "kv_cache_dtype", "max_model_len"),
}
# These change replies too. They count only when they are set, so that older journals still match.
_DECISIVE_IF_SET = ("special_tokens_in_messages", "hf_overrides", "lora")


class Origin(NamedTuple):
    files: dict[str, str]  # the digest of each file that the engine read, by name
    isa: str
    release: str

    @classmethod
    def of(cls, driver: "Driver | ReplicaDriver") -> "Origin":
        """For an engine in this process, it reads all the weights again."""
        from importlib.metadata import distributions

        from forerun.driver import Driver
        from forerun.replicas import identity

        if isinstance(driver, Driver):
            files = identity.digests_of_files(driver.engine)
        else:
            files = identity.files_of(driver.identity)
        release = next((it.version for it in distributions(name="forerun")), "unknown")
        return cls(files, driver.isa, release)

    def changed_file(self, now: "Origin") -> str | None:
        """Only contents count, so that a GGUF may be renamed."""
        changed = [name for name, it in self.files.items() if it not in now.files.values()]
        if now.release == self.release:  # a later one may read more files of the same model
            changed += [name for name, it in now.files.items() if it not in self.files.values()]
        return min(changed, default=None)

    def notice(self, now: "Origin") -> str | None:
        if (self.release, self.isa) == (now.release, now.isa):
            return None
        return (
            f"the rows so far came from Forerun {self.release} on {self.isa}, and the rest will "
            f"come from {now.release} on {now.isa}, whose replies can differ slightly"
        )


class Journal:
    """A file beside the output names its job: FILE.unfinished until the job ends, and then
    FILE.forerun-retry if any row was bad. Only the first keeps other jobs off the output."""

    def __init__(
        self,
        output: ResultFile,
        config: EngineConfig,
        defaults: Defaults,
        params: SamplingParams,
        framing: Framing,
        lines: TextIO,
    ) -> None:
        self._output = output
        self._unfinished, self._retry = map(output.beside, ("unfinished", "forerun-retry"))
        self._job_of = partial(_job, config, defaults, params, framing, lines)
        self._job = self._job_of(_DECISIVE[_VERSION])
        self._earlier = self._read() if output.path.stat().st_size else None
        self._entry: dict[str, Any] = {}
        self._awaited: Callable[[], Origin] | None = None  # until the journal is written

    @property
    def can_resume(self) -> bool:
        return self._job is not None

    def begin(self, find_origin: Callable[[], Origin]) -> set[int]:
        """Gives the line numbers of the rows that are done."""
        find_origin = cache(find_origin)
        if self._earlier and self._continues(self._earlier, find_origin()):
            self._write(find_origin())
            self._retry.unlink(missing_ok=True)
            done = self._output.recover()
            terminal.note(f"resuming with {results.count(len(done), 'row')} done")
            return done
        self._output.clear()
        self._retry.unlink(missing_ok=True)
        if self.can_resume:
            from concurrent.futures import ThreadPoolExecutor

            # Hashing a large model takes seconds, which pass while the first rows run.
            self._awaited = ThreadPoolExecutor(1).submit(find_origin).result
            self._unfinished.touch()
        else:  # or the job that a stale journal names would take these rows for its own
            self._unfinished.unlink(missing_ok=True)
        return set()

    def file_for(self, number: int) -> TextIO:
        """No row is written before the journal that says whose it is."""
        if self._awaited:
            self._write(self._awaited())
            self._awaited = None
        return self._output.file_for(number)

    def finish(self, has_bad_rows: bool) -> None:
        self._output.settle()
        if has_bad_rows and self.can_resume:
            with replacing(self._retry) as file:
                print(json.dumps(self._entry | {"output": self._digest_of_output()}), file=file)
        self._unfinished.unlink(missing_ok=True)

    def _read(self) -> dict[str, Any] | None:
        """The entry of the earlier run that this one repeats."""
        if self._unfinished.exists():
            if not (entry := _load(self._unfinished)):
                raise self._refusal(f"whose {self._unfinished.name} this release cannot read")
            job = self._job_of(_DECISIVE[1]) if entry["version"] == 1 else self._job
            if entry["job"] != job:
                raise self._refusal("with another input, model or options", "repeat that command, ")
            return entry
        entry = _load(self._retry) if self._retry.exists() else None
        if not entry or entry["job"] != self._job:
            return None
        if entry.get("output") != self._digest_of_output():  # it may hold another job's rows
            terminal.note(f"{self._output.name} has changed since its job ended; starting afresh")
            return None
        return entry

    def _continues(self, entry: dict[str, Any], origin: Origin) -> bool:
        if entry["version"] == 1:
            terminal.note(
                "an earlier release began this job and did not record the model's files, "
                "so they are taken to be the same; replies can differ slightly"
            )
            return True
        earlier = Origin(*(entry[name] for name in Origin._fields))
        if name := earlier.changed_file(origin):
            if self._unfinished.exists():
                raise self._refusal(f"of another model ({name} differs)", "go back to that model, ")
            terminal.note(f"the model's {name} has changed since the job ended; starting afresh")
            return False
        if notice := earlier.notice(origin):
            terminal.note(notice)
        return True

    def _write(self, origin: Origin) -> None:
        self._entry = {"version": _VERSION, "job": self._job, **origin._asdict()}
        with replacing(self._unfinished) as file:
            print(json.dumps(self._entry), file=file)

    def _digest_of_output(self) -> str:
        with self._output.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _refusal(self, reason: str, remedy: str = "") -> ForerunError:
        return ForerunError(
            f"{self._output.name} holds an unfinished job {reason}; "
            f"{remedy}delete the file, or choose another --output"
        )


def _load(path: Path) -> dict[str, Any] | None:
    """None if it is damaged, or of a later format."""
    try:
        entry: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError:
        return None
    match entry:
        case {"version": 1, "job": str()}:
            return entry
        case {"version": 2, "job": str(), "files": dict(), "isa": str(), "release": str()}:
            return entry
    return None


def _job(
    config: EngineConfig,
    defaults: Defaults,
    params: SamplingParams,
    framing: Framing,
    lines: TextIO,
    decisive: Sequence[str],
) -> str | None:
    """A digest of the options and the input. There is no telling which job a pipe holds."""
    if not lines.seekable():
        return None
    settings = {name: getattr(config, name) for name in decisive} | _given(params)
    settings |= {name: it for name in _DECISIVE_IF_SET if (it := getattr(config, name))}
    if chosen := _given(defaults):
        settings["defaults"] = chosen
    digest = hashlib.sha256(ascii([settings, framing.system, framing.raw]).encode())
    for numbered in rows.preview(lines):
        digest.update(ascii(numbered).encode())
    return digest.hexdigest()


def _given(params: SamplingParams | Defaults) -> dict[str, Any]:
    """Without the defaults, so that a release with more options still knows the job."""
    usual, names = type(params)(), sorted(it.name for it in dataclasses.fields(params))
    return {it: getattr(params, it) for it in names if getattr(params, it) != getattr(usual, it)}
