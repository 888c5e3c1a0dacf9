"""The kernels that answer questions about rows of logits: draws, likeliest tokens and logprobs.

A row is ranked by 64-bit keys that no two tokens share, and its weights are summed as integers. So
no result depends on the order of any reduction. All that varies lies in a table of questions, so
one graph serves every step.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from forerun.backends.cuda.gpu import Gpu, Launch, launch
from forerun.backends.noise import MULTIPLIERS, STRIDE

WEIGHT_UNIT = tl.constexpr(2.0**38)  # so that 2**24 weights fit in 63 bits
NOBODY = tl.constexpr(-(2**63) + 1)
LAST_TOKEN = tl.constexpr(2**31 - 1)
SPAN = tl.constexpr(2048)
NOT_ASKED, WINNER = (
    tl.constexpr(-2),
    tl.constexpr(-1),
)  # in place of a token to give the standing of
STANDING = tl.constexpr(
    3
)  # a key, the count above it and the row's weight, before an answer's keys
_HIGHEST = tl.constexpr(2**63 - 1)
_STRIDE, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, (STRIDE, *MULTIPLIERS))

# The table starts with its count of questions and the width of a row. A record then has:
HEADER = tl.constexpr(2)
_LOGITS, _SCORES = map(tl.constexpr, range(2))  # the row's address, and that of its adjusted copy
_CHANGES, _CHANGED, _MASK, _PENALTY = map(tl.constexpr, range(2, 6))  # see `questions.py`
_STREAM, _SHARPNESS, _REACH, _TOP_K, _TOP_P, _DEPTH = map(tl.constexpr, range(6, 12))
_COUNT, _ASKED, _NUMBER, _KEYS, _ANSWER = map(tl.constexpr, range(12, 17))
# The kernels fill these in: the least key that top-k and top-p keep, and what it is found from.
_CUT, _TOTAL, _LISTED, RECORD = map(tl.constexpr, range(17, 21))


class Room(NamedTuple):
    table: torch.Tensor
    peaks: torch.Tensor  # [questions, 2, spans]: of the logits, and of the scores
    shortlists: torch.Tensor  # [questions, width]: the keys that top-k or top-p may keep
    keys: torch.Tensor  # each span's best
    answers: torch.Tensor
    drawn: torch.Tensor  # the token of each numbered draw, for a pass to feed


def launches(gpu: Gpu, room: Room) -> list[Launch]:
    table, peaks, shortlists, keys, answers, drawn = room
    questions, width = shortlists.shape
    spans, settings = triton.cdiv(width, SPAN.value), {"SPANS": peaks.shape[2], "num_warps": 8}
    by_span = min(triton.cdiv(4 * gpu.processors, spans), questions), spans
    whole = (min(gpu.processors, questions),)
    return [
        launch(_adjust, by_span, table, peaks, **settings),
        launch(_shortlist, by_span, table, peaks, shortlists, width, **settings),
        launch(_find_cut, whole, table, peaks, shortlists, width, **settings),
        launch(_contend, by_span, table, peaks, keys, **settings),
        launch(_rank, whole, table, keys, answers, drawn, SPANS=peaks.shape[2], num_warps=1),
        launch(_stand, by_span, table, peaks, answers, **settings),
    ]


@triton.jit
def _key(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Orders by score, and then by the lower id."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # zero has two signs
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered.to(tl.int64) << 32) | (tokens ^ LAST_TOKEN).to(tl.int64)


@triton.jit
def _score(keys: tl.tensor) -> tl.tensor:
    ordered = (keys >> 32).to(tl.int32)
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _token(key: tl.tensor) -> tl.tensor:
    return tl.where(key == NOBODY, -1, LAST_TOKEN - (key & LAST_TOKEN)).to(tl.int32)


@triton.jit
def _real(record: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(record + FIELD).to(tl.float64, bitcast=True)


@triton.jit
def _floats(record: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(record + FIELD).to(tl.pointer_type(tl.float32))


@triton.jit
def _count(table: tl.tensor) -> tl.tensor:
    """Of the questions that this program's span has a part in."""
    return tl.where(tl.program_id(1) * SPAN < tl.load(table + 1), tl.load(table), 0).to(tl.int32)


