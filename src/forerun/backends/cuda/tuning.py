"""Times a product's tilings on the GPU at hand.

Tilings may compile to instructions that round differently. One is used only if it has given the
reference tiling's float32 bits, so timing decides how fast a result comes and never what it is.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton

from forerun.backends.contract import Glu
from forerun.backends.cuda import tilings
from forerun.backends.cuda.buffers import Rows, Value
from forerun.backends.cuda.findings import Finding
from forerun.backends.cuda.gpu import Gpu, Launch
from forerun.backends.cuda.matmul import ExpertTiles, Meeting, Tiling, product
from forerun.backends.torch.matrix import DeviceMatrix

SECONDS = 40.0  # which leaves the rest of a minute to compile what has to be
_COMPARED = 8192  # leading outputs, since all of a vocabulary's would take gigabytes
_MAX_BOUND = 512  # larger batches use its tiles
_TRIED_EXPERTS = 8


class Use(NamedTuple):
    """With its matrix, all that a product's kernel depends on."""

    given: torch.dtype
    added: torch.dtype | None = None
    picks_per_input: int = 0  # of experts
    glu: Glu | None = None


class Tuner:
    def __init__(self, gpu: Gpu) -> None:
        self.meeting = Meeting.on(gpu.device)
        self.refused = 0  # tilings that gave other bits
        self._gpu = gpu
        self._chosen: dict[tuple[object, ...], Tiling] = {}
        self.allow(0)

    def allow(self, seconds: float) -> None:
        """From the next trial. A product then gets the first tiling that agrees, and is left for a
        later start to tune."""
        self._seconds, self._start = seconds, 0.0

    def choose(self, matrix: DeviceMatrix, use: Use, bound: int) -> Tiling:
        shape = matrix.format, matrix.count, matrix.rows, matrix.inputs, matrix.gated
        tried = tilings.EXPERT_ROWS if use.picks_per_input else min(bound, _MAX_BOUND)
        key = *shape, matrix.bias is None, *use, tried
        if key not in self._chosen:
            options = tilings.candidates(self._gpu, matrix, tried, bool(use.picks_per_input))
            timer = self._gpu.timer
            self._chosen[key] = (
                self._tuned(matrix, use, tried, options, key, timer) if timer else options[0]
            )
        # Spreading changes no sum, and the meeting has room only for the batch that was tried.
        return (
            self._chosen[key] if bound <= _MAX_BOUND else self._chosen[key]._replace(spread=False)
        )

    def _tuned(
        self,
        matrix: DeviceMatrix,
        use: Use,
        bound: int,
        options: list[Tiling],
        key: tuple[object, ...],
        timer: Callable[[Launch], float],
    ) -> Tiling:
        reference = tilings.reference(self._gpu, matrix, bool(use.picks_per_input))
        finding = Finding(self._gpu, *key)
        if known := {repr(it): it for it in (*options, reference)}.get(finding.read() or ""):
            return known
        self._start = self._start or time.monotonic()
        out, launch_with = self._trial(matrix, use, bound)
        out = out[:, :_COMPARED]
        launch_with(reference)()
        expected = out.clone()
        times: dict[Tiling, float] = {}
        if not expected.isfinite().all() or (expected == expected[0]).all():
            return reference  # such weights would let any order of sums pass
        for tiling in options:
            if times and time.monotonic() - self._start > self._seconds:
                return min(times, key=times.__getitem__)
            out.fill_(torch.nan)
            try:
                launch_with(tiling)()
            except triton.OutOfResources:
                continue
            if out.equal(expected):
                times[tiling] = timer(launch_with(tiling))
            else:
                self.refused += 1
        finding.write(repr(best := min(times, key=times.__getitem__, default=reference)))
        return best

    def _trial(
        self, matrix: DeviceMatrix, use: Use, bound: int
    ) -> tuple[torch.Tensor, Callable[[Tiling], Launch]]:
        """The product of noise, and where it goes."""
        device, tiles = self._gpu.device, None
        generator = torch.Generator(device).manual_seed(0)
        if use.picks_per_input:
            count = min(matrix.count, _TRIED_EXPERTS)
            experts, picks = (
                torch.arange(it, device=device).int() for it in (count, count * bound)
            )
            tiles, bound = ExpertTiles(experts, picks, count, use.picks_per_input), len(picks)
        live = torch.tensor([bound], dtype=torch.int32, device=device)
        noise = torch.randn(bound, matrix.inputs, generator=generator, device=device)
        x = Value(noise.to(use.given), Rows(bound, bound, live))
        out = torch.empty(bound, matrix.outputs, device=device)
        added = None if use.added is None else torch.zeros_like(out, dtype=use.added)
        compute_dtype = self._gpu.compute_dtype
        return out, lambda tiling: product(
            x, matrix, added, out, compute_dtype, tiling, self.meeting, tiles, use.glu
        )
