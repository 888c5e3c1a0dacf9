"""What each layer caches, the groups of layers that cache alike, and how many pages fit."""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from forerun.backends.contract import (
    Backend,
    CacheShape,
    Floats,
    Format,
    LatentShape,
    Ops,
    OptionalOps,
    RecurrentShape,
    Tensor,
)
from forerun.config import EngineConfig
from forerun.config.engine import MAX_CACHE_TOKENS
from forerun.config.speculative import MAX_SPECULATIVE_TOKENS
from forerun.errors import DeviceError, InsufficientMemoryError
from forerun.pages import PagePool, pages_for
from forerun.recurrent import StatePool
from forerun.sliding import SlidingPool

_FORMATS: dict[str, Format] = {"float16": "f16", "float32": "f32", "int8": "int8"}
_WORKING_BYTES = 128 << 20  # activations and logits
_MIN_STATES = 2  # one sequence's, and the one that its chunks end in
_KEPT_SNAPSHOTS = 32  # beyond a state for each sequence. A conversation keeps two or three
_SPARE_SNAPSHOT_BYTES = 256 << 20


class KvSpec(NamedTuple):
    heads: int
    head_dim: int
    window: int  # keys that a token sees, itself included; 0 for all
    is_latent: bool = False

    def shape(self, layers: int) -> CacheShape:
        return (LatentShape if self.is_latent else CacheShape)(layers, self.heads, self.head_dim)


CacheSpec = KvSpec | RecurrentShape


class LayerCache(NamedTuple):
    """One layer's part of its group's cache."""

    cache: Any  # a `Cache` or a `RecurrentCache`
    layer: int
    sliding: int | None = None  # its index in `SlotTable.sliding`, if its window is not the batch's

    def attend(
        self, ops: Ops, x: Tensor, scale: float, stores: bool = True, sinks: Floats | None = None
    ) -> Tensor:
        place = self.cache, self.layer
        if self.sliding is None and stores and sinks is None:
            return ops.attention(x, *place, scale)
        return cast(OptionalOps, ops).layer_attention(x, *place, scale, self.sliding, stores, sinks)


