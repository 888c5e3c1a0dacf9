"""Noise, filters, penalties and logprobs against slow twins."""

import numpy as np
import pytest
from scipy import special, stats

from forerun.backends.cpu import _native


def twin_draw(logits, temperature, min_p, top_k, top_p, seed, position):
    order = np.argsort(-logits, kind="stable")
    scaled = logits[order].astype(float) / temperature
    weights = np.exp(scaled - scaled[0])
    weights = weights[weights >= min_p][: top_k or None]
    count = np.searchsorted(np.cumsum(weights), top_p * weights.sum()) + 1
    kept = order[: min(count, len(weights))]
    noise = [_native.noise(seed, position, int(token)) for token in kept]
    return kept[np.argmax(scaled[: len(kept)] + noise)]


@pytest.mark.parametrize("size", [1, 7, 1031])
@pytest.mark.parametrize(
    "filters",
    [
        (1.0, 0, 0, 1),
        (0.3, 0, 0, 1),
        (3.0, 0.21, 0, 1),
        (2.0, 0, 5, 1),
        (2.0, 0, 0, 0.61),
        (2.0, 0.01, 40, 0.81),
        (9.0, 0, 9999, 1e-9),
        (9.0, 1, 0, 1),
    ],
)
def test_draws_match_the_twin(kernels, size, filters):
    for seed in range(40):
        logits = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
        logits = logits.round() if seed % 2 else logits  # with ties
        logits[1::5] = -np.inf
        expected = twin_draw(logits, *filters, seed, seed + 5)
        assert _native.draw(kernels, logits, *filters, seed, seed + 5) == expected
        tokens, probabilities = zip(
            *_native.guesses(kernels, logits, *filters, seed, seed + 5, 4), strict=True
        )
        assert tokens[0] == expected and len(set(tokens)) == len(tokens)
        assert (
            sorted(probabilities, reverse=True) == list(probabilities)
            and sum(probabilities) <= 1.0001
        )


def test_greedy_ties_go_to_the_lower_id(kernels):
    for first in (0, 15, 16, 700, 1029):
        logits = np.full(1031, -5, np.float32)
        logits[[first, 1030]] = -1
        assert _native.draw(kernels, logits, 0, 0, 0, 1, 0, 0) == first


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_broken_logits_draw_nothing(kernels, value):
    assert _native.draw(kernels, np.full(9, value, np.float32), 1, 0, 0, 0.5, 0, 0) == -1


@pytest.mark.parametrize("axis", range(3))
def test_noise_is_gumbel_and_independent_along_each_key(axis):
    noise = np.array([_native.noise(*np.roll([i, 1, 1], axis).tolist()) for i in range(50_000)])
    assert stats.kstest(noise, "gumbel_r").pvalue > 0.001
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.02


def test_biases_come_before_penalties(kernels):
    logits = np.array([2, -2, 2, -2, 2, 2], np.float32)
    biases = np.array([4, 5], np.int32), np.array([-4, -np.inf], np.float32)
    history = np.array([0, 1, 2, 2, 2, 3, 4], np.int32)
    adjusted = _native.adjust(kernels, logits, *biases, history, 3, 2.0, 0.25, 0.125)
    assert adjusted.tolist() == [1, -4, 1 - 0.625, -4.375, -4.375, -np.inf]
    with pytest.raises(ValueError, match="vocabulary"):
        _native.adjust(kernels, logits[:5], *biases, history, 3, 1, 0, 0)


@pytest.mark.parametrize(("size", "count"), [(1, 0), (3, 9), (1031, 0), (50_000, 20)])
def test_logprobs_match_the_twin(kernels, size, count):
    logits = np.random.default_rng(0).normal(0, 6, size).round(1).astype(np.float32)
    order = np.argsort(-logits, kind="stable").tolist()
    token = order[size // 2]
    ids, values, ranks = zip(*_native.logprobs(kernels, logits, token, count), strict=True)
    assert list(ids) == [token, *(other for other in order[:count] if other != token)]
    assert list(ranks) == [order.index(id) + 1 for id in ids]
    np.testing.assert_allclose(
        values, special.log_softmax(logits.astype(float))[list(ids)], atol=3e-6
    )


@pytest.mark.parametrize(
    "filters", [(0, 0, 0, 1), (1.0, 0, 0, 1), (0.8, 0, 50, 1), (1.5, 0, 0, 0.9)]
)
def test_threads_share_a_long_row_and_change_nothing(kernels, filters):
    cpu, size = _native.Cpu(kernels, 3), 3 * 8192 + 5
    for seed, best in enumerate([0, 8191, 8192, size - 1]):
        logits = np.random.default_rng(seed).normal(0, 3, size).round(1).astype(np.float32)
        logits[[best, size - 1]], logits[2 * 8192 : 3 * 8192] = 14, -np.inf
        expected = twin_draw(logits, *filters, seed, 7) if filters[0] else best
        assert _native.draw(kernels, logits, *filters, seed, 7, cpu) == expected
        for call, given in (_native.guesses, (*filters, seed, 7, 6)), (_native.logprobs, (best, 9)):
            assert call(kernels, logits, *given, cpu) == call(kernels, logits, *given)


def test_a_mask_covers_every_chunk(kernels):
    allowed = np.random.default_rng(0).random(8192 * 2 + 64) < 0.5
    mask, none = np.packbits(allowed, bitorder="little").view(np.uint32), np.empty(0, np.int32)
    logits, cpu = np.arange(len(allowed) - 7, dtype=np.float32), _native.Cpu(kernels, 2)
    found = _native.adjust(kernels, logits, none, logits[:0], none, 0, 1, 0, 0, mask, cpu)
    assert np.array_equal(found, np.where(allowed[:-7], logits, -np.inf))
