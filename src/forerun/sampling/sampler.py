"""Turns a request's options into the draw for any place in its reply."""

import copy
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Adjustments, Draw, Filters, Floats
from forerun.config import SamplingParams
from forerun.sampling.constraint import Constraint, Lookahead
from forerun.sampling.thinking import ThinkingBudget, Verdict

_GREEDY_BELOW = 1e-5
_NO_HISTORY = np.empty(0, np.int32)


class Biases:
    """A request's `logit_bias`, and the same with its stop tokens banned for `min_tokens`."""

    def __init__(self, logit_bias: Mapping[int, float], stop_ids: Collection[int]) -> None:
        self.usual = _arrays(logit_bias)
        self.early = _arrays({**logit_bias, **dict.fromkeys(stop_ids, -np.inf)})
        self.stop_ids = np.array(list(stop_ids), np.int64)


class Sampler:
    """A draw depends on its own path alone, whatever was drawn before."""

    constraint: Constraint | Lookahead | None = None
    _verdict: Verdict | None = None  # once this copy's committed tokens have settled it

    def __init__(
        self,
        params: SamplingParams,
        prompt_length: int,
        biases: Biases,
        thinking: ThinkingBudget | None = None,
    ) -> None:
        temperature = params.temperature or 0.0
        self.filters = Filters(
            temperature if temperature >= _GREEDY_BELOW else 0.0,
            params.min_p or 0.0,
            params.top_k or 0,
            params.top_p or 1.0,
        )
        self._prompt_length = prompt_length
        self._may_stop_from = prompt_length + params.min_tokens
        self._penalties = (
            params.repetition_penalty or 1.0,
            params.frequency_penalty,
            params.presence_penalty,
        )
        self._penalized = self._penalties != (1.0, 0.0, 0.0)
        self._biases, self._thinking = biases, thinking

    def with_constraint(self, constraint: Constraint | Lookahead | None) -> "Sampler":
        sampler = copy.copy(self)
        sampler.constraint = constraint
        return sampler

    def draw_for(self, row: int, seed: int, tokens: Sequence[int], path: Sequence[int]) -> Draw:
        """The draw of the token that follows `tokens` and then the drafts in `path`."""
        position = len(tokens) + len(path)
        allowed = self.constraint.allowed(tokens, path) if self.constraint else None
        if (closing := self._closing_token(tokens, path)) is not None:
            allowed = self._only(closing, allowed)
        must_go_on = position < self._may_stop_from and self._can_go_on(allowed)
        ids, values = self._biases.early if must_go_on else self._biases.usual
        adjustments = None
        if self._penalized or len(ids) or allowed is not None:
            history = np.array([*tokens, *path], np.int32) if self._penalized else _NO_HISTORY
            adjustments = Adjustments(
                ids, values, history, self._prompt_length, *self._penalties, allowed
            )
        return Draw(row, adjustments, self.filters, seed, position)

    def _closing_token(self, tokens: Sequence[int], path: Sequence[int]) -> int | None:
        """The next of the tag that ends a thought whose budget is spent."""
        budget, position = self._thinking, len(tokens) + len(path)
        if not budget or position < budget.end:
            return None
        verdict = self._verdict or budget.verdict([*tokens, *path])
        if verdict and verdict.position <= len(tokens):
            self._verdict = verdict
        return budget.forced(verdict, tokens, path) if verdict else None

    def _only(self, token: int, allowed: NDArray[np.uint32] | None) -> NDArray[np.uint32] | None:
        """The budget gives way to a grammar that has no place for the tag."""
        assert self._thinking
        mask = np.zeros(-(-self._thinking.vocab_size // 32), np.uint32)
        mask[token // 32] = 1 << token % 32
        return mask if allowed is None or allowed[token // 32] & mask[token // 32] else allowed

    def _can_go_on(self, allowed: NDArray[np.uint32] | None) -> bool:
        """`min_tokens` gives way to a grammar that leaves nothing but a stop."""
        if allowed is None:
            return True
        stop_ids = self._biases.stop_ids
        stops = allowed[stop_ids // 32] >> stop_ids % 32 & 1
        return bool(np.bitwise_count(allowed).sum() > stops.sum())


def seed_of_choice(seed: int, index: int) -> int:
    """Choice 0 keeps the request's seed, so `n` does not change it."""
    return (seed + index * 0xD1B54A32D192ED03) % 2**64


def _arrays(biases: Mapping[int, float]) -> tuple[NDArray[np.int32], Floats]:
    return np.array(list(biases), np.int32), np.array(list(biases.values()), np.float32)
