"""What a drafter provides, and what it may see."""

from collections.abc import Sequence
from typing import Protocol

from forerun.config import SamplingParams
from forerun.sampling.sampler import Sampler

# A token, and the drafter's own estimate of the chance that it comes next.
Guess = tuple[int, float]


class Reply(Protocol):
    """A sequence that is being decoded. It hashes by identity, and `tokens` only grows."""

    tokens: list[int]  # the prompt, then the reply so far
    prompt_length: int
    length_limit: int
    params: SamplingParams
    sampler: Sampler
    seed: int


class Cursor(Protocol):
    """A drafter's view from one node of a draft."""

    def guesses(self) -> Sequence[Guess]:
        """Distinct tokens, the likeliest first."""

    def after(self, token: int) -> "Cursor | None":
        """The view one token on, whoever guessed that token."""


class Drafter(Protocol):
    name: str

    def cursor(self, reply: Reply) -> Cursor | None:
        """The view from the reply's end, valid until the reply grows."""

    def forget(self, reply: Reply) -> None:
        """The reply has finished or was aborted."""
