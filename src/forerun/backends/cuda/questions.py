"""Puts questions about logits to the GPU: one upload, one graph and one copy back for each 64."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from forerun.backends.contract import MAX_FED_DRAWS, Adjustments, Draw
from forerun.backends.cuda import draw as kernels
from forerun.backends.cuda.gpu import Gpu
from forerun.backends.noise import stream_of
from forerun.backends.torch.storage import upload_into

Answer = NDArray[np.int64]  # a standing, and then keys

_AT_ONCE = 64  # each takes three times its row
_MAX_COUNT = 2048  # of a table's questions together
_HOPELESS = 41.0  # noise lies between -3.7 and 36.8
_RECORD = struct.Struct("5qd Qddqdd 5q 3q")
_FIRST_WORD = 2 * (kernels.HEADER.value + _AT_ONCE * kernels.RECORD.value)  # of the adjustments


class Question(NamedTuple):
    draw: Draw
    keys: int  # how many of its best
    asked: int = kernels.NOT_ASKED.value  # the token whose standing among the logits is wanted
    number: int = -1  # by which a pass may feed the token that it draws


class _Changes(NamedTuple):
    """A draw's adjustments. Each changed token's id, bias, charge and whether it was seen lie in
    four runs of `tokens` words, and any mask follows."""

    words: NDArray[np.int32]
    tokens: int
    penalty: float


class Asker:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._width = gpu, 0
        self.drawn = torch.zeros(MAX_FED_DRAWS, dtype=torch.int32, device=gpu.device)

    def reserve(self, width: int) -> None:
        """Compiles and captures for rows of up to this width."""
        if width <= self._width:
            return
        self._gpu.wait()  # a graph must not be running when it is dropped
        self._width, spans = 0, triton.cdiv(width, kernels.SPAN.value)
        device, block = self._gpu.device, max(2, triton.next_power_of_2(spans))

        def integers(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        self._adjusted = torch.empty(_AT_ONCE, width, device=device)
        self._room = kernels.Room(
            integers(_FIRST_WORD // 2 + 8 * width),
            torch.empty(_AT_ONCE, 2, block, device=device),
            integers(_AT_ONCE, width),
            integers(spans * _MAX_COUNT),
            integers(_AT_ONCE * kernels.STANDING.value + _MAX_COUNT),
            self.drawn,
        )
        self._replay = self._gpu.replayable(kernels.launches(self._gpu, self._room))
        self._width = width

    def ask(
        self, logits: torch.Tensor, questions: Sequence[Question]
    ) -> Callable[[], list[Answer]]:
        """The answers can be read once a later mark of the GPU is reached."""
        self.reserve(logits.shape[1])
        copies = []
        for own in self._rounds(questions):
            upload_into(self._room.table, self._table(logits, own))
            self._replay()
            size = sum(kernels.STANDING.value + it.keys for it, _ in own)
            copies += self._gpu.download([self._room.answers[:size]])

        def read() -> list[Answer]:
            joined = np.concatenate([np.empty(0, np.int64), *(it.numpy() for it in copies)])
            ends = np.cumsum([kernels.STANDING.value + it.keys for it in questions]).tolist()
            return [joined[start:end] for start, end in zip([0, *ends], ends, strict=False)]

        return read

    def _rounds(
        self, questions: Sequence[Question]
    ) -> Iterator[list[tuple[Question, _Changes | None]]]:
        own: list[tuple[Question, _Changes | None]] = []
        room, words, keys = 2 * len(self._room.table) - _FIRST_WORD, 0, 0
        for question in questions:
            changes = _changes(it) if (it := question.draw.adjustments) else None
            size = len(changes.words) if changes else 0
            if len(own) == _AT_ONCE or words + size > room or keys + question.keys > _MAX_COUNT:
                yield own
                own, words, keys = [], 0, 0
            own.append((question, changes))
            words, keys = words + size, keys + question.keys
        if own:
            yield own

    def _table(
        self, logits: torch.Tensor, questions: Sequence[tuple[Question, _Changes | None]]
    ) -> NDArray[np.int64]:
        width, spans = logits.shape[1], triton.cdiv(logits.shape[1], kernels.SPAN.value)
        records, more = [struct.pack("2q", len(questions), width)], []
        word, keys, first_row = _FIRST_WORD, 0, logits.data_ptr()
        for index, ((draw, count, asked, number), changes) in enumerate(questions):
            if not (0 <= draw.row < len(logits) and asked < width):
                raise IndexError("a row or a token lies outside the logits")
            row = first_row + 4 * width * draw.row
            adjusted = row, 0, 0, 0, 1.0
            if changes:
                mask = word + 4 * changes.tokens if len(changes.words) > 4 * changes.tokens else 0
                copy = self._adjusted.data_ptr() + 4 * width * index
                adjusted = copy, word, changes.tokens, mask, changes.penalty
                more.append(changes.words.tobytes())
                word += len(changes.words)
            places = keys * spans, keys + index * kernels.STANDING.value
            wanted = count, asked, number if number < MAX_FED_DRAWS else -1, *places
            records.append(
                _RECORD.pack(
                    row, *adjusted, *_filters(draw, width), *wanted, kernels.NOBODY.value, 0, 0
                )
            )
            keys += count
        table = b"".join(records)
        if more:
            table = table.ljust(4 * _FIRST_WORD, b"\0") + b"".join(more) + bytes(word % 2 * 4)
        return np.frombuffer(table, np.int64)


def read_keys(keys: NDArray[np.int64]) -> list[tuple[int, float]]:
    """Tokens and their scores."""
    keys = keys[keys != kernels.NOBODY.value]
    ordered = (keys >> 32).astype(np.int32)
    scores = (ordered ^ (ordered >> 31 & 0x7FFFFFFF)).view(np.float32)
    tokens = kernels.LAST_TOKEN.value - (keys & kernels.LAST_TOKEN.value)
    return list(zip(tokens.tolist(), scores.tolist(), strict=True))


def winner_of(answer: Answer) -> int:
    """-1 if no token could be drawn."""
    key, last = answer.item(kernels.STANDING.value), kernels.LAST_TOKEN.value
    return -1 if key == kernels.NOBODY.value else int(last - (key & last))


def _filters(draw: Draw, width: int) -> tuple[int, float, float, int, float, float]:
    temperature, min_p, top_k, top_p = draw.filters
    if not temperature:
        return 0, 0.0, 0.0, 0, 1.0, 0.0
    reach = min(_HOPELESS, -math.log(min_p) if min_p else math.inf)
    top_k = top_k if top_k < width else 0
    # All the tokens below this depth weigh less together than what top-p leaves out.
    depth = 1 + math.log(width / (1 - top_p)) if top_p < 1 and not top_k else math.inf
    return stream_of(draw.seed, draw.position), 1 / temperature, reach, top_k, top_p, depth


def _changes(given: Adjustments) -> _Changes:
    biased = len(given.bias_ids)
    ids, which = np.unique(np.concatenate([given.bias_ids, given.history]), return_inverse=True)
    biases = np.bincount(which[:biased], given.bias_values, len(ids))
    seen = np.bincount(which[biased:], minlength=len(ids))
    counts = np.bincount(which[biased + given.prompt_length :], minlength=len(ids))
    charges = counts * given.frequency_penalty + (counts > 0) * given.presence_penalty
    floats = np.concatenate([biases, charges], dtype=np.float32).view(np.int32)
    mask = [] if given.allowed is None else [given.allowed.view(np.int32)]
    words = np.concatenate([ids, floats, seen, *mask], dtype=np.int32)
    return _Changes(words, len(ids), given.repetition_penalty)
