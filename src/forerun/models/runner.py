"""A loaded model with its KV cache: slots in, logits out."""

import time
from collections.abc import Sequence

from forerun.backends.contract import Backend, Format, Logits, Matrix
from forerun.batch import Slot, SlotTable
from forerun.config import EngineConfig
from forerun.errors import InsufficientMemoryError, OptionError
from forerun.models.checkpoint import Checkpoint
from forerun.models.family import Model
from forerun.models.weights import Progress, Weights
from forerun.pages import PAGE_TOKENS, PagePool, PageTable, pages_for

_WORKING_BYTES = 128 << 20  # activations and logits
_LEAST_BITS = {None: 16, "int8": 8.5, "int4": 4.5}


class Runner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        backend: Backend,
        config: EngineConfig,
        on_load: Progress | None = None,
    ) -> None:
        self.model = model
        self.backend = backend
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
        self._fit_pages(config, int(model.weight_count * _LEAST_BITS[config.quantization] / 8))
        weights = Weights(checkpoint, backend, config.quantization)
        model.declare(weights)
        self.weight_bytes = weights.bytes
        pages = self._fit_pages(config, weights.bytes)
        weights.load(on_load)

        # Unless the user sized the cache, it grows to keep at most one context of idle pages.
        idle_limit = pages if config.kv_cache_tokens else pages_for(self.max_len)
        self.pool = PagePool(pages, idle_limit if config.enable_prefix_caching else 0)
        self.cache = backend.cache(model.cache_shape, format, pages)
        self.seconds = 0.0  # spent in passes
        self.in_pass = False  # while it is, an exception leaves every sequence as it was
        self.score_with(model.output)

    def score_with(self, output: Matrix) -> None:
        """From now on, the logits' columns are the rows of `output`."""
        self.forward = self.backend.record(
            lambda ops: ops.linear(self.model.forward(ops, self.cache), output)
        )

    def run(self, slots: Sequence[Slot]) -> Logits:
        batch = self.backend.preprocess(SlotTable.of(slots))
        start = time.perf_counter()
        try:
            self.in_pass = True
            return self.forward(batch)
        finally:
            self.in_pass = False
            self.seconds += time.perf_counter() - start

    def line_up(self, table: PageTable, rows: Sequence[int]) -> None:
        """Moves a tree's kept rows, which lie past the cached length, to where a chain's would."""
        moves = [(row, depth) for depth, row in enumerate(rows) if row != depth]
        if moves:
            self.cache.copy(
                table.entries(table.cached + row for row, _ in moves),
                table.entries(table.cached + depth for _, depth in moves),
            )

    def fork(self, source: PageTable, table: PageTable, tokens: int) -> bool:
        """Gives `table` all that `source` has cached and room for `tokens`, if pages allow."""
        if not self.pool.fork(source, table, tokens):
            return False
        rest = range(table.cached, source.cached)
        self.cache.copy(source.entries(rest), table.entries(rest))
        table.cached = source.cached
        return True

    def _fit_pages(self, config: EngineConfig, weight_bytes: int) -> int:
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
            # Half of what is spare, or more if one full context needs it.
            wanted = min(max(affordable // 2, context), context * config.max_num_seqs)
            return min(wanted, affordable, 2**30 // PAGE_TOKENS)
        pages = pages_for(config.kv_cache_tokens)
        if pages * self.page_bytes > spare:
            raise InsufficientMemoryError(
                f"kv_cache_tokens {config.kv_cache_tokens} needs "
                f"{_gigabytes(pages * self.page_bytes)} of memory, and {_gigabytes(spare)} is "
                "free beside the weights"
            )
        return pages


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
