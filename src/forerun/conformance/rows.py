"""The pre-process, and the operations that take no weights of a matrix."""

import random
from typing import Any, cast

import numpy as np

from forerun.backends.contract import Backend, Links, Ops, OptionalOps, Tensor
from forerun.batch import Slot, SlotTable
from forerun.conformance import reference_ops
from forerun.conformance.checking import close, noise, rowwise, same, steady
from forerun.pages import PAGE_TOKENS, pages_for

_TOLERANCE = 1e-5


def check_preprocess(backend: Backend) -> None:
    chooser = random.Random(0)
    for count, window, first_seen in ((1, 0, 0), (5, 0, 1), (70, 9, 1)):
        slots = [_random_slot(chooser) for _ in range(count)]
        batch = backend.preprocess(SlotTable.of(slots, window, first_seen))
        ids: list[int] = []
        outputs: list[int] = []
        positions, spans, entries = [], [], []
        for slot in slots:
            depths: list[int] = []
            for parent in slot.parents or range(-1, len(slot.tokens) - 1):
                depths.append(depths[parent] + 1 if parent >= 0 else 0)
            for column in range(slot.held, len(slot.tokens)):
                end, place = slot.cached + depths[column] + 1, slot.cached + column
                ids.append(slot.tokens[column])
                positions.append(end - 1)
                spans += [max(first_seen, end - window if window else 0), end]
                entries.append(slot.pages[place // PAGE_TOKENS] * PAGE_TOKENS + place % PAGE_TOKENS)
            outputs += range(len(ids) - slot.outputs, len(ids))
        same("the ids", batch.ids.tolist(), ids)
        same("the positions", batch.positions.tolist(), positions)
        same("the mask offsets", batch.mask_offsets.tolist(), spans)
        same("the cache entries", batch.cache_entries.tolist(), entries)
        same("the output rows", batch.output_rows.tolist(), outputs)


def _random_slot(chooser: random.Random) -> Slot:
    is_draft, cached = chooser.random() < 0.6, chooser.randrange(100)
    tokens = [chooser.randrange(2**24) for _ in range(chooser.randint(1, 40))]
    pages = chooser.sample(range(2**20), pages_for(cached + len(tokens)))
    parents = [chooser.randint(max(0, at - 3), at) for at in range(len(tokens) - 1)]
    held = chooser.choice([0, chooser.randrange(len(tokens))]) if is_draft else 0
    outputs = chooser.randint(0, len(tokens) - held)
    return Slot(tokens, cached, pages, outputs, [-1, *parents] if is_draft else None, held)


def check_norms(backend: Backend) -> float:
    x, weights = noise(21, 1100) * 30, noise(1100)
    whole = rowwise(backend, lambda ops, x: ops.rms_norm(x, weights, 1e-5), 1100)
    error = close(
        "rms_norm", steady(whole, x), reference_ops.rms_norm(x, weights, 1e-5), _TOLERANCE
    )

    x, own = noise(21, 130), noise(3, 24)
    heads = rowwise(backend, lambda ops, x: ops.norm_heads(x, own, 0.5), 130)
    expected = np.hstack(
        [reference_ops.rms_norm(x[:, :72].reshape(21, 3, 24), own, 0.5).reshape(21, 72), x[:, 72:]]
    )
    return max(error, close("norm_heads", steady(heads, x), expected, _TOLERANCE))


def check_arithmetic(backend: Backend) -> float:
    def summed(ops: Any, x: Tensor) -> Tensor:
        return ops.add(ops.scale(x, 2.5), x)

    x = noise(21, 2200) * 4
    error = close("add and scale", steady(rowwise(backend, summed, 2200), x), 3.5 * x, _TOLERANCE)
    gated = rowwise(backend, lambda ops, x: cast(OptionalOps, ops).geglu(x), 2200)
    return max(error, close("geglu", steady(gated, x), reference_ops.geglu(x), _TOLERANCE))


def check_rope(backend: Backend, interleaved: bool) -> float:
    """Two heads of four turn, over 20 of their 24 dimensions."""
    x, frequencies, cached = noise(21, 96), np.geomspace(1, 1e-4, 10, dtype=np.float32), 70_000

    def forward(ops: Ops, x: Tensor) -> Tensor:
        return ops.rope(x, ops.rotations(frequencies, 1.25), 2, 24, interleaved)

    run = rowwise(backend, forward, 96)
    found, expected = run(x, cached), x.astype(np.float64).reshape(21, 4, 24)
    same("a row's bits in two batches", run(x[7:8], cached + 7), found[7:8])
    angles = np.arange(cached, cached + 21, dtype=np.float32)[:, None] * frequencies
    expected[:, :2, :20] = 1.25 * reference_ops.rope(expected[:, :2, :20], angles, interleaved)
    return close("rope", found, expected.reshape(21, 96), _TOLERANCE)


def check_states(backend: Backend) -> None:
    states, x = backend.states(12, 40), noise(2, 5, 40)

    def forward(ops: Ops, x: Tensor) -> Tensor:
        ops.remember(x, states)
        return ops.output_rows(ops.join(x, ops.recall(states)))

    def links(recalled: list[int], remembered: list[int]) -> Links:
        return Links(np.array(recalled, np.int32), np.array(remembered, np.int32))

    run = rowwise(backend, forward, 40)
    found = run(x[0], 0, 5, links([-1, 7, 3, 7, 0], [7, 3, 11, 0, 5]))
    recalled = np.vstack([np.zeros(40), x[0, [0, 1, 0, 3]]])
    same("the rows recalled within a pass", found, np.hstack([x[0], recalled]))
    states.copy([11, 5], [1, 2])
    same(
        "the rows of a pass with no output",
        run(x[1, :1], 0, 0, links([0], [9])),
        x[0, :0].repeat(2, 1),
    )
    found = run(x[1, 1:], 0, 3, links([0, 1, 2, 9], [4, 6, 8, 10]))
    recalled = np.vstack([x[0, [2, 4]], x[1, 0]])
    same("the rows recalled after a copy", found, np.hstack([x[1, 2:], recalled]))


def check_soft_cap(backend: Backend) -> float:
    x = noise(21, 77) * np.array([[0.1], [30], [1e4]] * 7, np.float32)
    found = steady(rowwise(backend, lambda ops, x: cast(OptionalOps, ops).soft_cap(x, 30.0), 77), x)
    return close("soft cap", found, 30 * np.tanh(x.astype(np.float64) / 30), 1e-5)


def check_position_scale(backend: Backend) -> float:
    x = noise(40, 77)
    run = rowwise(
        backend, lambda ops, x: cast(OptionalOps, ops).scale_by_position(x, 50, 0.3, 16), 77
    )
    expected, found = x.astype(np.float64), run(x, 10)
    expected[:, :50] *= 1 + 0.3 * np.log(1 + np.arange(10, 50)[:, None] // 16)
    same("a row's bits in two batches", run(x[22:23], 32), found[22:23])
    return close("scaled columns", found, expected, 1e-6)


def check_block_conv(backend: Backend) -> float:
    """Three taps, and four groups of 300 channels. No slot may see the one before it."""
    rows, weights, lengths = noise(21, 1212), noise(3, 1200), (7, 1, 2, 11)

    def forward(ops: Any) -> Tensor:
        both = ops.input(1212)
        x, corrections = ops.slice_heads(both, 1, 0, 1200), ops.slice_heads(both, 1, 1200, 12)
        return ops.block_conv(x, corrections, weights)

    slots = [Slot([0] * length, 9, [page], 0) for page, length in enumerate(lengths)]
    found = backend.record(forward)(backend.preprocess(SlotTable.of(slots)), rows).numpy()
    kernels = weights + rows[:, 1200:].reshape(21, 3, 4).repeat(300, 2).astype(np.float64)
    expected = [
        sum(kernels[row, tap] * rows[row - tap, :1200] for tap in range(min(earlier + 1, 3)))
        for row, earlier in enumerate(at for length in lengths for at in range(length))
    ]
    return close("block_conv", found, expected, _TOLERANCE)
