"""The contract's operations, run one by one."""

import numpy as np
import torch
from torch import Tensor

from forerun.backends.contract import Activation, Floats, Glu, Links, Routing
from forerun.backends.torch.attention import TorchBatch, attend, store
from forerun.backends.torch.matrix import DeviceMatrix
from forerun.backends.torch.recurrent import DeviceRecurrentCache
from forerun.backends.torch.storage import DeviceCache, DeviceStates, upload
from forerun.backends.torch.tiles import by_tiles, combine, multiply, normalize


class TorchOps:
    """For one pass. Every tensor between operations is in float32."""

    def __init__(
        self,
        device: torch.device,
        compute_dtype: torch.dtype,
        batch: TorchBatch,
        rows: Floats | None,
        links: Links | None,
    ) -> None:
        self.experts_read: list[int] = []
        self._device, self._compute_dtype, self._batch = device, compute_dtype, batch
        self._rows, self._links = rows, links

    def input(self, width: int) -> Tensor:
        assert self._rows is not None
        return upload(self._rows, self._device)

    def embed(self, table: DeviceMatrix) -> Tensor:
        return table.floats(self._index(self._batch.ids)).float()

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return normalize(x, weight, epsilon)

    def norm_heads(self, x: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        heads, rest = x.tensor_split([weights.numel()], 1)
        normed = normalize(heads.unflatten(1, weights.shape), weights, epsilon)
        return self.join(normed.flatten(1), rest)

    def linear(self, x: Tensor, matrix: DeviceMatrix, residual: Tensor | None = None) -> Tensor:
        y = multiply(x, matrix, self._compute_dtype)
        return y if residual is None else y + residual

    def rotations(self, frequencies: Tensor, scale: float) -> Tensor:
        angles = upload(self._batch.positions, self._device)[:, None, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()]) * scale

    def rope(
        self, x: Tensor, rotations: Tensor, heads: int, head_dim: int, interleaved: bool
    ) -> Tensor:
        (cosines, sines), pairs, y = rotations, rotations.shape[-1], x.clone()
        turning = y[:, : heads * head_dim].view(len(x), heads, head_dim)[..., : 2 * pairs]
        one, other = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, 2)
        one[:], other[:] = one * cosines - other * sines, other * cosines + one * sines
        return y

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], 1)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        routing: Routing,
        bias: Tensor,
        gate_up: DeviceMatrix,
        down: DeviceMatrix,
        residual: Tensor,
        glu: Glu | None = None,
        scales: Tensor | None = None,
    ) -> Tensor:
        """PyTorch has no grouped product for every device, so the host must see the choices."""
        picks, weights = _route(scores, routing, bias)
        weights = weights if scales is None else weights * scales[picks]
        chosen = picks.flatten().cpu().numpy()
        results = x.new_empty(len(chosen), down.outputs)
        experts = np.unique(chosen).tolist()
        for expert in experts:
            places = self._index(np.flatnonzero(chosen == expert))
            inner = multiply(x[places // routing.chosen], gate_up, self._compute_dtype, expert, glu)
            results[places] = multiply(inner, down, self._compute_dtype, expert)
        self.experts_read.append(len(experts))
        weighted = results.view(*picks.shape, down.outputs) * weights[..., None]
        return sum(weighted.unbind(1), residual)

    mixture = experts

    def linear_heads(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        heads = enumerate(x.split(matrix.inputs, 1))
        return torch.cat([multiply(it, matrix, self._compute_dtype, head) for head, it in heads], 1)

    def slice_heads(self, x: Tensor, heads: int, start: int, width: int) -> Tensor:
        return torch.unflatten(x, 1, (heads, -1))[..., start : start + width].flatten(1)

    def join_heads(self, left: Tensor, right: Tensor, heads: int) -> Tensor:
        return torch.cat([it.unflatten(1, (heads, -1)) for it in (left, right)], 2).flatten(1)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * (2 / (1 + (x * (-2 / cap)).exp()) - 1)

    def scale_by_position(self, x: Tensor, columns: int, beta: float, period: int) -> Tensor:
        factors = (1 + beta * np.log1p(self._batch.positions // period)).astype(np.float32)
        return self.join(x[:, :columns] * upload(factors, self._device)[:, None], x[:, columns:])

    def recall(self, states: DeviceStates) -> Tensor:
        assert self._links is not None
        index = self._index(self._links.recalled)
        return states.rows[index.clamp(min=0)].masked_fill(index[:, None] < 0, 0)

    def remember(self, x: Tensor, states: DeviceStates) -> None:
        assert self._links is not None
        states.rows[self._index(self._links.remembered)] = x

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def geglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, 1)
        return combine(gate, up, Glu("gelu"))

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return x * _activate(gates, activation)

    def block_conv(self, x: Tensor, corrections: Tensor, weights: Tensor) -> Tensor:
        starts = self._batch.token_starts
        earlier = self._index(np.arange(len(x)) - np.repeat(starts[:-1], np.diff(starts)))[:, None]
        each = weights.numel() // corrections.shape[1]
        kernels = weights + corrections.repeat_interleave(each, 1).view(len(x), *weights.shape)
        sums = torch.zeros_like(x)
        for tap, kernel in enumerate(kernels.unbind(1)):
            sums += kernel * x.roll(tap, 0).masked_fill(earlier < tap, 0)
        return sums

    def short_conv(
        self,
        x: Tensor,
        cache: DeviceRecurrentCache,
        layer: int,
        weights: Tensor,
        activation: Activation,
    ) -> Tensor:
        return _activate(cache.convolve(self._batch.steps, layer, x, weights), activation)

    def gated_delta(
        self,
        qkv: Tensor,
        gates: Tensor,
        cache: DeviceRecurrentCache,
        layer: int,
        rates: Tensor,
        biases: Tensor,
    ) -> Tensor:
        return cache.delta_rule(self._batch.steps, layer, qkv, gates, rates, biases)

    def store(self, kv: Tensor, cache: DeviceCache, layer: int) -> None:
        store(kv, cache, layer, self._batch.entries)

    def attention(self, qkv: Tensor, cache: DeviceCache, layer: int, scale: float) -> Tensor:
        return self.layer_attention(qkv, cache, layer, scale, None, True, None)

    def layer_attention(
        self,
        x: Tensor,
        cache: DeviceCache,
        layer: int,
        scale: float,
        sliding: int | None,
        stores: bool,
        sinks: Tensor | None,
    ) -> Tensor:
        batch, stored = (
            self._batch if sliding is None else self._batch.sliding[sliding],
            cache.entries[layer],
        )
        if stores:
            x, kv = x.tensor_split([-stored[:, 0].numel()], 1)
            store(kv, cache, layer, batch.entries)
        sizes = cache.sizes(layer)
        return torch.cat(
            [attend(x[rows], stored, it, scale, sinks, sizes) for rows, it in batch.tiles]
        )

    def output_rows(self, x: Tensor) -> Tensor:
        return x[self._index(self._batch.output_rows)]

    def _index(self, array: np.ndarray) -> Tensor:
        return upload(array.astype(np.int64), self._device)


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return x
    return (x if activation == "silu" else 1) / (1 + (-x).exp())


def _route(scores: Tensor, routing: Routing, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts, the best first, and their weights."""
    if routing.sigmoid:
        probabilities = 1 / (1 + (-scores).exp())
    else:
        probabilities = (scores - scores.amax(1, keepdim=True)).exp()
        probabilities = probabilities / _sums(probabilities)
    ranks = (probabilities + bias).view(len(scores), routing.groups, len(bias) // routing.groups)
    totals = ranks.sort(descending=True).values[..., :2].sum(-1)
    weak = totals.argsort(descending=True, stable=True).argsort() >= routing.chosen_groups
    ranks = ranks.masked_fill(weak[..., None], -torch.inf).flatten(1)
    picks = ranks.argsort(descending=True, stable=True)[:, : routing.chosen]
    weights = probabilities.gather(1, picks)
    if routing.normalize:
        weights = weights / _sums(weights).clamp(min=1e-12)
    return picks, weights * routing.scale


def _sums(x: Tensor) -> Tensor:
    return by_tiles(lambda tile: tile.sum(1, keepdim=True), x)
