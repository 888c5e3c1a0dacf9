"""From what drafters claim to how often their guesses are really kept."""

import math
from bisect import bisect
from collections.abc import Hashable, Mapping, Sequence

from forerun.speculation.proposer import Guess

_BAND_EDGES = (0.02, 0.05, 0.1, 0.17, 0.27, 0.37, 0.47, 0.6, 0.72, 0.82, 0.9, 0.96)
_PRIOR_WEIGHT = 16  # a corrected claim counts as this many observations
_LEARNING_RATE = 0.25
_MEMORY = 100  # observations after which old ones fade
_MAX_CERTAIN = 0.99


class _Rates:
    """The observed rate for each kind of guess and band of confidence.

    A band fills slowly. Until it has, it leans on one factor on the odds, which a kind learns from
    all its guesses.
    """

    def __init__(self) -> None:
        self._tallies: dict[tuple[Hashable, int], tuple[float, float]] = {}
        self._factors: dict[Hashable, float] = {}

    def estimate(self, kind: Hashable, confidence: float) -> float:
        kept, seen = self._tallies.get((kind, bisect(_BAND_EDGES, confidence)), (0.0, 0.0))
        return (kept + _PRIOR_WEIGHT * self._prior(kind, confidence)) / (seen + _PRIOR_WEIGHT)

    def record(self, kind: Hashable, confidence: float, was_kept: bool) -> None:
        key = (kind, bisect(_BAND_EDGES, confidence))
        kept, seen = self._tallies.get(key, (0.0, 0.0))
        fade = 1 - 1 / _MEMORY
        self._tallies[key] = (kept * fade + was_kept, seen * fade + 1)
        step = math.exp(_LEARNING_RATE * (was_kept - self._prior(kind, confidence)))
        self._factors[kind] = min(max(self._factors.get(kind, 1.0) * step, 1e-3), 1e3)

    def _prior(self, kind: Hashable, confidence: float) -> float:
        confidence = min(confidence, _MAX_CERTAIN)
        odds = confidence * self._factors.get(kind, 1.0)
        return odds / (odds + 1 - confidence)


class Acceptance:
    """Calibrates each drafter, pools their guesses at a node, and calibrates the pool.

    It learns from every guess at a node that proved right, verified or not, so a drafter that is
    too poor to be given rows is still watched.
    """

    def __init__(self) -> None:
        self._single = _Rates()
        self._pooled = _Rates()

    def rates(self, guesses: Mapping[str, Sequence[Guess]]) -> dict[int, float]:
        """Each guessed token's probability of being kept, if its parent is."""
        rates = {
            token: self._pooled.estimate(names, pooled)
            for token, (names, pooled) in self._pool(guesses).items()
        }
        excess = sum(rates.values()) / _MAX_CERTAIN
        return {token: rate / excess for token, rate in rates.items()} if excess > 1 else rates

    def record(self, guesses: Mapping[str, Sequence[Guess]], drawn: int) -> None:
        for token, (names, pooled) in self._pool(guesses).items():
            self._pooled.record(names, pooled, token == drawn)
        for name, own in guesses.items():
            for rank, (token, confidence) in enumerate(own):
                self._single.record((name, rank > 0), confidence, token == drawn)

    def _pool(
        self, guesses: Mapping[str, Sequence[Guess]]
    ) -> dict[int, tuple[tuple[str, ...], float]]:
        """Odds are added rather than multiplied, since drafters often agree for one reason."""
        votes: dict[int, tuple[tuple[str, ...], float]] = {}
        total = 1.0
        for name, own in guesses.items():
            rates = [
                self._single.estimate((name, rank > 0), confidence)
                for rank, (_, confidence) in enumerate(own)
            ]
            miss = max(1 - sum(rates), 1 - _MAX_CERTAIN)
            for (token, _), rate in zip(own, rates, strict=True):
                names, odds = votes.get(token, ((), 0.0))
                votes[token] = ((*names, name), odds + rate / miss)
                total += rate / miss
        return {token: (names, odds / total) for token, (names, odds) in votes.items()}
