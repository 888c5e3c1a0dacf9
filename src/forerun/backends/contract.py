"""What models, drafters and the engine may ask of a device.

Tensors are opaque handles, and nothing inside a pass reads a value back. Every operation gives
each row a result that depends on that row alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.levels import MXFP4_LEVELS as MXFP4_LEVELS
from forerun.backends.levels import Levels
from forerun.batch import Batch, SlotTable

# Every backend has the first seven, and one that has `mixture` has mxfp4. The rest are for a
# `LevelledBackend`. levels.py describes all from int4 on.
Format = Literal[
    "f32", "f16", "bf16", "int8", "int4", "q8_0", "q4_k", "mxfp4",
    "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs", "q2_k", "q5_k", "q6_k", "fit4", "fit6",
]  # fmt: skip
Activation = Literal["none", "sigmoid", "silu"]
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Tensor = Any  # [rows, width], where a pass decides the rows
MAX_FED_DRAWS = 1 << 14  # see `QueuingBackend`


class Matrix(Protocol):
    """A linear layer's weights. A gated one has two parts, and gives silu(part 0) * part 1.

    A matrix of several experts has the parts of one after those of another.
    """

    @property
    def bytes(self) -> int:
        """What it will take. It takes nothing until it is filled."""

    def fill(self, part: int, first_row: int, rows: NDArray[Any]) -> bool:
        """Takes float rows in multiples of 32, or up to the last. False if one is not finite."""

    def fill_blocks(self, part: int, first_row: int, rows: NDArray[np.uint8]) -> bool:
        """The same for rows of the GGUF type that the format holds, which keep their levels."""

    def set_bias(self, part: int, bias: Floats) -> None: ...

    def blank(self, outputs: int) -> "Matrix":
        """A matrix of zeros with this one's format and inputs."""

    def copy_rows(self, first: int, source: "Matrix", rows: Sequence[int], /) -> None:
        """Takes rows of a matrix of the same kind, bit for bit, as the rows from `first` on."""


class LevelledMatrix(Matrix, Protocol):
    def fill_levels(self, part: int, first_row: int, levels: Levels) -> bool:
        """As `fill`, for rows in the format's own terms."""

    def set_order(self, expert: int, order: NDArray[np.int32]) -> None:
        """Column i then takes input `order[i]`. Only for a backend that `reorders_inputs`."""


class WeighingMatrix(Matrix, Protocol):
    """One that quantizes best the weights whose inputs are largest."""

    def measure_inputs(self) -> None:
        """From now on it may be filled roughly, and it sums the squares of its inputs."""

    def take_squares(self) -> Floats:
        """Ends that, and gives a row of sums for each expert."""

    def set_importance(self, importance: Floats | None, /) -> None:
        """What an error at each of those inputs costs, for later calls of `fill`."""


class MappableMatrix(Matrix, Protocol):
    """One whose weights can lie in a file. That leaves out its biases and orders."""

    @property
    def packed(self) -> Bytes:
        """A read-only view of all its `bytes`."""

    def adopt(self, packed: Bytes, /) -> None:
        """In place of filling it. It keeps the array, which starts on 64 bytes, and only reads."""


@dataclass(frozen=True, slots=True)
class CacheShape:
    layers: int
    heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class LatentShape(CacheShape):
    """A token's key is also its value, and is given and stored once. Only a backend that has
    `linear_heads` is asked for such a cache."""


class Cache(Protocol):
    def copy(self, sources: Sequence[int], targets: Sequence[int], /) -> None:
        """Copies entries in every layer. None is a source after it was a target."""


class RecurrentShape(NamedTuple):
    """A short convolution and, if it has value heads, the gated delta rule after it."""

    channels: int
    taps: int
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    tiled_heads: bool = False  # value head h has key head h % key_heads, and not its group's

    @property
    def state_floats(self) -> int:
        """In one layer, as are a row's of the log."""
        return (self.taps - 1) * self.channels + self.value_heads * self.key_dim * self.value_dim

    @property
    def log_floats(self) -> int:
        keys = self.key_heads * self.key_dim
        return self.channels + keys + self.value_heads * (self.value_dim + 2)


