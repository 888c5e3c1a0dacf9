"""GPTQ and AWQ. Both store a matrix transposed, as qweight, qzeros and scales."""

import numpy as np

from forerun.backends.contract import Bytes, Floats
from forerun.models.quantized.integers import IntegerTensor
from forerun.models.quantized.packing import awq_columns, unpack, words_for
from forerun.models.quantized.parts import Parts
from forerun.models.quantized.scales import SCALE_TYPES
from forerun.models.quantized.schemes import Scheme


class _TransposedTensor(IntegerTensor):
    def _open_groups(self, parts: Parts, scheme: Scheme, bits: int) -> int:
        """Gives their span."""
        (rows, inputs), self._scales = parts.shape, parts.need("scales", *SCALE_TYPES)
        for span in [inputs, *(size for _, size in scheme.blocks)]:
            if self._scales.shape == (groups := -(-inputs // span), rows):
                self._points = parts.need("qzeros", "I32", shape=(groups, words_for(rows, bits)))
                return span
        raise parts.misshapen("scales", self._scales)

    def scales(self, start: int, stop: int) -> Floats:
        return self._scales.mapped()[:, start:stop].T.astype(np.float32, order="C")


class AwqTensor(_TransposedTensor):
    """AutoAWQ's GEMM version, whose words run along the outputs."""

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        rows, inputs = parts.shape
        self._words = parts.need("qweight", "I32", shape=(inputs, words_for(rows, 4)))
        super().__init__(parts, 4, self._open_groups(parts, scheme, 4), symmetric=False)

    def codes(self, start: int, stop: int) -> Bytes:
        return awq_columns(self._words.mapped(), start, stop)

    def zero_points(self, start: int, stop: int) -> Bytes:
        return awq_columns(self._points.mapped(), start, stop)


class GptqTensor(_TransposedTensor):
    """Its weights' words run along the inputs, and its zero points' along the outputs."""

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        (rows, inputs), self._words = parts.shape, parts.need("qweight", "I32")
        fitting = [it for it in scheme.bits if self._words.shape == (words_for(inputs, it), rows)]
        if not fitting:
            raise parts.misshapen("qweight", self._words)
        self.bits, self._is_lowered = fitting[0], scheme.lowered_zero_points
        span, symmetric = self._open_groups(parts, scheme, self.bits), scheme.may_be_symmetric
        if symmetric and scheme.may_have_zero_points:
            self.shape = parts.shape
            symmetric = bool((self.zero_points(0, rows) == 1 << self.bits - 1).all())
        super().__init__(parts, self.bits, span, symmetric, "g_idx" if scheme.may_reorder else None)

    def codes(self, start: int, stop: int) -> Bytes:
        return unpack(self._words.mapped()[:, start:stop].T, self.bits, self.shape[1])

    def zero_points(self, start: int, stop: int) -> Bytes:
        first, bits = start // 32 * 32, self.bits  # 32 values always end with a word
        words = self._points.mapped()[:, words_for(first, bits) : words_for(stop, bits)]
        if self._is_lowered and bits != 3:
            # GPTQModel lowers a whole word at once, so a zero borrows from its neighbour.
            words = words + np.int32((2**32 - 1) // (2**bits - 1))
        points = unpack(words, bits, stop - first)[:, start - first :].T
        if self._is_lowered and bits == 3:
            points = (points + np.uint8(1)) & np.uint8(7)
        return points
