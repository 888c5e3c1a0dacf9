"""Draws, guesses and logprobs."""

import numpy as np

from forerun.backends.contract import GREEDY, Adjustments, Backend, Draw, Filters, Floats, Logits
from forerun.conformance import reference_ops
from forerun.conformance.checking import chunk, close, noise, same

_TOKENS = 5003
_FILTERS = [
    GREEDY,
    Filters(1.0, 0, 0, 1.0),
    Filters(3.0, 0.05, 0, 1.0),
    Filters(5.0, 0, 3, 1.0),
    Filters(0.7, 0, 0, 0.9),
    Filters(30.0, 0, 0, 0.95),
    Filters(4.0, 0.02, 50, 0.3),
]


def _rows() -> Floats:
    """Row 1 has a tie at the top, and row 2 is not finite."""
    rows = noise(3, _TOKENS) * 3
    rows[1, [4100, 17]], rows[2] = 12, np.nan
    return rows


def _logits(backend: Backend, rows: Floats) -> Logits:
    recorded = backend.record(lambda ops: ops.input(rows.shape[1]))
    return recorded(chunk(backend, [0] * len(rows)), rows)


def _adjustments(row: Floats) -> list[Adjustments | None]:
    best = np.argsort(-row).astype(np.int32)
    biases = best[[0, 900]], np.array([-np.inf, 7.5], np.float32)
    penalized = Adjustments(*biases, best[[1, 2, 2, 3, 4, 4, 4, -1]], 2, 1.2, 0.4, 0.3)
    allowed = np.random.default_rng(0).integers(0, 2**32, _TOKENS // 32 + 1, np.uint32)
    return [None, penalized, Adjustments(best[:0], row[:0], best[:0], 0, 1.0, 0.0, 0.0, allowed)]


def _draws(rows: Floats) -> list[Draw]:
    return [
        Draw(row, changes, filters, 2**64 - 1 - 97 * at, 1000 * at + row)
        for row in (0, 1)
        for changes in _adjustments(rows[row])
        for at, filters in enumerate(_FILTERS)
    ]


def check_draws(backend: Backend) -> None:
    rows = _rows()
    logits, draws = _logits(backend, rows), _draws(rows)
    expected = [reference_ops.ranking(rows[draw.row], draw)[0] for draw in draws]
    draws += [Draw(2, None, filters, 0, 0) for filters in _FILTERS[:5]]
    first, rest = (
        logits.draws(9, draws.__getitem__),
        logits.draws(len(draws) - 9, draws[9:].__getitem__),
    )
    found = [*map(first, range(9)), *map(rest, range(len(draws) - 9))]
    same("the drawn tokens and the reference's", found, expected + [-1] * 5)
    same("a draw alone and in a batch", logits.draws(1, lambda _: draws[4])(0), expected[4])


def check_guesses(backend: Backend) -> None:
    rows = _rows()[:2]
    logits, draws = _logits(backend, rows), _draws(rows)[:14]
    for draw, guesses in zip(draws, logits.guesses(draws, 3), strict=True):
        tokens, probabilities = zip(*guesses, strict=True)
        same(
            "the guesses and the reference's",
            list(tokens),
            reference_ops.ranking(rows[draw.row], draw)[:3],
        )
        is_falling = list(probabilities) == sorted(probabilities, reverse=True)
        same(
            "the guesses' chances and a distribution",
            is_falling and 0 < sum(probabilities) < 1.001,
            True,
        )

    ids = np.random.default_rng(0).permutation(_TOKENS + 50)[:_TOKENS].clip(max=_TOKENS)
    expected = np.full((2, _TOKENS + 1), -np.inf, np.float32)
    expected[:, ids] = rows
    same("spread logits and the reference's", logits.spread(ids, _TOKENS).numpy(), expected[:, :-1])


def check_logprobs(backend: Backend) -> float:
    rows, asks, errors = _rows()[:2], [(0, 9, 0), (1, 4100, 3), (1, 5002, 20)], []
    alone = [_logits(backend, rows).logprobs(*ask) for ask in asks]
    for (row, token, count), found in zip(asks, alone, strict=True):
        order = reference_ops.ranking(rows[row], Draw(row, None, GREEDY, 0, 0))
        tokens = [token, *(other for other in order[:count] if other != token)]
        expected = [(it, order.index(it) + 1) for it in tokens]
        same(
            "the tokens and ranks and the reference's",
            [(it, rank) for it, _, rank in found],
            expected,
        )
        wanted = np.log(reference_ops.softmax(rows[row]))[tokens]
        errors.append(close("logprobs", [value for _, value, _ in found], wanted, 1e-5))

    logits = _logits(backend, rows)
    logits.foresee(range(2), [9, 4100], 3)
    logits.foresee(range(1, 2), None, 20)
    logits.draws(1, lambda _: Draw(1, None, GREEDY, 0, 0))(0)
    same("logprobs that were foreseen and those not", [logits.logprobs(*it) for it in asks], alone)
    return max(errors)