class RecurrentCache(Protocol):
    def replay(self, steps: NDArray[np.int32], /) -> None:
        """Takes one sequence's steps in every layer, with the bits that a pass would give. They
        have no tokens, and the last may save to the state that the first loads."""


class States(Protocol):
    """Rows of hidden states that outlive a pass."""

    def copy(self, sources: Sequence[int], targets: Sequence[int], /) -> None:
        """No row may be both a source and another's target."""


class Persistent(Protocol):
    """A `Cache`, `RecurrentCache` or `States` whose pages, states or rows can go to a file."""

    def read(self, index: int, /) -> Bytes:
        """A flat copy in any layout, of one size for every index, even one not yet written."""

    def write(self, index: int, data: Bytes, /) -> None:
        """Takes what `read` gave, for any index, in any process with an equal backend."""


class Releasing(Protocol):
    """A `Cache` or `RecurrentCache` that takes memory only where it is written."""

    def release(self, first: int, end: int, /) -> None:
        """Gives back what it can of these pages or states, which may then hold anything."""


class Links(NamedTuple):
    """Each token's rows of the states that a pass uses."""

    recalled: NDArray[np.int32]  # -1 gives zeros
    remembered: NDArray[np.int32]


class Routing(NamedTuple):
    """How a row's scores choose and weigh its experts. Ties go to the lower index."""

    chosen: int
    sigmoid: bool  # turns scores into chances; otherwise a softmax does
    normalize: bool  # the chosen experts' chances, by their sum or 1e-12 if that is more
    scale: float
    groups: int  # of consecutive experts. A group ranks by the sum of its best two
    chosen_groups: int


class Glu(NamedTuple):
    """In place of silu(gate) * up. "gelu" has its tanh form. "clamped" is, once the gate is at most
    `limit` and up lies within it, gate * sigmoid(alpha * gate) * (up + 1)."""

    kind: Literal["gelu", "clamped"]
    alpha: float = 0.0
    limit: float = 0.0


class Ops(Protocol):
    """The operations that a model is written in. Their arguments are given by position."""

    def input(self, width: int) -> Tensor:
        """The rows that the caller gives with each pass, one for each token."""

    def embed(self, table: Matrix) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Floats, epsilon: float) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor: ...

    def rotations(self, frequencies: Floats, scale: float) -> Tensor:
        """The cosines and sines of each token's position, for `rope`."""

    def norm_heads(self, x: Tensor, weights: Floats, epsilon: float) -> Tensor:
        """An RMS norm over each leading head, with a row of `weights` for each."""

    def rope(
        self, x: Tensor, rotations: Tensor, heads: int, head_dim: int, interleaved: bool
    ) -> Tensor:
        """Rotates as much of each leading head as `rotations` covers. A dimension pairs with its
        neighbour if `interleaved`, and otherwise with the one half that span later."""

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        """Side by side."""

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        routing: Routing,
        bias: Floats,
        gate_up: Matrix,
        down: Matrix,
        residual: Tensor,
    ) -> Tensor:
        """Adds each row's chosen experts to the residual, the best first. They are ranked by their
        chance plus `bias`, and weighed by their chance."""

    def recall(self, states: States) -> Tensor:
        """The rows that the pass's links name. It sees what this pass has remembered so far."""

    def remember(self, x: Tensor, states: States) -> None: ...

    def store(self, kv: Tensor, cache: Cache, layer: int) -> None:
        """Stores the rows' keys and values, and attends to nothing."""

    def attention(self, qkv: Tensor, cache: Cache, layer: int, scale: float) -> Tensor:
        """Stores the rows' keys and values, and attends over the cache as stored."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the rows that need logits."""


