"""A small model that drafts through the same pre-process and kernels as the target."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from forerun.batch import MAX_DRAFT_ROWS
from forerun.config.engine import MAX_CACHE_TOKENS
from forerun.models.runner import Runner
from forerun.models.weights import Quantization
from forerun.speculation.autoregressive import AutoregressiveProposer, DraftState
from forerun.speculation.proposer import Path, ProposerContext, SequenceView
from forerun.speculation.vocabulary import DraftVocabulary


class DraftModelProposer(AutoregressiveProposer):
    name = "draft_model"
    runner: Runner
    needs_prefill = True
    _max_rows = MAX_DRAFT_ROWS

    def __init__(self, runner: Runner, target: Runner, chunk_tokens: int, is_pruned: bool) -> None:
        model, size = runner.model, target.model.vocab_size
        super().__init__(
            runner, DraftVocabulary(model.output, model.vocab_size, size, not is_pruned)
        )
        self.relative_size = runner.active_bytes / target.active_bytes
        self.chunk_tokens = chunk_tokens
        self._max_len = runner.max_len
        target.kv.draft = runner.kv

    @classmethod
    def load(cls, setup: ProposerContext) -> Self | None:
        if not setup.draft_model:
            return None
        (checkpoint, model), config, target = setup.draft_model, setup.config, setup.target
        quantization, tokens = setup.options.quantization, config.kv_cache_tokens
        # Where int4 is fitted to the model, it guesses about as well in three quarters of the time.
        usual: Quantization = "int4" if getattr(target.backend, "weighs_inputs", False) else "int8"
        own = dataclasses.replace(
            config,
            model=checkpoint.files.name,
            quantization=None if quantization == "none" else quantization or usual,
            max_model_len=min(target.max_len, model.max_positions),
            kv_cache_tokens=tokens and min(tokens + MAX_DRAFT_ROWS, MAX_CACHE_TOKENS),
        )
        runner = Runner(checkpoint, model, target.backend, own, setup.on_load)
        return cls(runner, target, config.max_num_batched_tokens, setup.options.adaptive)

    def uncomputed(self, seq: SequenceView) -> int | None:
        if len(seq.tokens) > min(self.runner.max_len, self.runner.kv.capacity):
            self._evict(seq)
            return None
        table = self._commit_accepted(seq).table
        if table.pages:
            return len(seq.tokens) - table.cached
        hit = self.runner.kv.prefix_hit(table, seq.tokens, len(seq.tokens) - 1)
        return len(seq.tokens) - hit

    def allocate(self, seqs: Sequence[SequenceView]) -> list[SequenceView]:
        """Those that got pages for their tokens, at the cost of any that are not among them."""
        for seq in self._states:  # so that none holds what another's pass needs
            self._commit_accepted(seq)
        placed = [seq for seq in seqs if self._allocate(seq)]
        if len(placed) < len(seqs):
            for other in self._states.keys() - set(seqs):
                self._evict(other)
            placed = [seq for seq in seqs if self._allocate(seq)]
        return placed

    def prefill(self, seq: SequenceView, count: int, scored: int = 0) -> list[bool]:
        state, tokens = self._commit_accepted(seq), seq.tokens
        table = state.table
        end = table.cached + count
        chunk = self._embeddable(tokens[table.cached : end])
        slot = self.runner.kv.chunk_slot(table, chunk, scored)
        logits = self._vocabulary.in_target_ids(self.runner.run([slot]))
        self.runner.kv.commit(table, tokens, range(count))
        places = range(end - scored + 1, end + 1)
        draws = [
            seq.sampler.draw_for(row, seq.seed, tokens[:at], ()) for row, at in enumerate(places)
        ]
        draw_at = logits.draws(scored, draws.__getitem__)
        return [draw_at(row) == tokens[at] for row, at in enumerate(places)]

    def forget(self, seq: SequenceView) -> None:
        if seq in self._states:
            self._commit_accepted(seq)  # for the next turn's prefix hit
        super().forget(seq)

    def _evict(self, seq: SequenceView) -> None:
        self.forget(seq)
        self.runner.kv.free(seq.draft_table)

    def _commit_accepted(self, seq: SequenceView) -> DraftState:
        """Keeps the rows of the last draft that turned out to be the reply, and drops the rest."""
        if seq not in self._states:
            self._states[seq] = DraftState(seq.draft_table)
        state = self._states[seq]
        if state.row_of and (table := state.table).pages:  # or it has been preempted
            path: Path = ()
            rows = list(range(state.row_of[()] + 1))
            for token in seq.tokens[state.known :]:
                if (path := (*path, token)) not in state.row_of:
                    break
                rows.append(state.row_of[path])
            del rows[len(seq.tokens) - 1 - table.cached :]  # the last token's logits are needed
            self.runner.kv.commit(table, seq.tokens, rows)
        else:  # a pass may have been interrupted
            self.runner.kv.trim(state.table, len(seq.tokens))
        state.drop_rows()
        return state

    def _allocate(self, seq: SequenceView) -> bool:
        state = self._commit_accepted(seq)
        state.known = len(seq.tokens)
        self._vocabulary.note(seq)
        return self.runner.kv.allocate(state.table, seq.tokens, len(seq.tokens) - 1)

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        """A target with more padding can draw ids that this model lacks."""
        return [token if token < self.runner.model.vocab_size else 0 for token in tokens]
