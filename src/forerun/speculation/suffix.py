"""Frequency-ranked continuations from this request and from earlier replies.

After SuffixDecoding (Oliaro et al., arXiv 2411.04975). Its suffix trees cost hundreds of bytes a
token in Python, so the same trees are walked here through chains of recent occurrences.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from forerun.config import SpeculativeConfig
from forerun.speculation.index import fingerprint, fingerprints
from forerun.speculation.matches import Match, Matches, match_length
from forerun.speculation.proposer import Guess, Proposer, ProposerContext, SequenceView

_SIZES = (6, 3, 2, 1)  # of the n-grams that are indexed, in the order in which they are tried
_MAX_MATCHES = 12
_MAX_REMEMBERED = 1 << 18  # tokens of earlier replies
_BUCKETS = 1 << 20
_TRUST_IN_EARLIER = 0.6


class _Chains:
    """For each n-gram, the places that follow it, newest first. Places count from 1."""

    def __init__(self) -> None:
        self._newest = np.zeros(_BUCKETS, np.int64)
        self._older = {size: np.zeros(_MAX_REMEMBERED, np.int64) for size in _SIZES}  # rings

    def add(self, tokens: Sequence[int], first_place: int, salt: str | None) -> None:
        text = np.array(tokens, np.uint64)
        for size, older in self._older.items():
            buckets = (fingerprints(text, size).astype(np.int64) + hash(salt) % _BUCKETS) % _BUCKETS
            order = np.argsort(buckets, kind="stable")
            buckets, places = buckets[order], order + (first_place + size)
            before, repeats = self._newest[buckets], buckets[1:] == buckets[:-1]
            before[1:][repeats] = places[:-1][repeats]
            older[np.arange(first_place, first_place + size) % _MAX_REMEMBERED] = 0
            older[places % _MAX_REMEMBERED] = before
            np.maximum.at(self._newest, buckets, places)

    def places(self, ngram: tuple[int, ...], salt: str | None, oldest: int) -> Iterator[int]:
        """Those from `oldest` on that may follow it: buckets can collide."""
        place = self._newest.item((fingerprint(ngram) + hash(salt)) % _BUCKETS)
        while place >= oldest:
            yield place
            place = self._older[len(ngram)].item(place % _MAX_REMEMBERED)


def _find(places: Callable[[tuple[int, ...]], Iterator[int]], tokens: list[int]) -> dict[int, None]:
    """The newest places after the end of `tokens`, those of the longest n-grams first."""
    found: dict[int, None] = {}
    for size in _SIZES:
        if size <= len(tokens):
            for place in islice(places(tuple(tokens[-size:])), _MAX_MATCHES):
                found[place] = None
                if len(found) == _MAX_MATCHES:
                    return found
    return found


@dataclass(frozen=True, slots=True)
class _Earlier:
    first_place: int
    salt: str | None
    tokens: "array[int]"


class _Memory:
    """Finished replies. The oldest leave first, and each is seen only under its own salt."""

    def __init__(self, max_replies: int) -> None:
        self._max_replies = max_replies
        self._replies: deque[_Earlier] = deque()
        self._reply_at = np.full(_MAX_REMEMBERED, None)
        self._chains = _Chains()
        self._end = 1

    def add(self, tokens: Sequence[int], salt: str | None) -> None:
        seq = _Earlier(self._end, salt, array("i", tokens[: _MAX_REMEMBERED // 4]))
        self._chains.add(seq.tokens, self._end, salt)
        self._end += len(seq.tokens)
        self._reply_at[np.arange(seq.first_place, self._end) % _MAX_REMEMBERED] = seq
        self._replies.append(seq)
        while (
            len(self._replies) > self._max_replies
            or self._replies[0].first_place < self._end - _MAX_REMEMBERED
        ):
            self._replies.popleft()

    def matches(self, tokens: list[int], salt: str | None, longest: int) -> Iterator[Match]:
        oldest = self._replies[0].first_place if self._replies else self._end
        for place in _find(lambda ngram: self._chains.places(ngram, salt, oldest), tokens):
            seq = self._reply_at[place % _MAX_REMEMBERED]
            if seq is not None and seq.salt == salt:
                text, at = seq.tokens, place - seq.first_place
                length = match_length(text, at, tokens, longest)
                yield Match(text, at, len(text), length, _TRUST_IN_EARLIER)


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


class SuffixProposer(Proposer):
    name = "suffix"
    ngram_sizes = _SIZES

    def __init__(self, config: SpeculativeConfig) -> None:
        self._depth = config.suffix_decoding_max_tree_depth
        self._factor = config.suffix_decoding_max_spec_factor
        self._least_share = config.suffix_decoding_min_token_prob
        max_replies = config.suffix_decoding_max_cached_requests
        self._memory = _Memory(max_replies) if max_replies else None

    @classmethod
    def load(cls, setup: ProposerContext) -> Self | None:
        return cls(setup.options) if setup.asks_for(cls.name) else None

    def cursor(self, seq: SequenceView) -> Matches | _Floored | None:
        tokens, longest = seq.tokens, min(self._depth, 24)
        found = [
            Match(tokens, place, len(tokens), match_length(tokens, place, tokens, longest), 1)
            for place in _find(seq.ngrams.places, tokens)
        ]
        if self._memory:
            found += self._memory.matches(tokens, seq.params.cache_salt, longest)
        matches = Matches([self._limited(match) for match in found if match.length])
        if not matches.matches:
            return None
        return _Floored(matches, self._least_share) if self._least_share else matches

    def forget(self, seq: SequenceView) -> None:
        if self._memory and len(seq.tokens) > seq.prompt_length:
            # With the prompt's last tokens, so that a reply's opening can be matched too.
            start = max(seq.prompt_length - _SIZES[0], 0)
            self._memory.add(seq.tokens[start:], seq.params.cache_salt)

    def _limited(self, match: Match) -> Match:
        reach = self._depth
        if self._factor is not None:
            reach = min(reach, int(self._factor * match.length))
        return (
            match
            if match.end <= match.place + reach
            else Match(*match[:2], match.place + reach, *match[3:])
        )
