"""Places where the present text has occurred before, voting on what comes next."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.speculation.proposer import Guess

_MAX_GUESSES = 4
_LONGEST_WEIGHED = 24


def match_length(text: Sequence[int], place: int, tokens: Sequence[int], most: int) -> int:
    """How many of the last of `tokens` also stand just before `place` in `text`."""
    length, most = 0, min(most, place, len(tokens))
    while length < most and text[place - 1 - length] == tokens[-1 - length]:
        length += 1
    return length


class Match(NamedTuple):
    text: Sequence[int]
    place: int  # where it goes on
    end: int  # where it cannot go on
    length: int
    trust: float

    @property
    def weight(self) -> float:
        """Against a weight of 1 for the text doing something new."""
        return self.trust * (min(self.length, _LONGEST_WEIGHED) + 0.2) ** 2 / 9


class Matches:
    """A cursor. Walking down it visits the tree of all continuations, ranked by frequency, in
    which a longer match counts for more."""

    def __init__(self, matches: Sequence[Match]) -> None:
        self.matches = [match for match in matches if match.place < match.end]

    def guesses(self) -> list[Guess]:
        votes: dict[int, float] = {}
        for match in self.matches:
            token = match.text[match.place]
            votes[token] = votes.get(token, 0.0) + match.weight
        total = 1 + sum(votes.values())
        ranked = sorted(votes, key=votes.__getitem__, reverse=True)[:_MAX_GUESSES]
        return [(token, votes[token] / total) for token in ranked if votes[token] > total / 50]

    def after(self, token: int) -> "Matches | None":
        agreeing = [
            Match(text, place + 1, end, length + 1, trust)
            for text, place, end, length, trust in self.matches
            if text[place] == token
        ]
        return Matches(agreeing) if agreeing else None
