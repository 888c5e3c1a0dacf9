"""Tokens that a reply's grammar forces: drafts that cannot be wrong."""

from collections.abc import Iterable
from typing import NamedTuple

from forerun.sampling.verify import Draft
from forerun.speculation.drafter import Drafter, Guess, Path, Reply


class _Place(NamedTuple):
    reply: Reply
    path: Path

    def guesses(self) -> list[Guess]:
        return [(token, 1.0) for token in _forced(self.reply, self.path)[:1]]

    def after(self, token: int) -> "_Place":
        return _Place(self.reply, (*self.path, token))


class GrammarDrafter(Drafter):
    name = "grammar"

    def cursor(self, reply: Reply) -> _Place | None:
        return _Place(reply, ()) if reply.grammar else None


def forced_drafts(replies: Iterable[Reply], spare_rows: int, ceiling: int) -> dict[Reply, Draft]:
    """For a step that has no other drafts. These always pay: each row saves a step's row."""
    drafts = {}
    for reply in replies:
        if reply.grammar:
            most = min(spare_rows, ceiling, reply.length_limit - len(reply.tokens) - 1)
            chain = _forced(reply, ())[:most]
            names = ["", *[GrammarDrafter.name] * len(chain)]
            drafts[reply] = Draft([reply.tokens[-1], *chain], range(-1, len(chain)), names)
            spare_rows -= len(chain)
    return drafts


def _forced(reply: Reply, path: Path) -> list[int]:
    return reply.grammar.forced(reply.tokens, path) if reply.grammar else []