class CacheLayout:
    """A model whose layers all have one window gives it to the whole batch, which every backend can
    run, with the sliding pool's pages. Layers whose windows differ need `layer_attention`."""

    def __init__(self, specs: Sequence[CacheSpec], backend: Backend, config: EngineConfig) -> None:
        self.specs = specs
        self.groups = Counter(it for it in specs if isinstance(it, KvSpec))
        self.recurrent_groups = Counter(it for it in specs if isinstance(it, RecurrentShape))
        self.state_bytes = 4 * sum(it.state_floats for it in self.recurrent_groups.elements())
        self.log_row_bytes = 4 * sum(it.log_floats for it in self.recurrent_groups.elements())
        self.format = _FORMATS[config.kv_cache_dtype]
        if self.format == "int8" and not getattr(backend, "quantizes_caches", False):
            raise DeviceError(
                f"kv_cache_dtype int8 cannot be used on {config.device}, whose backend is no "
                "QuantizingBackend; leave the option out"
            )
        self._backend, self._config = backend, config
        self._has_share = config.gpu_memory_utilization is not None and hasattr(
            backend, "limit_memory"
        )
        windows = sorted({spec.window for spec in self.groups} or {0})
        self.batch_window = windows[0] if len(windows) == 1 else 0
        self.layer_windows = [it for it in windows if it != self.batch_window]
        # Sliding groups share a pool, which frees the pages that leave the widest window.
        self.eviction_window = 0 if self.recurrent_groups else windows[-1]
        self._head_bytes = 0

    def add_head(self, spec: KvSpec | None, state_width: int, layers: int = 1) -> None:
        """It may keep a state for each page. It needs the batch's own pages, so they all stay."""
        own = self._backend.page_bytes(spec.shape(layers), self.format) if spec else 0
        self._head_bytes = own + 4 * state_width
        if self.batch_window:
            self.eviction_window = 0

    @property
    def page_bytes(self) -> int:
        return self._head_bytes + self._group_bytes(sliding=False)

    @property
    def sliding_page_bytes(self) -> int:
        return self._group_bytes(sliding=True)

    @property
    def optional_operations(self) -> list[str]:
        return ["layer_attention"] if self.layer_windows else []

    def is_sliding(self, spec: KvSpec) -> bool:
        return bool(spec.window and self.eviction_window)

    def fit_pools(
        self, max_len: int, weight_bytes: int, has_draft_model: bool = False
    ) -> tuple[PagePool, StatePool | None]:
        """Raises if the model, or the cache that the user asked for, does not fit in memory."""
        config, context, free = self._config, pages_for(max_len), self._backend.free_memory()
        spare = free - weight_bytes - _WORKING_BYTES
        asked = pages_for(config.kv_cache_tokens or max_len)
        states = self._fit_states(spare, asked) if self.recurrent_groups else None
        recurrent = self._recurrent_bytes(states.count) if states else 0
        half, spare = spare // 2 - recurrent, spare - recurrent
        sliding = self._max_sliding_pages(spare, asked)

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
                + "".join(f"; what is free depends on {it}" for it in self._claims())
            )
        fills = self._has_share and not has_draft_model
        if config.kv_cache_tokens is None:
            # Half of what is spare, or more if one full context needs it. Leave memory for the
            # draft model, unless the user set `max_model_len`.
            least = 1 if has_draft_model and not config.max_model_len else context
            wanted = min(max(affordable(half), least), context * config.max_num_seqs)
            pages = affordable(spare) if fills else min(wanted, affordable(spare))
        elif cost(pages := asked) > spare:
            raise InsufficientMemoryError(
                f"kv_cache_tokens {config.kv_cache_tokens} needs {_gigabytes(cost(pages))} of "
                f"memory, and {_gigabytes(spare)} is free beside the weights"
            )
        # Unless the user sized the cache, it grows to keep at most one context of idle pages.
        idle_limit = pages if config.kv_cache_tokens or self._has_share else context
        idle_limit *= config.enable_prefix_caching
        if not sliding:
            return PagePool(pages, idle_limit), states
        pass_tokens = config.max_num_batched_tokens
        return SlidingPool(
            pages, idle_limit, self.eviction_window, min(pages, sliding), pass_tokens
        ), None

    def _claims(self) -> list[str]:
        """The options that have made less memory free."""
        claims = {
            "gpu_memory_utilization": self._has_share,
            "max_num_batched_tokens": hasattr(self._backend, "reserve"),
        }
        return [name for name, applies in claims.items() if applies]

    def _fit_states(self, spare: int, pages: int) -> StatePool:
        """They get up to a third of what is spare, after any pages that the user asked for."""
        config, budget, extra = self._config, spare // 3, None
        if config.kv_cache_tokens or config.max_model_len:
            budget = min(budget, spare - pages * self.page_bytes)
        most = config.max_num_seqs + 1
        if config.enable_prefix_caching:
            extra = min(_SPARE_SNAPSHOT_BYTES // max(self.state_bytes, 1), pages)
            most += _KEPT_SNAPSHOTS + extra
        count = max(
            bisect.bisect(range(1, most + 1), budget, key=self._recurrent_bytes), _MIN_STATES
        )
        is_cheap = self.state_bytes <= self.page_bytes or extra == pages
        return StatePool(count, self._log_rows(count), extra, at_every_page=is_cheap)

    def _log_rows(self, states: int) -> int:
        """For one draft of the largest size, and a few rows for each sequence."""
        return MAX_SPECULATIVE_TOKENS + 3 * min(states, self._config.max_num_seqs)

    def _recurrent_bytes(self, states: int) -> int:
        return states * self.state_bytes + self._log_rows(states) * self.log_row_bytes

    def _group_bytes(self, sliding: bool) -> int:
        return sum(
            self._backend.page_bytes(spec.shape(layers), self.format)
            for spec, layers in self.groups.items()
            if self.is_sliding(spec) == sliding
        )

    def _max_sliding_pages(self, spare: int, pages: int) -> int:
        """A window for each sequence and two for prefix hits, or fewer if memory is short. With no
        full layers they are the whole cache, and are sized as any other."""
        if not self.eviction_window:
            return 0
        config = self._config
        least, most = (
            SlidingPool.pages_needed(self.eviction_window, it, config.max_num_batched_tokens)
            for it in (1, config.max_num_seqs + 2)
        )
        half = (spare - pages * self.page_bytes) // 2 // self.sliding_page_bytes
        if self.page_bytes:
            return min(most, max(least, half))
        if config.kv_cache_tokens:
            return pages
        return max(least, half, min(pages, spare // self.sliding_page_bytes))


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
