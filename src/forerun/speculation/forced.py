"""Tokens that a reply's grammar forces: drafts that cannot be wrong."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from forerun.sampling.verify import Draft
from forerun.speculation.proposer import Guess, Path, Proposer, ProposerContext, SequenceView


class _Place(NamedTuple):
    seq: SequenceView
    path: Path

    def guesses(self) -> list[Guess]:
        return [(token, 1.0) for token in _forced(self.seq, self.path)[:1]]

    def after(self, token: int) -> "_Place":
        return _Place(self.seq, (*self.path, token))


class GrammarProposer(Proposer):
    name = "grammar"

    @classmethod
    def load(cls, setup: ProposerContext) -> Self | None:
        return cls() if setup.is_planned else None

    def cursor(self, seq: SequenceView) -> _Place | None:
        return _Place(seq, ()) if seq.grammar else None


def forced_drafts(
    seqs: Iterable[SequenceView], draft_budget: int, ceiling: int
) -> dict[SequenceView, Draft]:
    """For a step that has no other drafts. These always pay: each row saves a step's row."""
    drafts = {}
    for seq in seqs:
        if seq.grammar:
            most = min(draft_budget, ceiling, seq.length_limit - len(seq.tokens) - 1)
            chain = _forced(seq, ())[:most]
            names = ["", *[GrammarProposer.name] * len(chain)]
            drafts[seq] = Draft([seq.tokens[-1], *chain], range(-1, len(chain)), names)
            draft_budget -= len(chain)
    return drafts


def _forced(seq: SequenceView, path: Path) -> list[int]:
    return seq.grammar.forced(seq.tokens, path) if seq.grammar else []
