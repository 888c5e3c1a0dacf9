"""Drafts from text that the user expects, finding the place again after each difference."""

from collections.abc import Sequence
from itertools import islice
from typing import Self

from forerun.speculation.index import NgramTable
from forerun.speculation.matches import Match, Matches, match_length
from forerun.speculation.proposer import Proposer, ProposerContext, SequenceView

_SIZES = (1, 2, 4)  # of the n-grams that are indexed
_AHEAD, _BEHIND = 4, 2  # occurrences of each that are tried, from where the place was lost
_SURE_LENGTH = 3  # a match this long moves the place
_LONGEST_COUNTED = 24
_TRUST_IN_INSERTION = 0.8


def index_prediction(tokens: Sequence[int]) -> NgramTable:
    table = NgramTable(tokens)
    table.build(_SIZES)
    return table


class _Alignment:
    def __init__(self, prediction: NgramTable) -> None:
        self._prediction = prediction
        self._place = 0  # where the reply last was in the text
        self._run = _SURE_LENGTH  # tokens that have agreed since; 0 when the place is lost
        self._seen = 0

    def matches(self, tokens: Sequence[int], prompt_length: int) -> list[Match]:
        text = self._prediction.tokens
        for token in tokens[max(self._seen, prompt_length) :]:
            if self._run and self._place < len(text) and text[self._place] == token:
                self._place, self._run = self._place + 1, self._run + 1
            else:
                self._run = 0
        self._seen = len(tokens)
        if self._run:
            return [Match(text, self._place, len(text), self._run, 2)]

        # The reply may have inserted tokens, replaced some, or skipped ahead.
        places: set[int] = set()
        for size in _SIZES:
            if len(ngram := tokens[-size:]) == size:
                places.update(islice(self._prediction.before(ngram, self._place), _BEHIND))
                places.update(islice(self._prediction.onwards(ngram, self._place), _AHEAD))
        matches = [
            Match(
                text,
                place,
                len(text),
                match_length(text, place, tokens, _LONGEST_COUNTED),
                self._trust(place),
            )
            for place in sorted(places)
        ]
        if self._place not in places:
            matches.append(Match(text, self._place, len(text), 1, _TRUST_IN_INSERTION))
        best = max(matches, key=lambda match: match.weight)
        if best.length >= _SURE_LENGTH:
            self._place, self._run = best.place, best.length
        return matches

    def _trust(self, place: int) -> float:
        """Most differences are short, and few go backwards."""
        distance = place - self._place
        return 0.3 if distance < 0 else 0.5 + 20 / (8 + distance)


class PredictionProposer(Proposer):
    name = "prediction"

    def __init__(self) -> None:
        self._alignments: dict[SequenceView, _Alignment] = {}

    @classmethod
    def load(cls, setup: ProposerContext) -> Self | None:
        return cls() if setup.is_planned else None

    def cursor(self, seq: SequenceView) -> Matches | None:
        if not seq.prediction:
            return None
        if seq not in self._alignments:
            self._alignments[seq] = _Alignment(seq.prediction)
        return Matches(self._alignments[seq].matches(seq.tokens, seq.prompt_length))

    def forget(self, seq: SequenceView) -> None:
        self._alignments.pop(seq, None)


def count_foreseen(
    prediction: NgramTable, prompt: Sequence[int], output: Sequence[int]
) -> tuple[int, int]:
    """How many of the output's tokens the prediction foresaw, and how many of its own went unused.

    This replays the drafter's first guesses, so neither timing nor another drafter changes it.
    """
    alignment, tokens = _Alignment(prediction), list(prompt)
    foreseen = 0
    for token in output:
        guesses = Matches(alignment.matches(tokens, len(prompt))).guesses()
        foreseen += bool(guesses) and guesses[0][0] == token
        tokens.append(token)
    unused = max(len(prediction.tokens) - foreseen, 0)  # a reply may reuse a passage
    return len(prediction.tokens) - unused, unused
