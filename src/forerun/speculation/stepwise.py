"""A drafter that grows a tree a pass at a time: a draft model or a head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.contract import Logits
from forerun.batch import Slot
from forerun.models.passes import PassRunner
from forerun.pages import PageTable
from forerun.speculation.drafter import Guess, Path, Reply
from forerun.speculation.shortlist import Shortlist

MOST_TRUNK = 16  # uncached tokens that may ride along with a draft's first pass
_GUESSES = 4


@dataclass(slots=True)
class Progress:
    """How far the drafter has got with one reply."""

    table: PageTable
    # The rows that lie past the cached length: the reply's uncached tokens, then draft nodes.
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    row_of: dict[Path, int] = field(default_factory=dict)
    first_state: int = 0
    known: int = 0  # the reply's length when those rows were begun
    used: set[int] = field(default_factory=set)

    def drop_rows(self) -> None:
        self.tokens, self.parents, self.row_of = [], [], {}


class StepwiseDrafter(ABC):
    """Its state is derived from each reply's tokens whenever it is next needed, so the engine may
    accept, reject, preempt or skip without telling it."""

    name: str
    relative_size: float  # of its pass to the target's
    chunk_tokens: int
    _most_rows: int  # of one tree
    _max_len: int

    def __init__(self, runner: PassRunner, shortlist: Shortlist) -> None:
        self.runner = runner
        self._shortlist = shortlist
        self._progress: dict[Reply, Progress] = {}
        runner.score_with(shortlist.matrix)

    @abstractmethod
    def backlog(self, reply: Reply) -> int | None:
        """The reply's tokens that it has yet to read; None if it cannot hold them."""

    @abstractmethod
    def make_room(self, replies: Sequence[Reply]) -> list[Reply]:
        """Begins a step. Gives the replies that it can guess for, once it has read them."""

    @abstractmethod
    def read(self, reply: Reply, count: int, scored: int = 0) -> list[bool]:
        """Reads `count` tokens of the backlog, short of its last. For the final `scored` of them,
        tells whether it would have guessed the token that came next."""

    @abstractmethod
    def forget(self, reply: Reply) -> None: ...

    def end_proposal(self) -> None:  # noqa: B027
        """Comes before the target's pass, however the drafting ended."""

    @abstractmethod
    def audit(self) -> None:
        """Raises if it has lost a page."""

    def guess(self, wanted: Mapping[Reply, Sequence[Path]]) -> dict[Reply, list[list[Guess]]]:
        """What follows each path, in one pass. A path's parent comes before it, in this call or an
        earlier one of this step. A reply whose tree has no more room is left out."""
        slots = {
            reply: slot for reply, paths in wanted.items() if (slot := self._slot(reply, paths))
        }
        if not slots:
            return {}
        logits = self._shortlist.in_target_ids(self._run(slots, wanted))
        guesses, first_row = {}, 0
        for reply, slot in slots.items():
            progress, paths = self._progress[reply], wanted[reply]
            progress.tokens, progress.parents = list(slot.tokens), list(slot.parents or ())
            progress.row_of.update(
                zip(paths, range(len(slot.tokens) - len(paths), len(slot.tokens)), strict=True)
            )
            # The target's own noise, filters and penalties make the two agree most often.
            draws = [
                reply.sampler.describe(row, reply.seed, reply.tokens, path)
                for row, path in enumerate(paths, first_row)
            ]
            guesses[reply] = [self._own(progress, each) for each in logits.guesses(draws, _GUESSES)]
            first_row += len(paths)
        return guesses

    def _note_tokens(self, reply: Reply) -> None:
        progress = self._progress[reply]
        new = reply.tokens[progress.known :]
        self._shortlist.add(new)
        progress.used.update(new)
        progress.known = len(reply.tokens)

    def _slot(self, reply: Reply, paths: Sequence[Path]) -> Slot | None:
        progress = self._progress[reply]
        table, row_of = progress.table, dict(progress.row_of)
        tokens, parents = list(progress.tokens), list(progress.parents)
        for path in paths:
            new = path[-1:] or reply.tokens[table.cached :]
            parents += [row_of[path[:-1]]] if path else range(-1, len(new) - 1)
            tokens += self._embeddable(new)
            row_of[path] = len(tokens) - 1
        fits = (
            len(tokens) <= self._most_rows
            and len(reply.tokens) + max(map(len, paths)) <= self._max_len
        )
        if not (fits and self.runner.kv.reserve(table, len(tokens))):
            return None
        held, first_state = len(progress.tokens), progress.first_state
        return Slot(tokens, table.cached, table.pages, len(paths), parents, held, first_state)

    def _run(self, slots: Mapping[Reply, Slot], paths: Mapping[Reply, Sequence[Path]]) -> Logits:
        return self.runner.run(list(slots.values()))

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        return list(tokens)

    def _own(self, progress: Progress, guesses: list[Guess]) -> list[Guess]:
        """The shortlist is shared, and must not show one request which rare tokens another used."""
        is_rare = self._shortlist.is_rare
        return [guess for guess in guesses if not is_rare(guess[0]) or guess[0] in progress.used]
