"""What a drafter provides, and what it may see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from forerun.backends.contract import Logits
from forerun.config import SamplingParams
from forerun.pages import PageTable
from forerun.sampling.constraint import Lookahead
from forerun.sampling.sampler import Sampler
from forerun.sampling.verify import Draft
from forerun.speculation.index import NgramIndex, NgramTable

# A token, and the drafter's own estimate of the chance that it comes next.
Guess = tuple[int, float]
# The drafted tokens between the reply's end and a node.
Path = tuple[int, ...]


@dataclass(eq=False, slots=True)
class SequenceView:
    """The drafters' own copy of a sequence, through which nothing reaches the request. It hashes by
    identity, and `tokens` only grows."""

    tokens: list[int]  # the prompt, then the reply so far
    prompt_length: int
    length_limit: int
    vocab_size: int
    params: SamplingParams
    seed: int
    sampler: Sampler
    grammar: Lookahead | None
    ngrams: NgramIndex
    prediction: NgramTable | None
    copy_table: Callable[[], PageTable]  # of its pages in the target's cache


class ProposerError(Exception):
    """Raised from what a drafter raised, with the drafter's name."""


class Cursor(Protocol):
    """A drafter's view from one node of a draft."""

    def guesses(self) -> Sequence[Guess]:
        """Distinct tokens, the likeliest first."""

    def after(self, token: int) -> "Cursor | None":
        """The view one token on, whoever guessed that token."""


class Checked(NamedTuple):
    """A draft that a pass has verified. The reply has not yet taken the tokens drawn."""

    seq: SequenceView
    draft: Draft
    first_row: int  # of its logits
    drawn: Sequence[int]


class Proposer:
    """Every drafter's contract. One that looks its guesses up gives a cursor, and one that runs
    passes is a `ModelProposer`, which the planner asks for a level of the tree at a time."""

    name: str
    relative_size = 0.0  # its cost: the size of its pass over the target's, or 0 for a lookup
    ngram_sizes: Sequence[int] = ()  # that it looks up in `SequenceView.ngrams`

    def cursor(self, seq: SequenceView) -> Cursor | None:
        """The view from the sequence's end, valid until it grows."""
        return None

    def end_proposal(self) -> None:
        """Comes before the target's pass, however the drafting ended."""

    def learn(self, checked: Checked, logits: Logits) -> None:
        """Sees what the target made of a draft."""

    def forget(self, seq: SequenceView) -> None:
        """The sequence has finished or was aborted."""

    def audit(self) -> None:
        """Raises if it has lost a page."""
