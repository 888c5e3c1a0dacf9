"""How long a step takes, learned from the steps that ran."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEARNING_RATE = 0.1
_SHORT_PASS = 16  # rows, up to which drafts soon correct a wrong time
_LONG_PASS = 2.3  # picks for each expert, at which random routing reads 90% of them


Array = NDArray[np.float64]

# The cost of a row is constant between two edges. The first rows each have their own, since the
# curve has steps where a kernel's tile ends.
_EDGES = np.array([*range(1, 17), 20, 24, 28, 32, 40, 48, 64, 96, 128, 256, 2**24], np.float64)
_STARTS, _WIDTHS = _EDGES[:-1], np.diff(_EDGES)
_ROWS, _EXPERTS = slice(1, -3), -3  # among the terms
# The covariance of the terms, over their sizes: each is known only roughly, and nearby rows cost
# about the same.
_PRIOR = 0.36 * np.eye(len(_STARTS) + 4)
_PRIOR[_ROWS, _ROWS] = 0.4 * np.exp(-np.abs(np.log(_STARTS[:, None] / _STARTS))) + np.diag(
    0.2 / _WIDTHS
)
_FIRST_NOISE, _MIN_NOISE = 0.08, 0.03  # of one step's time; it follows the errors seen
_DRIFT = 0.02  # of the whole machine's speed, from one step to the next
_FORGETTING = 3e-4  # of the prior's variance, given back each step
_SURPRISING = 3.5  # standard deviations
_UNSURE = 0.15  # a standard deviation, as a share of the time
_SETTLED_STEPS, _STRIDE = 64, 4  # from then on, one unsurprising step in so many is learned from
_OPTIMISM = 0.7  # standard deviations, so that an untried size gets tried


class ActiveExperts:
    """Each further row brings in a share of the experts that are still unread.

    It starts from random routing. But neighbouring tokens choose alike, which short passes show,
    and a text leaves some experts unused, which long passes show. The two are learned apart, so
    that a prompt does not make drafts look cheap.
    """

    def __init__(self, count: int, chosen: int, share_of_pass: float) -> None:
        self.share_of_pass = share_of_pass  # of one expert in every layer, in a one-row pass
        self._count, self._chosen = count, chosen
        self._slope = chosen * (1 - chosen / count)  # new experts for each of the first rows
        self._ceiling = float(max(count - chosen, 1))

    def extra(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """The experts that a layer is expected to read beyond those of one row."""
        return -self._ceiling * np.expm1(-self._slope / self._ceiling * np.maximum(rows - 1, 0))

    def observe(self, rows: int, read: float) -> float:
        """Takes a pass's true count, and returns it as `extra` would."""
        extra = max(read - self._chosen, 0.0)
        change = _LEARNING_RATE * (extra - float(self.extra(np.array(float(rows)))))
        if (rows - 1) * self._chosen > _LONG_PASS * self._count:
            self._ceiling = max(min(self._ceiling + change, self._count - self._chosen), 1.0)
        elif rows > 1:
            self._slope = max(self._slope + change / (rows - 1), 0.0)
        return extra


