"""Attention over blocks that are aligned to absolute position, a tile of rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from forerun.backends.cpu import _native
from forerun.backends.cpu.backend import pack
from forerun.backends.torch.storage import DeviceCache, upload
from forerun.backends.torch.tiles import TILE_ROWS, padded
from forerun.batch import SlotTable
from forerun.pages import PAGE_TOKENS

BLOCK_KEYS = 128
_GROUP = 32
_NO_SCORE = -1e30  # finite, so that a block that a row does not see changes nothing for it


class Block(NamedTuple):
    entries: torch.Tensor  # [keys]. Where no row looks, it repeats one that is seen
    hidden: torch.Tensor  # [rows, 1, keys]


class Tile(NamedTuple):
    rows: slice
    blocks: list[Block]


class TorchBatch:
    def __init__(self, table: SlotTable, device: torch.device) -> None:
        self.packed: _native.Batch = pack(table)
        self.entries = upload(self.packed.cache_entries.astype(np.int64), device)
        self.tiles = _plan_tiles(table, self.packed, device)
        self.sliding = [TorchBatch(it, device) for it in table.sliding]
        self.steps: list[list[int]] = table.recurrence.steps.tolist() if table.recurrence else []

    def __getattr__(self, field: str) -> Any:
        return getattr(self.packed, field)


def _plan_tiles(table: SlotTable, batch: _native.Batch, device: torch.device) -> list[Tile]:
    tiles, starts = [], batch.token_starts
    for slot in range(len(table.fed)):
        for first in range(starts[slot], starts[slot + 1], TILE_ROWS):
            rows = slice(first, min(first + TILE_ROWS, starts[slot + 1]))
            tiles.append(Tile(rows, list(_blocks(table, batch, slot, rows, device))))
    return tiles


def _blocks(
    table: SlotTable, batch: _native.Batch, slot: int, rows: slice, device: torch.device
) -> Iterator[Block]:
    spans = batch.mask_offsets.reshape(-1, 2)[rows]
    ancestors = batch.ancestors.reshape(len(batch.ids), batch.tree_depth)[rows]
    cached, is_tree = table.cached[slot], batch.tree_depth and ancestors[0, 0] >= 0
    for first in range(spans.min() // BLOCK_KEYS * BLOCK_KEYS, spans.max(), BLOCK_KEYS):
        positions = np.arange(first, first + BLOCK_KEYS)
        seen = np.zeros((TILE_ROWS, BLOCK_KEYS), bool)
        seen[: len(spans)] = (spans[:, :1] <= positions) & (positions < spans[:, 1:])
        views = [(positions, seen)]
        if is_tree and positions[-1] >= cached:  # each node gathers its own ancestors into line
            depths = np.clip(positions - cached, 0, batch.tree_depth - 1)
            alone = np.eye(TILE_ROWS, dtype=bool)[..., None]
            views = [
                (np.where(positions < cached, positions, cached + own[depths]), seen & alone[row])
                for row, own in enumerate(ancestors)
            ]
        for places, visible in views:
            if (used := visible.any(0)).any():
                page, offset = np.divmod(np.where(used, places, places[used][0]), PAGE_TOKENS)
                entries = table.pages[slot, page] * PAGE_TOKENS + offset
                yield Block(upload(entries, device), upload(~visible[:, None], device))


def _turned(heads: torch.Tensor) -> torch.Tensor:
    """To an int8 cache's basis, or back: a Hadamard transform of each whole group of dimensions."""
    whole = heads.shape[-1] // _GROUP * _GROUP
    mixed = heads[..., :whole]
    for distance in (1, 2, 4, 8, 16):
        low, high = mixed.unflatten(-1, (whole // distance // 2, 2, distance)).unbind(-2)
        mixed = torch.stack([low + high, low - high], -2).flatten(-3)
    return torch.cat([mixed * _GROUP**-0.5, heads[..., whole:]], -1)


def store(kv: torch.Tensor, cache: DeviceCache, layer: int, entries: torch.Tensor) -> None:
    stored, most = cache.entries[layer], torch.finfo(torch.float16).max
    rows = kv.view(len(kv), len(stored), *stored.shape[2:]).transpose(0, 1)
    if (sizes := cache.sizes(layer)) is not None:
        rows = _turned(rows.clamp(-most, most))
        own = rows.abs().amax(-1, keepdim=True).clamp(2**-14, most).half()
        sizes.index_copy_(1, entries, own)
        rows = (rows * (127 / own.float())).round().clamp(-127, 127)
    elif stored.dtype == torch.float16:
        rows = rows.clamp(-most, most)
    stored.index_copy_(1, entries, rows.to(stored.dtype))


def attend(
    queries: torch.Tensor,
    layer: torch.Tensor,
    blocks: Sequence[Block],
    scale: float,
    sinks: torch.Tensor | None = None,
    sizes: torch.Tensor | None = None,
) -> torch.Tensor:
    """One tile's queries, [rows, heads * head_dim], over one layer of the cache."""
    _, _, kv_heads, head_dim = layer.shape
    tile = padded(queries).view(TILE_ROWS, kv_heads, -1, head_dim).transpose(0, 1).flatten(1, 2)
    tile = tile if sizes is None else _turned(tile)
    top = torch.full_like(tile[..., :1], _NO_SCORE)
    total, sums = torch.zeros_like(top), torch.zeros_like(tile)
    if sinks is not None:
        top, total = sinks.view(kv_heads, -1).repeat(1, TILE_ROWS)[..., None], total + 1
    for entries, hidden in blocks:
        stored = layer.index_select(1, entries).float().transpose(1, 2)
        if sizes is not None:
            stored = stored * (sizes.index_select(1, entries).float().transpose(1, 2) / 127)
        keys, values = stored[0], stored[-1]
        scores = (tile @ keys.mT * scale).unflatten(1, (TILE_ROWS, -1))
        scores = scores.masked_fill(hidden, -torch.inf).flatten(1, 2)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        fading, weights = (top - new_top).exp(), (scores - new_top).exp()
        total = total * fading + weights.sum(-1, keepdim=True)
        sums, top = sums * fading + weights @ values, new_top
    sums = sums if sizes is None else _turned(sums)
    attended: torch.Tensor = (sums / total.clamp(min=1)).unflatten(1, (TILE_ROWS, -1))
    return attended.transpose(0, 1).flatten(1)[: len(queries)]
