"""Frequency-ranked continuations from this request and from earlier replies.

After SuffixDecoding (Oliaro et al., arXiv 2411.04975). Its suffix trees cost hundreds of bytes a
token in Python, so the same trees are walked here through chains of recent occurrences.
"""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.config import SpeculativeConfig
from forerun.speculation.drafter import Drafter, Guess, Reply
from forerun.speculation.matches import Match, Matches, match_length

_SIZES = (6, 3, 2, 1)  # of the n-grams that are indexed, in the order in which they are tried
_MOST_MATCHES = 12
_MOST_REMEMBERED = 1 << 18  # tokens of earlier replies
_BUCKETS = 1 << 20
_TRUST_IN_EARLIER = 0.6


class _Chains:
    """For each n-gram, the places that follow it, newest first. Places count from 1."""

    def __init__(self, newest: "array[int] | defaultdict[int, int]", capacity: int) -> None:
        self._newest = newest
        self._capacity = capacity
        self._older = {size: array("q") for size in _SIZES}  # rings, once they are full

    def add(self, tokens: Sequence[int], at: int, place: int, salt: str | None) -> None:
        """Files `place` under the n-grams that end before `tokens[at]`. Places come in order."""
        for size, older in self._older.items():
            bucket = hash((salt, *tokens[max(at - size, 0) : at])) % _BUCKETS
            if len(older) < self._capacity:
                older.append(0)
            older[(place - 1) % self._capacity] = self._newest[bucket] if at >= size else 0
            if at >= size:
                self._newest[bucket] = place

    def find(self, tokens: Sequence[int], salt: str | None, oldest: int) -> Iterator[int]:
        """Places from `oldest` on that may follow the end of `tokens`: buckets can collide."""
        found: set[int] = set()
        for size, older in self._older.items():
            place = self._newest[hash((salt, *tokens[-size:])) % _BUCKETS]
            for _ in range(_MOST_MATCHES):
                if place < oldest or len(found) == _MOST_MATCHES:
                    break
                if place not in found:
                    found.add(place)
                    yield place
                place = older[(place - 1) % self._capacity]


class _Earlier(NamedTuple):
    first_place: int
    salt: str | None
    tokens: "array[int]"


class _Memory:
    """Finished replies. The oldest leave first, and each is seen only under its own salt."""

    def __init__(self, most_replies: int) -> None:
        self._most_replies = most_replies
        self._replies: deque[_Earlier] = deque()
        self._reply_at: list[_Earlier | None] = [None] * _MOST_REMEMBERED
        self._chains = _Chains(array("q", bytes(8 * _BUCKETS)), _MOST_REMEMBERED)
        self._end = 1

    def add(self, tokens: Sequence[int], salt: str | None) -> None:
        reply = _Earlier(self._end, salt, array("i", tokens[: _MOST_REMEMBERED // 4]))
        for at in range(len(reply.tokens)):
            self._chains.add(tokens, at, self._end, salt)
            self._reply_at[self._end % _MOST_REMEMBERED] = reply
            self._end += 1
        self._replies.append(reply)
        while (
            len(self._replies) > self._most_replies
            or self._replies[0].first_place < self._end - _MOST_REMEMBERED
        ):
            self._replies.popleft()

    def matches(self, tokens: Sequence[int], salt: str | None, longest: int) -> Iterator[Match]:
        oldest = self._replies[0].first_place if self._replies else self._end
        for place in self._chains.find(tokens, salt, oldest):
            reply = self._reply_at[place % _MOST_REMEMBERED]
            if reply is not None and reply.salt == salt:
                text, at = reply.tokens, place - reply.first_place
                length = match_length(text, at, tokens, longest)
                yield Match(text, at, len(text), length, _TRUST_IN_EARLIER)


class _Own:
    """One sequence's index, brought up to date as it grows."""

    def __init__(self, reply: Reply) -> None:
        self._tokens = reply.tokens
        self._chains = _Chains(defaultdict(int), reply.length_limit)
        self._indexed = 1

    def matches(self, longest: int) -> Iterator[Match]:
        tokens = self._tokens
        for place in range(self._indexed, len(tokens)):
            self._chains.add(tokens, place, place, None)
        self._indexed = len(tokens)
        for place in self._chains.find(tokens, None, 1):
            yield Match(tokens, place, len(tokens), match_length(tokens, place, tokens, longest), 1)


class _Floored(NamedTuple):
    """Leaves out a guess whose path has a share of the votes below `least`."""

    matches: Matches
    least: float

    def guesses(self) -> list[Guess]:
        guesses = self.matches.guesses()
        total = sum(confidence for _, confidence in guesses)
        return [guess for guess in guesses if guess[1] >= self.least * total]

    def after(self, token: int) -> "_Floored | None":
        votes, following = dict(self.matches.guesses()), self.matches.after(token)
        if following is None or token not in votes:
            return None
        return _Floored(following, self.least * sum(votes.values()) / votes[token])


class SuffixDrafter(Drafter):
    name = "suffix"

    def __init__(self, config: SpeculativeConfig) -> None:
        self._depth = config.suffix_decoding_max_tree_depth
        self._factor = config.suffix_decoding_max_spec_factor
        self._least_share = config.suffix_decoding_min_token_prob
        most_replies = config.suffix_decoding_max_cached_requests
        self._memory = _Memory(most_replies) if most_replies else None
        self._own: dict[Reply, _Own] = {}

    def cursor(self, reply: Reply) -> Matches | _Floored | None:
        if reply not in self._own:
            self._own[reply] = _Own(reply)
        longest = min(self._depth, 24)
        found = list(self._own[reply].matches(longest))
        if self._memory:
            found += self._memory.matches(reply.tokens, reply.params.cache_salt, longest)
        matches = Matches([self._limited(match) for match in found if match.length])
        if not matches.matches:
            return None
        return _Floored(matches, self._least_share) if self._least_share else matches

    def forget(self, reply: Reply) -> None:
        self._own.pop(reply, None)
        if self._memory and len(reply.tokens) > reply.prompt_length:
            # With the prompt's last tokens, so that a reply's opening can be matched too.
            start = max(reply.prompt_length - _SIZES[0], 0)
            self._memory.add(reply.tokens[start:], reply.params.cache_salt)

    def _limited(self, match: Match) -> Match:
        reach = self._depth
        if self._factor is not None:
            reach = min(reach, int(self._factor * match.length))
        return (
            match
            if match.end <= match.place + reach
            else Match(*match[:2], match.place + reach, *match[3:])
        )
