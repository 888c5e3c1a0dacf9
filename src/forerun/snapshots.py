"""Which snapshots of recurrent state are worth their memory. Integers only.

A snapshot is a state at the end of a page, under that page's hash. Those where a request is likely
to resume are kept, the least recently used giving way. Others are spare, and go first.
"""

from collections import Counter, OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from forerun.pages import PAGE_TOKENS, PageTable

# A chat's next prompt may leave the last turn this many tokens before the end of its prompt or of
# its reply, as when the template drops `<think>`.
_REWRITTEN_TOKENS = 24


@dataclass(eq=False, slots=True)
class Turn:
    """One sequence, as its snapshots and the later turns of its chat see it."""

    prompt_length: int
    prompt_tail: list[int]  # without the last token, which may merge with what follows it
    # The prompt's snapshot in the turn that began its run of tool calls. Templates drop the
    # thinking of the whole run at the next user message.
    anchor: bytes | None
    branches: set[int]  # lengths, in pages, at which other prompts leave this one
    base: bytes | None = None  # the snapshot that it started from
    prompt_snapshot: bytes | None = None
    reply_snapshots: list[tuple[int, bytes]] = field(default_factory=list)  # the last two

    @property
    def prompt_pages(self) -> int:
        return (self.prompt_length - 1) // PAGE_TOKENS

    def keeps(self, pages: int) -> bool:
        is_of_reply = pages > self.prompt_pages
        return is_of_reply or pages in self.branches or pages == _before_end(self.prompt_length)


@dataclass(slots=True)
class _Snapshot:
    state: int
    turn: Turn | None  # None at a branch, which belongs to no one chat
    hits: int = 0


class Snapshots:
    def __init__(self, max_spare: int, at_every_page: bool) -> None:
        self.states: set[int] = set()
        self.stride = 0  # if not 0, a prompt also takes one every so many pages, for the disk
        self._max_spare, self._at_every_page = max_spare, at_every_page
        self._kept: OrderedDict[bytes, _Snapshot] = OrderedDict()  # the longest unused comes first
        self._spare: OrderedDict[bytes, _Snapshot] = OrderedDict()
        self._pins: Counter[bytes | None] = Counter()  # the bases and anchors of running turns

    def longest(self, table: PageTable, pages: int) -> int:
        """The most of these leading pages that a snapshot follows."""
        while pages and not self._find(table.page_hashes[pages - 1]):
            pages -= 1
        return pages

    def state_named(self, name: bytes) -> int | None:
        return snapshot.state if (snapshot := self._find(name)) else None

    def begin(
        self, table: PageTable, tokens: Sequence[int], shared_pages: int
    ) -> tuple[Turn, int | None]:
        """A turn and its first state. The table has its prefix hit, and `shared_pages` is where it
        leaves all earlier prompts."""
        length, hit_pages = len(tokens), table.cached // PAGE_TOKENS
        own = table.page_hash(tokens, pages - 1) if (pages := _before_end(length)) > 0 else None
        branches = {shared_pages - 1, shared_pages} if shared_pages > hit_pages + 1 else set()
        turn = Turn(length, _tail(tokens, length), own, branches, prompt_snapshot=own)
        if hit := self._keep(table.page_hashes[hit_pages - 1] if hit_pages else None):
            turn.base, hit.hits = table.page_hashes[hit_pages - 1], hit.hits + 1
            if (last := hit.turn) and last.prompt_length < length:
                if _tail(tokens, last.prompt_length) == last.prompt_tail:
                    turn.anchor = last.anchor
                older = {last.prompt_snapshot, *(it for _, it in last.reply_snapshots)}
                for superseded in older - {turn.base, turn.anchor}:
                    self._demote(superseded)
        if (existing := self._keep(own)) and existing.turn:
            existing.turn = turn
        self._pins.update((turn.base, turn.anchor))
        return turn, hit.state if hit else None

    def fork(self, turn: Turn) -> Turn:
        self._pins.update((turn.base, turn.anchor))
        return replace(turn, reply_snapshots=[])

    def end(self, turn: Turn, cached: int) -> None:
        """A long reply must not have aged what its next turn needs."""
        self._pins -= Counter((turn.base, turn.anchor))
        replies = turn.reply_snapshots
        if len(replies) == 2:
            self._demote(replies.pop(replies[1][0] > _before_end(cached))[1])
        self._keep(turn.base)
        self._demote(turn.base)
        for name in (*(it for _, it in replies), turn.prompt_snapshot, turn.anchor):
            self._keep(name)

    def wants(self, turn: Turn, pages: int) -> bool:
        return self._at_every_page or self.is_milestone(turn, pages)

    def is_milestone(self, turn: Turn, pages: int) -> bool:
        is_regular = self.stride and pages % self.stride == 0
        return bool(turn.keeps(pages) or pages == turn.prompt_pages or is_regular)

    def add(self, turn: Turn, pages: int, name: bytes, state: int) -> None:
        if not self._find(name):
            self._spare[name] = _Snapshot(state, None if pages in turn.branches else turn)
            self.states.add(state)
        if turn.keeps(pages):
            self._keep(name)
        if pages > turn.prompt_pages:  # any of them may turn out to be the reply's last
            turn.reply_snapshots.append((pages, name))
            if len(turn.reply_snapshots) > 2:
                self._demote(turn.reply_snapshots.pop(0)[1])

    def evict_spare(self, held: Container[int], is_full: bool) -> int | None:
        """Gives the state of one that no sequence holds, if there are too many or none is left."""
        if not is_full and len(self._spare) <= self._max_spare:
            return None
        names = (name for name, it in self._spare.items() if it.state not in held)
        return self._evict(self._spare, next(names, None))

    def evict_kept(self, held: Container[int], even_pinned: bool) -> int | None:
        names = (name for name, it in self._kept.items() if it.state not in held)
        name = min(names, key=self._pins.__getitem__, default=None)
        return self._evict(self._kept, name) if even_pinned or name not in self._pins else None

    def audit(self, turns: Sequence[Turn]) -> None:
        states = [it.state for it in (*self._kept.values(), *self._spare.values())]
        pins = Counter(name for turn in turns for name in (turn.base, turn.anchor))
        if sorted(states) != sorted(self.states) or pins != self._pins:
            raise AssertionError("snapshots were lost or are owned twice")

    def _find(self, name: bytes) -> _Snapshot | None:
        return self._kept.get(name) or self._spare.get(name)

    def _keep(self, name: bytes | None) -> _Snapshot | None:
        if not (name and (snapshot := self._find(name))):
            return None
        self._spare.pop(name, None)
        self._kept[name] = snapshot
        self._kept.move_to_end(name)
        return snapshot

    def _demote(self, name: bytes | None) -> None:
        """Unless others use it too."""
        if name and name in self._kept and name not in self._pins:
            snapshot = self._kept[name]
            if snapshot.turn and snapshot.hits < 2:
                self._spare[name] = self._kept.pop(name)

    def _evict(self, queue: OrderedDict[bytes, _Snapshot], name: bytes | None) -> int | None:
        if name is None:
            return None
        self.states.remove(state := queue.pop(name).state)
        return state


def _before_end(length: int) -> int:
    return (length - _REWRITTEN_TOKENS) // PAGE_TOKENS


def _tail(tokens: Sequence[int], length: int) -> list[int]:
    return list(tokens[max(length - 2 * PAGE_TOKENS, 0) : length - 1])
