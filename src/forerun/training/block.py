"""A DFlash drafter in torch, with a block at every scored row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from forerun.models.attention import SLIDING
from forerun.training.batches import Batch
from forerun.training.network import COMMON, WINDOW, Network, Step, attend
from forerun.training.target import Target

_SIZE, _LAYERS = 4, 1
_HEAD_DIM, _KV_SHARE = 64, 0.5
_MASK = 0  # any token will do, since only its place tells a block's first row from the rest
_AIMED_PAIRS, _AIMED_GAIN = 8, 2.0
_BLOCKS_AT_ONCE = 32  # in attention, where each is scored against all the others' keys


class BlockNetwork(Network):
    going_on, final_norm = (0.5, 0.6), "norm"

    @classmethod
    def describe(cls, target: Target) -> dict[str, Any]:
        model = target.model
        kv_heads = max(1, round(model.hidden * _KV_SHARE / _HEAD_DIM))
        return {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "block_size": _SIZE,
            "common_vocab_size": min(model.vocab_size, COMMON),
            "max_position_embeddings": model.max_positions,
            "num_target_layers": model.depth,
            "dflash_config": {
                "mask_token_id": _MASK,
                "target_layer_ids": [model.depth - 1],
                "input_embedding_scale": 2.0 ** -round(math.log2(target.embedding_size())),
            },
            "num_hidden_layers": _LAYERS,
            "intermediate_size": 128 * math.ceil(model.hidden / 96),
            "num_attention_heads": _SIZE * kv_heads,
            "num_key_value_heads": kv_heads,
            "head_dim": _HEAD_DIM,
            "attention_bias": True,
            "rope_theta": 10_000.0,
            "layer_types": [SLIDING] * _LAYERS,
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "is_causal": False,
        }

    def __call__(self, batch: Batch, depth: int, going_on: Sequence[float] = ()) -> Iterator[Step]:
        roots, size = batch.scored, self.config["block_size"]
        blocks = [torch.arange(len(roots), device=self.device)]  # that reach each depth
        for level in range(min(depth, size - 1) - 1):
            own = blocks[-1]
            blocks.append(own[self._go_on(batch, roots[own] + level, going_on[level:])])
        wanted = torch.cat([own * size + row for row, own in enumerate(blocks, 1)])
        in_order, order = wanted.sort()

        ids = torch.full((len(roots), size), _MASK, device=self.device)
        ids[:, 0] = batch.tokens[roots]
        scale = self.config["dflash_config"]["input_embedding_scale"]
        x = self._embedding[ids.flatten()].float() * scale
        context = self._norm(self._linear(batch.states, "fc"), "hidden_norm")
        every = torch.arange(len(x), device=self.device)
        for at in range(layers := self.config["num_hidden_layers"]):
            layer, rows = f"layers.{at}", in_order if at == layers - 1 else every
            x = self._finish(layer, x[rows], self._attend(layer, batch, context, x, rows))
        states = self._norm(x, self.final_norm)[order.argsort()].split([len(it) for it in blocks])
        for level, (own, guessed) in enumerate(zip(blocks, states, strict=True)):
            if len(own):
                yield Step(roots[own] + level, guessed)

    def exported(self) -> dict[str, Tensor]:
        """DFlash reads the last state with its gains."""
        return self._stored({"fc": (self.weights["fc"] / self._gains).nan_to_num(0, 0, 0)})

    @torch.no_grad()
    def restore(self, exported: Mapping[str, Tensor]) -> None:
        super().restore(exported)
        self.weights["fc"].mul_(self._gains)

    def _first_weights(self, generator: torch.Generator) -> dict[str, Tensor]:
        hidden = self.config["hidden_size"]
        weights = {
            "fc": torch.eye(hidden),
            "hidden_norm": torch.ones(hidden),
            self.final_norm: torch.full((hidden,), 0.7),  # an unsure guess is a short vector
        }
        for at in range(self.config["num_hidden_layers"]):
            weights |= self._first_layer(layer := f"layers.{at}", generator)
            for name in (f"{layer}.self_attn.{it}_proj" for it in "qkvo"):
                weights[f"{name}.bias"] = torch.zeros(len(weights[name]))
            weights |= {f"{layer}.self_attn.{it}_norm": torch.ones(_HEAD_DIM) for it in "qk"}
        self._aim(weights, "layers.0.self_attn")
        return weights

    def _aim(self, weights: dict[str, Tensor], attention: str) -> None:
        """A mask knows the newest token and state only through attention, which is slow to find
        them. So each query head starts by looking a fixed way back, with RoPE's fastest pairs."""
        is_aimed = torch.arange(_HEAD_DIM // 2) < _AIMED_PAIRS
        size = self.config["block_size"]
        behind = {
            "q": torch.arange(self.config["num_attention_heads"]) % size + 1,
            "k": torch.zeros(self.config["num_key_value_heads"]),
        }
        for name, places in behind.items():
            angles = -places[:, None] * self._frequencies.cpu()
            turned = torch.cat([angles.cos() * is_aimed, angles.sin() * is_aimed], 1)
            weights[f"{attention}.{name}_proj.bias"] = 8 * turned.flatten()
            weights[f"{attention}.{name}_proj"] *= 0.1
            weights[f"{attention}.{name}_norm"] *= _AIMED_GAIN

    def _attend(self, layer: str, batch: Batch, context: Tensor, x: Tensor, rows: Tensor) -> Tensor:
        """For these ascending `rows` of `x`. Each sees its block and the context before that."""

        def turned(source: Tensor, name: str, positions: Tensor) -> Tensor:
            heads = self._heads(source, f"{layer}.self_attn.{name}_proj")
            normed = self._norm(heads, f"{layer}.self_attn.{name}_norm").to(heads.dtype)
            return self._turned(normed, positions)

        size, normed = self.config["block_size"], self._norm(x, f"{layer}.input_layernorm")
        every = torch.arange(len(x), device=self.device)
        anchors = batch.positions[batch.scored].repeat_interleave(size)
        places, starts = anchors + every % size, every.new_tensor(batch.starts)
        # Runs of blocks within one sample.
        firsts = torch.searchsorted(batch.scored, starts).tolist()
        runs = [
            (sample, first * size, min(first + _BLOCKS_AT_ONCE, firsts[sample + 1]) * size)
            for sample in range(len(firsts) - 1)
            for first in range(firsts[sample], firsts[sample + 1], _BLOCKS_AT_ONCE)
        ]
        # Split once: the gradient of each separate slice would be as large as the whole.
        lengths, widths = starts.diff().tolist(), [stop - start for _, start, stop in runs]
        counts = torch.searchsorted(rows, every.new_tensor([0, *(it[2] for it in runs)])).diff()
        values = f"{layer}.self_attn.v_proj"
        true_keys = turned(context, "k", batch.positions).split(lengths)
        true_values = self._heads(context, values).split(lengths)
        attended, window = [], self.config["sliding_window"]
        for (sample, start, stop), own, queries, own_keys, own_values in zip(
            runs,
            rows.split(counts.tolist()),
            turned(normed[rows], "q", places[rows]).split(counts.tolist()),
            turned(normed, "k", places).split(widths),
            self._heads(normed, values).split(widths),
            strict=True,
        ):
            stored = torch.arange(known := int(anchors[stop - 1]), device=self.device)
            earlier = (stored < anchors[own, None]) & (stored > places[own, None] - window)
            seen = torch.cat([earlier, own[:, None] // size == every[start:stop] // size], 1)
            keys = torch.cat([true_keys[sample][:known], own_keys])
            attended.append(
                attend(queries, keys, torch.cat([true_values[sample][:known], own_values]), seen)
            )
        return torch.cat(attended)
