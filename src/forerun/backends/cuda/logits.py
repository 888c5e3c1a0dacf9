"""Logits that stay on the GPU. Questions about them queue up, and one copy answers them all."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.contract import GREEDY, Draw, Floats
from forerun.backends.cuda import draw as kernels
from forerun.backends.cuda.gpu import Gpu
from forerun.backends.torch.storage import upload

_RIVALS = 16  # enough to tell a flat distribution from a peaked one
_NEGLIGIBLE = 8.0  # a greedy guess this far below the likeliest is not worth a row
_DRAWS_AT_ONCE = 64  # each takes a few copies of its row


class _Standing(NamedTuple):
    logit: float
    rank: int
    log_weight: float  # of the whole row, where its likeliest token weighs 1


class CudaLogits:
    def __init__(self, gpu: Gpu, values: torch.Tensor, experts_read: torch.Tensor) -> None:
        self._gpu, self._values, self._counts = gpu, values, experts_read
        self._experts_read = None if len(experts_read) else 0.0
        self._draws: list[Draw] = []
        self._foreseen: dict[tuple[int, int | None], int] = {}  # (row, token): count
        self._drawn: list[int] = []
        self._likeliest: dict[int, NDArray[np.int64]] = {}
        self._standings: dict[tuple[int, int], _Standing] = {}

    @property
    def experts_read(self) -> float:
        if self._experts_read is None:
            self._answer()
        return self._experts_read or 0.0

    def draws(self, count: int, describe: Callable[[int], Draw]) -> Callable[[int], int]:
        first = len(self._draws)
        self._draws += [describe(index) for index in range(count)]

        def token(index: int) -> int:
            if first + index >= len(self._drawn):
                self._answer()
            return self._drawn[first + index]

        return token

    def foresee(self, rows: range, tokens: Sequence[int] | None, count: int) -> None:
        each = itertools.repeat(None) if tokens is None else tokens
        self._foreseen |= dict.fromkeys(zip(rows, each, strict=False), count)

    def guesses(self, draws: Sequence[Draw], count: int) -> list[list[tuple[int, float]]]:
        if all(_is_plain(draw) and draw.row in self._likeliest for draw in draws):
            keys = [self._likeliest[draw.row][:_RIVALS] for draw in draws]
        else:
            with self._gpu.current():
                [found] = _copy_back([self._contenders(draws, _RIVALS)])
            keys = list(found)
        return [_probabilities(own, draw)[:count] for own, draw in zip(keys, draws, strict=True)]

    def spread(self, ids: NDArray[np.int64], size: int) -> "CudaLogits":
        values = self._values.new_full((len(self._values), size + 1), -math.inf)
        values.index_copy_(1, upload(ids, values.device), self._values)
        return CudaLogits(self._gpu, values[:, :size].contiguous(), self._counts)

    def logprobs(self, row: int, token: int, count: int) -> list[tuple[int, float, int]]:
        known = len(self._likeliest.get(row, ()))
        if (row, token) not in self._standings or known < min(count, self._values.shape[1]):
            self.foresee(range(row, row + 1), [token], count)
            self._answer()
        own = self._standings[row, token]
        likeliest = kernels.read_keys(self._likeliest[row][: max(count, 1)])
        others = [(it, logit, rank) for rank, (it, logit) in enumerate(likeliest[:count], 1)]
        ranked = [(token, own.logit, own.rank), *(it for it in others if it[0] != token)]
        top = likeliest[0][1] if likeliest else math.nan
        return [(it, float(np.float32(x - top - own.log_weight)), rank) for it, x, rank in ranked]

    def numpy(self) -> Floats:
        return self._values.cpu().numpy()

    def _answer(self) -> None:
        """Also brings each row's likeliest tokens, which a drafter may want to learn from."""
        draws, foreseen = self._draws[len(self._drawn) :], self._foreseen
        rows = sorted({draw.row for draw in draws} | {row for row, _ in foreseen})
        scored = [index for index, draw in enumerate(draws) if (draw.row, None) in foreseen]
        given = [(row, token) for row, token in foreseen if token is not None]
        asked_rows = [draws[index].row for index in scored] + [row for row, _ in given]
        with self._gpu.current():
            drawn = kernels.tokens_of(self._contenders(draws, 1).flatten())
            plain = [Draw(row, None, GREEDY, 0, 0) for row in rows]
            likeliest = self._contenders(plain, max([_RIVALS, *foreseen.values()]))
            standings = drawn[:0]
            if asked_rows:
                asked = torch.cat(
                    [drawn[self._index(scored)], self._index([it for _, it in given])]
                )
                standings = kernels.standings(self._values, self._index(asked_rows), asked)
            tokens, keys, stands, counts = _copy_back([drawn, likeliest, standings, self._counts])
        self._foreseen = {}
        self._drawn += tokens.tolist()
        self._likeliest |= zip(rows, keys, strict=True)
        self._experts_read = float(counts.sum() / max(len(counts), 1))
        for row, stand in zip(asked_rows, stands, strict=True):
            [(token, logit)], weight = kernels.read_keys(stand[:1]), max(int(stand[2]), 1)
            log_weight = math.log(weight / kernels.WEIGHT_UNIT.value)
            self._standings[row, token] = _Standing(logit, int(stand[1]) + 1, log_weight)

    def _contenders(self, draws: Sequence[Draw], count: int) -> torch.Tensor:
        starts = range(0, len(draws), _DRAWS_AT_ONCE)
        parts = [
            kernels.contenders(self._values, draws[it:][:_DRAWS_AT_ONCE], count) for it in starts
        ]
        return torch.cat(parts) if parts else self._index([])

    def _index(self, numbers: Sequence[int]) -> torch.Tensor:
        return upload(np.array(numbers, np.int64), self._values.device)


def _copy_back(tensors: Sequence[torch.Tensor]) -> list[NDArray[np.int64]]:
    """The one place where the host waits for a pass's results."""
    joined = torch.cat([each.flatten().long() for each in tensors]).cpu().numpy()
    parts = np.split(joined, np.cumsum([each.numel() for each in tensors])[:-1])
    return [part.reshape(each.shape) for part, each in zip(parts, tensors, strict=True)]


def _is_plain(draw: Draw) -> bool:
    return draw.adjustments is None and not draw.filters.temperature


def _probabilities(keys: NDArray[np.int64], draw: Draw) -> list[tuple[int, float]]:
    """Two models differ in their logits, so gaps are compared on that scale at any temperature."""
    scored, temperature = kernels.read_keys(keys), draw.filters.temperature
    gaps = [(token, (score - scored[0][1]) * (temperature or 1)) for token, score in scored]
    weights = [(token, math.exp(gap)) for token, gap in gaps if temperature or gap >= -_NEGLIGIBLE]
    total = sum(weight for _, weight in weights)
    return [(token, weight / total) for token, weight in weights]
