"""Drafts from a block drafter: one pass scores every depth, and the tree then grows from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Floats
from forerun.backends.cpu.backend import CpuLogits, choose_kernels
from forerun.batch import Slot
from forerun.models.heads.blocks.runner import BlockRunner
from forerun.models.passes import DRAFTING_ROWS
from forerun.models.runner import Runner
from forerun.pages import PAGE_TOKENS
from forerun.speculation.proposer import Guess, Path, Proposer, ProposerContext, SequenceView
from forerun.speculation.vocabulary import DraftVocabulary

_GUESSES = 6
_MARKOV_CANDIDATES = 256  # of a row, since the whole vocabulary would cost as much as a layer


class _Row(NamedTuple):
    """One depth's candidates."""

    ids: NDArray[np.int64]
    logits: Floats
    after: Floats | None  # as `Transitions` has it, for those ids and times the gates


@dataclass(slots=True)
class _Block:
    """What one pass gave for one reply. Rows are worked out only where the tree looks."""

    seq: SequenceView
    results: Floats
    rows: dict[int, _Row] = field(default_factory=dict)
    guesses: dict[Path, list[Guess]] = field(default_factory=dict)


class _Place(NamedTuple):
    drafter: "BlockProposer"
    block: _Block
    path: Path

    def guesses(self) -> list[Guess]:
        return self.drafter.guesses_at(self.block, self.path)

    def after(self, token: int) -> "_Place":
        return _Place(self.drafter, self.block, (*self.path, token))


class BlockProposer(Proposer):
    """The target's passes keep its cache up to date. A block's rows go past the reply's cached
    length, where the target then overwrites them, and on into pages borrowed for the pass."""

    runner: BlockRunner

    def __init__(
        self, runner: BlockRunner, target: Runner, is_pruned: bool, max_depth: int | None
    ) -> None:
        self.runner, head, size = runner, runner.head, target.model.vocab_size
        self.name, self.block_rows = head.method, head.config.size
        self._depth = min(head.config.guessed, max_depth or head.config.guessed)
        self._vocabulary = DraftVocabulary(
            head.output, size, size, not is_pruned, head.target_ids, head.common_ids
        )
        runner.set_lm_head(self._vocabulary.matrix)
        passed = target.head_bytes + self._vocabulary.matrix.bytes
        self.relative_size = passed / target.active_bytes
        self._transitions = it = head.transitions
        self._candidates = (it.top_k or is_pruned * _MARKOV_CANDIDATES) if it else 0
        self._every_after = None
        if it and not self._candidates:
            self._every_after = it.after[self._vocabulary.ids].astype(np.float32)
        self._blocks: dict[SequenceView, _Block] = {}
        # One row of the target's logits. Its spare column takes the vocabulary's empty ones.
        self._scores = np.full(size + 1, -np.inf, np.float32)
        self._scored = np.empty(0, np.int64)
        self._logits = CpuLogits(choose_kernels(), self._scores[None, :size])

    @classmethod
    def load(cls, setup: ProposerContext) -> Self | None:
        target, options = setup.target, setup.options
        if not isinstance(target.head, BlockRunner):
            return None
        return cls(target.head, target, options.adaptive, options.num_model_steps)

    def cursor(self, seq: SequenceView) -> _Place | None:
        """Only once `guess` has run for the sequence in this step."""
        return _Place(self, self._blocks[seq], ()) if seq in self._blocks else None

    def allocate(self, seqs: Sequence[SequenceView]) -> list[SequenceView]:
        self._blocks = {}
        return list(seqs)[: DRAFTING_ROWS // self.block_rows]

    def guess(
        self, wanted: Mapping[SequenceView, Sequence[Path]]
    ) -> dict[SequenceView, list[list[Guess]]]:
        if not self._blocks:
            self._run(list(wanted))
        return {
            seq: [self.guesses_at(block, path) for path in paths]
            for seq, paths in wanted.items()
            if (block := self._blocks.get(seq))
        }

    def guesses_at(self, block: _Block, path: Path) -> list[Guess]:
        if len(path) >= self._depth:
            return []
        seq = block.seq
        # The target's own noise, filters and penalties make the two agree most often.
        draw = seq.sampler.draw_for(0, seq.seed, seq.tokens, path)
        is_alike = not self._transitions and draw.adjustments is None  # for all of this depth
        key = (-1,) * len(path) if is_alike else path
        if key not in block.guesses:
            self._score(block, path)
            [found] = self._logits.guesses([draw], _GUESSES)
            block.guesses[key] = self._vocabulary.own(found, seq)
        return block.guesses[key]

    def end_proposal(self) -> None:
        self._blocks = {}

    def forget(self, seq: SequenceView) -> None:
        self._vocabulary.forget(seq)

    def _run(self, seqs: Sequence[SequenceView]) -> None:
        kv, config = self.runner.kv, self.runner.head.config
        tables = {seq: seq.copy_table() for seq in seqs}
        own_tokens = [len(it.pages) * PAGE_TOKENS for it in tables.values()]
        masks, slots = [config.mask_id] * (config.size - 1), {}
        try:
            for seq, table in tables.items():
                if kv.reserve_pages(table, config.size):
                    self._vocabulary.note(seq)
                    tokens = [seq.tokens[-1], *masks]
                    slots[seq] = Slot(tokens, table.cached, table.pages, config.guessed)
            if slots:
                results = self.runner.run(list(slots.values())).numpy()
                each = results.reshape(len(slots), config.guessed, -1)
                self._blocks = {seq: _Block(seq, it) for seq, it in zip(slots, each, strict=True)}
        finally:
            for table, count in zip(tables.values(), own_tokens, strict=True):
                kv.trim(table, count)

    def _score(self, block: _Block, path: Path) -> None:
        """Fills the row of logits for the token after `path`."""
        if (depth := len(path)) not in block.rows:
            block.rows[depth] = self._shortlist(block.results[depth])
        ids, logits, after = block.rows[depth]
        if self._transitions and after is not None:
            before = self._transitions.before[path[-1] if path else block.seq.tokens[-1]]
            # Not a matrix product, whose threads would compete with the engine's.
            logits = logits + np.einsum("tr,r->t", after, before.astype(np.float32))
        if self._candidates:
            self._scores[self._scored] = -np.inf
        else:
            self._scores.fill(-np.inf)
        self._scores[ids], self._scored = logits, ids

    def _shortlist(self, result: Floats) -> _Row:
        ids = self._vocabulary.ids
        logits, gates = result[: len(ids)], result[len(ids) :]
        if not (self._transitions and self._candidates):
            return _Row(ids, logits, self._every_after)
        size = len(self._scores) - 1
        logits = np.where(ids < size, logits, np.float32(-np.inf))
        best = np.argpartition(logits, max(len(ids) - self._candidates, 0))[-self._candidates :]
        after = self._transitions.after[ids[best].clip(max=size - 1)].astype(np.float32)
        return _Row(ids[best], logits[best], after * gates if len(gates) else after)
