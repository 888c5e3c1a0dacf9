"""Recurrent layers: a chunk must match the reference, and every other way must have its bits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from forerun.backends.contract import (
    Activation,
    Backend,
    Floats,
    Ops,
    OptionalOps,
    RecurrentBackend,
    RecurrentShape,
    Tensor,
)
from forerun.batch import CARRY, NONE, ZEROS, Recurrence, Slot, SlotTable
from forerun.conformance.checking import Array, close, noise, rowwise, same, steady
from forerun.recurrent import tree_steps

# No size fills its vectors or its tiles.
SHAPES = {
    "convolution": RecurrentShape(1100, 3),
    "delta rule": RecurrentShape(2 * 2 * 24 + 4 * 40, 4, 2, 4, 24, 40),
    "delta rule, tiled heads": RecurrentShape(2 * 2 * 8 + 6 * 8, 2, 2, 6, 8, 8, tiled_heads=True),
}
_TOKENS = 14
_PARENTS = [-1, 0, 0, 2, 1, 3, 3, 6]
_PATH = [0, 2, 3, 6, 7]

Steps = Sequence[tuple[int, int, int, int]]


class _Rig:
    """Two layers, of which the second takes the same input, so that a replay must cover both."""

    def __init__(self, backend: Backend, shape: RecurrentShape) -> None:
        self._backend, self.shape, heads = backend, shape, shape.value_heads
        self.cache = cast(RecurrentBackend, backend).recurrent_cache(shape, 2, 4, len(_PARENTS))
        self.weights = noise(shape.taps + 1, shape.channels)
        self.rates, self.biases = np.exp(2 * noise(heads) - 2), 3 * noise(heads, seed=1)
        self.gating = noise(2 * heads, shape.channels) / np.float32(shape.channels**0.5)
        if heads:
            self._gating = backend.matrix("f32", *self.gating.shape)
            self._gating.fill(0, 0, self.gating)
        self._pass = backend.record(self._forward)

    def run(self, rows: Floats, *slots: Steps) -> Floats:
        fed = [sum(step[0] != NONE for step in steps) for steps in slots]
        table = SlotTable.of([Slot([0] * count, 0, [0], 0) for count in fed])
        starts = np.cumsum([0, *map(len, slots)], dtype=np.int32)
        recurrence = Recurrence(np.concatenate(slots, dtype=np.int32), starts)
        batch = self._backend.preprocess(replace(table, recurrence=recurrence))
        return self._pass(batch, np.ascontiguousarray(rows)).numpy().copy()

    def _forward(self, ops: Ops) -> Tensor:
        ops = cast(OptionalOps, ops)
        x, outputs = ops.input(self.shape.channels), []
        for layer in range(2):
            if self.shape.value_heads:
                qkv = ops.short_conv(x, self.cache, layer, self.weights, "silu")
                gates = ops.linear(x, self._gating)
                outputs.append(
                    ops.gated_delta(qkv, gates, self.cache, layer, self.rates, self.biases)
                )
            else:
                outputs.append(ops.short_conv(x, self.cache, layer, self.weights, "none"))
        return ops.join(*outputs)

    def reference(self, rows: Floats) -> Array:
        shape, x = self.shape, rows.astype(np.float64)
        padded = np.pad(x, [(shape.taps - 1, 0), (0, 0)])
        terms = [padded[at:][: len(x)] * it for at, it in enumerate(self.weights[:-1])]
        y: Array = np.sum(terms, 0) + self.weights[-1]
        if not (heads := shape.value_heads):
            return y
        qk, values = np.split(y * _sigmoid(y), [2 * shape.key_heads * shape.key_dim], 1)
        qk = qk.reshape(len(x), 2, shape.key_heads, -1)
        qk /= np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6)
        group = heads // shape.key_heads
        qk = np.tile(qk, (group, 1)) if shape.tiled_heads else np.repeat(qk, group, 2)
        b, a = np.split(x @ self.gating.T, 2, 1)
        decays = np.exp(-self.rates * np.logaddexp(0, a + self.biases))
        state, outputs = np.zeros((heads, shape.key_dim, shape.value_dim)), []
        for (query, key), value, decay, beta in zip(qk, values, decays, _sigmoid(b), strict=True):
            state *= decay[:, None, None]
            error = value.reshape(heads, -1) - np.einsum("hk,hkv->hv", key, state)
            state += np.einsum("h,hk,hv->hkv", beta, key, error)
            outputs.append(np.einsum("hk,hkv->hv", query, state).flatten() / shape.key_dim**0.5)
        return np.array(outputs)


def check_recurrence(backend: Backend, shape: RecurrentShape) -> float:
    rig, text = _Rig(backend, shape), noise(_TOKENS, shape.channels)
    whole = rig.run(text, _chunk(0, _TOKENS, ZEROS, {0: 0, 5: 1}))
    error = close("a chunk", whole, np.tile(rig.reference(text), 2), 1e-4)
    two = rig.run(
        np.concatenate([text[6:8], text[1:]]), _chunk(0, 2, 1, {}), _chunk(2, _TOKENS - 1, 0, {})
    )
    same("a chunk and its rest from saved states", two, np.concatenate([whole[6:8], whole[1:]]))

    nodes, log = noise(len(_PARENTS), shape.channels, seed=1), range(len(_PARENTS))[::-1]
    nodes[_PATH] = text[6:11]
    tree = rig.run(nodes, tree_steps(1, log, _PARENTS, 0, 0))
    same("a chunk and a tree's path", tree[_PATH], whole[6:11])
    same(
        "a tree and its later nodes alone",
        rig.run(nodes[5:], tree_steps(1, log, _PARENTS, 5, 0)),
        tree[5:],
    )

    steps = [
        (NONE, log[_PATH[at]], *rest) for at, _, *rest in _chunk(0, len(_PATH), 1, {1: 2, 4: 1})
    ]
    rig.cache.replay(np.array(steps, np.int32))
    same("a chunk and its rest after a commit", rig.run(text[11:], _chunk(0, 3, 1, {})), whole[11:])
    same("a chunk and its rest from a snapshot", rig.run(text[8:], _chunk(0, 6, 2, {})), whole[8:])
    return error


def check_gates(backend: Backend) -> float:
    rows, column, errors = 4 * noise(21, 77), backend.matrix("f32", 1, 77), []
    column.fill(0, 0, np.eye(1, 77, dtype=np.float32))

    def gated(activation: Activation, is_one: bool) -> Floats:
        def forward(ops: Ops, x: Tensor) -> Tensor:
            return cast(OptionalOps, ops).gate(
                x, ops.linear(x, column) if is_one else x, activation
            )

        return steady(rowwise(backend, forward, 77), rows)

    factors: dict[Activation, Array] = {
        "none": rows,
        "sigmoid": _sigmoid(rows),
        "silu": rows * _sigmoid(rows),
    }
    for activation, factor in factors.items():
        errors.append(close(activation, gated(activation, False), rows * factor, 1e-5))
    return max(
        *errors, close("one gate", gated("sigmoid", True), rows * _sigmoid(rows[:, :1]), 1e-5)
    )


def _chunk(first: int, count: int, state: int, saves: dict[int, int]) -> Steps:
    return [(first + at, NONE, CARRY if at else state, saves.get(at, NONE)) for at in range(count)]


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result
