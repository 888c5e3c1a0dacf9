"""The pre-process: one upload of the slot table, and one kernel for every kind of slot."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from forerun import pages
from forerun.backends.cuda.gpu import launch
from forerun.backends.torch.storage import upload_into
from forerun.batch import MAX_DRAFT_ROWS, SlotTable

PAGE_TOKENS = tl.constexpr(pages.PAGE_TOKENS)
MAX_DEPTH = tl.constexpr(MAX_DRAFT_ROWS)
# The table starts with its count of slots, the window, the first position seen and `two_way`. Then
# each slot has a record, whose last three fields are offsets into the table.
TWO_WAY, HEADER, RECORD = tl.constexpr(3), tl.constexpr(4), tl.constexpr(8)
FED, PREFILL, CACHED, OUTPUTS, HELD, TOKENS, PARENTS, PAGES = map(tl.constexpr, range(8))
_BLOCK = tl.constexpr(32)


class Packed(NamedTuple):
    """The pre-process's results. Graphs read them, so every batch is written to the same place."""

    table: torch.Tensor
    token_count: torch.Tensor
    output_count: torch.Tensor
    ids: torch.Tensor
    positions: torch.Tensor
    mask_offsets: torch.Tensor
    cache_entries: torch.Tensor
    output_rows: torch.Tensor
    records: torch.Tensor  # where each token's slot stands in the table
    rows_in_slot: torch.Tensor
    ancestors: torch.Tensor  # [tokens, MAX_DEPTH]: the columns of a draft node's path, by depth

    @classmethod
    def with_room(cls, words: int, tokens: int, device: torch.device) -> "Packed":
        widths = [1, 1, 2, 1, 1, 1, 1, MAX_DEPTH.value]
        sizes = [words, 1, 1, *(tokens * width for width in widths)]
        return cls(*(torch.zeros(size, dtype=torch.int32, device=device) for size in sizes))


class CudaBatch(NamedTuple):
    packed: Packed
    sliding: tuple[Packed, ...]  # of which those that the table has are written
    steps: torch.Tensor  # of recurrent layers, as `recurrent.flatten` gives them
    tokens: int
    outputs: int

    @property
    def ids(self) -> torch.Tensor:
        return self.packed.ids[: self.tokens]

    @property
    def positions(self) -> torch.Tensor:
        return self.packed.positions[: self.tokens]

    @property
    def mask_offsets(self) -> torch.Tensor:
        return self.packed.mask_offsets[: 2 * self.tokens]

    @property
    def cache_entries(self) -> torch.Tensor:
        return self.packed.cache_entries[: self.tokens]

    @property
    def output_rows(self) -> torch.Tensor:
        return self.packed.output_rows[: self.outputs]


def table_words(slots: int, tokens: int, context: int) -> int:
    """The most that a table of such limits takes."""
    each = tokens + 2 * MAX_DRAFT_ROWS + pages.pages_for(context + MAX_DRAFT_ROWS)
    return int(HEADER.value + slots * (RECORD.value + each))


def pack(table: SlotTable, packed: Packed, drawn: torch.Tensor) -> Packed:
    """Into `packed`, or into a larger one if the batch does not fit."""
    words, tokens = _flatten(table), int(table.fed.sum())
    if len(words) > len(packed.table) or tokens > len(packed.ids):
        needed = max(len(words), len(packed.table)), max(tokens, len(packed.ids))
        words_room, tokens_room = map(triton.next_power_of_2, needed)
        packed = Packed.with_room(words_room, tokens_room, packed.table.device)
    upload_into(packed.table, words)
    launch(_pack, (triton.cdiv(max(tokens, 1), _BLOCK.value),), *packed, drawn, num_warps=1)()
    return packed


