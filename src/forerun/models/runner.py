"""A loaded model with its KV cache: slots in, logits out."""

from collections.abc import Sequence

from forerun.backends.contract import Backend, Format, Logits, Matrix, Ops, Tensor
from forerun.batch import Slot
from forerun.config import EngineConfig
from forerun.errors import InsufficientMemoryError, OptionError
from forerun.models.checkpoint import Checkpoint
from forerun.models.decoder import Decoder
from forerun.models.heads.head import Head
from forerun.models.heads.runner import MOST_HEAD_ROWS, HeadRunner
from forerun.models.passes import PassRunner
from forerun.models.unused import note_unused
from forerun.models.weights import Progress, Quantization, Weights
from forerun.pages import PAGE_TOKENS, PagePool, PageTable, pages_for

_WORKING_BYTES = 128 << 20  # activations and logits
_BITS = {None: 32.0, "int8": 8.125, "int4": 4.5}  # at least


class Runner(PassRunner):
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Decoder,
        backend: Backend,
        config: EngineConfig,
        on_load: Progress | None = None,
        head: Head | None = None,
    ) -> None:
        self.model = model
        self.backend = backend
        self.read_from = checkpoint.read_from
        self.max_len = config.max_model_len or model.max_positions
        if self.max_len > model.max_positions:
            raise OptionError(
                f"max_model_len is {self.max_len}, but the model's context is "
                f"{model.max_positions} tokens",
                "max_model_len",
            )
        format: Format = "f32" if config.kv_cache_dtype == "float32" else "f16"
        self.page_bytes = backend.page_bytes(model.cache_shape, format)

        # First from the config, so that a model that cannot fit is not downloaded.
        bits = min(_BITS[config.quantization], checkpoint.least_bits)
        self._fit_pages(config, int(model.weight_count * bits / 8))
        parts = [Weights(checkpoint, backend, config.quantization)]
        model.declare(parts[0])
        head = head if head and head.is_usable() else None
        if head:
            self.page_bytes += HeadRunner.page_bytes(head, backend, format)
            parts.append(Weights(head.checkpoint, backend, _head_quantization(config)))
            head.declare(parts[1])
        note_unused(checkpoint, model.depth, head is not None and head.checkpoint is checkpoint)
        self.weight_bytes = sum(part.bytes for part in parts)
        self.active_bytes, self.expert_bytes = parts[0].active_bytes, parts[0].expert_bytes
        is_shared = bool(config.speculative_config.model) and not head  # with a draft model
        pages = self._fit_pages(config, self.weight_bytes, is_shared)
        for part in parts:
            part.load(on_load)

        # Unless the user sized the cache, it grows to keep at most one context of idle pages.
        idle_limit = pages if config.kv_cache_tokens else pages_for(self.max_len)
        pool = PagePool(pages, idle_limit if config.enable_prefix_caching else 0)
        super().__init__(backend, pool, model.attention.kind.window)
        self.cache = backend.cache(model.cache_shape, format, pages)
        self.head, self.head_bytes = None, 0  # that the head's pass reads before its logits
        if head:
            replies = min(config.max_num_seqs, pages)
            rows = max(config.max_num_batched_tokens, replies * MOST_HEAD_ROWS)
            self.head = HeadRunner(head, backend, pool, format, rows)
            own_output = 0 if head.output is model.output else head.output.bytes
            self.head_bytes = parts[1].active_bytes - own_output
        self.score_with(model.output)

    def score_with(self, output: Matrix) -> None:
        def forward(ops: Ops) -> Tensor:
            states = self.model.forward(ops, self.cache, every_row=bool(self.head))
            if not self.head:
                return ops.linear(states[-1], output)
            self.head.follow(ops, states)
            return ops.linear(ops.output_rows(states[-1]), output)

        self.forward = self.backend.record(forward)

    def run(self, slots: Sequence[Slot]) -> Logits:
        return self._run(slots, self.head.links(slots) if self.head else None)

    def keep(self, table: PageTable, slot: Slot, rows: Sequence[int]) -> None:
        """Makes these rows of the last pass the next of the table's cached tokens."""
        if slot.parents:
            self.line_up(table, rows)
        if self.head:
            self.head.keep(slot, rows)

    def line_up(self, table: PageTable, rows: Sequence[int]) -> None:
        """Moves a tree's kept rows, which lie past the cached length, to where a chain's would."""
        moves = [(row, depth) for depth, row in enumerate(rows) if row != depth]
        if moves:
            self._copy(
                table.entries(table.cached + row for row, _ in moves),
                table.entries(table.cached + depth for _, depth in moves),
            )

    def fork(self, source: PageTable, table: PageTable, tokens: int) -> bool:
        """Gives `table` all that `source` has cached and room for `tokens`, if pages allow."""
        if not self.pool.fork(source, table, tokens):
            return False
        rest = range(table.cached, source.cached)
        self._copy(source.entries(rest), table.entries(rest))
        if self.head:
            self.head.fork(source, table)
        table.cached = source.cached
        return True

    def _copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.cache.copy(sources, targets)
        if self.head:
            self.head.cache.copy(sources, targets)

    def _fit_pages(self, config: EngineConfig, weight_bytes: int, is_shared: bool = False) -> int:
        free = self.backend.free_memory()
        spare = free - weight_bytes - _WORKING_BYTES
        if spare < self.page_bytes:
            smaller = {None: "int8 or int4", "int8": "int4"}.get(config.quantization)
            raise InsufficientMemoryError(
                f"{config.model} needs {_gigabytes(free - spare + self.page_bytes)} of memory, "
                f"and {_gigabytes(free)} is free"
                + (f"; quantization {smaller} needs less" if smaller else "")
            )
        if config.kv_cache_tokens is None:
            context = pages_for(self.max_len)
            affordable = spare // self.page_bytes
            # Half of what is spare, or more if one full context needs it. A draft model that has
            # yet to load goes before a context that nobody asked for.
            least = 1 if is_shared and not config.max_model_len else context
            wanted = min(max(affordable // 2, least), context * config.max_num_seqs)
            return min(wanted, affordable, 2**30 // PAGE_TOKENS)
        pages = pages_for(config.kv_cache_tokens)
        if pages * self.page_bytes > spare:
            raise InsufficientMemoryError(
                f"kv_cache_tokens {config.kv_cache_tokens} needs "
                f"{_gigabytes(pages * self.page_bytes)} of memory, and {_gigabytes(spare)} is "
                "free beside the weights"
            )
        return pages


def _head_quantization(config: EngineConfig) -> Quantization:
    asked = config.speculative_config.quantization
    return None if asked == "none" else asked or config.quantization or "int8"


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
