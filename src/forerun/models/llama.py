"""The Llama family: Llama 2 and 3, SmolLM2, TinyLlama and their fine-tunes."""

from dataclasses import dataclass

from forerun.backends.contract import Cache, CacheShape, Floats, Matrix, Ops, Tensor
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.rope import read_rope
from forerun.models.weights import Weights


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: Floats
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Floats
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(self, checkpoint: Checkpoint) -> None:
        def size(key: str, default: int | None = None, most: int = 2**63) -> int:
            if (value := checkpoint.integer(key, default)) > most:
                raise ModelError(f"{checkpoint.files.name}: {key} is {value}; the limit is {most}")
            return value

        flag = checkpoint.flag
        self.vocab_size = size("vocab_size", most=2**24)
        self.max_positions = min(size("max_position_embeddings", 2048), 2**24)
        self._hidden = size("hidden_size", most=2**20)
        self._intermediate = size("intermediate_size", most=2**20)
        self._heads = size("num_attention_heads", most=1024)
        self.cache_shape = shape = CacheShape(
            layers=size("num_hidden_layers", most=4096),
            heads=size("num_key_value_heads", self._heads),
            head_dim=size("head_dim", self._hidden // self._heads, most=1024),
        )
        self._epsilon = checkpoint.number("rms_norm_eps", 1e-6)
        self._tied = flag("tie_word_embeddings", False)
        self._attention_bias = flag("attention_bias", False)
        self._mlp_bias = flag("mlp_bias", False)

        activation = checkpoint.config.get("hidden_act", "silu")
        for broken, reason in (
            (activation not in ("silu", "swish"), f"hidden_act {activation!r} is not supported"),
            (self._heads % shape.heads, "num_key_value_heads must divide num_attention_heads"),
            (shape.head_dim % 2, "head_dim must be even"),
        ):
            if broken:
                raise ModelError(f"{checkpoint.files.name}: {reason}")
        self._rope = read_rope(checkpoint.config, shape.head_dim)

        layer_rows = 2 * (self._heads + shape.heads) * shape.head_dim + 3 * self._intermediate
        table_rows = self.vocab_size * (1 if self._tied else 2)
        self.weight_count = self._hidden * (shape.layers * layer_rows + table_rows)

    def declare(self, weights: Weights) -> None:
        self._embedding, self.output = weights.vocabulary_tables(
            "model.embed_tokens", "lm_head", self.vocab_size, self._hidden, self._tied
        )
        self._layers = [
            self._declare_layer(weights, f"model.layers.{index}.")
            for index in range(self.cache_shape.layers)
        ]
        self._norm = weights.vector("model.norm.weight", self._hidden)

    def _declare_layer(self, weights: Weights, layer: str) -> _Layer:
        hidden, inner = self._hidden, self._intermediate
        queries = self._heads * self.cache_shape.head_dim
        keys = self.cache_shape.heads * self.cache_shape.head_dim
        attention, mlp = layer + "self_attn.", layer + "mlp."
        qkv = {
            attention + "q_proj": queries,
            attention + "k_proj": keys,
            attention + "v_proj": keys,
        }
        return _Layer(
            weights.vector(layer + "input_layernorm.weight", hidden),
            weights.linear(qkv, hidden, self._attention_bias),
            weights.linear({attention + "o_proj": hidden}, queries, self._attention_bias),
            weights.vector(layer + "post_attention_layernorm.weight", hidden),
            weights.gated(mlp + "gate_proj", mlp + "up_proj", inner, hidden, self._mlp_bias),
            weights.linear({mlp + "down_proj": hidden}, inner, self._mlp_bias),
        )

    def forward(self, ops: Ops, cache: Cache) -> Tensor:
        shape = self.cache_shape
        rotations = ops.rotations(self._rope.frequencies, self._rope.scale)
        x = ops.embed(self._embedding)
        for index, layer in enumerate(self._layers):
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm, self._epsilon), layer.qkv)
            qkv = ops.rope(qkv, rotations, self._heads + shape.heads)
            attended = ops.attention(qkv, cache, index, shape.head_dim**-0.5)
            if index == shape.layers - 1:  # the other rows have now given all that they will
                x, attended = ops.output_rows(x), ops.output_rows(attended)
            x = ops.linear(attended, layer.attention_out, x)
            inner = ops.linear(ops.rms_norm(x, layer.mlp_norm, self._epsilon), layer.gate_up)
            x = ops.linear(inner, layer.down, x)
        return ops.rms_norm(x, self._norm, self._epsilon)
