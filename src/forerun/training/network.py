"""The head in torch, unrolled over several steps as the engine will run it."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.models.heads.trained import HINT, HINT_CENTRE, LAYOUT
from forerun.models.rope import read_rope
from forerun.training.batches import Batch
from forerun.training.target import Target

_LAYER = LAYOUT["layer"]
_ROW_MULTIPLE = 128


class Step(NamedTuple):
    rows: Tensor  # of the batch, whose states it guesses
    states: Tensor  # normed, without the target's gains


class _Entries(NamedTuple):
    keys: Tensor
    values: Tensor


class Network:
    """It reads and guesses the target's last state as normed but not yet scaled, which is far
    better conditioned than the state that the output layer reads."""

    def __init__(self, target: Target, config: dict[str, Any], device: torch.device) -> None:
        self.device, self.config, hidden = device, config, config["hidden_size"]
        embedding, output = target.tables()
        self._embedding = embedding.to(device)
        self.output = self._embedding if output is embedding else output.to(device)
        self._gains = target.weight("model.norm", (hidden,)).to(device) + target.model.norm_offset
        self._frequencies = torch.tensor(read_rope(config, config["head_dim"]).frequencies).to(
            device
        )
        self._centre = output[: config["draft_vocab_size"]].float().mean(0).to(device)
        self._chooser = torch.Generator().manual_seed(0)
        self.compute_dtype = _fastest_type(device)
        self.weights = {
            name: weight.to(device).requires_grad_()
            for name, weight in _first_weights(config).items()
        }

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(
            self.device.type, torch.bfloat16, self.compute_dtype == torch.bfloat16
        )

    def scorer(self, ids: Tensor | slice) -> Tensor:
        """The matrix from states to those ids' logits. No softmax notices that it is centred, and
        bf16 then keeps more of the differences."""
        return ((self.output[ids] - self._centre) * self._gains).to(self.compute_dtype)

    def likeliest(self, states: Tensor) -> Tensor:
        slabs = (states * self._gains).split(_ROW_MULTIPLE)
        table = self.output.to(self.compute_dtype)
        return torch.cat([product(it.to(self.compute_dtype), table).argmax(1) for it in slabs])

    def exported(self) -> dict[str, Tensor]:
        """As the engine reads them."""
        own, ones = self.weights, torch.ones_like(self._gains)
        tensors = own | {
            LAYOUT["embedding_norm"]: ones,
            LAYOUT["state_norm"]: ones.clone(),
            LAYOUT["final_norm"]: own[LAYOUT["final_norm"]] * self._gains,
            HINT_CENTRE: self._centre,
        }
        return {
            f"{name}.weight": it.detach().to("cpu", torch.bfloat16 if it.ndim > 1 else it.dtype)
            for name, it in tensors.items()
        }

    @torch.no_grad()
    def restore(self, exported: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(exported[f"{name}.weight"])
        self.weights[LAYOUT["final_norm"]].div_(self._gains).nan_to_num_(0, 0, 0)

    def __call__(self, batch: Batch, depth: int, going_on: Sequence[float] = ()) -> Iterator[Step]:
        """A chain starts at each scored row. It sees true entries up to there, and then its own.
        `going_on` gives the share of the chains that take each further step; all by default."""
        x = self._inputs(batch.tokens, batch.states.roll(1, 0))
        true = self._entries(x, batch.positions)
        roots = rows = batch.scored
        x, hints = x[rows], self._hints(batch)
        own: list[_Entries] = []
        for level in range(depth):
            attended = self._attend(batch, x, roots, rows, true, own)
            x = self._finish(x + product(hints[rows], self.weights[HINT]), attended)
            yield Step(rows, self._norm(x, LAYOUT["final_norm"]))
            go_on = batch.remaining[rows] > 0
            if level < len(going_on):
                lots = torch.rand(len(rows), generator=self._chooser).to(self.device)
                go_on &= lots < going_on[level]
            if level == depth - 1 or not go_on.any():
                return
            roots, rows = roots[go_on], rows[go_on] + 1
            x = self._inputs(batch.tokens[rows], x[go_on])
            own = [_Entries(keys[go_on], values[go_on]) for keys, values in own]
            own.append(self._entries(x, batch.positions[rows]))

    def _inputs(self, tokens: Tensor, previous: Tensor) -> Tensor:
        both = torch.cat([self._norm(self._embedding[tokens]), self._norm(previous)], 1)
        return product(both, self.weights[LAYOUT["projection"]]).float()

    def _hints(self, batch: Batch) -> Tensor:
        ids, which = batch.voted.unique(return_inverse=True)
        rows = self._norm(self.output[ids] - self._centre)
        return functional.embedding_bag(
            which, rows, batch.first_votes, mode="sum", per_sample_weights=batch.shares
        )

    def _entries(self, x: Tensor, positions: Tensor) -> _Entries:
        normed = self._norm(x, f"{_LAYER}.input_layernorm")
        values = self._linear(normed, "self_attn.v_proj").unflatten(
            1, (-1, self.config["head_dim"])
        )
        return _Entries(self._turned(self._linear(normed, "self_attn.k_proj"), positions), values)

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
        queries = self._turned(self._linear(normed, "self_attn.q_proj"), batch.positions[rows])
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
                parts = (
                    it.transpose(0, 1)[None] for it in (query, torch.cat(key), torch.cat(value))
                )
                mask = torch.cat([seen, *[itself] * len(own)], 1)
                result = functional.scaled_dot_product_attention(
                    next(parts), next(parts), next(parts), mask, enable_gqa=True
                )
                attended.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(attended)

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self._linear(attended, "self_attn.o_proj")
        normed = self._norm(x, f"{_LAYER}.post_attention_layernorm")
        gates, ups = (self._linear(normed, f"mlp.{it}_proj") for it in ("gate", "up"))
        return x + self._linear(functional.silu(gates) * ups, "mlp.down_proj")

    def _turned(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self._frequencies
        cosines, sines = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        one, other = x.unflatten(1, (-1, self.config["head_dim"])).chunk(2, -1)
        return torch.cat([one * cosines - other * sines, other * cosines + one * sines], -1)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return product(x, self.weights[f"{_LAYER}.{name}"])

    def _norm(self, x: Tensor, name: str | None = None) -> Tensor:
        gains = self.weights[name] if name else None
        return functional.rms_norm(x.float(), x.shape[1:], gains, self.config["rms_norm_eps"])


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Padded to few shapes, since oneDNN compiles and keeps a kernel for each that it meets."""
    padded = functional.pad(x, (0, 0, 0, -len(x) % _ROW_MULTIPLE))
    return functional.linear(padded, weight)[: len(x)]


