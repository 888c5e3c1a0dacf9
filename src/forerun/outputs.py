"""What generation returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "repetition"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability before penalties and temperature. Rank 1 is the likeliest."""

    logprob: float
    rank: int
    decoded_token: str | None = field(default=None, compare=False)


TokenLogprobs = Mapping[int, Logprob]  # a dict, in all that `LLM` returns


@dataclass(slots=True)
class DraftCounts:
    drafted: int = 0
    accepted: int = 0


@dataclass(slots=True)
class Metrics:
    """Counts over all choices of a request. Times are seconds since it was submitted."""

    drafted: int = 0  # draft nodes verified
    accepted: int = 0  # draft nodes kept
    steps: int = 0  # passes that gave a choice at least one token
    generated_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens taken from the prefix cache
    preemptions: int = 0
    queue_time: float = 0.0
    time_to_first_token: float = 0.0
    total_time: float = 0.0
    # A node that several drafters guessed counts for the most confident. Depths start at 1.
    by_drafter: dict[str, DraftCounts] = field(default_factory=dict)
    by_depth: dict[int, DraftCounts] = field(default_factory=dict)

    @property
    def tokens_per_step(self) -> float:
        return self.generated_tokens / self.steps if self.steps else 0.0

    @property
    def decode_time(self) -> float:
        """Seconds from the first token to the last."""
        return self.total_time - self.time_to_first_token


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    """One choice. `token_ids` includes the token that stopped it, and `text` does not."""

    index: int
    token_ids: list[int]
    text: str
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason
    stop_reason: str | int | None  # the entry of `stop` or `stop_token_ids` that ended it

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum over its tokens, if logprobs were asked for."""
        if self.logprobs is None:
            return None
        pairs = zip(self.token_ids, self.logprobs, strict=True)
        return math.fsum(scores[token].logprob for token, scores in pairs)


@dataclass(frozen=True, slots=True)
class RequestOutput:
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    metrics: Metrics
    prompt: str | None = field(default=None, compare=False)  # for a chat, what its template wrote
    request_id: str = field(default="", compare=False)

    @property
    def finished(self) -> bool:
        """vLLM's scripts ask, since its results can be partial."""
        return True

    @property
    def num_cached_tokens(self) -> int:
        return self.metrics.cached_tokens


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step added to one choice."""

    prompt_index: int
    index: int  # of the choice
    token_ids: list[int]
    text: str
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    result: RequestOutput | None  # on the last delta of a prompt
    token_texts: list[str]  # `text`, split by the token that released each part
    token_drafters: list[str | None]  # who foresaw each token; None if nobody did
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # on a choice's first delta
