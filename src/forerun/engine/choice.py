"""A request while it runs: its choices, their stop rules, and the results that they add up to."""

import dataclasses
from collections.abc import Callable, Sequence

from forerun.backends.contract import Logits
from forerun.engine.request import Request
from forerun.errors import ModelError
from forerun.logprobs import PackedLogprobs
from forerun.outputs import (
    CompletionOutput,
    Delta,
    DraftCounts,
    FinishReason,
    Metrics,
    RequestOutput,
    TokenLogprobs,
)
from forerun.pages import PageTable
from forerun.sampling.constraint import Constraint, Lookahead
from forerun.sampling.sampler import Sampler, seed_of_choice
from forerun.sampling.verify import Draft, Walk, verify
from forerun.speculation.drafter import Reply
from forerun.speculation.index import NgramIndex
from forerun.text import TextStream, Tokenizer


class Job:
    """What the choices of one request share."""

    def __init__(self, id: int, request: Request, tokenizer: Tokenizer, now: float) -> None:
        params = request.params
        assert request.compiled
        self.id = id
        self.request = request
        self.compiled = request.compiled
        self.submitted = now
        self.started = False
        self.metrics = Metrics()
        self.sampler = Sampler(params, len(request.prompt_ids), self.compiled.biases)
        self.prompt_logprobs: list[TokenLogprobs | None] | None = (
            None if params.prompt_logprobs is None or request.earlier else [None]
        )
        # All that a reply's text needs of the prompt, which may begin with many special tokens.
        self.opening = next(([id] for id in request.prompt_ids if tokenizer.piece(id)), [])
        self.choices = [Choice(self, index, tokenizer) for index in range(params.n)]
        for delta in request.earlier:
            self.choices[delta.index].restore(delta)
            self.metrics.generated_tokens += len(delta.token_ids)
            self.metrics.steps += len(delta.token_ids)

    @property
    def first_unscored(self) -> int | None:
        """The first prompt position whose logits are still needed for prompt logprobs."""
        scored = self.prompt_logprobs
        if scored is None or len(scored) == len(self.request.prompt_ids):
            return None
        return len(scored) - 1

    def foresee_prompt(self, logits: Logits, rows: range) -> None:
        if (first := self.first_unscored) is not None:
            tokens = self.request.prompt_ids[first + 1 : first + 1 + len(rows)]
            logits.foresee(rows[: len(tokens)], tokens, self.request.params.prompt_logprobs or 0)

    def score_prompt(self, logits: Logits, rows: range) -> None:
        """Takes prompt logprobs from `rows`, which begin at `first_unscored`."""
        if self.prompt_logprobs is not None:
            unscored = self.request.prompt_ids[len(self.prompt_logprobs) :]
            count = self.request.params.prompt_logprobs or 0
            self.prompt_logprobs += [
                _logprobs(logits, row, token, count)
                for row, token in zip(rows, unscored, strict=False)
            ]

    def count_step(self, draft: Draft, kept_rows: Sequence[int], tokens: int, now: float) -> None:
        metrics = self.metrics
        if not metrics.steps:
            metrics.time_to_first_token = now - self.submitted
        metrics.steps += bool(tokens)
        metrics.generated_tokens += tokens
        depths = [0]
        for row in range(1, len(draft.tokens)):
            depths.append(depths[draft.parents[row]] + 1)
            own = metrics.by_drafter.setdefault(draft.drafters[row], DraftCounts())
            for counts in (metrics, own, metrics.by_depth.setdefault(depths[row], DraftCounts())):
                counts.drafted += 1
                counts.accepted += row in kept_rows

    def result(self, now: float) -> RequestOutput | None:
        """Without logprobs, which only the deltas carry."""
        if any(choice.finish_reason is None for choice in self.choices):
            return None
        return RequestOutput(
            list(self.request.prompt_ids),
            None,
            [choice.output() for choice in self.choices],
            dataclasses.replace(self.metrics, total_time=now - self.submitted),
        )


