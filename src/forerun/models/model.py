"""What the engine needs of any family: a stack of layers between an embedding and an output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from forerun.backends.contract import Matrix, Ops, RecurrentShape, Tensor
from forerun.config.engine import MAX_MODEL_LEN
from forerun.models.attention import AttentionShape
from forerun.models.cache_layout import CacheSpec, LayerCache
from forerun.models.feed_forward import Experts, FeedForward
from forerun.models.settings import Settings
from forerun.models.weights import Weights


@dataclass(frozen=True, eq=False)
class RecurrentMixer:
    """What `AttentionShape` is to a layer of attention."""

    MAX_TAPS = 16  # as the kernels allow

    cache_spec: RecurrentShape
    weight_count: int
    hidden: int
    epsilon: float
    norm_offset: float = 0.0
    bias: bool = False

    def rotations(self, ops: Ops) -> None:
        """It knows a token's place by the order of its steps."""


Mixer = TypeVar("Mixer", bound=AttentionShape | RecurrentMixer, covariant=True)


class Layer(ABC, Generic[Mixer]):
    """A family's layer, in two halves: the last layer finishes only the rows that need logits."""

    def __init__(self, mixer: Mixer, feed_forward: FeedForward) -> None:
        self.mixer, self.feed_forward = mixer, feed_forward
        self.weight_count = mixer.weight_count + feed_forward.weight_count(mixer.hidden)

    @abstractmethod
    def declare(self, weights: Weights, name: str) -> None:
        """Names its tensors, which begin with `name`."""

    @abstractmethod
    def mix(self, ops: Ops, x: Tensor, rotations: Tensor, cache: LayerCache) -> Tensor:
        """The half that reads other tokens, up to its output projection."""

    @abstractmethod
    def finish(self, ops: Ops, mixed: Tensor, residual: Tensor) -> Tensor:
        """The rest, in which each row is on its own."""


@dataclass(frozen=True, kw_only=True)
class Mtp:
    """Where a family keeps its multi-token prediction head. Names end before `.weight`."""

    embedding_norm: str
    state_norm: str
    projection: str
    layer: str
    final_norm: str | None  # None for the target's own
    feed_forward: FeedForward


class Model(ABC):
    """Made from the settings alone, so that a model can be refused before its weights download."""

    optional_operations: tuple[str, ...] = ()  # of `OptionalOps`, that its layers use
    norm_offset = 0.0  # a norm's gain is its stored weight plus this
    spellings: Sequence[tuple[str, str]] = ()  # its own for parts of Llama's tensor names
    quantization_method: str | None = None  # of a quantization_config that it reads
    has_v_proj = True
    built_by: object = None  # its family's function, whose code is part of a cache's key
    attention: AttentionShape  # that its draft heads have, which `build_layers` sets
    mtp: Mtp | None = None
    mtp_is_implied = False  # a checkpoint may hold the head without declaring it
    mtp_layer_type: type[Any] | None = None  # if not `LlamaLayer` itself

    def __init__(self, settings: Settings) -> None:
        self.vocab_size = settings.integer("vocab_size", most=2**24)
        self.max_positions = min(settings.integer("max_position_embeddings", 2048), MAX_MODEL_LEN)
        self.hidden = settings.integer("hidden_size", most=2**20)
        self.depth = settings.integer("num_hidden_layers", most=4096)
        self.epsilon = settings.number("rms_norm_eps", 1e-6, least=0)
        self._tied = settings.flag("tie_word_embeddings", False)
        self._stack = self.build_layers(settings)  # a subclass from outside may have `layers`
        self.feed_forwards = kinds = [layer.feed_forward for layer in self._stack]
        for kind in [*kinds, *([self.mtp.feed_forward] if self.mtp else [])]:
            kind.check(settings)
        self.experts = next((kind for kind in kinds if isinstance(kind, Experts)), None)
        tables = self.vocab_size * self.hidden * (1 if self._tied else 2)
        self.weight_count = tables + sum(layer.weight_count for layer in self._stack)

    @abstractmethod
    def build_layers(self, settings: Settings) -> Sequence[Layer[Any]]: ...

    def mixer_at(self, index: int) -> AttentionShape | RecurrentMixer:
        mixer: AttentionShape | RecurrentMixer = self._stack[index].mixer
        return mixer

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        return [layer.mixer.cache_spec for layer in self._stack]

    def set_max_len(self, tokens: int) -> None:
        """LongRoPE has a table for short contexts and one for long. The engine's limit chooses,
        since a token's bits must not depend on how long its request later grows."""
        for layer in self._stack:
            if isinstance(layer.mixer, AttentionShape):
                layer.mixer.max_len = tokens

    def declare(self, weights: Weights) -> None:
        """Registers its tensors for loading."""
        self.embedding, self.output = weights.vocabulary_tables(
            "model.embed_tokens", "lm_head", self.vocab_size, self.hidden, self._tied
        )
        for index, layer in enumerate(self._stack):
            layer.declare(weights, f"model.layers.{index}")
        self.norm = weights.vector("model.norm.weight", self.hidden) + self.norm_offset

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embedding)

    def rotations(self, ops: Ops) -> dict[AttentionShape | RecurrentMixer, Tensor]:
        return {it: it.rotations(ops) for it in dict.fromkeys(layer.mixer for layer in self._stack)}

    def logits(self, ops: Ops, x: Tensor, output: Matrix) -> Tensor:
        return ops.linear(x, output)

    def hidden_states(
        self, ops: Ops, caches: Sequence[LayerCache], every_row: bool = False
    ) -> list[Tensor]:
        """Each layer's input, then the last one's output before and after the final norm. Those two
        have only the rows that need logits, unless `every_row` is set."""
        rotations, states = self.rotations(ops), [self.embed(ops)]
        for layer, cache in zip(self._stack, caches, strict=True):
            x = states[-1]
            mixed = layer.mix(ops, x, rotations[layer.mixer], cache)
            if len(states) == self.depth and not every_row:
                x, mixed = ops.output_rows(x), ops.output_rows(mixed)
            states.append(layer.finish(ops, mixed, x))
        return [*states, ops.rms_norm(states[-1], self.norm, self.epsilon)]
