"""EAGLE-3 (arXiv 2503.01840), in its authors' layout and in that of the `speculators` package."""

import functools
from collections.abc import Sequence

import numpy as np

from forerun.backends.contract import Ops, Tensor
from forerun.models.attention import Attention, AttentionShape, read_window
from forerun.models.checkpoint import Checkpoint
from forerun.models.families.llama import LlamaLayer
from forerun.models.feed_forward import Mlp
from forerun.models.heads.head import LayerHead, flattened, require_fit
from forerun.models.model import Model
from forerun.models.settings import Settings
from forerun.models.weights import Weights

_TAPS = "eagle_aux_hidden_state_layer_ids"
_CONVERSION = (
    'python -c "import torch, safetensors.torch as st; st.save_file({k: v.contiguous().clone() '
    "for k, v in torch.load('pytorch_model.bin', 'cpu', weights_only=True).items()}, "
    "'model.safetensors')\""
)


def is_eagle3(settings: Settings) -> bool:
    """The authors' configs may name Llama as their architecture, and differ in one setting."""
    config = settings.config
    named = f"{config.get('architectures')} {config.get('speculators_model_type')}"
    return "eagle3" in named.lower() or "draft_vocab_size" in config


class Eagle3Head(LayerHead):
    method = "eagle3"

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        own = flattened(checkpoint, "eagle_config", "transformer_layer_config")
        own.only("speculators_model_type", "eagle3")
        own.only("model_type", "llama", "qwen3")
        own.only("num_hidden_layers", 1)
        own.only("hidden_act", "silu", "swish")
        own.only("use_aux_hidden_state", True)
        require_fit(own, target, "target_hidden_size")
        self._taps = _taps(own, target.depth)
        self._vocab_size = own.integer(
            "draft_vocab_size", target.vocab_size, most=target.vocab_size
        )
        self._mlp = Mlp(own.integer("intermediate_size"), bias=own.flag("mlp_bias", False))
        self._mlp.check(own)
        self._norms_residual = own.flag("norm_before_residual", False)
        self._norms_taps_together = own.flag("norm_before_fc", False)
        self._norms_each_tap = own.flag("fc_norm", False)
        self._passes_on_normed = own.flag("norm_output", False)
        epsilon = own.number("rms_norm_eps", 1e-6)
        super().__init__(
            checkpoint, target, AttentionShape(own, _attention(own), target.hidden, epsilon)
        )
        own.require(
            checkpoint.has_weights,
            "the head has no model.safetensors, and pickles are never loaded. To convert a "
            f"pytorch_model.bin, run this in a local copy of its folder: {_CONVERSION}",
        )

    def declare(self, weights: Weights) -> None:
        stored, hidden = self.checkpoint, self.target.hidden
        layer = "midlayer" if "midlayer.self_attn.q_proj.weight" in stored else "layers.0"
        tapped = len(self._taps) * hidden
        self._fc = weights.linear({"fc": hidden}, tapped)
        self._tap_norms = np.empty((0, hidden), np.float32)
        if self._norms_taps_together:
            self._tap_norms = weights.vector("input_norm.weight", tapped)[None]
        elif self._norms_each_tap:
            names = [f"fc_norm.{index}.weight" for index in range(len(self._taps))]
            self._tap_norms = np.stack([weights.vector(name, hidden) for name in names])
        self._state_norm = weights.vector(f"{layer}.hidden_norm.weight", hidden)
        self._layer = LlamaLayer(self.attention, self._mlp)
        self._layer.declare(weights, layer, 2 * hidden)
        self._norm = weights.vector("norm.weight", hidden)
        self._embedding = self.declare_tables(weights, self._vocab_size)

    def state(self, ops: Ops, target_states: Sequence[Tensor]) -> Tensor:
        x = functools.reduce(ops.join, [target_states[tap] for tap in self._taps])
        if len(self._tap_norms):
            x = ops.norm_heads(x, self._tap_norms, self.attention.epsilon)
        return self._fc(ops, x)

    def _inputs(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor]:
        normed = ops.rms_norm(previous, self._state_norm, self.attention.epsilon)
        x = ops.join(self._layer.norm(ops, ops.embed(self._embedding)), normed)
        return x, normed if self._norms_residual else previous


def _taps(settings: Settings, depth: int) -> list[int]:
    """The layers whose inputs the head reads, where `depth` stands for the last one's output."""
    listed = settings.integers(_TAPS) or [2, depth // 2, depth - 3]
    settings.require(
        all(0 <= tap <= depth for tap in listed),
        f"the head reads layers {sorted(listed)}, and the model has {depth}",
    )
    # SpecForge lists layers by their outputs, and no setting says so. The lowest state is by custom
    # layer 1's output, so SGLang tells by the first id. speculators always lists inputs.
    are_outputs = (
        listed[0] == 1 and depth not in listed and "speculators_model_type" not in settings.config
    )
    # Heads are trained on states in the order of their layers, however the list is written.
    return sorted(tap + are_outputs for tap in listed)


def _attention(settings: Settings) -> Attention:
    bias = settings.flag("attention_bias", False)
    layer_types = settings.config.get("layer_types")
    if layer_types or "speculators_model_type" in settings.config:
        slides = layer_types == ["sliding_attention"]
    else:
        slides = settings.flag("use_sliding_window", True)
    window = read_window(settings, optional=True)
    return Attention(
        qkv_bias=bias,
        out_bias=bias,
        head_norms=settings.config.get("model_type") == "qwen3",
        window=window if slides else 0,
    )
