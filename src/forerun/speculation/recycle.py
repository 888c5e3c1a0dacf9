"""Recycled guesses: what the target ranked highest when these tokens last went through it.

After Token Recycling (Luo et al., arXiv 2408.08696). Rejected rows teach it as much as kept ones.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forerun.backends.contract import GREEDY, Draw, Logits
from forerun.sampling.verify import Draft
from forerun.speculation.proposer import Guess, Proposer, SequenceView, VerifiedDraft

_GUESSES = 6
_MIN_PROBABILITY = 0.02
_MAX_ENTRIES = 1 << 15
# How much of a remembered probability holds in a new context, by the tokens that they share.
_TRUST_IN_PAIR, _TRUST_IN_ONE, _TRUST_IN_PLACE = 0.7, 0.35, 0.3

_Table = OrderedDict[tuple[str | None, int | None, int], list[Guess]]


class _Context(NamedTuple):
    table: _Table
    salt: str | None
    previous: int
    token: int
    in_place: Sequence[Guess] = ()  # what followed the tokens that were guessed in its place

    def guesses(self) -> list[Guess]:
        known, trust = self.table.get((self.salt, self.previous, self.token)), _TRUST_IN_PAIR
        if known is None:
            known, trust = self.table.get((self.salt, None, self.token), []), _TRUST_IN_ONE
        if self.in_place:
            return _blend([(trust, known), (_TRUST_IN_PLACE, self.in_place)])
        return [(token, probability * trust) for token, probability in known]

    def after(self, token: int) -> "_Context":
        return _Context(self.table, self.salt, self.token, token)


class RecycleProposer(Proposer):
    name = "recycle"
    reads_logits = True

    def __init__(self) -> None:
        self._table: _Table = OrderedDict()
        self._in_place: dict[SequenceView, tuple[int, list[Guess]]] = {}  # for a length

    def cursor(self, seq: SequenceView) -> _Context:
        length, in_place = self._in_place.get(seq, (0, []))
        in_place = in_place if length == len(seq.tokens) else []
        return _Context(
            self._table, seq.params.cache_salt, seq.tokens[-2], seq.tokens[-1], in_place
        )

    def learn(self, checked: VerifiedDraft, logits: Logits) -> None:
        seq, draft, first_row, drawn = checked
        draws = [Draw(first_row + row, None, GREEDY, 0, 0) for row in range(len(draft.tokens))]
        ranked = [
            [guess for guess in guesses if guess[1] > _MIN_PROBABILITY]
            for guesses in logits.guesses(draws, _GUESSES)
        ]
        # Backwards, so that the likelier of two rows with the same token has the last word.
        for row in reversed(range(len(ranked))):
            previous = draft.tokens[draft.parents[row]] if row else seq.tokens[-2]
            for context in (previous, None):
                key = (seq.params.cache_salt, context, draft.tokens[row])
                self._table[key] = ranked[row]
                self._table.move_to_end(key)
        while len(self._table) > _MAX_ENTRIES:
            self._table.popitem(last=False)
        self._in_place[seq] = len(seq.tokens) + len(drawn), _after_misses(draft, drawn, ranked)

    def forget(self, seq: SequenceView) -> None:
        self._in_place.pop(seq, None)


def _after_misses(draft: Draft, drawn: Sequence[int], ranked: list[list[Guess]]) -> list[Guess]:
    """What the target expected after the wrong guesses for the newest token. They had the true
    context, and the likelier ones are often its synonyms."""
    rows = {edge: row for row, edge in enumerate(zip(draft.parents, draft.tokens, strict=True))}
    last = 0
    for token in drawn[:-1]:
        last = rows[last, token]
    chances = dict(ranked[last])
    misses = [
        (chances.get(token, _MIN_PROBABILITY / 2), ranked[row])
        for (parent, token), row in rows.items()
        if parent == last
    ]
    total = sum(chance for chance, _ in misses)
    return _blend((chance / total, guesses) for chance, guesses in misses)


def _blend(weighted: Iterable[tuple[float, Sequence[Guess]]]) -> list[Guess]:
    sums: dict[int, float] = {}
    for weight, guesses in weighted:
        for token, probability in guesses:
            sums[token] = sums.get(token, 0.0) + weight * probability
    return sorted(sums.items(), key=lambda guess: -guess[1])[:_GUESSES]
