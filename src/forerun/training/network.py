"""What every kind of head has while it is trained in torch."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.models.rope import read_rope
from forerun.training.batches import Batch
from forerun.training.target import Target

WINDOW = 512  # a head is never asked to look further back than it was trained to
COMMON = 8192  # ids that the engine scores, with those that a request holds
_ROW_MULTIPLE = 128


class Step(NamedTuple):
    rows: Tensor  # of the batch, whose states it guesses
    states: Tensor  # normed, without the target's gains


class Network(ABC):
    """It reads and guesses the target's last state as normed but not yet scaled, which is far
    better conditioned than the state that the output layer reads."""

    going_on: Sequence[float]  # in training, the share of the drafts that reach each further depth
    final_norm: str

    def __init__(self, target: Target, config: dict[str, Any], device: torch.device) -> None:
        self.device, self.config, hidden = device, config, config["hidden_size"]
        embedding, output = target.tables()
        self._embedding = embedding.to(device)
        self.output = self._embedding if output is embedding else output.to(device)
        self._gains = target.weight("model.norm", (hidden,)).to(device) + target.model.norm_offset
        frequencies = read_rope(config, config["head_dim"]).frequencies
        self._frequencies = torch.tensor(frequencies).to(device)
        self._centre = output[:COMMON].float().mean(0).to(device)
        self._chooser = torch.Generator().manual_seed(0)
        self.compute_dtype = _fastest_type(device)
        self.weights = {
            name: weight.to(device).requires_grad_()
            for name, weight in self._first_weights(torch.Generator().manual_seed(0)).items()
        }

    @classmethod
    @abstractmethod
    def describe(cls, target: Target) -> dict[str, Any]:
        """Its own part of config.json."""

    @abstractmethod
    def __call__(self, batch: Batch, depth: int, going_on: Sequence[float] = ()) -> Iterator[Step]:
        """A draft starts at each scored row, and each depth is a step. By default all go on."""

    @abstractmethod
    def exported(self) -> dict[str, Tensor]:
        """As the engine reads them."""

    @abstractmethod
    def _first_weights(self, generator: torch.Generator) -> dict[str, Tensor]:
        """For a residual stream of unit size. A layer of the target's is no better a start."""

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

    @torch.no_grad()
    def restore(self, exported: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(exported[_stored_as(name)])
        self.weights[self.final_norm].div_(self._gains).nan_to_num_(0, 0, 0)

    def _stored(self, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scaled = {self.final_norm: self.weights[self.final_norm] * self._gains}
        return {
            _stored_as(name): it.detach().to("cpu", torch.bfloat16 if it.ndim > 1 else it.dtype)
            for name, it in {**self.weights, **scaled, **changes}.items()
        }

    def _go_on(self, batch: Batch, rows: Tensor, shares: Sequence[float]) -> Tensor:
        """Which of the drafts that end at these rows take a step more, of the first share."""
        go_on = batch.remaining[rows] > 0
        if shares:
            go_on &= torch.rand(len(rows), generator=self._chooser).to(self.device) < shares[0]
        return go_on

    def _first_layer(self, layer: str, generator: torch.Generator) -> dict[str, Tensor]:
        config, hidden = self.config, self.config["hidden_size"]
        queries, keys = (
            config[f"num_{it}_heads"] * config["head_dim"] for it in ("attention", "key_value")
        )
        shapes = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (config["intermediate_size"], hidden),
            "mlp.up_proj": (config["intermediate_size"], hidden),
            "mlp.down_proj": (hidden, config["intermediate_size"]),
        }
        weights = {f"{it}_layernorm": torch.ones(hidden) for it in ("input", "post_attention")}
        for name, shape in shapes.items():
            size = (0.1 if name.endswith(("o_proj", "down_proj")) else 1) / shape[1] ** 0.5
            weights[name] = torch.randn(shape, generator=generator) * size
        return {f"{layer}.{name}": it for name, it in weights.items()}

    def _finish(self, layer: str, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self._linear(attended, f"{layer}.self_attn.o_proj")
        normed = self._norm(x, f"{layer}.post_attention_layernorm")
        gates, ups = (self._linear(normed, f"{layer}.mlp.{it}_proj") for it in ("gate", "up"))
        return x + self._linear(functional.silu(gates) * ups, f"{layer}.mlp.down_proj")

    def _heads(self, x: Tensor, name: str) -> Tensor:
        return torch.unflatten(self._linear(x, name), 1, (-1, self.config["head_dim"]))

    def _turned(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self._frequencies
        cosines, sines = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        one, other = heads.chunk(2, -1)
        return torch.cat([one * cosines - other * sines, other * cosines + one * sines], -1)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return product(x, self.weights[name], self.weights.get(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str | None = None) -> Tensor:
        gains = self.weights[name] if name else None
        return functional.rms_norm(x.float(), x.shape[-1:], gains, self.config["rms_norm_eps"])


def attend(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor) -> Tensor:
    """Each has a row of heads for a token."""
    q, k, v = (it.transpose(0, 1)[None] for it in (queries, keys, values))
    attended = functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Padded to few shapes, since oneDNN compiles and keeps a kernel for each that it meets."""
    padded = functional.pad(x, (0, 0, 0, -len(x) % _ROW_MULTIPLE))
    return functional.linear(padded, weight, bias)[: len(x)]


def _stored_as(name: str) -> str:
    return name if name.endswith(".bias") else f"{name}.weight"


def _fastest_type(device: torch.device) -> torch.dtype:
    """A processor without bf16 instructions is several times slower in it."""
    if device.type != "cpu":
        return torch.bfloat16

    def seconds(dtype: torch.dtype) -> float:
        square, start = torch.ones(384, 384, dtype=dtype), time.perf_counter()
        functional.linear(square, square)
        return time.perf_counter() - start

    return min(torch.float32, torch.bfloat16, key=lambda it: min(seconds(it) for _ in range(4)))
