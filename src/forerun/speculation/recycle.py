"""Recycled guesses: what the target ranked highest when these tokens last went through it.

After Token Recycling (Luo et al., arXiv 2408.08696). Rejected rows teach it as much as kept ones.
"""

from collections import OrderedDict
from typing import NamedTuple

from forerun.backends.contract import GREEDY, Draw, Logits
from forerun.speculation.proposer import Guess, Proposer, SequenceView, VerifiedDraft

_GUESSES = 4
_MIN_PROBABILITY = 0.03
_MAX_ENTRIES = 1 << 15
# How much of a remembered probability holds in a new context, by the tokens that they share.
_TRUST_IN_PAIR, _TRUST_IN_ONE = 0.7, 0.35

_Table = OrderedDict[tuple[str | None, int | None, int], list[Guess]]


class _Context(NamedTuple):
    table: _Table
    salt: str | None
    previous: int
    token: int

    def guesses(self) -> list[Guess]:
        known, trust = self.table.get((self.salt, self.previous, self.token)), _TRUST_IN_PAIR
        if known is None:
            known, trust = self.table.get((self.salt, None, self.token), []), _TRUST_IN_ONE
        return [(token, probability * trust) for token, probability in known]

    def after(self, token: int) -> "_Context":
        return _Context(self.table, self.salt, self.token, token)


class RecycleProposer(Proposer):
    name = "recycle"

    def __init__(self) -> None:
        self._table: _Table = OrderedDict()

    def cursor(self, seq: SequenceView) -> _Context:
        return _Context(self._table, seq.params.cache_salt, seq.tokens[-2], seq.tokens[-1])

    def learn(self, checked: VerifiedDraft, logits: Logits) -> None:
        seq, draft, first_row, _ = checked
        rows = range(len(draft.tokens))
        draws = [Draw(first_row + row, None, GREEDY, 0, 0) for row in rows]
        # Backwards, so that the likelier of two rows with the same token has the last word.
        for row, guesses in reversed(list(enumerate(logits.guesses(draws, _GUESSES)))):
            previous = draft.tokens[draft.parents[row]] if row else seq.tokens[-2]
            for context in (previous, None):
                key = (seq.params.cache_salt, context, draft.tokens[row])
                self._table[key] = [guess for guess in guesses if guess[1] > _MIN_PROBABILITY]
                self._table.move_to_end(key)
        while len(self._table) > _MAX_ENTRIES:
            self._table.popitem(last=False)
