"""Where an n-gram has occurred. A place is the index of the token that follows it."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

_MIX = 0x9E3779B97F4A7C15
_PLACE_BITS = 24  # which hold the longest context, and leave 40 to the hash
_PLACES = (1 << _PLACE_BITS) - 1
_MAX_BACKLOG = 256  # tokens, beyond which sorting them is quicker than filing each
_MAX_RECENT = 2048


def fingerprint(ngram: Iterable[int]) -> int:
    """Two n-grams may share one, so a place that it finds is still to be checked."""
    mixed = 0
    for token in ngram:
        mixed = (mixed + token + 1) * _MIX
    return mixed % 2**64 >> _PLACE_BITS


def fingerprints(tokens: NDArray[np.uint64], size: int) -> NDArray[np.uint64]:
    """Of the n-grams before the places from `size` to the last token's."""
    mixed = np.zeros(max(len(tokens) - size, 0), np.uint64)
    for at in range(size):
        mixed += tokens[at:][: len(mixed)] + np.uint64(1)
        mixed *= np.uint64(_MIX)
    return mixed >> np.uint64(_PLACE_BITS)


class NgramTable:
    """For a text that does not change: a sorted array for each size, made when first needed."""

    def __init__(self, tokens: Sequence[int], first_place: int = 0) -> None:
        self.tokens = tokens
        self._first_place = first_place
        self._keys: dict[int, Sequence[int]] = {}

    def build(self, sizes: Iterable[int]) -> None:
        tokens = np.array(self.tokens, np.uint64)
        for size in sizes:
            keys = fingerprints(tokens, size) << np.uint64(_PLACE_BITS)
            keys |= np.arange(len(keys), dtype=np.uint64) + np.uint64(self._first_place + size)
            keys.sort()
            self._keys[size] = keys.data

    def before(self, ngram: Sequence[int], place: int = _PLACES) -> Iterator[int]:
        """Its places below `place`, the nearest first."""
        return self._places(ngram, place, -1)

    def onwards(self, ngram: Sequence[int], place: int) -> Iterator[int]:
        return self._places(ngram, place, 1)

    def _places(self, ngram: Sequence[int], place: int, step: int) -> Iterator[int]:
        if len(ngram) not in self._keys:
            self.build([len(ngram)])
        keys, wanted = self._keys[len(ngram)], fingerprint(ngram)
        at = bisect_left(keys, wanted << _PLACE_BITS | place) + min(step, 0)
        while 0 <= at < len(keys) and keys[at] >> _PLACE_BITS == wanted:
            yield keys[at] & _PLACES
            at += step


class NgramIndex:
    """For a prompt and its growing reply. The prompt's table is shared by the request's choices."""

    def __init__(self, tokens: list[int], prompt: NgramTable) -> None:
        self._tokens, self._prompt = tokens, prompt
        # By size: the reply's newest places, the first that is not yet filed, and the older ones.
        self._recent: dict[int, dict[tuple[int, ...], list[int]]] = {}
        self._filed: dict[int, int] = {}
        self._older: dict[int, NgramTable] = {}

    def places(self, ngram: tuple[int, ...]) -> Iterator[int]:
        """The newest first."""
        size = len(ngram)
        if self._filed.get(size) != len(self._tokens):
            self._catch_up(size)
        yield from reversed(self._recent[size].get(ngram, ()))
        if size in self._older:
            yield from self._older[size].before(ngram)
        yield from self._prompt.before(ngram)

    def _catch_up(self, size: int) -> None:
        tokens, first = self._tokens, max(len(self._prompt.tokens), size)
        recent = self._recent.setdefault(size, {})
        unfiled = range(max(self._filed.get(size, 0), first), len(tokens))
        self._filed[size] = len(tokens)
        if len(unfiled) > _MAX_BACKLOG or len(recent) > _MAX_RECENT:
            self._older[size] = NgramTable(tokens[first - size :], first - size)
            recent.clear()
            return
        for place in unfiled:
            recent.setdefault(tuple(tokens[place - size : place]), []).append(place)