@triton.jit
def _own_span(table: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    tokens = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    return tokens, tl.load(row + tokens, tokens < tl.load(table + 1), -float("inf"))


@triton.jit
def _peaks(table: tl.tensor, peaks: tl.tensor, index: tl.tensor, SPANS: tl.constexpr) -> tl.tensor:
    spans = tl.arange(0, SPANS)
    return tl.load(peaks + index * SPANS + spans, spans * SPAN < tl.load(table + 1), -float("inf"))


@triton.jit
def _peak(values: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(values == values, values, float("inf")))


@triton.jit
def _gaps(scores: tl.tensor, top: tl.tensor, record: tl.tensor) -> tl.tensor:
    return (scores.to(tl.float64) - top.to(tl.float64)) * _real(record, _SHARPNESS)


@triton.jit
def _weights(gaps: tl.tensor) -> tl.tensor:
    return (tl.exp(gaps.to(tl.float32)) * WEIGHT_UNIT).to(tl.int64)


@triton.jit
def _is_narrowed(record: tl.tensor) -> tl.tensor:
    return (tl.load(record + _TOP_K) > 0) | (_real(record, _TOP_P) < 1)


@triton.jit
def _masked(
    scores: tl.tensor, tokens: tl.tensor, real: tl.tensor, words: tl.tensor, record: tl.tensor
) -> tl.tensor:
    mask = tl.load(record + _MASK)
    bits = tl.load(words + mask + tokens // 32, real & (mask > 0), -1)
    return tl.where((bits >> (tokens % 32)) & 1 == 1, scores, -float("inf"))


@triton.jit
def _adjust(table: tl.tensor, peaks: tl.tensor, SPANS: tl.constexpr) -> None:
    span, words = tl.program_id(1), table.to(tl.pointer_type(tl.int32))
    for question in range(tl.program_id(0), _count(table), tl.num_programs(0)):
        record = table + HEADER + question * RECORD
        given, adjusted = _floats(record, _LOGITS), _floats(record, _SCORES)
        tokens, scores = _own_span(table, given)
        tl.store(peaks + 2 * question * SPANS + span, _peak(scores))
        if tl.load(record + _SCORES) != tl.load(record + _LOGITS):
            real = tokens < tl.load(table + 1)
            tl.store(adjusted + tokens, _masked(scores, tokens, real, words, record), real)
            tl.debug_barrier()
            changed = tl.load(record + _CHANGED).to(tl.int32)
            for first in range(0, changed, SPAN):
                numbers = first + tl.arange(0, SPAN)
                change = words + tl.load(record + _CHANGES) + numbers
                ids = tl.load(change, numbers < changed, -SPAN)
                own = ids // SPAN == span
                bias = tl.load(change + changed, own, 0).to(tl.float32, bitcast=True)
                charge = tl.load(change + 2 * changed, own, 0).to(tl.float32, bitcast=True)
                was_seen = tl.load(change + 3 * changed, own, 0) != 0
                factor = tl.where(was_seen, _real(record, _PENALTY).to(tl.float32), 1.0)
                logits = tl.load(given + ids, own, 0) + bias
                logits = tl.where(logits > 0, tl.div_rn(logits, factor), logits * factor) - charge
                tl.store(adjusted + ids, _masked(logits, ids, own, words, record), own)
            tl.debug_barrier()
            tokens, scores = _own_span(table, adjusted)
        tl.store(peaks + (2 * question + 1) * SPANS + span, _peak(scores))


@triton.jit
def _shortlist(
    table: tl.tensor, peaks: tl.tensor, shortlists: tl.tensor, width: tl.tensor, SPANS: tl.constexpr
) -> None:
    """In any order. The k-th highest of the spans' peaks is a floor for the k best tokens."""
    for question in range(tl.program_id(0), _count(table), tl.num_programs(0)):
        record = table + HEADER + question * RECORD
        if _is_narrowed(record):
            own, top_k = _peaks(table, peaks, 2 * question + 1, SPANS), tl.load(record + _TOP_K)
            ranks = tl.sum((own[None, :] >= own[:, None]).to(tl.int32), 1)
            floor = tl.max(tl.where((ranks >= top_k) & (top_k > 0), own, -float("inf")))
            tokens, scores = _own_span(table, _floats(record, _SCORES))
            gaps = _gaps(scores, tl.max(own), record)
            reached = gaps >= -_real(record, _REACH)
            tl.atomic_add(record + _TOTAL, tl.sum(tl.where(reached, _weights(gaps), 0)))
            listed = reached & (scores >= floor) & (gaps >= -_real(record, _DEPTH))
            first = tl.atomic_add(record + _LISTED, tl.sum(listed.to(tl.int64)))
            places = first + tl.cumsum(listed.to(tl.int32), 0) - 1
            tl.store(shortlists + question * width + places, _key(scores, tokens), listed)


@triton.jit
def _divide(
    listed: tl.tensor, record: tl.tensor, top: tl.tensor, bar: tl.tensor, WEIGHS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight or the count of the keys that reach the bar, the least of them, and the next."""
    length = tl.load(record + _LISTED).to(tl.int32)
    amounts = tl.zeros((SPAN,), tl.int64)
    above, below = tl.full((SPAN,), _HIGHEST, tl.int64), tl.full((SPAN,), NOBODY, tl.int64)
    for first in range(0, length, SPAN):
        places = first + tl.arange(0, SPAN)
        keys = tl.load(listed + places, places < length, NOBODY)
        reaches = (keys >= bar) & (places < length)
        amount = _weights(_gaps(_score(keys), top, record)) if WEIGHS else 1
        amounts += tl.where(reaches, amount, 0)
        above = tl.where(reaches, tl.minimum(above, keys), above)
        below = tl.where(reaches, below, tl.maximum(below, keys))
    return tl.sum(amounts), tl.min(above), tl.max(below)


@triton.jit
def _highest_bar(
    listed: tl.tensor,
    record: tl.tensor,
    top: tl.tensor,
    low: tl.tensor,
    wanted: tl.tensor,
    WEIGHS: tl.constexpr,
) -> tl.tensor:
    """From `low` up, that so much still reaches. Each halving moves an end to a real key."""
    high = _key(top, tl.zeros((), tl.int32))
    while low < high:
        amount, above, below = _divide(listed, record, top, (low >> 1) + (high >> 1) + 1, WEIGHS)
        low, high = tl.where(amount >= wanted, above, low), tl.where(amount >= wanted, high, below)
    return low


@triton.jit
def _find_cut(
    table: tl.tensor, peaks: tl.tensor, shortlists: tl.tensor, width: tl.tensor, SPANS: tl.constexpr
) -> None:
    for question in range(tl.program_id(0), _count(table), tl.num_programs(0)):
        record, listed = table + HEADER + question * RECORD, shortlists + question * width
        if _is_narrowed(record):
            top = tl.max(_peaks(table, peaks, 2 * question + 1, SPANS))
            cut, total = tl.load(record + _CUT), tl.load(record + _TOTAL)
            if tl.load(record + _TOP_K) > 0:
                cut = _highest_bar(listed, record, top, cut, tl.load(record + _TOP_K), False)
                total = _divide(listed, record, top, cut, True)[0]
            if _real(record, _TOP_P) < 1:
                wanted = (total.to(tl.float64) * _real(record, _TOP_P)).to(tl.int64)
                cut = _highest_bar(listed, record, top, cut, tl.maximum(wanted, 1), True)
            tl.store(record + _CUT, cut)


@triton.jit
def _gumbel(stream: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise of backends/noise.py."""
    bits = stream.to(tl.uint64, bitcast=True) + (tokens + 1).to(tl.uint64) * _STRIDE
    bits = (bits ^ (bits >> 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * _SECOND_MULTIPLIER
    uniform = (((bits ^ (bits >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return -tl.log(-tl.log(1 - uniform))  # the difference is exact


@triton.jit
def _contend(table: tl.tensor, peaks: tl.tensor, best: tl.tensor, SPANS: tl.constexpr) -> None:
    for question in range(tl.program_id(0), _count(table), tl.num_programs(0)):
        record = table + HEADER + question * RECORD
        top = tl.max(_peaks(table, peaks, 2 * question + 1, SPANS))
        tokens, scores = _own_span(table, _floats(record, _SCORES))
        running = scores > tl.where(tl.abs(top) < float("inf"), -float("inf"), float("inf"))
        if _real(record, _SHARPNESS) > 0:
            gaps = _gaps(scores, top, record)
            running &= gaps >= -_real(record, _REACH)
            running &= _key(scores, tokens) >= tl.load(record + _CUT)
            scores = (gaps + _gumbel(tl.load(record + _STREAM), tokens)).to(tl.float32)
        keys, count = tl.where(running, _key(scores, tokens), NOBODY), tl.load(record + _COUNT)
        own = best + tl.load(record + _KEYS) + tl.program_id(1) * count
        for rank in range(count.to(tl.int32)):
            winner = tl.max(keys)
            tl.store(own + rank, winner)
            keys = tl.where(keys == winner, NOBODY, keys)


@triton.jit
def _rank(
    table: tl.tensor, best: tl.tensor, answers: tl.tensor, drawn: tl.tensor, SPANS: tl.constexpr
) -> None:
    """Merges the spans' lists."""
    spans = tl.arange(0, SPANS)
    real = spans * SPAN < tl.load(table + 1)
    for question in range(tl.program_id(0), _count(table), tl.num_programs(0)):
        record = table + HEADER + question * RECORD
        count, number = tl.load(record + _COUNT).to(tl.int32), tl.load(record + _NUMBER)
        answer, heads = answers + tl.load(record + _ANSWER), spans * count
        for field in tl.static_range(STANDING):
            tl.store(answer + field, 0)
        for rank in range(count):
            keys = tl.load(best + tl.load(record + _KEYS) + heads, real, NOBODY)
            winner = tl.max(keys)
            tl.store(answer + STANDING + rank, winner)
            tl.store(drawn + number, tl.maximum(_token(winner), 0), (rank == 0) & (number >= 0))
            heads += (keys == winner).to(tl.int32)


@triton.jit
def _stand(table: tl.tensor, peaks: tl.tensor, answers: tl.tensor, SPANS: tl.constexpr) -> None:
    for question in range(tl.program_id(0), _count(table), tl.num_programs(0)):
        record = table + HEADER + question * RECORD
        token = tl.load(record + _ASKED).to(tl.int32)
        if token != NOT_ASKED:
            answer, row = answers + tl.load(record + _ANSWER), _floats(record, _LOGITS)
            if token == WINNER:
                token = tl.maximum(_token(tl.load(answer + STANDING)), 0)
            tokens, others = _own_span(table, row)
            own = _key(tl.load(row + token), token)
            top = tl.max(_peaks(table, peaks, 2 * question, SPANS))
            tl.store(answer, own)
            tl.atomic_add(answer + 1, tl.sum((_key(others, tokens) > own).to(tl.int64)))
            tl.atomic_add(answer + 2, tl.sum(_weights(others - top)))