class OptionalOps(Ops, Protocol):
    """A backend may lack any of these. It is then refused for the models that use it."""

    def add(self, left: Tensor, right: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def geglu(self, x: Tensor) -> Tensor:
        """GELU of the left half, in its tanh form, times the right half."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap)"""

    def scale_by_position(self, x: Tensor, columns: int, beta: float, period: int) -> Tensor:
        """The leading columns times 1 + beta * log(1 + position // period)."""

    def slice_heads(self, x: Tensor, heads: int, start: int, width: int) -> Tensor:
        """The same columns of each of the heads that make up a row."""

    def join_heads(self, left: Tensor, right: Tensor, heads: int) -> Tensor:
        """Each head of `left` beside the same head of `right`."""

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Each head goes through its own of the matrix's experts."""

    def mixture(
        self,
        x: Tensor,
        scores: Tensor,
        routing: Routing,
        bias: Floats,
        gate_up: Matrix,
        down: Matrix,
        residual: Tensor,
        glu: Glu,
        scales: Floats,
    ) -> Tensor:
        """`experts` with another gate, and a factor for each one. They may also have biases."""

    def layer_attention(
        self,
        x: Tensor,
        cache: Cache,
        layer: int,
        scale: float,
        sliding: int | None,
        stores: bool,
        sinks: Floats | None,
    ) -> Tensor:
        """`attention`, with the pages and the window of the slot table's `sliding` of that index.
        Unless it `stores`, `x` is queries alone. A head's sink is one more score, with no value."""

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """x * activation(gates), where `gates` is as wide as `x`, or one column."""

    def block_conv(self, x: Tensor, corrections: Tensor, weights: Floats) -> Tensor:
        """Each channel's causal convolution over its slot's rows in this pass. `weights` has a row
        for each tap, the newest first. A row adds its `corrections` to them: for each tap, one for
        each of some equal groups of channels."""

    def short_conv(
        self, x: Tensor, cache: RecurrentCache, layer: int, weights: Floats, activation: Activation
    ) -> Tensor:
        """Each channel's causal convolution, along the slot table's `recurrence`. `weights` has a
        row for each tap, the oldest first, and then the bias. The activation is none or silu."""

    def gated_delta(
        self,
        qkv: Tensor,
        gates: Tensor,
        cache: RecurrentCache,
        layer: int,
        rates: Floats,
        biases: Floats,
    ) -> Tensor:
        """The gated delta rule, along the same steps. `gates` is each value head's b, then their a:
        beta is sigmoid(b), and the decay exp(-rate * softplus(a + bias)). Keys are scaled to a
        length of 1, and queries to key_dim ** -0.5."""


class Adjustments(NamedTuple):
    """Changes to logits before a draw: the biases, then the penalties, then the mask."""

    bias_ids: NDArray[np.int32]
    bias_values: Floats  # minus infinity bans a token
    history: NDArray[np.int32]  # the prompt and the reply so far; empty with no penalties
    prompt_length: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    allowed: NDArray[np.uint32] | None = None  # a bit for each token, the lowest first


class Filters(NamedTuple):
    """Applied in this order. A temperature of 0 is greedy, and a top_k of 0 is off."""

    temperature: float
    min_p: float
    top_k: int
    top_p: float


GREEDY = Filters(0.0, 0.0, 0, 1.0)


class Draw(NamedTuple):
    """argmax(logits / temperature + noise(seed, position, token)) over what the filters leave."""

    row: int
    adjustments: Adjustments | None
    filters: Filters
    seed: int
    position: int


class Logits(Protocol):
    """A pass's result, valid until that model's next pass."""

    @property
    def experts_read(self) -> float:
        """By a layer of experts in that pass, on average."""

    def draws(self, count: int, describe: Callable[[int], Draw]) -> Callable[[int], int]:
        """The token of each of `count` draws, or -1 where the logits are not finite.

        A backend may make a draw when it is asked for, or all of them at once. The engine declares
        every draw of a pass before it asks for the first, so that one copy can bring them all.
        """

    def guesses(self, draws: Sequence[Draw], count: int) -> list[list[tuple[int, float]]]:
        """For each draw, the `count` tokens nearest to winning it, with rough chances."""

    def spread(self, ids: NDArray[np.int64], size: int) -> "Logits":
        """Column i as token `ids[i]` of `size`. Ids of `size` are dropped; the rest are banned."""

    def foresee(self, rows: range, tokens: Sequence[int] | None, count: int) -> None:
        """Says that `logprobs` will be asked for these tokens, or for those drawn from the rows."""

    def logprobs(self, row: int, token: int, count: int) -> list[tuple[int, float, int]]:
        """(token, logprob, rank) for `token`, then for the others of the `count` likeliest."""

    def numpy(self) -> Floats: ...


class QueuedLogits(Logits, Protocol):
    """Those of a `QueuingBackend`."""

    def foresee_guesses(self) -> None:
        """Says that greedy `guesses` will be asked for the rows that are drawn from."""

    def send(self) -> None:
        """Starts on what was declared and foreseen, whose answers then outlast the next pass."""


class PassLimits(NamedTuple):
    """The most that any pass will carry."""

    tokens: int
    outputs: int
    slots: int
    context: int


class Pass(Protocol):
    """If it returns before its work is done, it has the `seconds` that its finished runs took."""

    def __call__(
        self, batch: Batch, rows: Floats | None = None, links: Links | None = None
    ) -> Logits: ...


class Backend(Protocol):
    @property
    def isa(self) -> str:
        """With the weights' format, this fixes every bit of every result."""

    def free_memory(self) -> int: ...

    def matrix(
        self, format: Format, outputs: int, inputs: int, gated: bool = False, count: int = 1
    ) -> Matrix: ...

    def states(self, rows: int, width: int) -> States: ...

    def page_bytes(self, shape: CacheShape, format: Format) -> int: ...

    def cache(self, shape: CacheShape, format: Format, pages: int) -> Cache: ...

    def preprocess(self, table: SlotTable) -> Batch:
        """The batch is valid until the next is made."""

    def record(self, forward: Callable[[Ops], Tensor]) -> Pass:
        """Turns a function of operations into a pass that can be run on any batch."""


class RecurrentBackend(Backend, Protocol):
    """One that has `short_conv`."""

    def recurrent_cache(
        self, shape: RecurrentShape, layers: int, states: int, log_rows: int
    ) -> RecurrentCache: ...


class LevelledBackend(Backend, Protocol):
    """One with a `LevelledMatrix` for some layouts. Weights in any other are widened to int8."""

    @property
    def layouts(self) -> frozenset[str]: ...

    @property
    def reorders_inputs(self) -> bool: ...

    @property
    def weighs_inputs(self) -> bool:
        """It has a `WeighingMatrix`, which takes floats in fit4, q5_0 and fit6."""

    @property
    def fine_int8(self) -> Format:
        """For floats whose rounding costs most: int8, or a slower layout with less error."""


class QuantizingBackend(Backend, Protocol):
    """One whose caches can also be "int8". Each key and each value then has a scale of its own."""

    @property
    def quantizes_caches(self) -> bool: ...


class QueuingBackend(Backend, Protocol):
    """One whose passes run while the host goes on. Its logits are `QueuedLogits`."""

    @property
    def feeds_draws(self) -> bool:
        """A slot's token -1 - i then stands for that of draw i, of the logits that were last sent.
        It is one of their first `MAX_FED_DRAWS`."""


class WarmingBackend(Backend, Protocol):
    """One that compiles its passes, and gives them memory of their own."""

    def reserve(self, matrices: Sequence[Matrix], output: Matrix, limits: PassLimits) -> None:
        """Until `warm_up`, leaves out of `free_memory` what a model's passes will work in."""

    def warm_up(self, limits: PassLimits, on_progress: Callable[[int, int], None]) -> None:
        """Readies every recorded pass for every batch within the limits."""


class SharingBackend(Backend, Protocol):
    """One whose device has memory of its own."""

    def limit_memory(self, share: float) -> None:
        """From now on, `free_memory` keeps this process within that share of the device's."""


class PersistentBackend(Backend, Protocol):
    """One whose caches and states are `Persistent`, as a prefix cache on disk needs."""

    @property
    def arithmetic(self) -> str:
        """Names what else could change a bit where `isa` is equal, such as a library's version."""
