"""Recurrent layers. A program takes one slot's steps over a tile of the state, held in registers.

A replay launches the very kernel that a pass does, since another compilation could sum in another
order. Programs that share a key each log it, with the same bits, so none waits for another.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from forerun import batch
from forerun.backends.contract import RecurrentShape
from forerun.backends.cuda.gpu import Gpu, Launch, launch
from forerun.backends.torch.recurrent import DeviceRecurrentCache
from forerun.backends.torch.storage import upload

_CARRY = tl.constexpr(batch.CARRY)
_CHANNELS = tl.constexpr(256)
_COLUMNS = tl.constexpr(32)


def flatten(recurrence: batch.Recurrence) -> NDArray[np.int32]:
    """The count of slots, where each one's steps begin and the last one's end, and the steps."""
    steps, starts = recurrence
    return np.concatenate(
        [len(starts) - 1, 1 + len(starts) + 4 * starts, steps], None, dtype=np.int32
    )


class CudaRecurrentCache(DeviceRecurrentCache):
    def __init__(
        self, gpu: Gpu, shape: RecurrentShape, layers: int, states: int, log_rows: int
    ) -> None:
        super().__init__(gpu.device, shape, layers, states, log_rows)
        self._gpu = gpu

    def replay(self, steps: NDArray[np.int32], /) -> None:
        with self._gpu.current():
            words = flatten(batch.Recurrence(steps, np.array([0, len(steps)], np.int32)))
            table, unused = upload(words, self._gpu.device), self.conv_log
            layers = range(self.layers)
            self.conv_launch(table, 1, layers, unused, unused, unused, False)()
            if self.shape.value_heads:
                self.delta_launch(table, 1, layers, unused, unused, unused, unused, unused)()

    def conv_launch(
        self,
        table: Tensor,
        slots: int,
        layers: range,
        x: Tensor,
        weights: Tensor,
        out: Tensor,
        silu: bool,
    ) -> Launch:
        channels, taps = self.shape.channels, self.shape.taps
        return launch(
            _convolve,
            (slots, triton.cdiv(channels, _CHANNELS.value), len(layers)),
            *(table, x, weights, out, self.conv_states, self.conv_log, layers.start, int(silu)),
            STATES=self.conv_states.shape[1],
            LOG_ROWS=self.conv_log.shape[1],
            WIDTH=channels,
            TAPS=taps,
            RING=triton.next_power_of_2(taps),
        )

    def delta_launch(
        self,
        table: Tensor,
        slots: int,
        layers: range,
        qkv: Tensor,
        gates: Tensor,
        rates: Tensor,
        biases: Tensor,
        out: Tensor,
    ) -> Launch:
        shape = self.shape
        return launch(
            _delta_rule,
            (slots, shape.value_heads * triton.cdiv(shape.value_dim, _COLUMNS.value), len(layers)),
            *(
                table,
                qkv,
                gates,
                rates,
                biases,
                out,
                self.delta_states,
                self.delta_log,
                layers.start,
            ),
            STATES=self.delta_states.shape[1],
            LOG_ROWS=self.delta_log.shape[1],
            KEY_HEADS=shape.key_heads,
            HEADS=shape.value_heads,
            KEY_DIM=shape.key_dim,
            VALUE_DIM=shape.value_dim,
            TILED=shape.tiled_heads,
            KEYS=triton.next_power_of_2(shape.key_dim),
        )


@triton.jit
def _step(table: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    token, logged = tl.load(table + at).to(tl.int64), tl.load(table + at + 1).to(tl.int64)
    return token, logged, tl.load(table + at + 2).to(tl.int64), tl.load(table + at + 3).to(tl.int64)


@triton.jit(do_not_specialize=["first_layer", "silu"])
def _convolve(
    table: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    log: tl.tensor,
    first_layer: tl.tensor,
    silu: tl.tensor,
    STATES: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    slot, layer = tl.program_id(0), (first_layer + tl.program_id(2)).to(tl.int64)
    if slot >= tl.load(table):
        return
    columns = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    inside = columns < WIDTH
    log += layer * LOG_ROWS * WIDTH + columns
    states += layer * STATES * (TAPS - 1) * WIDTH + columns[None, :]
    # The latest inputs, in a ring. A row's tap is its place in the window, the oldest first.
    ring, taps = tl.zeros((RING, _CHANNELS), tl.float32), tl.arange(0, RING)[:, None]
    for at in range(tl.load(table + 1 + slot), tl.load(table + 2 + slot), 4):
        token, logged, load, save = _step(table, at)
        if load != _CARRY:
            is_stored = (load >= 0) & (taps < TAPS - 1) & inside[None, :]
            ring = tl.load(states + (load * (TAPS - 1) + taps) * WIDTH, is_stored, 0.0)
        if token >= 0:
            newest = tl.load(x + token * WIDTH + columns, inside, 0.0)
            tl.store(log + logged * WIDTH, newest, inside & (logged >= 0))
        else:
            tl.debug_barrier()
            newest = tl.load(log + logged * WIDTH, inside, 0.0)
        ring = tl.where(taps == TAPS - 1, newest[None, :], ring)
        if token >= 0:
            total = tl.load(weights + TAPS * WIDTH + columns, inside, 0.0)
            for tap in tl.static_range(TAPS):
                row = tl.sum(tl.where(taps == tap, ring, 0.0), 0)
                total += row * tl.load(weights + tap * WIDTH + columns, inside, 0.0)
            total = tl.where(silu != 0, total / (1 + tl.exp(-total)), total)
            tl.store(out + token * WIDTH + columns, total, inside)
        taps = (taps + RING - 1) % RING
        if save >= 0:
            tl.debug_barrier()
            is_kept = (taps < TAPS - 1) & inside[None, :]
            tl.store(states + (save * (TAPS - 1) + taps) * WIDTH, ring, is_kept)


@triton.jit
def _unit(vector: tl.tensor) -> tl.tensor:
    return vector / tl.sqrt(tl.sum(vector * vector) + 1e-6)


@triton.jit(do_not_specialize=["first_layer"])
def _delta_rule(
    table: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    log: tl.tensor,
    first_layer: tl.tensor,
    STATES: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    slot, layer = tl.program_id(0), (first_layer + tl.program_id(2)).to(tl.int64)
    if slot >= tl.load(table):
        return
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_WIDTH: tl.constexpr = HEADS * VALUE_DIM
    LOG_WIDTH: tl.constexpr = KEY_WIDTH + VALUE_WIDTH + 2 * HEADS
    head, tile = tl.program_id(1) % HEADS, tl.program_id(1) // HEADS
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    dims, columns = tl.arange(0, KEYS), tile * _COLUMNS + tl.arange(0, _COLUMNS)
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    keys, values = key_head * KEY_DIM + dims, head * VALUE_DIM + columns
    inside = is_dim[:, None] & is_column[None, :]
    states += ((layer * STATES * HEADS + head) * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[
        None, :
    ]
    state = tl.zeros((KEYS, _COLUMNS), tl.float32)
    for at in range(tl.load(table + 1 + slot), tl.load(table + 2 + slot), 4):
        token, logged, load, save = _step(table, at)
        if load != _CARRY:
            state = tl.load(states + load * KEY_DIM * VALUE_WIDTH, inside & (load >= 0), 0.0)
        row, entry = (
            qkv + token * (2 * KEY_WIDTH + VALUE_WIDTH),
            log + (layer * LOG_ROWS + logged) * LOG_WIDTH,
        )
        scalars = entry + KEY_WIDTH + VALUE_WIDTH + head
        if token >= 0:
            key = _unit(tl.load(row + KEY_WIDTH + keys, is_dim, 0.0))
            value = tl.load(row + 2 * KEY_WIDTH + values, is_column, 0.0)
            a = tl.load(gates + (2 * token + 1) * HEADS + head) + tl.load(biases + head)
            softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
            decay = tl.exp(-tl.load(rates + head) * tl.where(a < -10, tl.exp(a), softplus))
            beta = 1 / (1 + tl.exp(-tl.load(gates + 2 * token * HEADS + head)))
            if logged >= 0:
                tl.store(entry + keys, key, is_dim)
                tl.store(entry + KEY_WIDTH + values, value, is_column)
                tl.store(scalars, decay)
                tl.store(scalars + HEADS, beta)
        else:
            tl.debug_barrier()
            key = tl.load(entry + keys, is_dim, 0.0)
            value = tl.load(entry + KEY_WIDTH + values, is_column, 0.0)
            decay, beta = tl.load(scalars), tl.load(scalars + HEADS)
        state *= decay
        state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * beta)[None, :]
        if token >= 0:
            query = _unit(tl.load(row + keys, is_dim, 0.0)) * KEY_DIM**-0.5
            tl.store(
                out + token * VALUE_WIDTH + values, tl.sum(state * query[:, None], 0), is_column
            )
        if save >= 0:
            tl.store(states + save * KEY_DIM * VALUE_WIDTH, state, inside)
