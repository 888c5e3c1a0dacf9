"""What a drafter provides, and what it may see."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from forerun.backends.contract import Logits
from forerun.config import EngineConfig, SamplingParams, SpeculativeConfig
from forerun.models.checkpoint import Checkpoint
from forerun.models.model import Model
from forerun.models.passes import PassRunner
from forerun.models.runner import Runner
from forerun.models.weights import Progress
from forerun.pages import PageTable
from forerun.sampling.constraint import Lookahead
from forerun.sampling.sampler import Sampler
from forerun.sampling.verify import Draft
from forerun.speculation.index import NgramIndex, NgramTable

MAX_CATCH_UP_TOKENS = 16  # uncomputed tokens that may ride along with a draft's first pass

# A token, and the drafter's own estimate of the probability that it comes next.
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
    draft_table: PageTable  # its pages in a draft model's, which the engine may free between steps


class ProposerError(Exception):
    """Raised from what a drafter raised, with the drafter's name."""


class Cursor(Protocol):
    """A drafter's view from one node of a draft."""

    def guesses(self) -> Sequence[Guess]:
        """Distinct tokens, the likeliest first."""

    def after(self, token: int) -> "Cursor | None":
        """The view one token on, whoever guessed that token."""


class VerifiedDraft(NamedTuple):
    """A draft that a pass has verified. The reply has not yet taken the tokens drawn."""

    seq: SequenceView
    draft: Draft
    first_row: int  # of its logits
    drawn: Sequence[int]


class ProposerContext(NamedTuple):
    """What a drafter is loaded from."""

    config: EngineConfig
    target: Runner
    draft_model: tuple[Checkpoint, Model] | None
    on_load: Progress | None

    @property
    def options(self) -> SpeculativeConfig:
        return self.config.speculative_config

    @property
    def is_planned(self) -> bool:
        """The planner shapes the drafts, and may use predictions and forced tokens."""
        return self.options.method != "naive" and self.options.adaptive

    def asks_for(self, name: str) -> bool:
        """With no method, every lookup runs, unless a draft's length is fixed."""
        return self.options.method == name or (not self.options.method and self.options.adaptive)


class Proposer:
    """Every drafter's contract. It overrides what it needs, and is listed in `loading.PROPOSERS`.

    Guesses that cost next to nothing come through a `cursor`. Those that take a pass come from
    `guess`, which the planner calls only while it should pay. No drafter is told of a rejection
    or a preemption: it works out its state from the sequence's tokens.
    """

    name: str
    ngram_sizes: Sequence[int] = ()  # that it looks up in `SequenceView.ngrams`
    reads_logits = False  # asks them for guesses, in `learn`
    runner: PassRunner | None = None  # if it runs passes, as one drafter of an engine may
    relative_size = 0.0  # its cost: the size of its pass over the target's
    block_rows = 0  # of a sequence's pass, if that one pass gives it a `cursor` for all depths
    needs_prefill = False  # has a cache of its own to fill, and so may fall behind
    chunk_tokens = 1  # the most that it reads in one step

    @classmethod
    def load(cls, setup: ProposerContext) -> Self | None:
        """None if the options do not call for it."""
        return cls() if setup.asks_for(cls.name) else None

    def cursor(self, seq: SequenceView) -> Cursor | None:
        """The view from the sequence's end, valid until it grows."""
        return None

    def uncomputed(self, seq: SequenceView) -> int | None:
        """The tokens that it has yet to read, the newest included; None if it cannot hold them."""
        return 1

    def allocate(self, seqs: Sequence[SequenceView]) -> list[SequenceView]:
        """Comes before a step's passes. Gives the sequences that it has room for."""
        return list(seqs)

    def prefill(self, seq: SequenceView, count: int, scored: int = 0) -> list[bool]:
        """Reads `count` uncomputed tokens, short of the last. For the final `scored` of them,
        tells whether it would have guessed the token that came next."""
        return []

    def guess(
        self, wanted: Mapping[SequenceView, Sequence[Path]]
    ) -> dict[SequenceView, list[list[Guess]]]:
        """What follows each path, in one pass. A path's parent comes before it, in this call or an
        earlier one of this step. A sequence whose tree has no more room is left out."""
        return {}

    def end_proposal(self) -> None:
        """Comes before the target's pass, however the drafting ended."""

    def learn(self, checked: VerifiedDraft, logits: Logits) -> None:
        """Sees what the target made of a draft."""

    def forget(self, seq: SequenceView) -> None:
        """The sequence has finished or was aborted."""
