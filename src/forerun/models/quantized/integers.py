"""Integer weights, each (code - zero point) * scale, whichever way a format stores them."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from forerun.backends.contract import Bytes, Floats, Format
from forerun.backends.levels import GROUP, LAYOUTS, Levels
from forerun.models.quantized.parts import Parts
from forerun.models.quantized.scales import apply


class IntegerTensor(ABC):
    """A group of `span` inputs shares a scale and a zero point."""

    def __init__(
        self, parts: Parts, bits: int, span: int, symmetric: bool, indices: str | None = None
    ) -> None:
        """A symmetric tensor's zero points are all its middle code. `indices` names the part that
        may give each input's group."""
        self.shape: tuple[int, ...] = parts.shape
        self.dtype = f"{'int' if symmetric else 'uint'}{bits}"
        self.bits, self.span, self.symmetric = bits, span, symmetric
        self.order: NDArray[np.int32] | None = None
        self.layout = _layout(bits, symmetric) if parts.shape[1] % GROUP == 0 else None
        self._groups = _stored_groups(parts, indices, span) if indices else None
        if self._groups is None:  # `_runs` has the group of each run of GROUP columns
            self._runs: NDArray[np.integer] = np.arange(0, parts.shape[1], GROUP) // span
            self.layout = self.layout if span % GROUP == 0 else None
        elif self.layout:
            order = self._groups.argsort(kind="stable").astype(np.int32)
            runs = self._groups[order].reshape(-1, GROUP)
            self._runs = runs[:, 0].copy()
            if (runs[:, 0] != runs[:, -1]).any():
                self.layout = None
            elif (np.diff(order) < 0).any():
                self.order = order

    @abstractmethod
    def codes(self, start: int, stop: int) -> Bytes:
        """[rows, inputs], from zero up."""

    @abstractmethod
    def scales(self, start: int, stop: int) -> Floats:
        """[rows, groups]."""

    @abstractmethod
    def zero_points(self, start: int, stop: int) -> Bytes:
        """[rows, groups]. Only a tensor that is not symmetric is asked."""

    def read(self, start: int, stop: int) -> Bytes:
        return self.codes(start, min(stop, self.shape[0]))

    def floats(self, start: int, stop: int) -> Floats:
        stop = min(stop, self.shape[0])
        weights, scales = self.codes(start, stop).astype(np.float32), self.scales(start, stop)
        steps = (np.subtract, self._zeros(start, stop, scales)), (np.multiply, scales)
        for operation, values in steps:
            if self._groups is None:
                apply(operation, weights, values.astype(np.float32), self.span)
            else:
                apply(operation, weights, values.take(self._groups, 1), 1)
        return weights

    def levels(self, start: int, stop: int) -> Levels:
        assert self.layout
        layout, stop = LAYOUTS[self.layout], min(stop, self.shape[0])
        codes, scales = self.codes(start, stop), self.scales(start, stop)
        codes = codes if self.order is None else codes.take(self.order, 1)
        zeros, factors = self._zeros(start, stop, scales), [scales]
        if layout.offsets:
            with np.errstate(invalid="ignore", over="ignore"):  # which the matrix then refuses
                factors.append(-scales * zeros)
        elif (shifts := np.uint8(layout.grid.index(0)) - zeros).any():
            codes = codes + shifts.take(self._runs, 1).repeat(GROUP, 1)
        return Levels(np.ascontiguousarray(codes), np.stack(factors, -1).take(self._runs, 1))

    def _zeros(self, start: int, stop: int, scales: Floats) -> Bytes:
        if self.symmetric:
            return np.full(scales.shape, 1 << self.bits - 1, np.uint8)
        return self.zero_points(start, stop)


def _layout(bits: int, symmetric: bool) -> Format | None:
    """A signed layout holds any zero point if it has a bit to spare."""
    if bits + (not symmetric) <= 4:
        return "int4"
    return "q4_1" if bits == 4 else "q8_0" if symmetric else None


def _stored_groups(parts: Parts, suffix: str, span: int) -> NDArray[np.int32] | None:
    """None where the groups are consecutive."""
    inputs = parts.shape[1]
    if not parts.find(suffix):
        return None
    groups = parts.need(suffix, "I32", "I64", shape=(inputs,)).whole()
    if (groups == -1).all() or (groups == np.arange(inputs) // span).all():  # -1 was never set
        return None
    if groups.min() < 0 or groups.max() > (inputs - 1) // span:
        raise parts.error(suffix, "names a group that has no scale")
    return groups.astype(np.int32)
