"""Recurrent layers, a step at a time. Each step has the same shapes in any batch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.contract import Bytes, RecurrentShape
from forerun.backends.torch.storage import bytes_of, set_bytes
from forerun.backends.torch.tiles import by_tiles
from forerun.batch import CARRY, NONE, ZEROS

Steps = list[list[int]]  # of a `Recurrence`


class DeviceRecurrentCache:
    """A row of the delta rule's log is its scaled keys, its values, its decays and its betas."""

    def __init__(
        self, device: torch.device, shape: RecurrentShape, layers: int, states: int, log_rows: int
    ) -> None:
        self.shape, self.layers = shape, layers
        heads = shape.value_heads, shape.key_dim, shape.value_dim
        self.conv_states = torch.empty(
            layers, states, shape.taps - 1, shape.channels, device=device
        )
        self.conv_log = torch.empty(layers, log_rows, shape.channels, device=device)
        self.delta_states = torch.empty(layers, states, *heads, device=device)
        self.delta_log = torch.empty(
            layers, log_rows, shape.log_floats - shape.channels, device=device
        )

    def replay(self, steps: NDArray[np.int32], /) -> None:
        for layer in range(self.layers):
            self._windows(steps.tolist(), layer, self.conv_log[layer, :0])
            if self.shape.value_heads:
                self._delta_steps(steps.tolist(), layer, self.delta_log[layer, :0], None)

    def read(self, state: int, /) -> Bytes:
        return bytes_of(self.conv_states[:, state], self.delta_states[:, state])

    def write(self, state: int, data: Bytes, /) -> None:
        set_bytes(data, self.conv_states[:, state], self.delta_states[:, state])

    def convolve(self, steps: Steps, layer: int, x: Tensor, weights: Tensor) -> Tensor:
        windows = torch.stack(self._windows(steps, layer, x))
        return sum((windows * weights[:-1]).unbind(1), weights[-1])

    def delta_rule(
        self, steps: Steps, layer: int, qkv: Tensor, gates: Tensor, rates: Tensor, biases: Tensor
    ) -> Tensor:
        shape = self.shape
        qk, values = qkv.tensor_split([2 * shape.key_heads * shape.key_dim], 1)
        qk = qk.unflatten(1, (2, shape.key_heads, shape.key_dim))
        squares = by_tiles(lambda tile: (tile * tile).sum(-1, keepdim=True), qk)
        queries, keys = (qk / (squares + 1e-6).sqrt()).unbind(1)
        b, a = gates.chunk(2, 1)
        softplus = (a + biases).clamp(min=0) + (-(a + biases).abs()).exp().log1p()
        rows = torch.cat(
            [keys.flatten(1), values, (-rates * softplus).exp(), 1 / (1 + (-b).exp())], 1
        )
        return torch.stack(self._delta_steps(steps, layer, rows, queries * shape.key_dim**-0.5))

    def _windows(self, steps: Steps, layer: int, x: Tensor) -> list[Tensor]:
        """For each token, the inputs that its convolution sees."""
        states, log, windows = self.conv_states[layer], self.conv_log[layer], []
        for token, logged, load, save in steps:
            if load != CARRY:
                past = torch.zeros_like(states[0]) if load == ZEROS else states[load]
            window = torch.cat([past, _row(x, token, log, logged)[None]])
            past = window[1:]
            windows += [window] * (token != NONE)
            if save != NONE:
                states[save] = past
        return windows

    def _delta_steps(
        self, steps: Steps, layer: int, rows: Tensor, queries: Tensor | None
    ) -> list[Tensor]:
        shape, outputs = self.shape, []
        states, log, heads = self.delta_states[layer], self.delta_log[layer], shape.value_heads
        numbers = torch.arange(heads, device=log.device)
        key_head = (
            numbers % shape.key_heads
            if shape.tiled_heads
            else numbers // (heads // shape.key_heads)
        )
        sizes = [shape.key_heads * shape.key_dim, heads * shape.value_dim, heads, heads]
        for token, logged, load, save in steps:
            if load != CARRY:
                state = torch.zeros_like(states[0]) if load == ZEROS else states[load]
            key, value, decay, beta = _row(rows, token, log, logged).split(sizes)
            key, state = key.view(-1, shape.key_dim, 1)[key_head], state * decay[:, None, None]
            delta = (value.view(heads, -1) - (state * key).sum(1)) * beta[:, None]
            state = state + key * delta[:, None]
            if queries is not None and token != NONE:
                outputs.append((state * queries[token, key_head, :, None]).sum(1).flatten())
            if save != NONE:
                states[save] = state
        return outputs


def _row(rows: Tensor, token: int, log: Tensor, logged: int) -> Tensor:
    """A step's input, which is logged if it should be."""
    if token == NONE:
        return log[logged]
    if logged != NONE:
        log[logged] = rows[token]
    return rows[token]
