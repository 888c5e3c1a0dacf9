"""How a block's guess depends on the token before it: DFlash2's selector and DSpark's Markov head.

Both add a term of low rank to a token's logit. Each node of a tree needs its own, for a few
candidates, so the host works them out.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from forerun.models.heads.blocks.config import BlockConfig
from forerun.models.tensors import FLOAT_TYPES
from forerun.models.weights import Linear, Weights

_SELECTOR, _MARKOV = "candidate_selector", "markov_head"


@dataclass(frozen=True)
class Transitions:
    """The term is after[token] . (before[previous] * gates). A row's state gives its gates."""

    before: NDArray[Any]
    after: NDArray[Any]
    gates: Linear | None = None
    top_k: int | None = None  # of a row's own logits, beyond which no token is a candidate

    @classmethod
    def of(
        cls, config: BlockConfig, weights: Weights, size: int, ids: NDArray[np.int64] | None
    ) -> Self | None:
        """`ids` are the target's, for a drafter with a vocabulary of its own."""
        if rank := config.selector_rank:
            return cls(
                _table(weights, f"{_SELECTOR}.predecessor_codebook", size, rank),
                _table(weights, f"{_SELECTOR}.successor_codebook", size, rank),
                weights.linear({f"{_SELECTOR}.hidden_projection": rank}, config.attention.hidden),
                config.selector_top_k,
            )
        if not (rank := config.markov_rank):
            return None
        after = own = _table(weights, f"{_MARKOV}.markov_w2", config.vocab_size, rank)
        if ids is not None:
            after = np.zeros((size, rank), own.dtype)
            after[ids] = own
        return cls(_table(weights, f"{_MARKOV}.markov_w1", size, rank), after)


def _table(weights: Weights, name: str, rows: int, rank: int) -> NDArray[Any]:
    """In 16 bits unless it is stored in more. Its name may lack the usual suffix."""
    checkpoint, usual = weights.checkpoint, f"{name}.weight"
    stored = checkpoint.tensor(name if name in checkpoint else usual, (rows, rank))
    is_float = stored.dtype in FLOAT_TYPES
    table = stored.read(0, rows).copy() if is_float else stored.floats(0, rows).astype(np.float16)
    weights.bytes += table.nbytes
    return table
