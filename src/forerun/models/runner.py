"""A loaded model with its KV cache: slots in, logits out."""

from collections.abc import Sequence

from forerun.backends.contract import Backend, Format, Logits, Matrix, Ops, Tensor
from forerun.backends.opening import missing_operations
from forerun.batch import Slot, SlotTable
from forerun.config import EngineConfig
from forerun.errors import DeviceError, InsufficientMemoryError, OptionError
from forerun.models.cache_manager import KVCacheManager
from forerun.models.checkpoint import Checkpoint
from forerun.models.decoder import Decoder
from forerun.models.heads.head import Head
from forerun.models.heads.runner import MAX_HEAD_ROWS, HeadRunner
from forerun.models.passes import PassRunner
from forerun.models.unused import note_unused
from forerun.models.weights import Progress, Quantization, Weights
from forerun.pages import PAGE_TOKENS, PagePool, pages_for
from forerun.sliding import SlidingPool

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
        if missing := missing_operations(backend, model.optional_operations):
            raise DeviceError(
                f"{checkpoint.name} cannot run on {config.device}, whose backend lacks the "
                f"operation {' and '.join(missing)}"
            )
        format: Format = "f32" if config.kv_cache_dtype == "float32" else "f16"
        self.page_bytes = backend.page_bytes(model.cache_shape, format)
        sliding = model.sliding_group
        self._sliding_bytes = backend.page_bytes(sliding.cache_shape, format) if sliding else 0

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
        pages, sliding_pages = self._fit_pages(config, self.weight_bytes, is_shared)
        for part in parts:
            part.load(on_load)

        # Unless the user sized the cache, it grows to keep at most one context of idle pages.
        idle_limit = pages if config.kv_cache_tokens else pages_for(self.max_len)
        idle_limit *= config.enable_prefix_caching
        pool: PagePool
        if sliding:
            tokens = config.max_num_batched_tokens
            pool = SlidingPool(pages, idle_limit, sliding.window, sliding_pages, tokens)
        else:
            pool = PagePool(pages, idle_limit)
        kv = KVCacheManager(backend, pool, format)
        super().__init__(backend, kv, model.attention.kind.window)
        self.cache = kv.new_cache(model.cache_shape)
        if sliding:
            model.sliding_cache = kv.new_sliding_cache(sliding.cache_shape)
        self.head, self.head_bytes = None, 0  # that the head's pass reads before its logits
        if head:
            replies = min(config.max_num_seqs, pages)
            rows = max(config.max_num_batched_tokens, replies * MAX_HEAD_ROWS)
            self.head = HeadRunner(head, backend, kv, rows)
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

    def _table(self, slots: Sequence[Slot]) -> SlotTable:
        return self.kv.with_sliding_pages(super()._table(slots), slots)

    def _fit_pages(
        self, config: EngineConfig, weight_bytes: int, is_shared: bool = False
    ) -> tuple[int, int]:
        """The pages of the full layers, and of any sliding ones."""
        free, context = self.backend.free_memory(), pages_for(self.max_len)
        spare = free - weight_bytes - _WORKING_BYTES
        full = pages_for(config.kv_cache_tokens or self.max_len)
        sliding = self._max_sliding_pages(config, spare - full * self.page_bytes)

        def cost(pages: int) -> int:
            return pages * self.page_bytes + min(pages, sliding) * self._sliding_bytes

        def affordable(budget: int) -> int:
            beyond_sliding = (budget - sliding * self._sliding_bytes) // self.page_bytes
            return max(budget // (self.page_bytes + self._sliding_bytes), beyond_sliding)

        if spare < cost(1):
            smaller = {None: "int8 or int4", "int8": "int4"}.get(config.quantization)
            raise InsufficientMemoryError(
                f"{config.model} needs {_gigabytes(free - spare + cost(1))} of memory, "
                f"and {_gigabytes(free)} is free"
                + (f"; quantization {smaller} needs less" if smaller else "")
            )
        if config.kv_cache_tokens is None:
            # Half of what is spare, or more if one full context needs it. Leave memory for the
            # draft model, unless the user set `max_model_len`.
            least = 1 if is_shared and not config.max_model_len else context
            wanted = min(max(affordable(spare // 2), least), context * config.max_num_seqs)
            pages = min(wanted, affordable(spare), 2**30 // PAGE_TOKENS)
        elif cost(pages := pages_for(config.kv_cache_tokens)) > spare:
            raise InsufficientMemoryError(
                f"kv_cache_tokens {config.kv_cache_tokens} needs {_gigabytes(cost(pages))} of "
                f"memory, and {_gigabytes(spare)} is free beside the weights"
            )
        return pages, min(pages, sliding)

    def _max_sliding_pages(self, config: EngineConfig, beyond_full_layers: int) -> int:
        """A window for each sequence and two for prefix hits, or fewer if memory is short."""
        if not (sliding := self.model.sliding_group):
            return 0
        least, most = (
            SlidingPool.pages_needed(sliding.window, sequences, config.max_num_batched_tokens)
            for sequences in (1, config.max_num_seqs + 2)
        )
        return min(most, max(least, beyond_full_layers // 2 // self._sliding_bytes))


def _head_quantization(config: EngineConfig) -> Quantization:
    asked = config.speculative_config.quantization
    return None if asked == "none" else asked or config.quantization or "int8"


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
