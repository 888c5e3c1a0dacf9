"""The acceptance rule.

Draw the target's own token at a node, follow the child that equals it, and stop when none does.
The draft decides only how many draws one pass makes available, so the output cannot depend on it
(Daliri, Musco and Suresh, arXiv 2408.07978).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from forerun.errors import ModelError


class Draft(NamedTuple):
    """A tree in rows. Row 0 is the newest committed token, and a row comes after its parent."""

    tokens: Sequence[int]
    parents: Sequence[int]
    drafters: Sequence[str]  # who guessed each row; nobody guessed row 0

    @classmethod
    def empty(cls, token: int) -> "Draft":
        return cls((token,), (-1,), ("",))

    def truncated(self, rows: int) -> "Draft":
        return Draft(self.tokens[:rows], self.parents[:rows], self.drafters[:rows])

    def path_to(self, row: int) -> list[int]:
        """The drafted tokens from below the root down to `row`."""
        path = []
        while row:
            path.append(self.tokens[row])
            row = self.parents[row]
        return path[::-1]


class Accepted(NamedTuple):
    """`tokens[i]` was drawn from the logits of `rows[i]`."""

    rows: list[int]
    tokens: list[int]


def verify(draft: Draft, draw_at: Callable[[int], int]) -> Accepted:
    children = {edge: row for row, edge in enumerate(zip(draft.parents, draft.tokens, strict=True))}
    accepted = Accepted([], [])
    row: int | None = 0
    while row is not None:
        token = draw_at(row)
        if token < 0 and row:
            break  # the reply may end before this row; if not, the next step has it for its root
        if token < 0:
            raise ModelError("the model gave logits that are not finite; its weights are broken")
        accepted.rows.append(row)
        accepted.tokens.append(token)
        row = children.get((row, token))
    return accepted