def _flatten(table: SlotTable) -> np.ndarray:
    slots = len(table.fed)
    arrays = table.input_ids, table.draft_tokens, table.draft_parents, table.pages
    if table.draft_tokens.shape[1] > MAX_DEPTH.value:
        raise ValueError("a draft has too many nodes")
    offset, starts = HEADER.value + RECORD.value * slots, []
    for array in arrays:
        starts.append(offset + np.arange(slots) * array.shape[1])
        offset += array.size
    tokens = np.where(table.prefill, starts[0], starts[1])
    fields = table.fed, table.prefill, table.cached, table.outputs, table.held, tokens, *starts[2:]
    header = np.array([slots, table.window, table.first_seen, table.two_way])
    parts = header, np.stack(fields, 1), *arrays
    return np.concatenate(parts, axis=None, dtype=np.int32)


@triton.jit
def _pack(
    table: tl.tensor,
    token_count: tl.tensor,
    output_count: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    mask_offsets: tl.tensor,
    cache_entries: tl.tensor,
    output_rows: tl.tensor,
    records: tl.tensor,
    rows_in_slot: tl.tensor,
    ancestors: tl.tensor,
    drawn: tl.tensor,
) -> None:
    token = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    slots, window, first_seen = tl.load(table), tl.load(table + 1), tl.load(table + 2)

    # A token's slot, its row there and the outputs before it come from the slots that end earlier.
    slot, row, earlier_outputs = token * 0, token, token * 0
    tokens, outputs = slots * 0, slots * 0
    for first in range(0, slots, _BLOCK):
        other = first + tl.arange(0, _BLOCK)
        feeds = tl.load(table + HEADER + other * RECORD + FED, other < slots, 0)
        wants = tl.load(table + HEADER + other * RECORD + OUTPUTS, other < slots, 0)
        earlier = (tokens + tl.cumsum(feeds, 0))[None, :] <= token[:, None]
        slot += tl.sum(earlier.to(tl.int32), 1)
        row -= tl.sum(tl.where(earlier, feeds[None, :], 0), 1)
        earlier_outputs += tl.sum(tl.where(earlier, wants[None, :], 0), 1)
        tokens += tl.sum(feeds)
        outputs += tl.sum(wants)
    if tl.program_id(0) == 0:
        tl.store(token_count, tokens)
        tl.store(output_count, outputs)

    live = token < tokens
    record = table + HEADER + slot * RECORD
    is_draft = live & (tl.load(record + PREFILL, live, 1) == 0)
    column = row + tl.load(record + HELD, is_draft, 0)
    parents = table + tl.load(record + PARENTS, live, 0)
    depth, node = token * 0, tl.where(is_draft, column, 0)
    while tl.max(node) > 0:
        depth += (node > 0).to(tl.int32)
        node = tl.load(parents + node, node > 0, 0)
    level, node = tl.where(is_draft, depth, -1), column
    while tl.max(level) >= 0:
        tl.store(ancestors + token * MAX_DEPTH + level, node, level >= 0)
        node = tl.load(parents + node, level > 0, 0)
        level -= 1

    # A node's position comes from its depth, and its place in the cache from its column.
    cached = tl.load(record + CACHED, live, 0)
    end, place = cached + tl.where(is_draft, depth, row) + 1, cached + column
    start = tl.maximum(tl.minimum(first_seen, end), tl.where(window > 0, end - window, 0))
    page = tl.load(table + tl.load(record + PAGES, live, 0) + place // PAGE_TOKENS, live, 0)
    given = tl.load(table + tl.load(record + TOKENS, live, 0) + column, live, 0)
    tl.store(
        ids + token, tl.where(given < 0, tl.load(drawn - 1 - given, given < 0, 0), given), live
    )
    tl.store(positions + token, end - 1, live)
    tl.store(mask_offsets + 2 * token, start, live)
    fed = tl.load(record + FED, live, 0)
    seen_end = tl.where(tl.load(table + TWO_WAY) != 0, place - row + fed, end)
    tl.store(mask_offsets + 2 * token + 1, seen_end, live)
    tl.store(cache_entries + token, page * PAGE_TOKENS + place % PAGE_TOKENS, live)
    tl.store(records + token, slot * RECORD + HEADER, live)
    tl.store(rows_in_slot + token, row, live)
    output = row - fed + tl.load(record + OUTPUTS, live, 0)
    tl.store(output_rows + earlier_outputs + output, token, live & (output >= 0))
