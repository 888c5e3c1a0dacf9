"""Which recurrent states belong to whom, and the steps that advance them. Integers only.

No pass writes a state that a sequence is at, so any pass can be abandoned. A chunk ends in another
state, which the commit swaps in. A draft only logs its rows, and the commit replays the kept ones.
"""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun.batch import CARRY, NONE, ZEROS, Recurrence, Slot
from forerun.pages import PAGE_TOKENS, PageTable

_Step = tuple[int, int, int, int]  # a row of `Recurrence.steps`


@dataclass(slots=True)
class _Sequence:
    state: int
    prompt_pages: int  # that were full when it was admitted
    wanted: set[int]  # lengths, in pages, at which a later prompt is likely to leave its prompt
    latest: list[bytes] = field(default_factory=list)  # the names of its reply's last snapshots
    # These last from a reservation to its commit.
    next_state: int = NONE
    log: list[int] = field(default_factory=list)  # a row for each of its draft's
    snapshots: dict[int, int] = field(default_factory=dict)  # by length in pages


class StatePool:
    """Each state is held by sequences, a snapshot, both, free, or never used. One that is shared or
    a snapshot is copied on write, so a fork or a prefix hit costs nothing.

    A snapshot has the name of the page that it follows. Those where a request is likely to resume
    are kept, the least recently used giving way. Others are expendable, and use at most
    `max_expendable` states. One state always stays beyond the sequences, so one can always advance.
    """

    def __init__(
        self, count: int, log_rows: int, max_expendable: int | None, at_every_page: bool
    ) -> None:
        """With no `max_expendable` there are no snapshots."""
        self.count, self.log_rows = count, log_rows
        self.used = 0  # states that have ever been written, and so take memory
        self._max_expendable, self._at_every_page = max_expendable, at_every_page
        self._sequences: dict[PageTable, _Sequence] = {}
        self._ref_counts: Counter[int] = Counter()
        self._free: list[int] = []
        self._free_rows = list(reversed(range(log_rows)))
        self._kept: OrderedDict[bytes, int] = OrderedDict()  # the longest unused comes first
        self._expendable: OrderedDict[bytes, int] = OrderedDict()
        self._snapshots: set[int] = set()

    @property
    def has_room(self) -> bool:
        return len(self._sequences) < self.count - 1

    @property
    def takes_snapshots(self) -> bool:
        return self._max_expendable is not None

    def resumable(self, table: PageTable, pages: int) -> int:
        """The most of these leading pages that a snapshot follows."""
        while pages and self._snapshot(table.page_hashes[pages - 1]) == NONE:
            pages -= 1
        return pages

    def admit(self, table: PageTable, tokens: Sequence[int], shared_pages: int) -> None:
        """The table has its prefix hit, and `shared_pages` is where it left all earlier prompts."""
        pages, state = (len(tokens) - 1) // PAGE_TOKENS, ZEROS
        if pages and self.takes_snapshots:
            table.page_hash(tokens, pages - 1)
        if table.cached:
            state = self._keep(table.page_hashes[table.cached // PAGE_TOKENS - 1])
        # The next prompt may leave a few tokens sooner, as when a template drops `<think>`.
        wanted = {shared_pages - 1, shared_pages, pages - 1, pages}
        self._sequences[table] = _Sequence(self._hold(state), pages, wanted)

    def await_snapshot(self, table: PageTable, pages: int, hit_pages: int) -> bool:
        """Whether a running prompt is about to pass the last of these pages that it shares. It is
        then asked for a snapshot there. A gain of one page is not worth the wait."""
        for other, seq in self._sequences.items():
            if other.cached < (most := min(pages, seq.prompt_pages)) * PAGE_TOKENS:
                differs = _differing(table.page_hashes, other.page_hashes)
                shared = bisect.bisect(range(most), False, key=differs)
                if shared > max(hit_pages + 1, other.cached // PAGE_TOKENS):
                    seq.wanted |= {shared - 1, shared}
                    return True
        return False

    def fork(self, source: PageTable, table: PageTable) -> None:
        seq = self._sequences[source]
        self._sequences[table] = _Sequence(self._hold(seq.state), seq.prompt_pages, set(seq.wanted))

    def reserve(self, table: PageTable, rows: int) -> bool:
        """For a draft of this many rows, or with none for a chunk. A refusal changes nothing."""
        if not (seq := self._sequences.get(table)):
            return True  # a draft head's copy, which needs only pages
        if not rows:
            self.abandon(table)
        if rows - len(seq.log) > len(self._free_rows):
            return False
        if seq.next_state == NONE:
            in_place = (
                rows and self._ref_counts[seq.state] == 1 and seq.state not in self._snapshots
            )
            seq.next_state = self._hold(seq.state if in_place else self._take())
            if seq.next_state == NONE:
                return False
        seq.log += [self._free_rows.pop() for _ in range(rows - len(seq.log))]
        return True

    def max_rows(self, table: PageTable) -> int:
        return len(self._sequences[table].log) + len(self._free_rows)

    def recurrence(self, slots: Sequence[Slot]) -> Recurrence:
        """For a pass that is about to run, whose slots have all been reserved for."""
        steps: list[_Step] = []
        starts, token = [0], 0
        for slot in slots:
            assert slot.table
            if slot.parents is None:
                steps += self._chunk_steps(slot.table, token, len(slot.tokens))
            else:
                seq = self._sequences[slot.table]
                steps += tree_steps(seq.state, seq.log, slot.parents, slot.held, token)
            token += len(slot.tokens) - slot.held
            starts.append(len(steps))
        return Recurrence(_array(steps), np.array(starts, np.int32))

    def commit(
        self,
        table: PageTable,
        tokens: Sequence[int],
        rows: Sequence[int],
        replay: Callable[[NDArray[np.int32]], None],
    ) -> None:
        """These rows of the last pass are about to follow the table's cached tokens."""
        seq, end = self._sequences[table], table.cached + len(rows)
        if rows:
            if seq.log:
                steps = self._path(table, len(rows))
                replay(
                    _array([(NONE, seq.log[row], *it) for row, it in zip(rows, steps, strict=True)])
                )
            if end % PAGE_TOKENS == 0 and self._wants_snapshot(seq, end // PAGE_TOKENS):
                seq.snapshots[end // PAGE_TOKENS] = self._hold(seq.next_state)
            for pages, state in seq.snapshots.items():
                self._publish(seq, pages, table.page_hash(tokens, pages - 1), state)
            seq.state, seq.next_state = seq.next_state, seq.state
        self.abandon(table)

    def abandon(self, table: PageTable) -> None:
        """Gives back all that was reserved."""
        if seq := self._sequences.get(table):
            for state in (seq.next_state, *seq.snapshots.values()):
                self._drop(state)
            self._free_rows += reversed(seq.log)
            seq.next_state, seq.log, seq.snapshots = NONE, [], {}

    def release(self, table: PageTable) -> None:
        self.abandon(table)
        if seq := self._sequences.pop(table, None):
            self._drop(seq.state)
            # A long reply must not have aged its own prompt's snapshots.
            prompt = [name for at, name in enumerate(table.page_hashes, 1) if at in seq.wanted]
            for name in [*prompt, *seq.latest]:
                self._keep(name)

    def audit(self, tables: Iterable[PageTable]) -> None:
        seqs, snapshots = (
            self._sequences.values(),
            [*self._kept.values(), *self._expendable.values()],
        )
        states = (it for seq in seqs for it in (seq.state, seq.next_state, *seq.snapshots.values()))
        held = Counter(state for state in states if state >= 0)
        rows = sorted([*self._free_rows, *(row for seq in seqs for row in seq.log)])
        if (
            self._sequences.keys() != {table for table in tables if table.pages}
            or held != self._ref_counts
            or sorted(snapshots) != sorted(self._snapshots)
            or sorted([*self._snapshots.union(held), *self._free]) != list(range(self.used))
            or rows != list(range(self.log_rows))
        ):
            raise AssertionError("recurrent states were lost or are owned twice")

    def _chunk_steps(self, table: PageTable, token: int, count: int) -> list[_Step]:
        return [(at, NONE, *it) for at, it in enumerate(self._path(table, count), token)]

    def _path(self, table: PageTable, count: int) -> list[tuple[int, int]]:
        """What each of the next tokens loads and saves, with the snapshots that have room."""
        seq, start = self._sequences[table], table.cached
        assert seq.next_state != NONE, "nothing was reserved"
        saves = [*[NONE] * (count - 1), seq.next_state]
        for pages in range(start // PAGE_TOKENS + 1, (start + count - 1) // PAGE_TOKENS + 1):
            if (
                self._wants_snapshot(seq, pages)
                and (state := self._take(_is_kept(seq, pages))) != NONE
            ):
                saves[pages * PAGE_TOKENS - start - 1] = seq.snapshots[pages] = self._hold(state)
        return list(zip([seq.state, *[CARRY] * (count - 1)], saves, strict=True))

    def _wants_snapshot(self, seq: _Sequence, pages: int) -> bool:
        return self.takes_snapshots and (self._at_every_page or _is_kept(seq, pages))

    def _publish(self, seq: _Sequence, pages: int, name: bytes, state: int) -> None:
        if self._snapshot(name) == NONE:
            self._expendable[name] = state
            self._snapshots.add(state)
        if _is_kept(seq, pages):
            self._keep(name)
        if pages > seq.prompt_pages:  # any may be the reply's last, and the next turn may trim it
            seq.latest.append(name)
            if len(seq.latest) > 2 and (passed := seq.latest.pop(0)) in self._kept:
                self._expendable[passed] = self._kept.pop(passed)

    def _snapshot(self, name: bytes) -> int:
        return self._kept.get(name, self._expendable.get(name, NONE))

    def _keep(self, name: bytes) -> int:
        if (state := self._snapshot(name)) != NONE:
            self._expendable.pop(name, None)
            self._kept[name] = state
            self._kept.move_to_end(name)
        return state

    def _take(self, may_evict_kept: bool = True) -> int:
        if self._free:
            return self._free.pop()
        is_full = self.used == self.count
        if is_full or len(self._expendable) > (self._max_expendable or 0):
            for snapshots in [self._expendable, self._kept][: 1 + (is_full and may_evict_kept)]:
                for name, state in snapshots.items():
                    if state not in self._ref_counts:
                        self._snapshots.remove(snapshots.pop(name))
                        return state
        if is_full:
            return NONE
        self.used += 1
        return self.used - 1

    def _hold(self, state: int) -> int:
        if state >= 0:
            self._ref_counts[state] += 1
        return state

    def _drop(self, state: int) -> None:
        if state < 0:
            return
        self._ref_counts[state] -= 1
        if not self._ref_counts[state]:
            del self._ref_counts[state]
            if state not in self._snapshots:
                self._free.append(state)


def tree_steps(
    state: int, log: Sequence[int], parents: Sequence[int], held: int, token: int
) -> list[_Step]:
    """A node that does not follow its parent starts again from `state`, and replays its ancestors.
    So no node needs a state of its own. The first `held` nodes are in the log already."""
    steps: list[_Step] = []
    for node in range(held, len(parents)):
        path, load = [(token + node - held, log[node])], CARRY
        if node == held or parents[node] != node - 1:
            load, ancestor = state, node
            while ancestor:
                ancestor = parents[ancestor]
                path.append((NONE, log[ancestor]))
        for each in reversed(path):
            steps.append((*each, load, NONE))
            load = CARRY
    return steps


def _is_kept(seq: _Sequence, pages: int) -> bool:
    return pages in seq.wanted or pages > seq.prompt_pages


def _differing(ours: Sequence[bytes], theirs: Sequence[bytes]) -> Callable[[int], bool]:
    return lambda page: ours[page] != theirs[page]


def _array(steps: Sequence[_Step]) -> NDArray[np.int32]:
    return np.array(steps, np.int32).reshape(-1, 4)
