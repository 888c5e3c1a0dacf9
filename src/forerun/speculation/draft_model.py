"""A small model that drafts through the same pre-process, kernels and pages as the target."""

from collections.abc import Sequence

from forerun.batch import Slot
from forerun.models.runner import Runner
from forerun.pages import PageTable
from forerun.speculation.draft_vocabulary import DraftVocabulary
from forerun.speculation.model_proposer import ModelProposer, Progress
from forerun.speculation.proposer import Path, SequenceView


class DraftModelProposer(ModelProposer):
    name = "draft_model"
    runner: Runner
    reads_prompts = True
    _max_rows = 128  # as the kernels allow

    def __init__(self, runner: Runner, target: Runner, chunk_tokens: int, is_pruned: bool) -> None:
        model, size = runner.model, target.model.vocab_size
        super().__init__(
            runner, DraftVocabulary(model.output, model.vocab_size, size, not is_pruned)
        )
        self.relative_size = runner.active_bytes / target.active_bytes
        self.chunk_tokens = chunk_tokens
        self._max_len = runner.max_len

    def uncomputed(self, seq: SequenceView) -> int | None:
        if len(seq.tokens) > min(self.runner.max_len, self.runner.kv.capacity):
            self.forget(seq)
            return None
        table = self._settled(seq).table
        if table.pages:
            return len(seq.tokens) - table.cached
        hit = self.runner.kv.prefix_hit(table, seq.tokens, len(seq.tokens) - 1)
        return len(seq.tokens) - hit

    def make_room(self, seqs: Sequence[SequenceView]) -> list[SequenceView]:
        """Those that got pages for their tokens, at the cost of any that are not among them."""
        placed = [seq for seq in seqs if self._place(seq)]
        if len(placed) < len(seqs):
            for other in self._progress.keys() - set(seqs):
                self.forget(other)
            placed = [seq for seq in seqs if self._place(seq)]
        return placed

    def read(self, seq: SequenceView, count: int, scored: int = 0) -> list[bool]:
        progress, tokens = self._settled(seq), seq.tokens
        table = progress.table
        end = table.cached + count
        chunk = self._embeddable(tokens[table.cached : end])
        slot = Slot(chunk, table.cached, table.pages, scored)
        logits = self._vocabulary.in_target_ids(self.runner.run([slot]))
        self.runner.kv.commit(table, tokens, range(count))
        places = range(end - scored + 1, end + 1)
        draws = [
            seq.sampler.describe(row, seq.seed, tokens[:at], ()) for row, at in enumerate(places)
        ]
        draw_at = logits.draws(scored, draws.__getitem__)
        return [draw_at(row) == tokens[at] for row, at in enumerate(places)]

    def forget(self, seq: SequenceView) -> None:
        if seq in self._progress:
            try:
                self._settled(seq)  # for the next turn's prefix hit
            finally:
                self.runner.kv.free(self._progress.pop(seq).table)

    def audit(self) -> None:
        self.runner.kv.audit(progress.table for progress in self._progress.values())

    def _settled(self, seq: SequenceView) -> Progress:
        """Keeps the rows of the last draft that turned out to be the reply, and drops the rest."""
        if seq not in self._progress:
            self._progress[seq] = Progress(PageTable(seq.params.cache_salt))
        progress = self._progress[seq]
        if progress.row_of:
            table = progress.table
            path: Path = ()
            rows = list(range(progress.row_of[()] + 1))
            for token in seq.tokens[progress.known :]:
                if (path := (*path, token)) not in progress.row_of:
                    break
                rows.append(progress.row_of[path])
            del rows[len(seq.tokens) - 1 - table.cached :]  # the last token's logits are needed
            self.runner.kv.commit(table, seq.tokens, rows)
            progress.drop_rows()
        return progress

    def _place(self, seq: SequenceView) -> bool:
        table = self._settled(seq).table
        self._note_tokens(seq)
        return self.runner.kv.allocate(table, seq.tokens, len(seq.tokens) - 1)

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        """A target with more padding can draw ids that this model lacks."""
        return [token if token < self.runner.model.vocab_size else 0 for token in tokens]