class BatchShape(NamedTuple):
    """The work in a step."""

    rows: int
    keys: int  # cached tokens that attention reads
    pairs: int  # of a row and a key

    @classmethod
    def of(cls, slots: Iterable[tuple[int, int]]) -> "BatchShape":
        """From each slot's rows and cached length."""
        rows = keys = pairs = 0
        for fed, cached in slots:
            rows, keys, pairs = rows + fed, keys + cached, pairs + fed * (cached + fed // 2)
        return cls(rows, keys, pairs)


class CostCurve:
    """A Kalman filter over a fixed cost and the cost of each further row, expert, key and pair.

    A noisy machine speeds up and slows down as a whole. The filter expects that, so times taken
    minutes apart still give the right shape.
    """

    def __init__(self, active_experts: ActiveExperts | None = None) -> None:
        self._active_experts = active_experts
        slopes = np.interp(_STARTS, [1, 8], [0.04, 0.1])
        self._mean: Array = np.array(
            [1.0, *slopes, active_experts.share_of_pass if active_experts else 0, 5e-5, 1e-5]
        )
        self._least_scale = self._mean.copy()
        self._covariance = np.outer(self._mean, self._mean) * _PRIOR
        self._wander = np.zeros_like(self._covariance)  # how the truth may move in one step
        self._noise = _FIRST_NOISE
        self._steps = 0
        self._first: tuple[BatchShape, float, float] | None = None
        self._suspect_rows = 0  # of a surprising step that no like step has yet cleared
        self._unit = 0.0  # seconds; set by the first step that counts
        self._skipped = 0
        self._derived: dict[tuple[float, ...], Any] = {}  # from the filter as it now stands

    @property
    def measured(self) -> bool:
        return self._steps > 0

    def scaled(self, ratio: float) -> "CostCurve":
        """A first idea of the curve of a model that is `ratio` times the size."""
        curve = CostCurve()
        curve._mean, curve._unit = self._mean.copy(), self._unit * ratio
        return curve

    def record(self, load: BatchShape, seconds: float, experts_read: float = 0) -> None:
        """A first pass that must fetch the weights' pages makes rows seem dear for long. So it
        waits for the second, and counts only if it was no slower than that one implies."""
        if seconds <= 0:
            return
        if self._steps > _SETTLED_STEPS and not (self._suspect_rows or self._active_experts):
            self._skipped += 1
            if self._skipped % _STRIDE and abs(seconds / self.seconds(load) - 1) < _UNSURE:
                return
        first, self._first = self._first, None
        if load.rows > _SHORT_PASS and not (first or self._steps):
            self._first = load, seconds, experts_read
            return
        if first:
            first_load, first_seconds, _ = first
            slowness = seconds / self.seconds(load)
            if first_seconds / self.seconds(first_load) <= slowness * (1 + _UNSURE):
                self._update(*first)
        self._update(load, seconds, experts_read)

    def _update(self, load: BatchShape, seconds: float, experts_read: float) -> None:
        self._derived.clear()
        features = self._features(load)
        if self._active_experts:
            features[_EXPERTS] = self._active_experts.observe(load.rows, experts_read)
        self._unit = self._unit or seconds / float(features @ self._mean)
        observed = seconds / self._unit
        if self._steps % 16 == 0:  # it changes slowly, and every step would pay for it
            scale = np.maximum(self._mean, self._least_scale)
            self._wander = (
                np.outer(self._mean, self._mean) * _DRIFT**2
                + np.outer(scale, scale) * _FORGETTING * _PRIOR
            )
        self._steps += 1
        self._covariance += self._wander
        predicted = float(features @ self._mean)
        error, size = observed - predicted, max(min(observed, predicted), 1e-9)
        noise = (self._noise * size) ** 2
        surprise = abs(error) / float(features @ self._covariance @ features + noise) ** 0.5
        self._noise = max(_MIN_NOISE, self._noise * (0.97 + 0.04 * min(surprise, 2.5)))
        is_outlier = surprise > _SURPRISING and not self._suspect_rows
        if is_outlier:  # probably a step that the system interrupted
            self._suspect_rows = load.rows
        elif surprise > _SURPRISING:
            self._reopen(error, load.rows)
        elif 2 * load.rows >= self._suspect_rows:
            self._suspect_rows = 0
        spread = self._covariance @ features
        variance = (features @ spread + noise) * (surprise if is_outlier else 1)
        self._mean = np.maximum(self._mean + spread * error / variance, 0)
        self._mean[0] = max(self._mean[0], 1e-3 * size)  # others divide by a step's time
        self._covariance -= spread[:, None] * (spread / variance)

    def seconds(self, load: BatchShape) -> float:
        if (terms := self._derived.get(key := (load.rows,))) is None:
            rows = self._features(BatchShape(load.rows, 0, 0)) @ self._mean
            terms = self._derived[key] = float(rows), *self._mean[-2:].tolist()
        fixed, per_key, per_pair = terms
        return float(fixed + load.keys * per_key + load.pairs * per_pair) * (self._unit or 1.0)

    def is_unsure(self, load: BatchShape) -> bool:
        if (key := (load.rows, _band(load.keys))) not in self._derived:
            features = self._features(load)
            allowed = max(_UNSURE, self._noise) * (features @ self._mean)
            self._derived[key] = features @ self._covariance @ features > allowed**2
        return bool(self._derived[key])

    def extra_seconds(
        self, load: BatchShape, max_rows: int, context: float, hope: float = 1
    ) -> Array:
        """A hopeful cost of adding 0 to `max_rows` rows that each see `context` keys."""
        if (key := (load.rows, max_rows, _band(context), hope)) not in self._derived:
            self._derived[key] = self._extra_seconds(load, max_rows, context, hope)
        seconds: Array = self._derived[key]
        return seconds

    def _extra_seconds(self, load: BatchShape, max_rows: int, context: float, hope: float) -> Array:
        totals = _row_features(load.rows, max_rows)
        features = totals - totals[0]
        features[:, -1] = np.arange(max_rows + 1) * context
        if self._active_experts:
            experts = self._active_experts.extra(np.arange(max_rows + 1.0) + load.rows)
            features[:, _EXPERTS] = experts - experts[0]
        mean = features @ self._mean
        deviation = np.sqrt(
            np.maximum(np.einsum("ij,ij->i", features @ self._covariance, features), 0)
        )
        hopeful = np.maximum(mean - hope * _OPTIMISM * deviation, mean / 2)
        return np.maximum.accumulate(hopeful) * (self._unit or 1.0)

    def _reopen(self, error: float, rows: int) -> None:
        """A second surprise is no accident. Either the fixed cost or the rows' is wrong."""
        self._suspect_rows = 0
        self._covariance[0, 0] += error**2
        if rows > 1:
            self._covariance[_ROWS, _ROWS] += (error / (rows - 1)) ** 2 * _PRIOR[_ROWS, _ROWS]

    def _features(self, load: BatchShape) -> Array:
        features: Array = _row_features(load.rows, 0)[0].copy()
        features[-2:] = load.keys, load.pairs
        if self._active_experts:
            features[_EXPERTS] = self._active_experts.extra(np.array(float(load.rows)))
        return features


def _band(keys: float) -> int:
    """Counts within a tenth of each other cost about the same."""
    return int(10 * math.log1p(keys))


@lru_cache(maxsize=256)
def _row_features(rows: int, max_extra: int) -> Array:
    """For `rows` and each count up to `max_extra` more, with no keys."""
    features = np.zeros((max_extra + 1, len(_STARTS) + 4))
    features[:, 0] = 1
    features[:, _ROWS] = np.clip(
        np.arange(rows, rows + max_extra + 1)[:, None] - _STARTS, 0, _WIDTHS
    )
    return features
