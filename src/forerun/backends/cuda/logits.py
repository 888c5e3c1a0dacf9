"""Logits that stay on the GPU. Questions about them queue up, and one wait answers them all."""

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
from forerun.backends.cuda.questions import Answer, Asker, Question, read_keys, winner_of
from forerun.backends.torch.storage import upload

_RIVALS = 16  # enough to tell a flat distribution from a peaked one
_NEGLIGIBLE = 8.0  # a greedy guess this far below the likeliest is not worth a row
_KEYS = np.s_[kernels.STANDING.value :]


class _Standing(NamedTuple):
    logit: float
    rank: int
    log_weight: float  # of the whole row, where its likeliest token weighs 1


class CudaLogits:
    def __init__(
        self, gpu: Gpu, asker: Asker, values: torch.Tensor, experts_read: torch.Tensor
    ) -> None:
        self._gpu, self._asker, self._values, self._counts = gpu, asker, values, experts_read
        self._will_guess = False
        self._receive: Callable[[], None] | None = None  # for the questions that were sent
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
            while first + index >= len(self._drawn):
                self._answer()
            return self._drawn[first + index]

        return token

    def foresee(self, rows: range, tokens: Sequence[int] | None, count: int) -> None:
        each = itertools.repeat(None) if tokens is None else tokens
        self._foreseen |= dict.fromkeys(zip(rows, each, strict=False), count)

    def foresee_guesses(self) -> None:
        self._will_guess = True

    def send(self) -> None:
        if self._receive:
            return
        questions = self._questions()
        with self._gpu.current():
            read = self._asker.ask(self._values, questions)
            counts = self._gpu.download([self._counts] * (self._experts_read is None))
            wait = self._gpu.mark()

        def receive() -> None:
            wait()
            for question, answer in zip(questions, read(), strict=True):
                self._note(question, answer)
            for own in counts:
                self._experts_read = float(own.numpy().mean())

        self._receive, self._foreseen = receive, {}

    def guesses(self, draws: Sequence[Draw], count: int) -> list[list[tuple[int, float]]]:
        rivals = self._at_most(_RIVALS)
        if all(_is_plain(it) and len(self._likeliest.get(it.row, ())) >= rivals for it in draws):
            keys = [self._likeliest[draw.row][:rivals] for draw in draws]
        else:
            with self._gpu.current():
                read = self._asker.ask(self._values, [Question(it, rivals) for it in draws])
                self._gpu.mark()()
            keys = [answer[_KEYS] for answer in read()]
        return [_probabilities(own, draw)[:count] for own, draw in zip(keys, draws, strict=True)]

    def spread(self, ids: NDArray[np.int64], size: int) -> "CudaLogits":
        values = self._values.new_full((len(self._values), size + 1), -math.inf)
        values.index_copy_(1, upload(ids, values.device), self._values)
        return CudaLogits(self._gpu, self._asker, values[:, :size].contiguous(), self._counts)

    def logprobs(self, row: int, token: int, count: int) -> list[tuple[int, float, int]]:
        least = self._at_most(max(count, 1))
        while (row, token) not in self._standings or len(self._likeliest.get(row, ())) < least:
            self.foresee(range(row, row + 1), [token], count)
            self._answer()
        own = self._standings[row, token]
        likeliest = read_keys(self._likeliest[row][: max(count, 1)])
        others = [(it, logit, rank) for rank, (it, logit) in enumerate(likeliest[:count], 1)]
        ranked = [(token, own.logit, own.rank), *(it for it in others if it[0] != token)]
        top = likeliest[0][1] if likeliest else math.nan
        return [(it, float(np.float32(x - top - own.log_weight)), rank) for it, x, rank in ranked]

    def numpy(self) -> Floats:
        return self._values.cpu().numpy()

    def _answer(self) -> None:
        self.send()
        assert self._receive
        receive, self._receive = self._receive, None
        receive()

    def _questions(self) -> list[Question]:
        """A greedy draw's question also brings its row's likeliest tokens, if they are wanted."""
        draws, questions = self._draws[len(self._drawn) :], []
        wanted = {it.row: self._at_most(_RIVALS) for it in draws if self._will_guess}
        for (row, _), count in self._foreseen.items():
            wanted[row] = max(wanted.get(row, 1), self._at_most(count))
        for number, draw in enumerate(draws, len(self._drawn)):
            asked = kernels.WINNER if (draw.row, None) in self._foreseen else kernels.NOT_ASKED
            count = wanted.pop(draw.row, 1) if _is_plain(draw) else 1
            questions.append(Question(draw, count, asked.value, number))
        for row, token in self._foreseen:
            if token is not None:
                questions.append(Question(_plain(row), wanted.pop(row, 0), token))
        return questions + [Question(_plain(row), count) for row, count in wanted.items()]

    def _note(self, question: Question, answer: Answer) -> None:
        row = question.draw.row
        if question.number >= 0:
            self._drawn.append(winner_of(answer))
        if _is_plain(question.draw) and question.keys > len(self._likeliest.get(row, ())):
            self._likeliest[row] = answer[_KEYS]
        if question.asked != kernels.NOT_ASKED.value:
            [(token, logit)], weight = read_keys(answer[:1]), max(int(answer[2]), 1)
            log_weight = math.log(weight / kernels.WEIGHT_UNIT.value)
            self._standings[row, token] = _Standing(logit, int(answer[1]) + 1, log_weight)

    def _at_most(self, count: int) -> int:
        return min(count, self._values.shape[1])


def _plain(row: int) -> Draw:
    return Draw(row, None, GREEDY, 0, 0)


def _is_plain(draw: Draw) -> bool:
    return draw.adjustments is None and not draw.filters.temperature


def _probabilities(keys: NDArray[np.int64], draw: Draw) -> list[tuple[int, float]]:
    """Two models differ in their logits, so gaps are compared on that scale at any temperature."""
    scored, temperature = read_keys(keys), draw.filters.temperature
    gaps = [(token, (score - scored[0][1]) * (temperature or 1)) for token, score in scored]
    weights = [(token, math.exp(gap)) for token, gap in gaps if temperature or gap >= -_NEGLIGIBLE]
    total = sum(weight for _, weight in weights)
    return [(token, weight / total) for token, weight in weights]
