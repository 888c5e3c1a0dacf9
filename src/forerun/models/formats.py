"""Which format a matrix takes, given how it is stored and what its backend has."""

import re
from collections.abc import Sequence
from typing import Literal, cast

from forerun.backends.contract import Backend, Format
from forerun.backends.levels import LAYOUTS
from forerun.models.stack import BLOCK_FORMATS, Stack
from forerun.models.tensors import FLOAT_TYPES

Quantization = Literal["int8", "int4"] | None

# What int4 is made of, on a backend that weighs inputs.
_FOUR_BITS: Format = "fit4"
_FIVE_BITS: Format = "q5_0"
_SIX_BITS: Format = "fit6"
_LAYER = re.compile(r"layers\.(\d+)\.")


class Formats:
    def __init__(self, backend: Backend, depth: int) -> None:
        self._layouts: frozenset[str] = getattr(backend, "layouts", frozenset())
        self._reorders: bool = getattr(backend, "reorders_inputs", False)
        self._weighs: bool = getattr(backend, "weighs_inputs", False)
        self._fine_int8: Format = getattr(backend, "fine_int8", "int8")
        self._depth = depth

    def choose(
        self,
        stacks: Sequence[Stack],
        each: int,
        quantization: Quantization,
        keeps_mxfp4: bool = False,
    ) -> Format:
        """For a matrix whose experts `each` have that many of the stacks."""
        if keeps_mxfp4 and all(stack.dtype == "mxfp4" for stack in stacks):
            return "mxfp4"
        formats = {self._alone(stack, quantization) for stack in stacks}
        orders = [stack.kind[2] for stack in stacks]  # an expert's parts share their inputs
        are_aligned = orders[::each] == orders[each - 1 :: each]
        if len(formats) == 1 and are_aligned:
            return formats.pop()
        if quantization == "int4" and are_aligned:  # in int8 the small parts would double
            return self._by_need(stacks[0]) if self._weighs else "int4"
        # One expert in floats must not make all the others as large.
        are_floats = [format in FLOAT_TYPES for format in formats]
        return "f32" if (any if len(stacks) == each else all)(are_floats) else "int8"

    def for_table(self, stack: Stack, quantization: Quantization) -> Format:
        """Four bits cost the embedding and the output layer far more than other layers."""
        if quantization and stack.dtype in FLOAT_TYPES:
            return _SIX_BITS if quantization == "int4" and self._weighs else self._fine_int8
        return self._alone(stack, "int8" if quantization else None)

    def keeps_levels(self, stack: Stack, format: Format) -> bool:
        return format == stack.layout == self._holder(stack)

    def is_weighed(self, stack: Stack, format: Format) -> bool:
        """Whether it is quantized by the importance of its inputs."""
        is_fitted = format in (_FOUR_BITS, _FIVE_BITS, _SIX_BITS)
        return is_fitted and not self.keeps_levels(stack, format)

    def _alone(self, stack: Stack, quantization: Quantization) -> Format:
        """A tensor that is already quantized is quantized again only to save a bit or more."""
        is_float = stack.dtype in FLOAT_TYPES
        held = cast(Format, stack.dtype) if is_float else self._holder(stack)
        if quantization == "int8" and is_float:
            return self._fine_int8 if _kind(stack) == "down_proj" else "int8"
        if quantization != "int4":
            return held
        small = self._by_need(stack) if self._weighs else "int4"
        return held if held in LAYOUTS and LAYOUTS[held].bits < LAYOUTS[small].bits + 1 else small

    def _by_need(self, stack: Stack) -> Format:
        """More bits go where they lower the divergence most, until the size is about Q4_0's."""
        name, kind, (outputs, inputs) = next(iter(stack.tensors)), _kind(stack), stack.shape
        if kind == "v_proj" or (kind == "k_proj" and 2 * outputs <= inputs):
            return _SIX_BITS
        place = (int(layer[1]) + 0.5) / self._depth if (layer := _LAYER.search(name)) else 0.5
        if kind == "down_proj" and not 1 / 8 < place < 5 / 8:
            return _FIVE_BITS
        return _FIVE_BITS if kind in ("gate_proj", "up_proj") and place > 5 / 6 else _FOUR_BITS

    def _holder(self, stack: Stack) -> Format:
        """Of a quantized stack: int8, unless the backend can keep its levels."""
        is_everywhere = stack.dtype in BLOCK_FORMATS and stack.dtype != "mxfp4"
        is_here = stack.layout in self._layouts and (self._reorders or stack.order is None)
        return stack.layout if stack.layout and (is_everywhere or is_here) else "int8"


def _kind(stack: Stack) -> str:
    return next(iter(stack.tensors)).split(".")[-2]
