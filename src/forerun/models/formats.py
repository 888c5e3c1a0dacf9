"""Which format a matrix takes, given how it is stored and what its backend has."""

from collections.abc import Sequence
from typing import Literal, cast

from forerun.backends.contract import Backend, Format
from forerun.backends.levels import LAYOUTS
from forerun.models.stack import BLOCK_FORMATS, Stack
from forerun.models.tensors import FLOAT_TYPES

Quantization = Literal["int8", "int4"] | None


class Formats:
    def __init__(self, backend: Backend) -> None:
        self._layouts: frozenset[str] = getattr(backend, "layouts", frozenset())
        self._reorders: bool = getattr(backend, "reorders_inputs", False)

    def choose(
        self, stacks: Sequence[Stack], each: int, quantization: Quantization, keeps_mxfp4: bool
    ) -> Format:
        """For a matrix whose experts `each` have that many of the stacks."""
        if keeps_mxfp4 and all(stack.dtype == "mxfp4" for stack in stacks):
            return "mxfp4"
        formats = {self._alone(stack, quantization) for stack in stacks}
        # An expert's parts share their inputs.
        orders = [stack.kind[2] for stack in stacks]
        if len(formats) > 1 or (orders[::each] != orders[each - 1 :: each]):
            return "f32" if formats & set(FLOAT_TYPES) else "int8"
        return formats.pop()

    def keeps_levels(self, stack: Stack, format: Format) -> bool:
        return format == stack.layout == self._holder(stack)

    def _alone(self, stack: Stack, quantization: Quantization) -> Format:
        """A tensor that is already quantized is quantized again only to make it smaller."""
        if stack.dtype in FLOAT_TYPES:
            return quantization or cast(Format, stack.dtype)
        held = self._holder(stack)
        is_wide = held == "int8" or len(LAYOUTS[held].grid) > 16
        return "int4" if quantization == "int4" and is_wide else held

    def _holder(self, stack: Stack) -> Format:
        """Of a quantized stack: int8, unless the backend can keep its levels."""
        is_everywhere = stack.dtype in BLOCK_FORMATS and stack.dtype != "mxfp4"
        is_here = stack.layout in self._layouts and (self._reorders or stack.order is None)
        return stack.layout if stack.layout and (is_everywhere or is_here) else "int8"
