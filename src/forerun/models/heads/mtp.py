"""Multi-token prediction, as in DeepSeek-V3 (arXiv 2412.19437), ERNIE 4.5 and GLM-4.5."""

import logging

from forerun.backends.contract import Floats, Ops, Tensor
from forerun.models.checkpoint import Checkpoint
from forerun.models.families.llama import LlamaLayer
from forerun.models.heads.head import LayerHead
from forerun.models.model import Model, Mtp
from forerun.models.weights import Weights


class MtpHead(LayerHead):
    method = "mtp"
    _passes_on_normed = True

    def __init__(
        self, checkpoint: Checkpoint, target: Model, layout: Mtp, optional: bool = False
    ) -> None:
        super().__init__(checkpoint, target, target.attention)
        self._layout = layout
        self._optional = optional
        self._layer_type: type[LlamaLayer] = target.mtp_layer_type or LlamaLayer

    def is_usable(self) -> bool:
        if f"{self._layout.projection}.weight" in self.checkpoint:
            return True
        self.checkpoint.require(self._optional, "the weights hold no MTP head for this model")
        if self.checkpoint.declared_head_layers:
            logging.getLogger("forerun").warning(
                "%s: the config declares an MTP head that the weights lack; going on without it",
                self.checkpoint.name,
            )
        return False

    def declare(self, weights: Weights) -> None:
        layout, target, hidden = self._layout, self.target, self.target.hidden

        def norm(name: str) -> Floats:
            return weights.vector(f"{name}.weight", hidden) + self.attention.norm_offset

        self._projection = weights.linear({layout.projection: hidden}, 2 * hidden)
        self._embedding_norm = norm(layout.embedding_norm)
        self._state_norm = norm(layout.state_norm)
        self._layer = self._layer_type(self.attention, layout.feed_forward)
        self._layer.declare(weights, layout.layer, hidden)
        self._norm = norm(layout.final_norm) if layout.final_norm else target.norm
        self.output = target.output

    def _inputs(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor]:
        epsilon = self.target.epsilon
        token = ops.rms_norm(ops.embed(self.target.embedding), self._embedding_norm, epsilon)
        x = self._projection(
            ops, ops.join(token, ops.rms_norm(previous, self._state_norm, epsilon))
        )
        return self._layer.norm(ops, x), x