class Choice:
    """One sequence. To the model it is two numbers: `len(tokens)` and `table.cached`."""

    def __init__(self, job: Job, index: int, tokenizer: Tokenizer) -> None:
        request = job.request
        self.job = job
        self.index = index
        self.params = params = request.params
        self.seed = seed_of_choice(params.seed or 0, index)
        self.tokens = list(request.prompt_ids)
        self.prompt_length = len(self.tokens)
        self.length_limit = self.prompt_length + (params.max_tokens or 0)
        grammar, budget = job.compiled.grammar, job.compiled.budget
        self.constraint = Constraint(grammar, budget, self.prompt_length) if grammar else None
        self.sampler = job.sampler.under(self.constraint)
        self.table = PageTable(params.cache_salt)
        self.finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None
        self._text = TextStream(tokenizer, job.opening, job.compiled.stop, request.markers)
        self._pieces: list[str] = []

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
        return self.params.speculate and not (self.constraint and self.constraint.is_heavy)

    def view(self) -> Reply:
        """A copy for the drafters, with a matcher of its own."""
        compiled, tokens, table = self.job.compiled, list(self.tokens), self.table
        grammar, lookahead = compiled.grammar, None
        if grammar and self.takes_drafts:
            lookahead = Lookahead(grammar, compiled.drafting_budget, self.prompt_length)
        return Reply(
            tokens,
            self.prompt_length,
            self.length_limit,
            compiled.vocab_size,
            self.params,
            self.seed,
            self.job.sampler.under(lookahead),
            lookahead,
            NgramIndex(tokens, compiled.prompt),
            compiled.prediction,
            lambda: PageTable(cached=table.cached, pages=list(table.pages)),
        )

    def ask(self, draft: Draft, logits: Logits, first_row: int) -> Callable[[int], int]:
        """Declares the draws for a draft whose logits begin at `first_row`."""
        rows = range(first_row, first_row + len(draft.tokens))
        if self.params.logprobs is not None:
            logits.foresee(rows, None, self.params.logprobs)
        return logits.draws(
            len(rows) if len(self.tokens) < self.length_limit else 0,
            lambda row: self.sampler.describe(
                rows[row], self.seed, self.tokens, draft.path_to(row)
            ),
        )

    def walk(self, draft: Draft, draws: Callable[[int], int]) -> Walk:
        """Verifies a draft. Changes nothing."""
        if len(self.tokens) == self.length_limit:
            return Walk([], [])
        try:
            return verify(draft, draws)
        except ModelError:
            if self.constraint:  # a broken grammar also leaves nothing to draw
                self.constraint.check()
            raise

    def commit(self, draft: Draft, walk: Walk, logits: Logits, first_row: int, now: float) -> Delta:
        is_first = not self.generated
        texts = self._extend(walk.tokens)
        taken, kept_rows = walk.tokens[: len(texts)], walk.rows[1 : len(texts) + 1]
        self.job.count_step(draft, kept_rows, len(taken), now)
        drafters: list[str | None] = [draft.drafters[row] for row in kept_rows]
        return Delta(
            prompt_index=self.job.id,
            index=self.index,
            token_ids=taken,
            text="".join(texts),
            logprobs=self._score(taken, [first_row + row for row in walk.rows], logits),
            finish_reason=self.finish_reason,
            result=self.job.result(now) if self.finish_reason else None,
            token_texts=texts,
            token_drafters=drafters + [None] * (len(taken) - len(drafters)),
            prompt_logprobs=self.job.prompt_logprobs if is_first else None,
        )

    def restore(self, earlier: Delta) -> None:
        """Takes what another engine gave. The scheduler then sees a choice that was preempted."""
        self._extend(earlier.token_ids)

    def output(self) -> CompletionOutput:
        assert self.finish_reason is not None
        return CompletionOutput(
            self.index,
            self.tokens[self.prompt_length :],
            "".join(self._pieces),
            None,
            self.finish_reason,
            self._stop_reason,
        )

    def _extend(self, tokens: Sequence[int]) -> list[str]:
        """One token at a time, so that a stop rule sees what it would alone. Gives their texts."""
        texts = []
        for token in tokens:
            texts.append(self._take(token))
            if self.finish_reason or len(self.tokens) == self.length_limit:
                break
        if len(self.tokens) == self.length_limit:
            self.finish_reason = self.finish_reason or "length"
        if self.finish_reason and texts:
            texts[-1] += self._text.finish()
        self._pieces += texts
        return texts

    def _take(self, token: int) -> str:
        self.tokens.append(token)
        if token in self.job.request.stop_ids:
            self.finish_reason = "stop"
            self._stop_reason = token if token in self.params.stop_token_ids else None
            return ""
        text = self._text.push(token, may_stop=self.generated > self.params.min_tokens)
        if self._text.stopped_by is not None:
            self.finish_reason, self._stop_reason = "stop", self._text.stopped_by
        return text

    def _score(
        self, tokens: list[int], rows: Sequence[int], logits: Logits
    ) -> list[TokenLogprobs] | None:
        if (count := self.params.logprobs) is None:
            return None
        return [
            _logprobs(logits, row, token, count) for row, token in zip(rows, tokens, strict=False)
        ]


def _logprobs(logits: Logits, row: int, token: int, count: int) -> TokenLogprobs:
    return PackedLogprobs(logits.logprobs(row, token, count))
