"""A recorded pass: one graph for each size of batch, all over the same buffers."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton

from forerun.backends.contract import Floats, Links
from forerun.backends.cuda.buffers import Buffers, Rows, Value
from forerun.backends.cuda.gpu import Gpu, Stopwatch
from forerun.backends.cuda.logits import CudaLogits
from forerun.backends.cuda.ops import Planner, Workspace
from forerun.backends.cuda.packing import CudaBatch
from forerun.backends.cuda.questions import Asker
from forerun.backends.cuda.tilings import MIN_ROWS
from forerun.backends.cuda.tuning import Tuner
from forerun.backends.tape import Tape
from forerun.backends.torch.matrix import DeviceMatrix
from forerun.backends.torch.storage import upload
from forerun.batch import Batch


class Size(NamedTuple):
    tokens: int
    outputs: int


class _Plan(NamedTuple):
    replay: Callable[[], None]
    result: Value


class CudaPass:
    def __init__(self, gpu: Gpu, tuner: Tuner, asker: Asker, tape: Tape) -> None:
        self._gpu, self._tuner, self._asker, self._tape = gpu, tuner, asker, tape
        self._stopwatch = Stopwatch(gpu)
        self._space: Workspace | None = None
        self._capacity = Size(0, 0)
        self._plans: dict[Size, _Plan] = {}

    @property
    def seconds(self) -> float:
        return self._stopwatch.seconds

    def __call__(
        self, batch: Batch, rows: Floats | None = None, links: Links | None = None
    ) -> CudaLogits:
        assert isinstance(batch, CudaBatch)
        size, device = Size(bound_of(batch.tokens), bound_of(batch.outputs)), self._gpu.device
        with self._gpu.current():
            space = self._space_for(size, batch)
            if rows is not None:
                space.given[: batch.tokens] = upload(rows, device)
            if links is not None:
                space.links[:, : batch.tokens] = upload(np.stack(links), device)
            with self._stopwatch.lap():
                result = self._run(size, space)
            count = batch.outputs if result.rows.live is batch.packed.output_count else batch.tokens
            if not count:  # nothing will be copied back, and the planner is timing this pass
                self._gpu.wait()
            logits = result.data[:count].float()
            return CudaLogits(self._gpu, self._asker, logits, space.experts_read)

    def warm_up(self, size: Size, largest: Size, empty: CudaBatch) -> None:
        """Compiles and captures now what requests would wait for, over buffers that never move."""
        with self._gpu.current():
            self._asker.reserve(self._run(size, self._space_for(largest, empty)).width)

    def _run(self, size: Size, space: Workspace) -> Value:
        if plan := self._plans.get(size):
            plan.replay()
            return plan.result
        tokens = Rows(size.tokens, self._capacity.tokens, space.packed.token_count)
        outputs = Rows(size.outputs, self._capacity.outputs, space.packed.output_count)
        planner = Planner(space, tokens, outputs)
        result = planner.plain(self._tape.play(planner, planner.keep_only))
        self._plans[size] = _Plan(self._gpu.replayable(planner.launches), result)
        return result

    def _space_for(self, size: Size, batch: CudaBatch) -> Workspace:
        capacity = Size(*map(max, size, self._capacity))
        old = self._space if capacity == self._capacity else None
        if (
            old
            and old.packed is batch.packed
            and old.steps is batch.steps
            and all(map(operator.is_, old.sliding, batch.sliding))
        ):
            return old
        self._gpu.wait()  # a graph must not be running when it is dropped
        self._plans.clear()
        self._space, old, self._capacity = None, None, capacity
        steps, device = self._tape.steps, self._gpu.device
        width = next((step.arguments[0] for step in steps if step.name == "input"), 0)
        layers = sum(step.name in ("experts", "mixture") for step in steps)
        self._space = Workspace(
            self._gpu,
            self._tuner,
            self._compute_dtype(),
            batch.packed,
            batch.sliding,
            batch.steps,
            Buffers(device),
            torch.empty(capacity.tokens, width, device=device),
            torch.zeros(2, capacity.tokens, dtype=torch.int32, device=device),
            torch.zeros(layers, dtype=torch.int32, device=device),
            {},
        )
        return self._space

    def _compute_dtype(self) -> torch.dtype:
        """Activations are as precise as the first weights, which are the embedding's."""
        arguments = (it for step in self._tape.steps for it in step.arguments)
        first = next((it for it in arguments if isinstance(it, DeviceMatrix)), None)
        return (first.float_type or self._gpu.compute_dtype) if first else torch.float32


def bound_of(rows: int) -> int:
    """Inert rows are nearly free, so a few sizes serve."""
    return max(MIN_ROWS, int(triton.next_power_of_2(rows)))


def sizes_up_to(largest: Size) -> list[Size]:
    """The smallest first, which gives decoding the first of the time for tuning."""
    bounds = [MIN_ROWS << it for it in range((largest.tokens // MIN_ROWS).bit_length())]
    return [Size(a, b) for a in bounds for b in bounds if b <= min(a, largest.outputs)]
