"""Which sequences run in a step, and with how many of their tokens. Integers only."""

from collections import deque
from typing import NamedTuple

from forerun.engine.choice import Choice
from forerun.pages import PagePool

# A row of logits is as wide as the vocabulary, so prompt logprobs come in slices.
_MOST_SCORED_ROWS = 128


class Chunk(NamedTuple):
    """Known tokens that a sequence feeds. A decode is a chunk of one."""

    choice: Choice
    tokens: int
    outputs: int  # how many of the last rows need logits

    def head(self, tokens: int) -> "Chunk":
        return Chunk(self.choice, tokens, max(self.outputs - (self.tokens - tokens), 0))


class Scheduler:
    """A running sequence always has pages for all its known tokens, and drafts hold none between
    steps. So drafts give way first when pages run out, and then the youngest sequence."""

    def __init__(self, pool: PagePool, max_sequences: int, max_tokens: int) -> None:
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        self.max_prompt_tokens = max_tokens  # in a step that a reply is waiting for
        self.spare_rows = 0  # that the latest schedule left for drafts
        self.waiting: deque[Choice] = deque()
        self.running: list[Choice] = []  # the oldest first
        self._pool = pool
        self._blocked = 0  # running sequences that wait for their grammar, and so take no slot

    @property
    def has_room(self) -> bool:
        return len(self.running) - self._blocked < self.max_sequences

    def schedule(self) -> list[Chunk]:
        self._grow_or_preempt()
        chunks: list[Chunk] = []
        budget, scoring_budget = self.max_tokens, _MOST_SCORED_ROWS
        # Decodes go first, so that a long prompt never starves a reply.
        able = [choice for choice in self.running if choice.is_ready]
        self._blocked = len(self.running) - len(able)
        ready = deque(sorted(able[: self.max_sequences], key=lambda choice: not choice.decoding))
        while budget and (choice := ready.popleft() if ready else self._admit()):
            if not choice.is_ready:
                continue
            if not choice.decoding and chunks and chunks[0].choice.decoding:
                budget = min(budget, self.max_prompt_tokens)
            tokens = min(choice.uncached, budget)
            outputs = int(tokens == choice.uncached)
            if (unscored := choice.job.first_unscored) is not None:
                already_scored = unscored - choice.table.cached  # before a preemption
                tokens = min(tokens, already_scored + scoring_budget)
                outputs = max(tokens - already_scored, 0)
                scoring_budget -= outputs
            if tokens:
                chunks.append(Chunk(choice, tokens, outputs))
                budget -= tokens
        self.spare_rows = budget
        return chunks

    def remove(self, choice: Choice) -> bool:
        """Tells whether it was running or waiting."""
        queues = [queue for queue in (self.running, self.waiting) if choice in queue]
        for queue in queues:
            queue.remove(choice)
        self._pool.release(choice.table)
        return bool(queues)

    def _grow_or_preempt(self) -> None:
        index = 0
        while index < len(self.running):
            choice = self.running[index]
            if self._pool.grow(choice.table, len(choice.tokens)):
                index += 1
                continue
            youngest = self.running.pop()
            self._pool.release(youngest.table)
            youngest.job.metrics.preemptions += 1
            self.waiting.appendleft(youngest)

    def _admit(self) -> Choice | None:
        if not (self.waiting and self.has_room):
            return None
        choice = self.waiting[0]
        # A hit stops short of the first token whose logits are needed.
        unscored = choice.job.first_unscored
        reusable = len(choice.tokens) - 1 if unscored is None else unscored
        if not self._pool.admit(choice.table, choice.tokens, reusable):
            return None
        self.running.append(self.waiting.popleft())
        return choice
