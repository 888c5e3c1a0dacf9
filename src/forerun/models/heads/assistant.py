"""Gemma 4's assistant: a few narrow layers that have only queries, and read the target's cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from forerun.backends.contract import Ops, OptionalOps, States, Tensor
from forerun.batch import Slot, SlotTable
from forerun.errors import ModelError
from forerun.models.cache_manager import KVCacheManager
from forerun.models.checkpoint import Checkpoint
from forerun.models.families.gemma4 import Gemma4, Gemma4Layer, read_attention
from forerun.models.feed_forward import Mlp
from forerun.models.heads.head import StateHead
from forerun.models.model import Model
from forerun.models.settings import Settings
from forerun.models.weights import Weights


def is_assistant(settings: Settings) -> bool:
    return "backbone_hidden_size" in settings.config


class AssistantHead(StateHead):
    """Every row of a draft stands where the reply's newest token does, and sees only the cached
    tokens. It learns of its ancestors through the state alone."""

    method = "mtp"

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        if not isinstance(target, Gemma4):
            raise ModelError(f"{checkpoint.name} is an assistant, and drafts only for Gemma 4")
        super().__init__(checkpoint, target)
        own = checkpoint
        own.only("hidden_activation", "gelu_pytorch_tanh")
        own.only("hidden_size_per_layer_input", 0)
        own.only("enable_moe_block", False)
        own.only("use_double_wide_mlp", False)
        self._hidden = own.integer("hidden_size", most=2**20)
        self._epsilon = own.number("rms_norm_eps", 1e-6, least=0)
        depth = own.integer("num_hidden_layers", most=4096)
        own.only("num_kv_shared_layers", 0, depth)
        for key, wanted in (
            ("backbone_hidden_size", target.hidden),
            ("vocab_size", target.vocab_size),
        ):
            found = own.integer(key)
            own.require(found == wanted, f"its {key} is {found}, and the model needs {wanted}")
        kinds, shapes = read_attention(own, depth, self._hidden, self._epsilon)
        for kind, shape in shapes.items():
            own.require(
                kind in target.sources
                and shape.cache_spec == target.cache_specs[target.sources[kind]]
                and shape.kind.window != 1,  # which would leave it no key
                f"its {kind} layers do not fit the model's cache, in heads, head_dim or window",
            )
        mlp = Mlp(own.integer("intermediate_size"))
        mlp.check(own)
        self._shapes = list(shapes.values())
        self._sources = [target.sources[kind] for kind in kinds]
        self._layers = [Gemma4Layer(shapes[kind], mlp) for kind in kinds]

    def declare(self, weights: Weights) -> None:
        hidden, wide, size = self._hidden, self.target.hidden, self.target.vocab_size
        self._narrow = weights.linear({"pre_projection": hidden}, 2 * wide)
        self._widen = weights.linear({"post_projection": wide}, hidden)
        for index, layer in enumerate(self._layers):
            layer.source = self._sources[index]
            layer.declare(weights, f"model.layers.{index}")
        self._norm = weights.vector("model.norm.weight", hidden)
        # `masked_embedding` would only shortlist these rows, which `DraftVocabulary` does.
        is_own = "lm_head.weight" in self.checkpoint
        self.output = weights.output("lm_head" if is_own else "model.embed_tokens", size, hidden)

    def use_cache(self, kv: KVCacheManager) -> None:
        self._kv = kv

    def slot_table(self, slots: Sequence[Slot]) -> SlotTable:
        """Each row is a slot. The table gives its position, and for each kind of layer another
        gives the keys that it sees: those of a token one place earlier, in a window one shorter."""
        rows = [
            Slot([token], slot.cached, slot.pages, 1)
            for slot in slots
            for token in slot.tokens[slot.held :]
        ]
        views = []
        for spec in (shape.cache_spec for shape in self._shapes):
            earlier = [
                row._replace(cached=row.cached - 1, pages=self._kv.pages_of(spec, row.pages))
                for row in rows
            ]
            views.append(SlotTable.of(earlier, max(spec.window - 1, 0)))
        return replace(SlotTable.of(rows), sliding=tuple(views))

    def store(self, ops: Ops, states: States) -> None:
        """It has no keys of its own."""

    def forward(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor]:
        x = self._narrow(ops, ops.join(self.target.embed(ops), previous))
        rotations = [shape.rotations(ops) for shape in self._shapes]
        for layer, source in zip(self._layers, self._sources, strict=True):
            view = self._shapes.index(layer.mixer)
            cache = self._kv.layers[source]._replace(sliding=view)
            mixed = layer.mix(ops, x, rotations[view], cache)
            x = layer.close(cast(OptionalOps, ops), layer.finish(ops, mixed, x), None)
        normed = ops.rms_norm(x, self._norm, self._epsilon)
        return self._widen(ops, normed), normed
