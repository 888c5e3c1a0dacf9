"""Which sequences run in a step, and with how many of their tokens. Integers only."""

from collections import deque
from typing import NamedTuple

from forerun.engine.sequence import Sequence, SequenceGroup
from forerun.models.cache_manager import KVCacheManager
from forerun.models.passes import SCORED_ROWS

_PACED_SECONDS = 0.2
_MIN_PACED_TOKENS = 32  # fewer would spend the step on reading weights, and stall the prompt


class Chunk(NamedTuple):
    """Known tokens that a sequence feeds. A decode is a chunk of one."""

    seq: Sequence
    num_tokens: int
    num_logits: int  # for its last rows

    def truncated(self, tokens: int) -> "Chunk":
        return Chunk(self.seq, tokens, max(self.num_logits - (self.num_tokens - tokens), 0))


class Scheduler:
    """A running sequence always has pages for all its known tokens, and drafts hold none between
    steps. So drafts give way first when pages run out, and then the youngest sequence."""

    def __init__(self, kv: KVCacheManager, max_sequences: int, max_tokens: int) -> None:
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        self.max_outputs = max_tokens  # drafts leave a step's rows of logits within this
        self.paced_token_budget: int | None = None  # for steps that also have decodes
        self.draft_budget = 0  # that the latest schedule left for drafts
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self._kv = kv
        self._paused: dict[SequenceGroup, list[Sequence]] = {}
        self._deferred = 0  # at the head of the queue, that this step's admissions pass over
        self._blocked = 0  # running sequences that wait for their grammar, and so take no slot

    @property
    def max_prompt_tokens(self) -> int:
        """In a step that also has decodes."""
        if self.paced_token_budget is None:
            return self.max_tokens
        return max(_MIN_PACED_TOKENS, self.paced_token_budget - len(self.running))

    def pace_prefill(self) -> None:
        """From now on, prompts are read in steps short enough for streams to keep moving."""
        self.paced_token_budget = _MIN_PACED_TOKENS

    def record(self, rows: int, seconds: float) -> None:
        """A small step overstates the cost of a row, so the estimate errs towards short pauses."""
        if self.paced_token_budget is not None and rows >= _MIN_PACED_TOKENS // 2 and seconds > 0:
            self.paced_token_budget = int(rows * _PACED_SECONDS / seconds)

    def add(self, group: SequenceGroup) -> None:
        starting = group.seqs if group.request.prior_output else group.seqs[:1]  # the others fork
        self.waiting.extend(seq for seq in starting if not seq.finish_reason)

    def fork(self, source: Sequence, seq: Sequence) -> None:
        """With no room it waits, and later starts from a prefix hit."""
        if self._has_room() and self._kv.fork(source.table, seq.table, len(seq.tokens)):
            self.running.append(seq)
        else:
            self.waiting.appendleft(seq)

    def pause(self, group: SequenceGroup) -> None:
        """It gives up its slots and pages until it is resumed, as if preempted."""
        if group not in self._paused:
            self._paused[group] = [seq for seq in group.seqs if self._remove(seq)]

    def resume(self, group: SequenceGroup) -> None:
        self.waiting.extendleft(reversed(self._paused.pop(group, [])))

    def finish(self, seq: Sequence) -> None:
        """It has ended, or its whole group is being aborted."""
        self._remove(seq)
        self._paused.pop(seq.group, None)
        if seq.constraint:
            seq.constraint.close()

    def schedule(self) -> list[Chunk]:
        self._grow_or_preempt()
        chunks: list[Chunk] = []
        budget, scoring_budget = self.max_tokens, SCORED_ROWS
        # Decodes go first, so that a long prompt never starves a reply.
        able = [seq for seq in self.running if seq.is_ready]
        self._blocked, self._deferred = len(self.running) - len(able), 0
        max_prompt_tokens = self.max_prompt_tokens
        ready = deque(sorted(able[: self.max_sequences], key=lambda seq: not seq.decoding))
        while budget and (seq := ready.popleft() if ready else self._admit()):
            if not seq.is_ready or self._kv.is_restoring(seq.table):
                continue
            if not seq.decoding and chunks and chunks[0].seq.decoding:
                budget = min(budget, max_prompt_tokens)
            tokens = min(seq.uncached, budget)
            outputs = int(tokens == seq.uncached)
            if (unscored := seq.group.next_logprob_position) is not None:
                already_scored = unscored - seq.table.cached  # before a preemption
                tokens = min(tokens, already_scored + scoring_budget)
                outputs = max(tokens - already_scored, 0)
            if tokens and self._kv.reserve_state(seq.table, rows=int(seq.decoding)):
                scoring_budget -= 0 if unscored is None else outputs
                chunks.append(Chunk(seq, tokens, outputs))
                budget -= tokens
        self.draft_budget = min(budget, self.max_outputs - sum(it.num_logits for it in chunks))
        return chunks

    def _has_room(self) -> bool:
        return len(self.running) - self._blocked < self.max_sequences

    def _remove(self, seq: Sequence) -> bool:
        """Tells whether it was running or waiting."""
        queues = [queue for queue in (self.running, self.waiting) if seq in queue]
        for queue in queues:
            queue.remove(seq)
        self._kv.free(seq.table)
        return bool(queues)

    def _grow_or_preempt(self) -> None:
        index = 0
        while index < len(self.running):
            seq = self.running[index]
            if self._kv.allocate(seq.table, seq.tokens):
                index += 1
                continue
            youngest = self.running.pop()
            self._kv.free(youngest.table)
            youngest.group.metrics.preemptions += 1
            self.waiting.appendleft(youngest)

    def _admit(self) -> Sequence | None:
        while self._deferred < len(self.waiting) and self._has_room():
            seq = self.waiting[self._deferred]
            # A hit stops short of the first token whose logits are needed.
            unscored = seq.group.next_logprob_position
            max_hit_tokens = len(seq.tokens) - 1 if unscored is None else unscored
            if self._kv.defers(seq.table, seq.tokens, max_hit_tokens):
                self._deferred += 1
                continue
            if not self._kv.allocate(seq.table, seq.tokens, max_hit_tokens):
                break
            del self.waiting[self._deferred]
            self.running.append(seq)
            return seq
        return None
