"""A small model that drafts through the same pre-process, kernels and pages as the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.contract import Logits
from forerun.batch import Slot
from forerun.models.runner import Runner
from forerun.pages import PAGE_TOKENS, PageTable
from forerun.speculation.drafter import Guess, Path, Reply
from forerun.speculation.shortlist import Shortlist

MOST_TRUNK = 16  # uncached tokens that may ride along with a draft's first pass
_MOST_ROWS = 128  # of one tree in the cache, as the kernels allow
_GUESSES = 4


@dataclass(slots=True)
class _Progress:
    """How far the model has got with one reply."""

    table: PageTable
    # The rows that lie past the cached length: the reply's uncached tokens, then draft nodes.
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    row_of: dict[Path, int] = field(default_factory=dict)
    known: int = 0  # the reply's length when those rows were begun
    listed: int = 0  # the reply's tokens that the shortlist has been given
    used: set[int] = field(default_factory=set)


class ModelDrafter:
    """Its state is derived from each reply's tokens whenever it is next needed, so the engine may
    accept, reject, preempt or skip without telling it."""

    name = "draft_model"

    def __init__(
        self, runner: Runner, target: Runner, chunk_tokens: int, shortlisted: bool
    ) -> None:
        self.runner = runner
        self.relative_size = runner.weight_bytes / target.weight_bytes
        self.chunk_tokens = chunk_tokens
        model = runner.model
        self._shortlist = Shortlist(
            model.output, model.vocab_size, target.model.vocab_size, not shortlisted
        )
        runner.score_with(self._shortlist.matrix)
        self._progress: dict[Reply, _Progress] = {}

    def backlog(self, reply: Reply) -> int | None:
        """The reply's tokens that the model has yet to read; None if it cannot hold them."""
        if len(reply.tokens) > min(self.runner.max_len, self.runner.pool.count * PAGE_TOKENS):
            self.forget(reply)
            return None
        table = self._settled(reply).table
        if table.pages:
            return len(reply.tokens) - table.cached
        hits = self.runner.pool.hits(table, reply.tokens, len(reply.tokens) - 1)
        return len(reply.tokens) - len(hits) * PAGE_TOKENS

    def make_room(self, replies: Sequence[Reply]) -> list[Reply]:
        """Those that got pages for their tokens, at the cost of any that are not among them."""
        placed = [reply for reply in replies if self._place(reply)]
        if len(placed) < len(replies):
            for other in self._progress.keys() - set(replies):
                self.forget(other)
            placed = [reply for reply in replies if self._place(reply)]
        return placed

    def read(self, reply: Reply, count: int, scored: int = 0) -> list[bool]:
        """Reads `count` tokens of the backlog, short of its last. For the final `scored` of them,
        tells whether the model would have guessed the token that came next."""
        progress, tokens = self._settled(reply), reply.tokens
        table = progress.table
        end = table.cached + count
        chunk = self._embeddable(tokens[table.cached : end])
        logits = self._run([Slot(chunk, table.cached, table.pages, scored)])
        self.runner.pool.advance(table, tokens, end)
        places = range(end - scored + 1, end + 1)
        draws = [
            reply.sampler.describe(row, reply.seed, tokens[:at], ())
            for row, at in enumerate(places)
        ]
        draw_at = logits.draws(scored, draws.__getitem__)
        return [draw_at(row) == tokens[at] for row, at in enumerate(places)]

    def guess(self, wanted: Mapping[Reply, Sequence[Path]]) -> dict[Reply, list[list[Guess]]]:
        """What follows each path, in one pass. A path's parent comes before it, in this call or an
        earlier one of this step. A reply whose tree has no more room is left out."""
        slots = {
            reply: slot for reply, paths in wanted.items() if (slot := self._slot(reply, paths))
        }
        if not slots:
            return {}
        logits = self._run(list(slots.values()))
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

    def forget(self, reply: Reply) -> None:
        if reply in self._progress:
            self.runner.pool.release(self._settled(reply).table)
            del self._progress[reply]

    def audit(self) -> None:
        self.runner.pool.audit(progress.table for progress in self._progress.values())

    def _settled(self, reply: Reply) -> _Progress:
        """Keeps the rows of the last draft that turned out to be the reply, and drops the rest."""
        if reply not in self._progress:
            self._progress[reply] = _Progress(PageTable(reply.params.cache_salt))
        progress = self._progress[reply]
        if progress.row_of:
            table = progress.table
            path: Path = ()
            rows = list(range(progress.row_of[()] + 1))
            for token in reply.tokens[progress.known :]:
                if (path := (*path, token)) not in progress.row_of:
                    break
                rows.append(progress.row_of[path])
            del rows[len(reply.tokens) - 1 - table.cached :]  # the last token's logits are needed
            self.runner.line_up(table, rows)
            self.runner.pool.advance(table, reply.tokens, table.cached + len(rows))
            progress.tokens, progress.parents, progress.row_of = [], [], {}
        return progress

    def _place(self, reply: Reply) -> bool:
        progress, tokens, pool = self._settled(reply), reply.tokens, self.runner.pool
        self._shortlist.add(tokens[progress.listed :])
        progress.used.update(tokens[progress.listed :])
        progress.listed = progress.known = len(tokens)
        if progress.table.pages:
            return pool.grow(progress.table, len(tokens))
        return pool.admit(progress.table, tokens, len(tokens) - 1)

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
            len(tokens) <= _MOST_ROWS
            and len(reply.tokens) + max(map(len, paths)) <= self.runner.max_len
        )
        if not (fits and self.runner.pool.grow(table, table.cached + len(tokens))):
            return None
        return Slot(tokens, table.cached, table.pages, len(paths), parents, len(progress.tokens))

    def _run(self, slots: Sequence[Slot]) -> Logits:
        return self._shortlist.in_target_ids(self.runner.run(slots))

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        """A target with more padding can draw ids that this model lacks."""
        return [token if token < self.runner.model.vocab_size else 0 for token in tokens]

    def _own(self, progress: _Progress, guesses: list[Guess]) -> list[Guess]:
        """The shortlist is shared, and must not show one request which rare tokens another used."""
        common = self._shortlist.common
        return [guess for guess in guesses if guess[0] < common or guess[0] in progress.used]
