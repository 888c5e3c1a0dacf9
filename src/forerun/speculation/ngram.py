"""Prompt lookup: guess that the text goes on as it did when these tokens last occurred."""

from typing import NamedTuple, Self

from forerun.speculation.index import NgramIndex
from forerun.speculation.matches import match_length
from forerun.speculation.proposer import Guess, Path, Proposer, ProposerContext, SequenceView

_DEFAULT_SIZES = (1, 4)
_LONGEST_COUNTED = 32  # a longer match says no more


class _Match(NamedTuple):
    tokens: list[int]
    start: int  # where the earlier occurrence goes on
    length: int
    followed: int = 0

    @property
    def token(self) -> int:
        # A match that reaches the present is a loop, and goes round again.
        return self.tokens[self.start + self.followed % (len(self.tokens) - self.start)]

    def guesses(self) -> list[Guess]:
        length = min(self.length + self.followed, _LONGEST_COUNTED)
        return [(self.token, length / (length + 3))]

    def after(self, token: int) -> "_Match | None":
        return _Match(*self[:3], self.followed + 1) if token == self.token else None


class _Lookup:
    """One sequence's matches."""

    def __init__(self, sizes: range, ngrams: NgramIndex) -> None:
        self._sizes, self._ngrams = sizes, ngrams
        self._distance = 0  # back to the last match

    def match(self, tokens: list[int]) -> _Match | None:
        end = len(tokens)
        # The last match may have lived on, and be longer than the most recent occurrence.
        starts = [end - self._distance] if self._distance else []
        if latest := self.match_after(tokens, ()):
            starts.append(latest.start)
        length, start = max(
            ((match_length(tokens, at, tokens, _LONGEST_COUNTED), at) for at in starts),
            default=(0, 0),
        )
        if length < self._sizes.start:
            return None
        self._distance = end - start
        return _Match(tokens, start, length)

    def match_after(self, tokens: list[int], path: Path) -> _Match | None:
        tail = (*tokens[-self._sizes.stop :], *path)
        for size in reversed(self._sizes):
            if size <= len(tail) and (start := next(self._ngrams.places(tail[-size:]), 0)):
                return _Match(tokens, start, size)
        return None


class _Extension(NamedTuple):
    """Looks the text up afresh where another drafter's token has left its match."""

    lookup: _Lookup
    tokens: list[int]
    path: Path
    match: _Match | None

    def guesses(self) -> list[Guess]:
        return self.match.guesses() if self.match else []

    def after(self, token: int) -> "_Extension":
        path = (*self.path, token)
        match = (self.match and self.match.after(token)) or self.lookup.match_after(
            self.tokens, path
        )
        return _Extension(self.lookup, self.tokens, path, match)


class NgramProposer(Proposer):
    name = "ngram"

    def __init__(
        self, shortest: int | None = None, longest: int | None = None, extends: bool = False
    ) -> None:
        self._extends = extends
        shortest = shortest or _DEFAULT_SIZES[0]
        self.ngram_sizes: range = range(shortest, (longest or max(shortest, _DEFAULT_SIZES[1])) + 1)
        self._lookups: dict[SequenceView, _Lookup] = {}

    @classmethod
    def load(cls, setup: ProposerContext) -> Self | None:
        options = setup.options
        extends = options.mtp_strategy == "with_ngram"
        if not (setup.asks_for(cls.name) or extends):
            return None
        return cls(options.min_ngram_size, options.max_ngram_size, extends)

    def cursor(self, seq: SequenceView) -> _Match | _Extension | None:
        if seq not in self._lookups:
            self._lookups[seq] = _Lookup(self.ngram_sizes, seq.ngrams)
        lookup = self._lookups[seq]
        match = lookup.match(seq.tokens)
        return _Extension(lookup, seq.tokens, (), match) if self._extends else match

    def forget(self, seq: SequenceView) -> None:
        self._lookups.pop(seq, None)
