import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Int32s: TypeAlias = NDArray[np.int32]
_Floats: TypeAlias = NDArray[np.float32]

PAGE_TOKENS: int
MAX_DRAFT_ROWS: int
MAX_TAPS: int

class Batch:
    tree_depth: int
    ids: NDArray[np.int64]
    slot_of_token: _Int32s
    token_starts: _Int32s
    positions: _Int32s
    mask_offsets: _Int32s
    output_starts: _Int32s
    output_rows: _Int32s
    ancestors: _Int32s
    cache_entries: _Int32s
    def set_recurrence(self, steps: _Int32s, starts: _Int32s) -> None: ...
    def add_sliding(self, sliding: Batch) -> None: ...

def preprocess(
    fed: _Int32s,
    prefill: _Int32s,
    cached: _Int32s,
    *,
    outputs: _Int32s | None = None,
    held: _Int32s | None = None,
    paused: NDArray[np.bool_] | None = None,
    input_ids: NDArray[np.int64] | None = None,
    draft_tokens: NDArray[np.int64] | None = None,
    draft_parents: _Int32s | None = None,
    prefill_last_seen: _Int32s | None = None,
    pages: _Int32s | None = None,
    window: int = 0,
    first_seen: int = 0,
    two_way: bool = False,
    token_bound: int | None = None,
) -> Batch: ...

class Kernels:
    name: str
    @staticmethod
    def from_capsule(capsule: object) -> Kernels: ...

def supported_kernels() -> list[Kernels]: ...

class Cpu:
    def __init__(
        self, kernels: Kernels, threads: int, seats: Sequence[tuple[Sequence[int], int]] = ()
    ) -> None: ...
    def start_timing(self) -> None: ...
    def stop_timing(self) -> list[tuple[float, list[float]]]: ...

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4
    q8_0 = 5
    q4_k = 6
    mxfp4 = 7
    q4_1 = 8
    q5_0 = 9
    q5_1 = 10
    iq4_nl = 11
    iq4_xs = 12
    q2_k = 13
    q5_k = 14
    q6_k = 15
    fit4 = 16
    fit6 = 17

class Matrix:
    bytes: int
    def __init__(
        self, cpu: Cpu, format: Format, outputs: int, inputs: int, gated: bool, count: int
    ) -> None: ...
    def fill_bytes(
        self, part: int, first: int, rows: NDArray[np.uint8], source: Format
    ) -> bool: ...
    def fill_blocks(self, part: int, first_row: int, rows: NDArray[np.uint8]) -> bool: ...
    def fill_arrays(
        self,
        part: int,
        first: int,
        codes: NDArray[np.uint8],
        factors: _Floats,
        units: _Floats | None,
    ) -> bool: ...
    @property
    def packed(self) -> NDArray[np.uint8]: ...
    def adopt(self, packed: NDArray[np.uint8], /) -> None: ...
    def measure_inputs(self) -> None: ...
    def take_squares(self) -> _Floats: ...
    def set_importance(self, importance: _Floats | None, /) -> None: ...
    def set_order(self, expert: int, order: _Int32s) -> None: ...
    def copy_rows(self, first: int, source: object, rows: Sequence[int], /) -> None: ...
    def set_bias(self, part: int, bias: _Floats) -> None: ...

class States:
    def __init__(self, rows: int, width: int) -> None: ...
    def bytes_of(self, index: int, /) -> NDArray[np.uint8]: ...
    def copy(self, sources: Sequence[int], targets: Sequence[int], /) -> None: ...

class RecurrentCache:
    def __init__(
        self, cpu: Cpu, shape: tuple[int, ...], layers: int, states: int, log_rows: int
    ) -> None: ...
    def bytes_of(self, index: int, /) -> NDArray[np.uint8]: ...
    def release(self, first: int, end: int, /) -> None: ...
    def replay(self, steps: _Int32s, /) -> None: ...

class KvCache:
    def __init__(
        self,
        cpu: Cpu,
        format: Format,
        layers: int,
        heads: int,
        head_dim: int,
        pages: int,
        latent: bool,
    ) -> None: ...
    def bytes_of(self, index: int, /) -> NDArray[np.uint8]: ...
    def release(self, first: int, end: int, /) -> None: ...
    @staticmethod
    def page_bytes(format: Format, layers: int, heads: int, head_dim: int, latent: bool) -> int: ...
    def copy(self, sources: Sequence[int], targets: Sequence[int], /) -> None: ...

class Program:
    """Also has the methods of `contract.Ops`."""

    def __init__(self, cpu: Cpu) -> None: ...
    def finish(self, result: int) -> None: ...
    def result_shape(self, batch: Batch) -> tuple[int, int]: ...
    def run(
        self,
        batch: Batch,
        result: _Floats,
        input: _Floats | None,
        recalled: _Int32s | None,
        remembered: _Int32s | None,
        hears_signals: bool,
    ) -> float: ...
    def take_profile(self) -> list[tuple[str, float]]: ...

def noise(seed: int, position: int, token: int) -> float: ...
def adjust(
    kernels: Kernels,
    logits: _Floats,
    bias_ids: _Int32s,
    bias_values: _Floats,
    history: _Int32s,
    prompt_length: int,
    repetition: float,
    frequency: float,
    presence: float,
    allowed: NDArray[np.uint32] | None = None,
    cpu: Cpu | None = None,
) -> _Floats: ...
def draw(
    kernels: Kernels,
    logits: _Floats,
    temperature: float,
    min_p: float,
    top_k: int,
    top_p: float,
    seed: int,
    position: int,
    cpu: Cpu | None = None,
) -> int: ...
def guesses(
    kernels: Kernels,
    logits: _Floats,
    temperature: float,
    min_p: float,
    top_k: int,
    top_p: float,
    seed: int,
    position: int,
    count: int,
    cpu: Cpu | None = None,
) -> list[tuple[int, float]]: ...
def logprobs(
    kernels: Kernels, logits: _Floats, token: int, count: int, cpu: Cpu | None = None
) -> list[tuple[int, float, int]]: ...
