"""A loaded model with its KV cache: slots in, logits out."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from forerun.backends.contract import Backend, Logits, Matrix, Ops, Tensor
from forerun.backends.opening import missing_operations
from forerun.batch import Slot
from forerun.config import EngineConfig
from forerun.config.weight_cache import WeightCache
from forerun.errors import DeviceError, OptionError
from forerun.models.cache_layout import CacheLayout
from forerun.models.cache_manager import KVCacheManager
from forerun.models.checkpoint import Checkpoint, note_unused
from forerun.models.heads.blocks.head import BlockHead
from forerun.models.heads.blocks.runner import BlockRunner
from forerun.models.heads.head import Head, StateHead
from forerun.models.heads.runner import MAX_HEAD_ROWS, HeadRunner
from forerun.models.model import Model
from forerun.models.packed.entry import mapped_bytes
from forerun.models.packed.loading import load_weights
from forerun.models.passes import PassRunner, pass_limits
from forerun.models.rehearsal import rehearse
from forerun.models.source import FileVersion
from forerun.models.weights import Progress, Quantization, Weights

LEAST_BITS = {None: 32.0, "int8": 8.0625, "int4": 4.3125}  # for a weight


class Origin(NamedTuple):
    """What the weights of a model or of its head were made from."""

    config: Mapping[str, Any]
    files: list[FileVersion]
    quantization: Quantization


class Runner(PassRunner):
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        backend: Backend,
        config: EngineConfig,
        on_load: Progress | None = None,
        head: Head | None = None,
        has_draft_model: bool | None = None,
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
        cache = WeightCache.of(config.weight_cache, config.weight_cache_dir, config.weight_cache_gb)
        model.set_max_len(self.max_len)
        layout = CacheLayout(model.cache_specs, backend, config)
        operations = [*model.optional_operations, *layout.optional_operations]
        operations += head.optional_operations if head else ()
        if missing := missing_operations(backend, operations):
            raise DeviceError(
                f"{checkpoint.name} cannot run on {config.device}, whose backend lacks the "
                f"operation {' and '.join(missing)}"
            )
        # First from the config, so that a model that cannot fit is not downloaded.
        bits = min(LEAST_BITS[config.quantization], checkpoint.least_bits)
        layout.fit_pools(self.max_len, int(model.weight_count * bits / 8))

        parts = [Weights(checkpoint, backend, config.quantization)]
        model.declare(parts[0])
        parts[0].rehearse = partial(rehearse, model, checkpoint, backend, self.max_len)
        head = head if head and head.is_usable() else None
        if head:
            state_width = model.hidden if isinstance(head, StateHead) else 0
            layout.add_head(head.cache_spec, state_width, head.depth)
            parts.append(Weights(head.checkpoint, backend, _head_quantization(config)))
            head.declare(parts[1])
        runs_own_head = head is not None and head.checkpoint is checkpoint
        note_unused(checkpoint, model.depth, runs_own_head or model.mtp_is_implied)
        self.weight_bytes = sum(part.bytes for part in parts)
        self.model_bytes = parts[0].bytes  # without its head
        self.active_bytes, self.expert_bytes = parts[0].active_bytes, parts[0].expert_bytes
        if has_draft_model is None:
            has_draft_model = bool(config.speculative_config.model) and not head
        if hasattr(backend, "reserve"):
            for part in parts:
                backend.reserve(part.matrices, model.output, pass_limits(config, self.max_len))
        mapped = mapped_bytes() if hasattr(model.output, "adopt") else 0  # such as a target's
        pools = layout.fit_pools(self.max_len, self.weight_bytes + mapped, has_draft_model)
        made_from = [(checkpoint, config.quantization)]
        made_from += [(head.checkpoint, _head_quantization(config))] if head else []
        self.origins = [Origin(it.config, it.weight_files(), format) for it, format in made_from]
        for part, (_, format) in zip(parts, made_from, strict=True):
            load_weights(part, format, model, backend, cache, on_load)

        super().__init__(backend, kv := KVCacheManager(backend, layout, *pools))
        self.head: HeadRunner | BlockRunner | None = None
        self.head_bytes = 0  # the weights of its pass, without the output layer
        if isinstance(head, BlockHead):
            self.head = BlockRunner(head, backend, kv)
        elif isinstance(head, StateHead):
            replies = min(config.max_num_seqs, kv.pool.count)
            rows = max(config.max_num_batched_tokens, replies * MAX_HEAD_ROWS)
            self.head = HeadRunner(head, backend, kv, rows)
        if head:
            own_output = 0 if head.output is model.output else head.output.bytes
            self.head_bytes = parts[1].active_bytes - own_output
        self.set_lm_head(model.output)

    def set_lm_head(self, output: Matrix) -> None:
        def forward(ops: Ops) -> Tensor:
            states = self.model.hidden_states(ops, self.kv.layers, every_row=bool(self.head))
            if not self.head:
                return self.model.logits(ops, states[-1], output)
            self.head.write_from_target(ops, states)
            return self.model.logits(ops, ops.output_rows(states[-1]), output)

        self.forward = self.backend.record(forward)

    def run(self, slots: Sequence[Slot]) -> Logits:
        return self._run(
            slots, self.head.links(slots) if isinstance(self.head, HeadRunner) else None
        )


def _head_quantization(config: EngineConfig) -> Quantization:
    asked = config.speculative_config.quantization
    return None if asked == "none" else asked or config.quantization or "int8"
