"""Which recurrent states belong to whom, and the steps that advance them. Integers only.

No pass writes a state that a sequence is at, so any pass can be abandoned. A chunk ends in another
state, which the commit swaps in. A draft only logs its rows, and the commit replays the kept ones.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun.batch import CARRY, NONE, ZEROS, Recurrence, Slot
from forerun.pages import PAGE_TOKENS, PageTable
from forerun.snapshots import Snapshots, Turn

_Step = tuple[int, int, int, int]  # a row of `Recurrence.steps`


@dataclass(slots=True)
class _Sequence:
    state: int
    turn: Turn
    # These last from a reservation to its commit.
    next_state: int = NONE
    log: list[int] = field(default_factory=list)  # a row for each of its draft's
    snapshots: dict[int, int] = field(default_factory=dict)  # by length in pages


class StatePool:
    """Each state is held by sequences, a snapshot, both, free, or never used. One that is shared or
    a snapshot is copied on write, so a fork or a prefix hit costs nothing."""

    def __init__(
        self, count: int, log_rows: int, max_spare: int | None, at_every_page: bool
    ) -> None:
        """With no `max_spare` there are no snapshots."""
        self.count, self.log_rows = count, log_rows
        self.used = 0  # states that have ever been written, and so take memory
        self.takes_snapshots = max_spare is not None
        self.snapshots = Snapshots(max_spare or 0, at_every_page)
        # One stays so that a sequence can always advance, and a quarter for prefix hits.
        self._max_sequences = count - max(count // 4 * self.takes_snapshots, 1)
        self._sequences: dict[PageTable, _Sequence] = {}
        self._ref_counts: Counter[int] = Counter()
        self._free: list[int] = []
        self._free_rows = list(reversed(range(log_rows)))

    @property
    def free(self) -> Sequence[int]:
        return self._free

    @property
    def has_room(self) -> bool:
        return len(self._sequences) < self._max_sequences

    @property
    def is_prefilling(self) -> bool:
        sequences = self._sequences.items()
        return any(it.cached < seq.turn.prompt_pages * PAGE_TOKENS for it, seq in sequences)

    def admit(self, table: PageTable, tokens: Sequence[int], shared_pages: int) -> None:
        if self.takes_snapshots and (pages := (len(tokens) - 1) // PAGE_TOKENS):
            table.page_hash(tokens, pages - 1)  # for `request_snapshot` to compare
        turn, state = self.snapshots.begin(table, tokens, shared_pages)
        self._sequences[table] = _Sequence(self._hold(ZEROS if state is None else state), turn)

    def request_snapshot(self, table: PageTable, pages: int, hit_pages: int) -> bool:
        """Of a running prompt that has yet to pass the last of these pages that it shares, if there
        is one. A gain of one page is not worth the wait."""
        for other, seq in self._sequences.items():
            if other.cached < (most := min(pages, seq.turn.prompt_pages)) * PAGE_TOKENS:
                differs = _differing(table.page_hashes, other.page_hashes)
                shared = bisect.bisect(range(most), False, key=differs)
                if shared > max(hit_pages + 1, other.cached // PAGE_TOKENS):
                    self.branch(other, shared)
                    return True
        return False

    def branch(self, table: PageTable, shared_pages: int) -> None:
        """Another prompt leaves this one after that many pages, so it takes snapshots there."""
        self._sequences[table].turn.branches |= {shared_pages - 1, shared_pages}

    def is_milestone(self, table: PageTable, pages: int) -> bool:
        return self.snapshots.is_milestone(self._sequences[table].turn, pages)

    def skip(
        self, table: PageTable, tokens: Sequence[int], pages: int, write: Callable[[int], None]
    ) -> bool:
        """Like a chunk that ends after `pages`, but `write` gives it its state."""
        if not self.reserve(table, rows=0):
            return False
        seq = self._sequences[table]
        write(seq.next_state)
        seq.turn.branches.add(pages)
        self.commit(table, tokens, range(pages * PAGE_TOKENS - table.cached), lambda _: None)
        return True

    def fork(self, source: PageTable, table: PageTable) -> None:
        seq = self._sequences[source]
        self._sequences[table] = _Sequence(self._hold(seq.state), self.snapshots.fork(seq.turn))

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
                rows and self._ref_counts[seq.state] == 1 and seq.state not in self.snapshots.states
            )
            seq.next_state = self._hold(seq.state if in_place else self._take_to_advance())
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
                self.snapshots.add(seq.turn, pages, table.page_hash(tokens, pages - 1), state)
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
            self.snapshots.end(seq.turn, table.cached)

    def audit(self, tables: Iterable[PageTable]) -> None:
        seqs = self._sequences.values()
        self.snapshots.audit([seq.turn for seq in seqs])
        states = (it for seq in seqs for it in (seq.state, seq.next_state, *seq.snapshots.values()))
        held = Counter(state for state in states if state >= 0)
        rows = sorted([*self._free_rows, *(row for seq in seqs for row in seq.log)])
        if (
            self._sequences.keys() != {table for table in tables if table.pages}
            or held != self._ref_counts
            or sorted([*self.snapshots.states.union(held), *self._free]) != list(range(self.used))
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
                and (state := self._take(seq.turn.keeps(pages), False)) != NONE
            ):
                saves[pages * PAGE_TOKENS - start - 1] = seq.snapshots[pages] = self._hold(state)
        return list(zip([seq.state, *[CARRY] * (count - 1)], saves, strict=True))

    def _wants_snapshot(self, seq: _Sequence, pages: int) -> bool:
        return self.takes_snapshots and self.snapshots.wants(seq.turn, pages)

    def _take_to_advance(self) -> int:
        """A sequence sits out a step sooner than take a snapshot that running ones started from."""
        is_first = all(seq.next_state == NONE for seq in self._sequences.values())
        return self._take(evicts_kept=True, evicts_pinned=is_first)

    def _take(self, evicts_kept: bool, evicts_pinned: bool) -> int:
        if self._free:
            return self._free.pop()
        state = self.snapshots.evict_spare(self._ref_counts, self.used == self.count)
        if state is None and self.used < self.count:
            state, self.used = self.used, self.used + 1
        if state is None and evicts_kept:
            state = self.snapshots.evict_kept(self._ref_counts, evicts_pinned)
        return NONE if state is None else state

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
            if state not in self.snapshots.states:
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


def _differing(ours: Sequence[bytes], theirs: Sequence[bytes]) -> Callable[[int], bool]:
    return lambda page: ours[page] != theirs[page]


def _array(steps: Sequence[_Step]) -> NDArray[np.int32]:
    return np.array(steps, np.int32).reshape(-1, 4)
