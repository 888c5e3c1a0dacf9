"""The reference ops: each operation in the plainest NumPy, in float64."""

import numpy as np

from forerun.backends.contract import Adjustments, Draw, Glu, Routing
from forerun.backends.noise import gumbel
from forerun.conformance.checking import Array


def rms_norm(x: Array, weights: Array, epsilon: float) -> Array:
    x = x.astype(np.float64)
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weights)


def softmax(x: Array) -> Array:
    weights = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def gate(gates: Array, ups: Array, glu: Glu | None = None) -> Array:
    if glu and glu.kind == "gelu":
        inner = np.sqrt(2 / np.pi) * (gates + 0.044715 * gates**3)
        return np.asarray(gates * (1 + np.tanh(inner)) / 2 * ups)
    if glu:
        gates, ups = np.minimum(gates, glu.limit), np.clip(ups, -glu.limit, glu.limit)
        return np.asarray(gates / (1 + np.exp(-glu.alpha * gates)) * (ups + 1))
    return np.asarray(gates / (1 + np.exp(-gates)) * ups)


def geglu(x: Array) -> Array:
    gates, ups = np.split(x.astype(np.float64), 2, -1)
    inner = (2 / np.pi) ** 0.5 * (gates + 0.044715 * gates**3)
    return np.asarray(gates * (1 + np.tanh(inner)) / 2 * ups)


def rope(heads: Array, angles: Array, interleaved: bool) -> Array:
    """Of [rows, heads, head_dim], by [rows, pairs]."""
    pairs, turned = np.arange(angles.shape[1]), heads.astype(np.float64)
    one, other = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    points = (turned[..., one] + 1j * turned[..., other]) * np.exp(1j * angles.astype(float))[
        :, None
    ]
    turned[..., one], turned[..., other] = points.real, points.imag
    return turned


def attention(
    query: Array, keys: Array, values: Array, scale: float, sinks: Array | None = None
) -> Array:
    """One token's [heads, head_dim] over the [tokens, kv_heads, head_dim] that it sees."""
    keys, values = (np.repeat(it, len(query) // it.shape[1], 1) for it in (keys, values))
    scores = np.einsum("hd,thd->ht", query.astype(np.float64), keys) * scale
    weights = softmax(scores if sinks is None else np.column_stack([scores, sinks]))[:, : len(keys)]
    return np.asarray(np.einsum("ht,thd->hd", weights, values).flatten())


def route(scores: Array, routing: Routing, bias: Array) -> dict[int, float]:
    """One row's experts and their weights."""
    probabilities = (
        1 / (1 + np.exp(-scores.astype(np.float64))) if routing.sigmoid else softmax(scores)
    )
    ranks = (probabilities + bias).reshape(routing.groups, -1)
    groups = np.argsort(-np.sort(ranks)[:, -2:].sum(1), kind="stable")
    ranks[groups[routing.chosen_groups :]] = -np.inf
    picks = np.argsort(-ranks.flatten(), kind="stable")[: routing.chosen]
    total = probabilities[picks].sum() if routing.normalize else 1
    return {int(pick): probabilities[pick] / total * routing.scale for pick in picks}


def adjusted(logits: Array, changes: Adjustments) -> Array:
    logits = logits.astype(np.float64)
    logits[changes.bias_ids] += changes.bias_values
    for token in set(changes.history.tolist()):
        logits[token] *= changes.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        if count := (changes.history[changes.prompt_length :] == token).sum():
            logits[token] -= count * changes.frequency_penalty + changes.presence_penalty
    if changes.allowed is not None:
        tokens = np.arange(len(logits))
        logits[changes.allowed[tokens // 32] >> tokens % 32 & 1 == 0] = -np.inf
    return logits


def ranking(logits: Array, draw: Draw) -> list[int]:
    """The tokens that the filters leave, the draw's winner first."""
    logits = adjusted(logits, draw.adjustments) if draw.adjustments else logits.astype(np.float64)
    temperature, min_p, top_k, top_p = draw.filters
    left = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]
    if temperature and len(left):
        probabilities = softmax(logits[left] / temperature)
        left = left[probabilities >= min_p * probabilities[0]][: top_k or None]
        probabilities = softmax(logits[left] / temperature)
        left = left[np.cumsum(probabilities) - probabilities < top_p] if top_p < 1 else left
        scores = logits / temperature + gumbel(draw.seed, draw.position, len(logits))
        left = left[np.argsort(-scores[left], kind="stable")]
    return [int(token) for token in left]
