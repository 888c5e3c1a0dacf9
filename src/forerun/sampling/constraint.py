"""Which tokens a reply's grammar allows, at any node of a draft.

The target and the drafters have a matcher each, so that no drafter can move the target's. The
target's also never steps back, since llguidance can then give the mask of the branch that it left.
"""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forerun.sampling.grammar import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]  # a bit for each token, the lowest first

_FREE_SECONDS = 0.002  # of one call to a matcher
_MAX_CHARGE = 0.025  # for one call, which a garbage collection may have lengthened
_MAX_DEBT = 0.06
_SHARE = 0.1  # of all time, at which debt is repaid

_keys = itertools.count()


class Budget:
    """The time that the slow calls of one request's matchers may take from the steps."""

    def __init__(self) -> None:
        self._repaid_at = 0.0

    @property
    def is_spent(self) -> bool:
        return (self._repaid_at - time.monotonic()) * _SHARE > _MAX_DEBT

    def __enter__(self) -> None:
        self._start = time.thread_time()

    def __exit__(self, *_: object) -> None:
        if (debt := time.thread_time() - self._start - _FREE_SECONDS) > 0:
            since = max(self._repaid_at, time.monotonic())
            self._repaid_at = since + min(debt, _MAX_CHARGE) / _SHARE


class _Matcher:
    """A matcher that only goes on, and the part of the reply and of a draft that it has taken."""

    def __init__(self, matcher: "LLMatcher", committed: int) -> None:
        self.matcher = matcher.deep_copy()
        self.committed = committed
        self._path: list[int] = []

    def go_to(self, tokens: Sequence[int], path: Sequence[int]) -> bool | None:
        """False if the grammar rejects the path, and None if it lies on another branch."""
        new = len(tokens) - self.committed
        wanted, taken = [*tokens[self.committed :], *path], len(self._path)
        if wanted[:taken] != self._path:
            return None
        for token in wanted[taken:new]:
            self.matcher.consume_token(token)  # a committed token that it rejects is an error
        if (taken := max(taken, new)) < len(wanted):
            taken += self.matcher.try_consume_tokens(wanted[taken:])
        self.committed, self._path = len(tokens), wanted[new:taken]
        return taken == len(wanted)

    def mask(self) -> bytes:
        from forerun.sampling.matchers import next_mask

        mask, forced = next_mask(self.matcher)
        self._path += forced
        return mask


