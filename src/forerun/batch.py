"""What goes into the pre-process, and what comes out. docs/preprocess.md gives the contract."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.pages import PageTable

MAX_DRAFT_ROWS = 128  # in one slot, which is what the kernels allow
NONE, ZEROS, CARRY = -1, -1, -2  # see `Recurrence`


class Slot(NamedTuple):
    """What one sequence feeds in one pass: a chunk of known tokens, or one token and its draft."""

    tokens: Sequence[int]
    cached: int
    pages: Sequence[int]
    outputs: int  # how many of the last rows need logits
    parents: Sequence[int] | None = None  # of a draft's rows; None for a chunk
    held: int = 0  # a draft's leading rows that an earlier pass stored, and that are not fed again
    first_state: int = 0  # where its rows' states go, in an engine with a draft head
    table: PageTable | None = None  # by which the cache manager knows its recurrent state


class Recurrence(NamedTuple):
    """What recurrent layers do in a pass: each slot's steps, in order. A step has four numbers.

    token: the row of the batch that it reads and gives an output for, or NONE to replay a log row.
    log: the row of the log that it replays, or that it fills for later replays, or NONE.
    load: the state that it starts from, or ZEROS, or CARRY to go on from the step before.
    save: the state that takes its result, or NONE. No other slot loads or saves that state.
    """

    steps: NDArray[np.int32]  # [steps, 4]
    starts: NDArray[np.int32]  # [slots + 1]


@dataclass(frozen=True, slots=True)
class SlotTable:
    """The slots as padded arrays, with a row for each."""

    fed: NDArray[np.int32]
    prefill: NDArray[np.int32]
    cached: NDArray[np.int32]
    outputs: NDArray[np.int32]
    held: NDArray[np.int32]
    input_ids: NDArray[np.int64]
    draft_tokens: NDArray[np.int64]
    draft_parents: NDArray[np.int32]
    pages: NDArray[np.int32]  # one that lies wholly behind the window may be any page
    window: int  # keys that a token sees, itself included; 0 for all
    first_seen: int  # the lowest position that any token sees
    sliding: tuple["SlotTable", ...] = ()  # the same slots, for each window of a model's layers
    recurrence: Recurrence | None = None
    # A token also sees the rest of its chunk. Only for a backend that has `block_conv`, and set in
    # a table whenever it is set in one of its `sliding`.
    two_way: bool = False

    @classmethod
    def of(cls, slots: Sequence[Slot], window: int = 0, first_seen: int = 0) -> "SlotTable":
        chunks = [slot.tokens if slot.parents is None else () for slot in slots]
        drafts = [() if slot.parents is None else slot.tokens for slot in slots]
        return cls(
            fed=np.array([len(slot.tokens) - slot.held for slot in slots], np.int32),
            prefill=np.array([len(chunk) for chunk in chunks], np.int32),
            cached=np.array([slot.cached for slot in slots], np.int32),
            outputs=np.array([slot.outputs for slot in slots], np.int32),
            held=np.array([slot.held for slot in slots], np.int32),
            input_ids=_padded(chunks, np.int64),
            draft_tokens=_padded(drafts, np.int64),
            draft_parents=_padded([slot.parents or () for slot in slots], np.int32),
            pages=_padded([slot.pages for slot in slots], np.int32),
            window=window,
            first_seen=first_seen,
        )

    def with_sliding(self, pages: Sequence[Sequence[int]], windows: Sequence[int]) -> "SlotTable":
        own = _padded(pages, np.int32)
        return replace(self, sliding=tuple(replace(self, pages=own, window=it) for it in windows))


def _padded(rows: Sequence[Sequence[int]], dtype: type[np.integer]) -> NDArray[Any]:
    if len(rows) == 1:  # a lone reply's steps are the shortest, so they notice the difference
        return np.array(rows, dtype)
    table = np.full((len(rows), max(map(len, rows), default=0)), -1, dtype)
    for index, row in enumerate(rows):
        if row:
            table[index, : len(row)] = row
    return table


class Batch(Protocol):
    """One pass's tokens in a flat run, frozen, and held wherever the backend computes."""

    @property
    def ids(self) -> Any: ...  # [tokens]

    @property
    def positions(self) -> Any: ...  # [tokens]

    @property
    def mask_offsets(self) -> Any: ...  # [tokens * 2]: each token sees the positions [start, end)

    @property
    def cache_entries(self) -> Any: ...  # [tokens]: where each token's key and value go

    @property
    def output_rows(self) -> Any: ...  # the tokens that need logits
