"""A request while it runs: a group of sequences, one for each of its `n` choices."""

from collections.abc import Callable

from forerun.backends.contract import Logits
from forerun.engine.request import Request
from forerun.errors import ModelError
from forerun.outputs import FinishReason, Metrics, TokenLogprobs
from forerun.pages import PageTable
from forerun.sampling.constraint import Constraint, Lookahead
from forerun.sampling.sampler import Sampler, seed_of_choice
from forerun.sampling.verify import Accepted, Draft, verify
from forerun.speculation.index import NgramIndex
from forerun.speculation.proposer import SequenceView


class SequenceGroup:
    def __init__(self, request_id: int, request: Request) -> None:
        params = request.params
        assert request.compiled
        self.request_id = request_id
        self.request = request
        self.compiled = request.compiled
        self.metrics = Metrics()
        self.sampler = Sampler(
            params, len(request.prompt_ids), self.compiled.biases, self.compiled.thinking
        )
        self.prompt_logprobs: list[TokenLogprobs | None] | None = (
            None if params.prompt_logprobs is None or request.prior_output else [None]
        )
        self.seqs = [Sequence(self, index) for index in range(params.n)]

    @property
    def next_logprob_position(self) -> int | None:
        """The first prompt position whose logits are still needed for prompt logprobs."""
        scored = self.prompt_logprobs
        if scored is None or len(scored) == len(self.request.prompt_ids):
            return None
        return len(scored) - 1


class Sequence:
    """To the model it is two numbers: `len(tokens)` and `table.cached`."""

    def __init__(self, group: SequenceGroup, index: int) -> None:
        self.group = group
        self.index = index
        self.params = params = group.request.params
        self.seed = seed_of_choice(params.seed or 0, index)
        self.tokens = list(group.request.prompt_ids)
        self.prompt_length = len(self.tokens)
        self.length_limit = self.prompt_length + (params.max_tokens or 0)
        grammar, budget = group.compiled.grammar, group.compiled.budget
        self.constraint = Constraint(grammar, budget, self.prompt_length) if grammar else None
        self.sampler = group.sampler.with_constraint(self.constraint)
        self.draft_table = PageTable(params.cache_salt)
        self.table = PageTable(params.cache_salt, draft=self.draft_table)
        self.finish_reason: FinishReason | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.table.cached

    @property
    def decoding(self) -> bool:
        return self.uncached == 1 and self.generated > 0

    @property
    def is_ready(self) -> bool:
        """False while its grammar has yet to say which tokens may come next."""
        return not self.constraint or self.constraint.is_ready(self.tokens)

    @property
    def takes_drafts(self) -> bool:
        return self.params.speculate and not (self.constraint and self.constraint.is_offloaded)

    def view(self) -> SequenceView:
        """A copy for the drafters, with a matcher of its own."""
        compiled, tokens, table = self.group.compiled, list(self.tokens), self.table
        grammar, lookahead = compiled.grammar, None
        if grammar and self.takes_drafts:
            lookahead = Lookahead(grammar, compiled.drafting_budget, self.prompt_length)
        return SequenceView(
            tokens,
            self.prompt_length,
            self.length_limit,
            compiled.vocab_size,
            self.params,
            self.seed,
            self.group.sampler.with_constraint(lookahead),
            lookahead,
            NgramIndex(tokens, compiled.prompt),
            compiled.prediction,
            lambda: PageTable(cached=table.cached, pages=list(table.pages)),
            self.draft_table,
        )

    def declare_draws(self, draft: Draft, logits: Logits, first_row: int) -> Callable[[int], int]:
        """Declares the draws for a draft whose logits begin at `first_row`."""
        rows = range(first_row, first_row + len(draft.tokens))
        if self.params.logprobs is not None:
            logits.foresee(rows, None, self.params.logprobs)
        return logits.draws(
            len(rows) if len(self.tokens) < self.length_limit else 0,
            lambda row: self.sampler.draw_for(
                rows[row], self.seed, self.tokens, draft.path_to(row)
            ),
        )

    def verify(self, draft: Draft, draws: Callable[[int], int]) -> Accepted:
        """Changes nothing."""
        if len(self.tokens) == self.length_limit:
            return Accepted([], [])
        try:
            return verify(draft, draws)
        except ModelError:
            if self.constraint:  # a broken grammar also leaves nothing to draw
                self.constraint.check()
            raise