class Constraint:
    """The target's place in a grammar. `tokens` is always the prompt and reply, and only grows."""

    def __init__(self, grammar: Grammar, budget: Budget, prompt_length: int) -> None:
        self.is_offloaded = grammar.start is None  # its masks come from another process
        self._grammar, self._budget, self._prompt_length = grammar, budget, prompt_length
        self._key = next(_keys)
        self._nothing: Mask = np.zeros(len(grammar.first_mask) // 4, np.uint32)
        self._known = prompt_length  # the length of the tokens that `_next` follows
        self._next: bytes | Future[bytes] = grammar.first_mask
        self._branch: _Matcher | None = None
        self._committed: _Matcher | None = None  # at the committed tokens, once a branch was left

    def request_mask(self, tokens: Sequence[int]) -> Future[bytes] | None:
        """Works out the mask that follows `tokens`, or sends for it and gives its future."""
        if self._known == len(tokens):
            return None
        self._known = len(tokens)
        try:
            if mask := self._local_mask(tokens, ()):
                self._next = mask
                return None
            self._next = self._grammar.worker.mask(self._key, tokens[self._prompt_length :])
        except Exception as error:  # it is this reply's alone, and `check` raises it
            self._next = Future()
            self._next.set_exception(error)
        return self._next

    def is_ready(self, tokens: Sequence[int]) -> bool:
        return self._known == len(tokens) and (isinstance(self._next, bytes) or self._next.done())

    def allowed(self, tokens: Sequence[int], path: Sequence[int]) -> Mask:
        """No bit is set where the grammar rejects the path, or cannot tell within this step. With
        no path it waits for the mask, and no bit is set only if `check` has an error to raise."""
        if path:
            is_over = not self._grammar.end_ids.isdisjoint(path)
            mask = None if is_over else self._local_mask(tokens, path)
        else:
            self.request_mask(tokens)
            if isinstance(self._next, bytes):
                mask = self._next
            else:
                mask = None if self._next.exception() else self._next.result()
        return np.frombuffer(mask, np.uint32) if mask else self._nothing

    def check(self) -> None:
        if isinstance(self._next, Future):
            self._next.result()

    def close(self) -> None:
        if isinstance(self._next, Future):
            self._next.cancel()
            self._grammar.worker.forget(self._key)
        self._next, self._branch, self._committed = b"", None, None

    def _local_mask(self, tokens: Sequence[int], path: Sequence[int]) -> bytes | None:
        if not self.is_offloaded and not self._budget.is_spent:
            with self._budget:
                state, is_allowed = self._matcher_at(tokens, path)
                mask = state.mask() if is_allowed else None
            if not state.matcher.is_error():
                return mask
        self.is_offloaded, self._branch, self._committed = True, None, None
        return None

    def _matcher_at(self, tokens: Sequence[int], path: Sequence[int]) -> tuple[_Matcher, bool]:
        """A backend that draws only along the kept path never leaves a branch, and copies none."""
        start = self._grammar.start
        assert start
        self._branch = self._branch or _Matcher(start, self._prompt_length)
        if (is_allowed := self._branch.go_to(tokens, path)) is not None:
            return self._branch, is_allowed
        self._committed = self._committed or _Matcher(start, self._prompt_length)
        self._committed.go_to(tokens, ())
        self._branch = _Matcher(self._committed.matcher, len(tokens))
        return self._branch, bool(self._branch.go_to(tokens, path))


class Lookahead:
    """The drafters' place in a light grammar. Where it cannot tell in time, it forbids nothing."""

    def __init__(self, grammar: Grammar, budget: Budget, prompt_length: int) -> None:
        assert grammar.start
        self._matcher, self._budget = grammar.start.deep_copy(), budget
        self._end_ids, self._prompt_length = grammar.end_ids, prompt_length
        self._settled = prompt_length  # it has taken the tokens up to here, and then `_path`
        self._path: list[int] = []

    def allowed(self, tokens: Sequence[int], path: Sequence[int]) -> Mask | None:
        with self._budget:
            if self._move(tokens, path):
                return np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        return None

    def allows(self, tokens: Sequence[int], path: Sequence[int], token: int) -> bool:
        with self._budget:
            if not (has_moved := self._move(tokens, path)):
                return has_moved is None
            if self._matcher.is_stopped():  # where validation refuses even the end of the turn
                return token in self._end_ids
            return self._matcher.validate_tokens([token]) == 1

    def forced(self, tokens: Sequence[int], path: Sequence[int]) -> list[int]:
        """The tokens that must follow."""
        with self._budget:
            return self._matcher.compute_ff_tokens() if self._move(tokens, path) else []

    def _move(self, tokens: Sequence[int], path: Sequence[int]) -> bool | None:
        """`tokens` is any prefix of the prompt and reply. False if the grammar rejects the path."""
        if self._budget.is_spent or self._matcher.is_error():
            return None
        if not self._end_ids.isdisjoint(path):
            return False
        end = max(len(tokens), self._prompt_length)
        settled = min(self._settled, end)
        wanted, shared = [*tokens[settled:], *path], 0
        if settled == self._settled:
            most = min(len(wanted), len(self._path))
            while shared < most and wanted[shared] == self._path[shared]:
                shared += 1
        if excess := self._settled + len(self._path) - settled - shared:
            self._matcher.rollback(excess)
        if shared < len(wanted):
            shared += self._matcher.try_consume_tokens(wanted[shared:])
        self._settled = min(end, settled + shared)
        self._path = wanted[self._settled - settled : shared]
        return shared == len(wanted)
