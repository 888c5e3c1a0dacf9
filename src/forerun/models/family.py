"""What a family of models provides, and which family a checkpoint belongs to."""

from collections.abc import Callable
from typing import Protocol

from forerun.backends.contract import Cache, CacheShape, Matrix, Ops, Tensor
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.llama import Llama
from forerun.models.weights import Weights


class Model(Protocol):
    """Made from the config alone, so that a model can be refused before its weights download."""

    vocab_size: int
    max_positions: int
    weight_count: int
    cache_shape: CacheShape
    output: Matrix  # from a final state to logits; set by `declare`

    def declare(self, weights: Weights) -> None:
        """Names the tensors that `forward` uses."""

    def forward(self, ops: Ops, cache: Cache) -> Tensor:
        """The final state of each row that needs logits."""


_FAMILIES: dict[str, Callable[[Checkpoint], Model]] = {"LlamaForCausalLM": Llama}
_ARCHITECTURE_OF_TYPE = {"llama": "LlamaForCausalLM"}


def describe(checkpoint: Checkpoint) -> Model:
    config, name = checkpoint.config, checkpoint.files.name
    match config.get("architectures"):
        case [str(architecture), *_]:
            pass
        case _:
            model_type = str(config.get("model_type"))
            architecture = _ARCHITECTURE_OF_TYPE.get(model_type, model_type)
    if architecture not in _FAMILIES:
        raise ModelError(
            f"{name}: the architecture {architecture!r} is not supported; "
            f"Forerun runs {', '.join(_FAMILIES)}"
        )
    if config.get("quantization_config"):
        raise ModelError(
            f"{name}: checkpoints with a quantization_config are not supported; "
            "use the unquantized model with quantization int8 or int4"
        )
    return _FAMILIES[architecture](checkpoint)
