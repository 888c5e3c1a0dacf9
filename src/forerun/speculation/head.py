"""Drafts from an MTP or EAGLE-3 head."""

from collections.abc import Mapping, Sequence

import numpy as np

from forerun.backends.contract import Logits
from forerun.batch import Slot
from forerun.models.heads.runner import MAX_HEAD_ROWS, HeadRunner
from forerun.models.runner import Runner
from forerun.pages import PAGE_TOKENS, PageTable
from forerun.speculation.draft_vocabulary import DraftVocabulary
from forerun.speculation.model_proposer import ModelProposer, Progress
from forerun.speculation.ngram_features import NgramFeatures
from forerun.speculation.proposer import Path, SequenceView


class HeadProposer(ModelProposer):
    """The target's passes keep the head's cache up to date, so it lacks only the newest token.
    Its own rows go past the reply's cached length, where the target then overwrites them, and
    on into pages that it borrows while it drafts."""

    runner: HeadRunner
    _max_rows = MAX_HEAD_ROWS
    reads_prompts = False

    def __init__(self, runner: HeadRunner, target: Runner, is_pruned: bool) -> None:
        head, size = runner.head, target.model.vocab_size
        super().__init__(
            runner,
            DraftVocabulary(
                head.output, size, size, not is_pruned, head.target_ids, head.common_ids
            ),
        )
        self.name = head.method
        centre = head.hint_centre
        self._features = None if centre is None else NgramFeatures(head, centre, runner.backend)
        self._max_len = target.max_len
        self._borrowed: list[tuple[PageTable, int]] = []  # each with the tokens of its own pages
        passed = target.head_bytes + self._vocabulary.matrix.bytes
        self.relative_size = passed / target.active_bytes

    def uncomputed(self, seq: SequenceView) -> int:
        return 1

    def make_room(self, seqs: Sequence[SequenceView]) -> list[SequenceView]:
        for index, seq in enumerate(seqs):
            table = seq.copy_table()
            self._borrowed.append((table, len(table.pages) * PAGE_TOKENS))
            if seq not in self._progress:
                self._progress[seq] = Progress(table)
            self._progress[seq].table = table
            self._progress[seq].drop_rows()
            self._progress[seq].first_state = index * MAX_HEAD_ROWS
            self._note_tokens(seq)
        return list(seqs)

    def read(self, seq: SequenceView, count: int, scored: int = 0) -> list[bool]:
        raise AssertionError("a head has no prompt to read")

    def forget(self, seq: SequenceView) -> None:
        self._progress.pop(seq, None)

    def end_proposal(self) -> None:
        while self._borrowed:
            self.runner.kv.trim(*self._borrowed.pop())

    def _run(
        self, slots: Mapping[SequenceView, Slot], paths: Mapping[SequenceView, Sequence[Path]]
    ) -> Logits:
        if not self._features:
            return super()._run(slots, paths)
        hints = [self._features.rows(seq.tokens, paths[seq]) for seq in slots]
        return self.runner.run(list(slots.values()), np.concatenate(hints))
