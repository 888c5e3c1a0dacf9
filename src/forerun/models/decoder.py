"""The transformer that every family is a variant of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from forerun.backends.contract import Cache, CacheShape, Ops, Tensor
from forerun.models.attention import Attention, AttentionLayer, AttentionShape
from forerun.models.feed_forward import Experts, FeedForward
from forerun.models.settings import Settings
from forerun.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Mtp:
    """Where a family keeps its multi-token prediction head. Names end before `.weight`."""

    embedding_norm: str
    state_norm: str
    projection: str
    layer: str
    final_norm: str | None  # None for the target's own
    feed_forward: FeedForward


class SlidingGroup(NamedTuple):
    """The layers that attend to a window, in a model whose others see the whole context."""

    window: int
    cache_shape: CacheShape


class Layer:
    def __init__(
        self,
        shape: AttentionShape,
        feed_forward: FeedForward,
        weights: Weights,
        name: str,
        head_inputs: int | None = None,
    ) -> None:
        self._epsilon, hidden = shape.epsilon, shape.hidden
        self._input_norm = weights.vector(f"{name}.input_layernorm.weight", hidden)
        self.attention = AttentionLayer(shape, weights, f"{name}.self_attn.", head_inputs)
        self._middle_norm = weights.vector(f"{name}.post_attention_layernorm.weight", hidden)
        self._feed_forward = feed_forward.declare(weights, f"{name}.mlp.", hidden)

    def norm(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self._input_norm, self._epsilon)

    def finish(self, ops: Ops, attended: Tensor, residual: Tensor) -> Tensor:
        x = self.attention.out(ops, attended, residual)
        return self._feed_forward(ops, ops.rms_norm(x, self._middle_norm, self._epsilon), x)


class Decoder:
    """Made from the settings alone, so that a model can be refused before its weights download.

    `feed_forward` gives each layer's, by its index.
    """

    optional_operations: tuple[str, ...] = ()  # of `OptionalOps`, that `forward` uses
    norm_offset = 0.0  # a norm's gain is its stored weight plus this
    sliding_group: SlidingGroup | None = None
    sliding_cache: Cache  # which its runner provides

    def __init__(
        self,
        settings: Settings,
        attention: Attention,
        feed_forward: Callable[[int], FeedForward],
        mtp: Mtp | None = None,
    ) -> None:
        self.mtp = mtp
        self.vocab_size = settings.integer("vocab_size", most=2**24)
        self.max_positions = min(settings.integer("max_position_embeddings", 2048), 2**24)
        self.hidden = hidden = settings.integer("hidden_size", most=2**20)
        self.depth = settings.integer("num_hidden_layers", most=4096)
        self.epsilon = settings.number("rms_norm_eps", 1e-6, least=0)
        self._tied = settings.flag("tie_word_embeddings", False)
        settings.only("hidden_act", "silu", "swish")
        self.attention = AttentionShape(settings, attention, hidden, self.epsilon)
        self.cache_shape = self.attention.cache_shape(self.depth)
        self.feed_forwards = kinds = [feed_forward(index) for index in range(self.depth)]
        for kind in [*kinds, *([mtp.feed_forward] if mtp else [])]:
            kind.check(settings)
        self.experts = next((kind for kind in kinds if isinstance(kind, Experts)), None)

        tables = self.vocab_size * hidden * (1 if self._tied else 2)
        layers = (self.attention.weight_count + kind.weight_count(hidden) for kind in kinds)
        self.weight_count = tables + sum(layers)

    def declare(self, weights: Weights) -> None:
        """Names the tensors that `forward` uses."""
        self.embedding, self.output = weights.vocabulary_tables(
            "model.embed_tokens", "lm_head", self.vocab_size, self.hidden, self._tied
        )
        self._layers = [
            Layer(self.attention, kind, weights, f"model.layers.{index}")
            for index, kind in enumerate(self.feed_forwards)
        ]
        self.norm = weights.vector("model.norm.weight", self.hidden)

    def forward(self, ops: Ops, cache: Cache, every_row: bool = False) -> list[Tensor]:
        """Each layer's input, then the last one's output before and after the final norm. Those two
        have only the rows that need logits, unless `every_row` is set."""
        rotations = self.attention.rotations(ops)
        states = [ops.embed(self.embedding)]
        for index, layer in enumerate(self._layers):
            x = states[-1]
            attended = layer.attention.attend(ops, layer.norm(ops, x), rotations, cache, index)
            if index == self.depth - 1 and not every_row:  # the others have given all they will
                x, attended = ops.output_rows(x), ops.output_rows(attended)
            states.append(layer.finish(ops, attended, x))
        return [*states, ops.rms_norm(states[-1], self.norm, self.epsilon)]
