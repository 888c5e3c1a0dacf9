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
class Reply:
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


class DrafterError(Exception):
    """Raised from what a drafter raised, with the drafter's name."""


class Cursor(Protocol):
    """A drafter's view from one node of a draft."""

    def guesses(self) -> Sequence[Guess]:
        """Distinct tokens, the likeliest first."""

    def after(self, token: int) -> "Cursor | None":
        """The view one token on, whoever guessed that token."""


class Checked(NamedTuple):
    """A draft that a pass has verified. The reply has not yet taken the tokens drawn."""

    reply: Reply
    draft: Draft
    first_row: int  # of its logits
    drawn: Sequence[int]


class Drafter:
    """A drafter that looks its guesses up, so that one more costs next to nothing."""

    name: str
    ngram_sizes: Sequence[int] = ()  # that it looks up in `Reply.ngrams`

    def cursor(self, reply: Reply) -> Cursor | None:
        """The view from the reply's end, valid until the reply grows."""
        raise NotImplementedError

    def learn(self, checked: Checked, logits: Logits) -> None:
        """Sees what the target made of a draft."""

    def forget(self, reply: Reply) -> None:
        """The reply has finished or was aborted."""
