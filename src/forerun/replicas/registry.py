"""The replicas that are alive and give the same results."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from forerun.errors import ForerunError, one_line
from forerun.replicas.identity import difference
from forerun.replicas.replica import Status
from forerun.server.streams import Gauges

Report = Status | ForerunError

MAX_STALE_SECONDS = 30.0  # that the last known members stay while polls fail
_POLL_SECONDS = 1.0

_log = logging.getLogger("forerun.replicas")


class Registry:
    """The first replicas must all agree. One that differs later is given no work."""

    def __init__(self, first: Sequence[Report], ask: Callable[[], Sequence[Report]]) -> None:
        statuses = []
        for report in first:
            if isinstance(report, ForerunError):
                raise report
            statuses.append(report)
        self.identity = statuses[0].identity
        self.terms = min((it.terms for it in statuses), key=lambda terms: terms.cache_tokens)
        for other in statuses:
            if fault := self._fault(other):
                raise ForerunError(
                    f"the replicas would give different results: {statuses[0].place} and "
                    f"{other.place} differ in {fault}"
                )
        self.members: dict[str, Status] = {}
        self._latest: dict[str, Gauges] = {}  # of past members too, since counters must not fall
        self._refused: set[str] = set()
        self._failing_since: float | None = None
        self._ask, self._closing = ask, threading.Event()
        self.hear(statuses)
        self._thread = threading.Thread(target=self._watch, name="forerun-registry", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def poll(self) -> None:
        """A poll that fails says nothing about the replicas, unless the next ones fail too."""
        try:
            reports = self._ask()
        except Exception as error:  # or this thread would end, and the registry never change
            if self._failing_since is None:
                self._failing_since = time.monotonic()
                _log.warning("cannot poll the replicas: %s", one_line(error) or repr(error))
            elif time.monotonic() - self._failing_since >= MAX_STALE_SECONDS:
                self.hear([])
        else:
            self._failing_since = None
            self.hear(reports)

    def hear(self, reports: Sequence[Report]) -> None:
        """Its dictionaries are replaced and not changed, since another thread reads them."""
        members = {}
        for report in reports:
            if isinstance(report, ForerunError):
                _log.warning("a new replica cannot start: %s", report)
            elif not (fault := self._fault(report)):
                members[report.id] = report
            elif report.id not in self._refused:
                self._refused.add(report.id)
                _log.warning(
                    "the replica in %s gets no work: it differs in %s", report.place, fault
                )
        for id in members.keys() - self.members.keys():
            _log.info("the replica in %s is ready", members[id].place)
        for id in self.members.keys() - members.keys():
            _log.warning("the replica in %s does not answer", self.members[id].place)
        self._latest = self._latest | {id: it.gauges for id, it in members.items()}
        self.members = members

    def gauges(self) -> Gauges:
        present = [it.gauges for it in self.members.values()]
        ever = self._latest.values()
        sums = (sum(each[at] for each in present) for at in range(len(Gauges._fields)))
        return Gauges(*sums)._replace(
            steps=sum(it.steps for it in ever), generated=sum(it.generated for it in ever)
        )

    def _fault(self, status: Status) -> str | None:
        needed = min(self.terms.cache_tokens, self.terms.max_len)
        if status.terms.cache_tokens < needed:
            return f"KV cache ({needed} and {status.terms.cache_tokens} tokens)"
        return difference(self.identity, status.identity)

    def _watch(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            self.poll()