def _first_weights(config: dict[str, Any]) -> dict[str, Tensor]:
    """For a residual stream of unit size. A layer of the target's is no better a start."""
    hidden, width = config["hidden_size"], config["intermediate_size"]
    queries, keys = (
        config[f"num_{it}_heads"] * config["head_dim"] for it in ("attention", "key_value")
    )
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    weights = {
        LAYOUT["projection"]: torch.eye(hidden).repeat(1, 2) / 2,
        HINT: torch.eye(hidden) / 2,
        LAYOUT["final_norm"]: torch.full((hidden,), 0.7),  # an unsure guess is a short vector
        f"{_LAYER}.input_layernorm": torch.ones(hidden),
        f"{_LAYER}.post_attention_layernorm": torch.ones(hidden),
    }
    generator = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        size = (0.1 if name.endswith(("o_proj", "down_proj")) else 1) / shape[1] ** 0.5
        weights[f"{_LAYER}.{name}"] = torch.randn(shape, generator=generator) * size
    return weights


def _fastest_type(device: torch.device) -> torch.dtype:
    """A processor without bf16 instructions is several times slower in it."""
    if device.type != "cpu":
        return torch.bfloat16

    def seconds(dtype: torch.dtype) -> float:
        square, start = torch.ones(384, 384, dtype=dtype), time.perf_counter()
        functional.linear(square, square)
        return time.perf_counter() - start

    return min(torch.float32, torch.bfloat16, key=lambda it: min(seconds(it) for _ in range(4)))
