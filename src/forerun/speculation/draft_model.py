"""A small model that drafts through the same pre-process, kernels and pages as the target."""

from collections.abc import Sequence

from forerun.batch import Slot
from forerun.models.runner import Runner
from forerun.pages import PageTable
from forerun.speculation.drafter import Path, Reply
from forerun.speculation.shortlist import Shortlist
from forerun.speculation.stepwise import Progress, StepwiseDrafter


class ModelDrafter(StepwiseDrafter):
    name = "draft_model"
    runner: Runner
    _most_rows = 128  # as the kernels allow

    def __init__(
        self, runner: Runner, target: Runner, chunk_tokens: int, shortlisted: bool
    ) -> None:
        model, size = runner.model, target.model.vocab_size
        super().__init__(runner, Shortlist(model.output, model.vocab_size, size, not shortlisted))
        self.relative_size = runner.active_bytes / target.active_bytes
        self.chunk_tokens = chunk_tokens
        self._max_len = runner.max_len

    def backlog(self, reply: Reply) -> int | None:
        if len(reply.tokens) > min(self.runner.max_len, self.runner.kv.capacity):
            self.forget(reply)
            return None
        table = self._settled(reply).table
        if table.pages:
            return len(reply.tokens) - table.cached
        hit = self.runner.kv.prefix_hit(table, reply.tokens, len(reply.tokens) - 1)
        return len(reply.tokens) - hit

    def make_room(self, replies: Sequence[Reply]) -> list[Reply]:
        """Those that got pages for their tokens, at the cost of any that are not among them."""
        placed = [reply for reply in replies if self._place(reply)]
        if len(placed) < len(replies):
            for other in self._progress.keys() - set(replies):
                self.forget(other)
            placed = [reply for reply in replies if self._place(reply)]
        return placed

    def read(self, reply: Reply, count: int, scored: int = 0) -> list[bool]:
        progress, tokens = self._settled(reply), reply.tokens
        table = progress.table
        end = table.cached + count
        chunk = self._embeddable(tokens[table.cached : end])
        slot = Slot(chunk, table.cached, table.pages, scored)
        logits = self._shortlist.in_target_ids(self.runner.run([slot]))
        self.runner.kv.commit(table, tokens, range(count))
        places = range(end - scored + 1, end + 1)
        draws = [
            reply.sampler.describe(row, reply.seed, tokens[:at], ())
            for row, at in enumerate(places)
        ]
        draw_at = logits.draws(scored, draws.__getitem__)
        return [draw_at(row) == tokens[at] for row, at in enumerate(places)]

    def forget(self, reply: Reply) -> None:
        if reply in self._progress:
            try:
                self._settled(reply)  # for the next turn's prefix hit
            finally:
                self.runner.kv.free(self._progress.pop(reply).table)

    def audit(self) -> None:
        self.runner.kv.audit(progress.table for progress in self._progress.values())

    def _settled(self, reply: Reply) -> Progress:
        """Keeps the rows of the last draft that turned out to be the reply, and drops the rest."""
        if reply not in self._progress:
            self._progress[reply] = Progress(PageTable(reply.params.cache_salt))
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
            self.runner.kv.commit(table, reply.tokens, rows)
            progress.drop_rows()
        return progress

    def _place(self, reply: Reply) -> bool:
        table = self._settled(reply).table
        self._note_tokens(reply)
        return self.runner.kv.allocate(table, reply.tokens, len(reply.tokens) - 1)

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        """A target with more padding can draw ids that this model lacks."""
        return [token if token < self.runner.model.vocab_size else 0 for token in tokens]
