"""How long a step takes, learned from the steps that ran."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# The cost of a row is constant between two edges. The first rows each have their own, since the
# curve has steps where a kernel's tile ends.
_EDGES = np.array([*range(1, 17), 20, 24, 28, 32, 40, 48, 64, 96, 128, 256, 2**24], np.float64)
_STARTS, _WIDTHS = _EDGES[:-1], np.diff(_EDGES)
_NOISE = 0.06  # of one step's time
_DRIFT = 0.02  # of the whole machine's speed, from one step to the next
_FORGETTING = 1e-4  # of the prior's variance, given back each step
_OPTIMISM = 0.7  # standard deviations, so that an untried size gets tried


class Load(NamedTuple):
    """The work in a step."""

    rows: int
    keys: int  # cached tokens that attention reads
    pairs: int  # of a row and a key


class CostCurve:
    """A Kalman filter over: a fixed cost, the cost of each further row, of a key, and of a pair.

    A noisy machine speeds up and slows down as a whole. The filter expects that, so times taken
    minutes apart still give the right shape.
    """

    def __init__(self) -> None:
        slopes = np.interp(_STARTS, [1, 8], [0.04, 0.1])
        self._mean: Array = np.array([1.0, *slopes, 5e-5, 1e-5])
        self._prior = _prior_covariance(self._mean)
        self._covariance = self._prior.copy()
        self._unit = 0.0  # seconds; set by the first step

    def record(self, load: Load, seconds: float) -> None:
        if seconds <= 0:
            return
        [features] = _features(load, np.zeros(1), 0)
        self._unit = self._unit or seconds / (features @ self._mean)
        observed = seconds / self._unit
        self._covariance += _DRIFT**2 * np.outer(self._mean, self._mean) + _FORGETTING * self._prior
        predicted = features @ self._mean
        spread = self._covariance @ features
        variance = features @ spread + (_NOISE * min(observed, predicted)) ** 2
        # A step that the system interrupted says little about the next.
        variance *= max(1.0, abs(observed - predicted) / (2 * variance**0.5))
        self._mean = np.maximum(self._mean + spread * (observed - predicted) / variance, 0)
        self._covariance -= np.outer(spread, spread) / variance

    def seconds(self, load: Load) -> float:
        return float(_features(load, np.zeros(1), 0)[0] @ self._mean) * (self._unit or 1.0)

    def extra_seconds(self, load: Load, most_rows: int, context: float) -> Array:
        """A hopeful cost of adding 0 to `most_rows` rows that each see `context` keys."""
        features = _features(load, np.arange(most_rows + 1.0), context)
        features -= features[0].copy()
        mean = features @ self._mean
        deviation = np.sqrt(
            np.maximum(np.einsum("ij,ij->i", features @ self._covariance, features), 0)
        )
        hopeful = np.maximum(mean - _OPTIMISM * deviation, mean / 2)
        return np.maximum.accumulate(hopeful) * (self._unit or 1.0)


def _features(load: Load, extra_rows: Array, context: float) -> Array:
    features = np.empty((len(extra_rows), len(_STARTS) + 3))
    features[:, 0] = 1
    features[:, 1:-2] = np.minimum(
        np.maximum((load.rows + extra_rows)[:, None] - _STARTS, 0), _WIDTHS
    )
    features[:, -2] = load.keys
    features[:, -1] = load.pairs + extra_rows * context
    return features


def _prior_covariance(mean: Array) -> Array:
    """Each term is known only roughly, and nearby rows cost about the same."""
    covariance = np.diag((0.6 * mean) ** 2)
    slopes, places = mean[1:-2], np.log(_STARTS)
    nearness = np.exp(-np.abs(places[:, None] - places))
    covariance[1:-2, 1:-2] = np.outer(slopes, slopes) * (0.4 * nearness + np.diag(0.2 / _WIDTHS))
    return covariance
