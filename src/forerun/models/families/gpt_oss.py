"""gpt-oss: attention sinks, a window in every other layer, and experts in MXFP4."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from forerun.backends.contract import Glu, Ops, OptionalOps, Routing, Tensor
from forerun.models.attention import FULL, SLIDING, Attention, AttentionShape, read_window
from forerun.models.cache_layout import LayerCache
from forerun.models.families.llama import LlamaLayer
from forerun.models.feed_forward import Experts, Forward
from forerun.models.model import Model
from forerun.models.mxfp4 import Mxfp4Tensor
from forerun.models.rope import with_default_rope
from forerun.models.settings import Settings
from forerun.models.tensors import SelectedRows, StoredTensor, Transposed
from forerun.models.weights import Weights

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "rope_theta": 150_000.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class SinkLayer(LlamaLayer):
    def declare(self, weights: Weights, name: str, head_inputs: int | None = None) -> None:
        super().declare(weights, name)
        self._sinks = weights.vector(f"{name}.self_attn.sinks", self.mixer.heads)

    def attend(self, ops: Ops, normed: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        qkv = self.self_attn.project(ops, normed, rotations)
        return cache.attend(ops, qkv, self.mixer.scale, sinks=self._sinks)


@dataclass(frozen=True, kw_only=True)
class _Experts(Experts):
    glu: Glu

    def declare(self, weights: Weights, prefix: str, hidden: int) -> Forward:
        router = weights.linear({prefix + "router": self.count}, hidden, bias=True, exact=True)
        prefixes = [f"{prefix}experts.{index}." for index in range(self.count)]
        if f"{prefixes[0]}gate_proj.weight" not in weights.checkpoint:  # a GGUF has them apart
            self._unfuse(
                weights, prefix + "experts.", "gate_up_proj", ("gate", "up"), self.width, hidden
            )
            self._unfuse(weights, prefix + "experts.", "down_proj", ("down",), hidden, self.width)
        matrices = weights.experts(
            prefixes, self.chosen, self.width, hidden, bias=True, keeps_mxfp4=True
        )
        routing = Routing(self.chosen, False, True, 1.0, 1, 1)
        zeros, ones = np.zeros(self.count, np.float32), np.ones(self.count, np.float32)
        return lambda ops, x, residual: cast(OptionalOps, ops).mixture(
            x, router(ops, x), routing, zeros, *matrices, residual, self.glu, ones
        )

    def _unfuse(
        self,
        weights: Weights,
        at: str,
        fused: str,
        parts: tuple[str, ...],
        outputs: int,
        inputs: int,
    ) -> None:
        """The parts' rows alternate. Weights that are not in MXFP4 are stored transposed."""
        checkpoint, name, rows = weights.checkpoint, at + fused, len(parts) * outputs
        for index in range(self.count):
            stored: StoredTensor
            if f"{name}_blocks" in checkpoint:
                stored = Mxfp4Tensor.of(checkpoint, name, self.count, index, (rows, inputs))
            else:
                stored = Transposed(checkpoint.one_of(name, self.count, index, (inputs, rows)))
            if merge := getattr(checkpoint, "merge_expert", None):  # it has an adapter
                stored = merge(name, index, stored)
            bias = checkpoint.one_of(f"{name}_bias", self.count, index, (rows,))
            for first, part in enumerate(parts):
                own = np.arange(first, rows, len(parts))
                weights.parts[f"{at}{index}.{part}_proj.weight"] = SelectedRows(stored, own)
                weights.parts[f"{at}{index}.{part}_proj.bias"] = SelectedRows(bias, own)


class GptOss(Model):
    optional_operations = ("layer_attention", "mixture")
    quantization_method = "mxfp4"

    def __init__(self, settings: Settings) -> None:
        super().__init__(with_default_rope(settings, _YARN).with_defaults(**_DEFAULTS))

    def build_layers(self, settings: Settings) -> list[SinkLayer]:
        bias = settings.flag("attention_bias", True)
        shapes = {
            kind: AttentionShape(
                settings,
                Attention(qkv_bias=bias, out_bias=bias, window=window),
                self.hidden,
                self.epsilon,
            )
            for kind, window in ((SLIDING, read_window(settings)), (FULL, 0))
        }
        self.attention = shapes[FULL]
        alpha, limit = (
            settings.number("swiglu_alpha", 1.702),
            settings.number("swiglu_limit", 7.0, least=0),
        )
        experts = _Experts(
            count=settings.integer("num_local_experts"),
            chosen=settings.integer("num_experts_per_tok", 4),
            width=settings.integer("intermediate_size"),
            glu=Glu("clamped", alpha, limit),
        )
        usual = [FULL if index % 2 else SLIDING for index in range(self.depth)]
        return [
            SinkLayer(shapes[kind], experts) for kind in settings.layer_types(usual, SLIDING, FULL)
        ]
