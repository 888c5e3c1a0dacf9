"""Tells a newcomer of the fast path."""

from typing import TYPE_CHECKING

from forerun.cli import terminal
from forerun.config import EngineConfig

if TYPE_CHECKING:
    from forerun.models.runner import Runner

_WORTHWHILE_BYTES = 100e6
_FLOAT_BITS = 15  # on average, beside a few tensors that may be smaller


def note_unquantized(runner: "Runner", config: EngineConfig) -> None:
    from forerun.models.runner import LEAST_BITS

    size, model = runner.model_bytes, runner.model
    bits = 8 * size / model.weight_count
    is_plain = config.device in ("auto", "cpu") and not config.quantization
    if not is_plain or bits < _FLOAT_BITS or size < _WORTHWHILE_BYTES:
        return
    tables = model.output.bytes + model.embedding.bytes * (model.embedding is not model.output)
    int8 = size * LEAST_BITS["int8"] / bits
    int4 = (tables * LEAST_BITS["int8"] + (size - tables) * LEAST_BITS["int4"]) / bits
    terminal.note(
        f"the weights take {_size(size)} in floats; --quantization int8 makes that {_size(int8)}, "
        f"which decodes up to {size / int8:.1f} times as fast, and int4 {_size(int4)}"
    )


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 0.95e9 else f"{round(count / 1e6, -1):.0f} MB"
