"""Drafts from an MTP or EAGLE-3 head."""

from collections.abc import Mapping, Sequence

import numpy as np

from forerun.backends.contract import Logits
from forerun.batch import Slot
from forerun.models.heads.runner import MOST_HEAD_ROWS, HeadRunner
from forerun.models.runner import Runner
from forerun.pages import PAGE_TOKENS, PageTable
from forerun.speculation.drafter import Path, Reply
from forerun.speculation.hinter import Hinter
from forerun.speculation.shortlist import Shortlist
from forerun.speculation.stepwise import Progress, StepwiseDrafter


class HeadDrafter(StepwiseDrafter):
    """The target's passes keep the head's cache up to date, so its backlog is the newest token.
    Its own rows go past the reply's cached length, where the target then overwrites them, and
    on into pages that it borrows while it drafts."""

    runner: HeadRunner
    _most_rows = MOST_HEAD_ROWS
    chunk_tokens = 0

    def __init__(self, runner: HeadRunner, target: Runner, shortlisted: bool) -> None:
        head, size = runner.head, target.model.vocab_size
        super().__init__(
            runner,
            Shortlist(head.output, size, size, not shortlisted, head.target_ids, head.common_ids),
        )
        self.name = head.method
        centre = head.hint_centre
        self._hinter = None if centre is None else Hinter(head, centre, runner.backend)
        self._max_len = target.max_len
        self._borrowed: list[tuple[PageTable, int]] = []  # each with the tokens of its own pages
        passed = target.head_bytes + self._shortlist.matrix.bytes
        self.relative_size = passed / target.active_bytes

    def backlog(self, reply: Reply) -> int:
        return 1

    def make_room(self, replies: Sequence[Reply]) -> list[Reply]:
        for index, reply in enumerate(replies):
            table = reply.copy_table()
            self._borrowed.append((table, len(table.pages) * PAGE_TOKENS))
            if reply not in self._progress:
                self._progress[reply] = Progress(table)
            self._progress[reply].table = table
            self._progress[reply].drop_rows()
            self._progress[reply].first_state = index * MOST_HEAD_ROWS
            self._note_tokens(reply)
        return list(replies)

    def read(self, reply: Reply, count: int, scored: int = 0) -> list[bool]:
        raise AssertionError("a head has no backlog to read")

    def forget(self, reply: Reply) -> None:
        self._progress.pop(reply, None)

    def end_proposal(self) -> None:
        while self._borrowed:
            self.runner.kv.trim(*self._borrowed.pop())

    def audit(self) -> None:
        """It holds no pages between steps."""

    def _run(self, slots: Mapping[Reply, Slot], paths: Mapping[Reply, Sequence[Path]]) -> Logits:
        if not self._hinter:
            return super()._run(slots, paths)
        hints = [self._hinter.rows(reply.tokens, paths[reply]) for reply in slots]
        return self.runner.run(list(slots.values()), np.concatenate(hints))
