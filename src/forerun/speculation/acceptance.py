"""From what drafters claim to how often their guesses are really kept."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence

from forerun.speculation.proposer import Guess

_BAND_EDGES = (0.02, 0.05, 0.1, 0.17, 0.27, 0.37, 0.47, 0.6, 0.72, 0.82, 0.9, 0.96)
_PRIOR_WEIGHT = 16  # a corrected claim counts as this many observations
_LEARNING_RATE = 0.25
_FADE = 0.99  # for each observation
_MAX_CERTAIN = 0.99


class _Rates:
    """The observed rate of one kind of guess, for each band of confidence.

    A band fills slowly. Until it has, it leans on one factor on the odds, which is learned from all
    the guesses.
    """

    __slots__ = ("_factor", "_kept", "_seen")

    def __init__(self) -> None:
        self._kept, self._seen = [0.0] * (len(_BAND_EDGES) + 1), [0.0] * (len(_BAND_EDGES) + 1)
        self._factor = 1.0

    def estimate(self, confidence: float) -> float:
        confidence = confidence if confidence < _MAX_CERTAIN else _MAX_CERTAIN  # min is slower
        band, odds = bisect(_BAND_EDGES, confidence), confidence * self._factor
        prior = odds / (odds + 1 - confidence)
        return (self._kept[band] + _PRIOR_WEIGHT * prior) / (self._seen[band] + _PRIOR_WEIGHT)

    def record(self, confidence: float, was_kept: bool) -> None:
        confidence = min(confidence, _MAX_CERTAIN)
        band, odds = bisect(_BAND_EDGES, confidence), confidence * self._factor
        self._kept[band] = self._kept[band] * _FADE + was_kept
        self._seen[band] = self._seen[band] * _FADE + 1
        error = was_kept - odds / (odds + 1 - confidence)
        if 1e-3 < (factor := self._factor * math.exp(_LEARNING_RATE * error)) < 1e3:
            self._factor = factor


class Acceptance:
    """Calibrates each drafter, pools their guesses at a node, and calibrates the pool.

    It learns from every guess at a node that proved right, verified or not, so a drafter that is
    too poor to be given rows is still watched.
    """

    def __init__(self) -> None:
        self._first: dict[str, _Rates] = defaultdict(_Rates)  # each drafter's first guess
        self._later: dict[str, _Rates] = defaultdict(_Rates)
        self._pooled: dict[str, _Rates] = defaultdict(_Rates)  # by who agree

    def rates(self, guesses: Mapping[str, Sequence[Guess]]) -> dict[int, float]:
        """Each guessed token's probability of being kept, if its parent is."""
        odds, voters, total = self._pool(guesses)
        pooled = self._pooled
        rates = {token: pooled[voters[token]].estimate(it / total) for token, it in odds.items()}
        excess = sum(rates.values()) / _MAX_CERTAIN
        return {token: rate / excess for token, rate in rates.items()} if excess > 1 else rates

    def record(self, guesses: Mapping[str, Sequence[Guess]], drawn: int) -> None:
        odds, voters, total = self._pool(guesses)
        for token, own_odds in odds.items():
            self._pooled[voters[token]].record(own_odds / total, token == drawn)
        for name, own in guesses.items():
            rates, later = self._first[name], self._later[name]
            for token, confidence in own:
                rates.record(confidence, token == drawn)
                rates = later

    def _pool(
        self, guesses: Mapping[str, Sequence[Guess]]
    ) -> tuple[dict[int, float], dict[int, str], float]:
        """Each token's odds and who guessed it, and the total with a miss's odds of 1.

        Odds are added rather than multiplied, since drafters often agree for one reason.
        """
        odds: dict[int, float] = {}
        voters: dict[int, str] = {}
        for name, own in guesses.items():
            kind, later, rates, miss = self._first[name], self._later[name], [], 1.0
            for token, confidence in own:
                rates.append((token, rate := kind.estimate(confidence)))
                kind, miss = later, miss - rate
            miss = max(miss, 1 - _MAX_CERTAIN)
            for token, rate in rates:
                if token in odds:
                    odds[token] += rate / miss
                    voters[token] += name
                else:
                    odds[token], voters[token] = rate / miss, name
        return odds, voters, 1 + sum(odds.values())
