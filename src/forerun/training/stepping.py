"""The default head in torch, unrolled over several steps as the engine will run it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.models.heads.trained import ARCHITECTURE, HINT, HINT_CENTRE, LAYOUT
from forerun.training.batches import Batch
from forerun.training.network import COMMON, WINDOW, Network, Step, attend
from forerun.training.target import Target

_LAYER = LAYOUT["layer"]


class _Entries(NamedTuple):
    keys: Tensor
    values: Tensor


class SteppingNetwork(Network):
    going_on, final_norm = (0.25, 0.6), LAYOUT["final_norm"]

    @classmethod
    def describe(cls, target: Target) -> dict[str, Any]:
        """One narrow Llama layer, whatever the model's family."""
        model, head_dim = target.model, target.model.attention.head_dim
        kv_heads = max(1, round(model.hidden / (4 * head_dim)))
        return {
            "architectures": [ARCHITECTURE],
            "draft_vocab_size": min(model.vocab_size, COMMON),
            "intermediate_size": 128 * math.ceil(model.hidden / 96),
            "num_attention_heads": 2 * kv_heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
            "rope_theta": 100_000.0,
            "sliding_window": WINDOW,
        }

    def __call__(self, batch: Batch, depth: int, going_on: Sequence[float] = ()) -> Iterator[Step]:
        """A chain sees true entries up to its start, and then its own."""
        x = self._inputs(batch.tokens, batch.states.roll(1, 0))
        true = self._entries(x, batch.positions)
        roots = rows = batch.scored
        x, hints = x[rows], self._hints(batch)
        own: list[_Entries] = []
        for level in range(depth):
            attended = self._attend(batch, x, roots, rows, true, own)
            x = self._finish(_LAYER, x + self._linear(hints[rows], HINT), attended)
            yield Step(rows, self._norm(x, self.final_norm))
            go_on = self._go_on(batch, rows, going_on[level:])
            if level == depth - 1 or not go_on.any():
                return
            roots, rows = roots[go_on], rows[go_on] + 1
            x = self._inputs(batch.tokens[rows], x[go_on])
            own = [_Entries(keys[go_on], values[go_on]) for keys, values in own]
            own.append(self._entries(x, batch.positions[rows]))

    def exported(self) -> dict[str, Tensor]:
        norms = {
            LAYOUT[f"{it}_norm"]: torch.ones_like(self._gains) for it in ("embedding", "state")
        }
        return self._stored(norms | {HINT_CENTRE: self._centre})

    def _first_weights(self, generator: torch.Generator) -> dict[str, Tensor]:
        hidden = self.config["hidden_size"]
        return {
            LAYOUT["projection"]: torch.eye(hidden).repeat(1, 2) / 2,
            HINT: torch.eye(hidden) / 2,
            self.final_norm: torch.full((hidden,), 0.7),  # an unsure guess is a short vector
        } | self._first_layer(_LAYER, generator)

    def _inputs(self, tokens: Tensor, previous: Tensor) -> Tensor:
        both = torch.cat([self._norm(self._embedding[tokens]), self._norm(previous)], 1)
        return self._linear(both, LAYOUT["projection"]).float()

    def _hints(self, batch: Batch) -> Tensor:
        ids, which = batch.voted.unique(return_inverse=True)
        rows = self._norm(self.output[ids] - self._centre)
        return functional.embedding_bag(
            which, rows, batch.first_votes, mode="sum", per_sample_weights=batch.shares
        )

    def _entries(self, x: Tensor, positions: Tensor) -> _Entries:
        normed = self._norm(x, f"{_LAYER}.input_layernorm")
        keys, values = (self._heads(normed, f"{_LAYER}.self_attn.{it}_proj") for it in "kv")
        return _Entries(self._turned(keys, positions), values)

    def _attend(
        self,
        batch: Batch,
        x: Tensor,
        roots: Tensor,
        rows: Tensor,
        true: _Entries,
        own: list[_Entries],
    ) -> Tensor:
        normed = self._norm(x, f"{_LAYER}.input_layernorm")
        queries = self._turned(
            self._heads(normed, f"{_LAYER}.self_attn.q_proj"), batch.positions[rows]
        )
        cuts = torch.searchsorted(roots, roots.new_tensor(batch.starts))
        counts, lengths = cuts.diff().tolist(), roots.new_tensor(batch.starts).diff().tolist()
        # Split once: the gradient of each separate slice would be as large as the whole.
        keys, values = (
            zip(first.split(lengths), *(it.split(counts) for it in later), strict=True)
            for first, *later in zip(true, *own, strict=True)
        )
        places = (batch.positions[it, None].split(counts) for it in (roots, rows))
        attended = []
        for query, key, value, root, place in zip(
            queries.split(counts), keys, values, *places, strict=True
        ):
            if len(query):
                stored = torch.arange(len(key[0]), device=self.device)
                seen = (
                    (stored > 0)
                    & (stored <= root)
                    & (stored > place - self.config["sliding_window"])
                )
                itself = torch.eye(len(query), dtype=torch.bool, device=self.device)
                mask = torch.cat([seen, *[itself] * len(own)], 1)
                attended.append(attend(query, torch.cat(key), torch.cat(value), mask))
        return torch.cat(attended)
