"""What each layer caches, the groups of layers that cache alike, and how many pages fit."""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

from forerun.backends.contract import Backend, Cache, CacheShape, Format, Ops, OptionalOps, Tensor
from forerun.config import EngineConfig
from forerun.config.engine import MAX_CACHE_TOKENS
from forerun.errors import InsufficientMemoryError
from forerun.pages import PagePool, pages_for
from forerun.sliding import SlidingPool

_WORKING_BYTES = 128 << 20  # activations and logits


class KvSpec(NamedTuple):
    heads: int
    head_dim: int
    window: int  # keys that a token sees, itself included; 0 for all

    def shape(self, layers: int) -> CacheShape:
        return CacheShape(layers, self.heads, self.head_dim)


class LayerCache(NamedTuple):
    """One layer's part of its group's cache."""

    cache: Cache
    layer: int
    sliding: int | None = None  # its index in `SlotTable.sliding`; None for the table itself

    def attend(self, ops: Ops, qkv: Tensor, scale: float) -> Tensor:
        if self.sliding is None:
            return ops.attention(qkv, self.cache, self.layer, scale)
        optional = cast(OptionalOps, ops)
        return optional.sliding_attention(qkv, self.cache, self.layer, scale, self.sliding)


class CacheLayout:
    """A model whose layers all have one window gives it to the whole batch, which every backend can
    run. Layers with any other window need `sliding_attention`."""

    def __init__(self, specs: Sequence[KvSpec], backend: Backend, config: EngineConfig) -> None:
        self.specs, self.groups = specs, Counter(specs)
        self.format: Format = "f32" if config.kv_cache_dtype == "float32" else "f16"
        self._backend, self._config = backend, config
        windows = sorted({spec.window for spec in specs})
        self.batch_window = windows[0] if len(windows) == 1 else 0
        self.other_windows = [it for it in windows if it != self.batch_window]
        # Sliding groups share a pool, which frees the pages that leave the widest window.
        self.freed_window = windows[-1]
        self._head_bytes = 0

    def add_head(self, spec: KvSpec, state_width: int) -> None:
        """A draft head keeps all of the batch's own pages, and a state for each."""
        self._head_bytes = self._backend.page_bytes(spec.shape(1), self.format) + 4 * state_width
        if self.batch_window:
            self.freed_window = 0

    @property
    def page_bytes(self) -> int:
        return self._head_bytes + self._group_bytes(sliding=False)

    @property
    def sliding_page_bytes(self) -> int:
        return self._group_bytes(sliding=True)

    @property
    def optional_operations(self) -> list[str]:
        return ["sliding_attention"] if self.other_windows else []

    def is_sliding(self, spec: KvSpec) -> bool:
        return bool(spec.window and self.freed_window)

    def fit_pool(self, max_len: int, weight_bytes: int, has_draft_model: bool = False) -> PagePool:
        """Raises if the model, or the cache that the user asked for, does not fit in memory."""
        config, context, free = self._config, pages_for(max_len), self._backend.free_memory()
        spare = free - weight_bytes - _WORKING_BYTES
        asked = pages_for(config.kv_cache_tokens or max_len)
        sliding = self._max_sliding_pages(spare - asked * self.page_bytes)

        def cost(pages: int) -> int:
            return pages * self.page_bytes + min(pages, sliding) * self.sliding_page_bytes

        def affordable(budget: int) -> int:
            return bisect.bisect(range(1, pages_for(MAX_CACHE_TOKENS) + 1), budget, key=cost)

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
            least = 1 if has_draft_model and not config.max_model_len else context
            wanted = min(max(affordable(spare // 2), least), context * config.max_num_seqs)
            pages = min(wanted, affordable(spare))
        elif cost(pages := asked) > spare:
            raise InsufficientMemoryError(
                f"kv_cache_tokens {config.kv_cache_tokens} needs {_gigabytes(cost(pages))} of "
                f"memory, and {_gigabytes(spare)} is free beside the weights"
            )
        # Unless the user sized the cache, it grows to keep at most one context of idle pages.
        idle_limit = (pages if config.kv_cache_tokens else context) * config.enable_prefix_caching
        if not sliding:
            return PagePool(pages, idle_limit)
        pass_tokens = config.max_num_batched_tokens
        return SlidingPool(pages, idle_limit, self.freed_window, min(pages, sliding), pass_tokens)

    def _group_bytes(self, sliding: bool) -> int:
        return sum(
            self._backend.page_bytes(spec.shape(layers), self.format)
            for spec, layers in self.groups.items()
            if self.is_sliding(spec) == sliding
        )

    def _max_sliding_pages(self, beyond_full_layers: int) -> int:
        """A window for each sequence and two for prefix hits, or fewer if memory is short."""
        if not self.freed_window:
            return 0
        least, most = (
            SlidingPool.pages_needed(self.freed_window, it, self._config.max_num_batched_tokens)
            for it in (1, self._config.max_num_seqs + 2)
        )
        return min(most, max(least, beyond_full_layers // 2 // self.sliding_page_bytes))


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
