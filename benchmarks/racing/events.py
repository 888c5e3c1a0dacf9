"""The race's events. Engines take turns job by job, since a shared machine's speed drifts."""

import contextlib
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from racing.course import LONG_CONTEXT, PREFILL_TOKENS, Course
from racing.engines import Engine, Run
from racing.entries import SPECULATIVE, Entry

Figure = dict[str, Any]

_STARTING_SECONDS = 30  # after which an engine is not started again


@dataclass(frozen=True)
class Meet:
    """Events for which each engine is started once."""

    events: tuple[str, ...]
    spare_bytes: float  # that an engine may take beyond its peak on one short prompt


MEETS = {
    "plain": Meet(("prefill", "decode", "crowd", "long"), 2.2e9),
    **{event: Meet((event,), 0.5e9) for event in SPECULATIVE},
}


def starts(entries: Sequence[Entry], course: Course, rounds: int) -> Iterator[Figure]:
    """Each engine alone, from its command to a first token. The best run has its files cached."""
    for entry in entries:
        if "start" not in entry.events:
            continue
        seconds: list[float] = []
        while len(seconds) <= rounds and sum(seconds) < _STARTING_SECONDS:
            begun = time.perf_counter()
            with entry.open() as engine:
                engine.run([course.text[:8]], 1, True)
                seconds.append(time.perf_counter() - begun)
                if len(seconds) == 1:
                    engine.run([course.text[:PREFILL_TOKENS]], 8, True)
                    yield _figure("memory", entry, engine.peak_bytes() / 1e6)
        yield _figure("start", entry, min(seconds))


def hold(
    meet: Meet,
    entries: Sequence[Entry],
    course: Course,
    megabytes: Mapping[str, float],
    limits: Mapping[str, Callable[[], float]],
) -> Iterator[Figure]:
    """`limits` measures the machine for an event, in turn with Forerun's jobs."""
    runs: dict[str, dict[Entry, list[Run]]] = {event: defaultdict(list) for event in meet.events}
    measured = defaultdict(list)
    entered = [entry for entry in entries if set(entry.events) & set(meet.events)]
    for heat in _heats(entered, megabytes, meet.spare_bytes):
        with contextlib.ExitStack() as stack:
            engines = {entry: _warm(stack.enter_context(entry.open()), course) for entry in heat}
            for event in meet.events:
                runners = [entry for entry in heat if event in entry.events]
                for number, job in enumerate(course.jobs[event]):
                    for entry in runners[:: -1 if number % 2 else 1]:
                        run = engines[entry].run(job.prompts, job.tokens, job.endless)
                        runs[event][entry].append(run)
                        _show(event, entry, run)
                        if event in limits and entry.engine == "Forerun":
                            measured[event].append(limits[event]())
    for event, own in runs.items():
        yield from _figures(event, own)
    for event, values in measured.items():
        yield {"row": f"{event} limit", "value": statistics.median(values)}


def _heats(
    entries: Sequence[Entry], megabytes: Mapping[str, float], spare: float
) -> list[list[Entry]]:
    """As many at once as memory holds. An engine's entries stay together where they fit."""
    free = psutil.virtual_memory().available
    need = {entry: megabytes[entry.engine] * 1e6 + spare for entry in entries}
    heats: list[list[Entry]] = []
    left = 0.0
    for entry in entries:
        team = [other for other in entries if other.engine == entry.engine]
        if (sum(map(need.get, team)) if entry is team[0] else need[entry]) > left:
            heats.append([])
            left = free
        heats[-1].append(entry)
        left -= need[entry]
    return heats


def _warm(engine: Engine, course: Course) -> Engine:
    engine.run([course.text[-32:]], 8, True)
    return engine


def _figures(event: str, runs: Mapping[Entry, list[Run]]) -> Iterator[Figure]:
    plain = {entry.engine: own for entry, own in runs.items() if not entry.drafts}
    for entry, own in runs.items():
        if event == "long":
            seconds = statistics.median(run.first_seconds for run in own)
            yield _figure("long prefill", entry, LONG_CONTEXT / seconds)
        if event not in SPECULATIVE:
            yield _figure(event, entry, statistics.median(_rate(event, run) for run in own))
            continue
        pairs = zip(own, plain[entry.engine], strict=True)
        changed = sum(one.replies != other.replies for one, other in pairs)
        yield _figure(event, entry, _decode_rate(*own)) | {"changed": changed, "of": len(own)}


def _rate(event: str, run: Run) -> float:
    if event == "prefill":
        return PREFILL_TOKENS / run.first_seconds
    if event == "crowd":
        return run.tokens / run.seconds
    return _decode_rate(run)


def _decode_rate(*runs: Run) -> float:
    tokens, seconds = zip(*(run.decoded for run in runs), strict=True)
    return sum(tokens) / sum(seconds) if sum(tokens) else 0


def _show(event: str, entry: Entry, run: Run) -> None:
    times = f"first token {run.first_seconds:.2f} s of {run.seconds:.2f}"
    rate = f"{_rate(event, run):.1f} tokens/s"
    print(f"  {event}, {entry.engine}, {entry.setting}: {rate}, {times}", file=sys.stderr)


def _figure(row: str, entry: Entry, value: float) -> Figure:
    names = {"engine": entry.engine, "setting": entry.setting, "drafts": entry.drafts}
    return {"row": row, **names, "value": value}
