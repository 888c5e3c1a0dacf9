"""What training takes from the model's checkpoint."""

from typing import Any

import torch

from forerun.config import EngineConfig
from forerun.models.heads.trained import VERSION, VERSION_KEY, fingerprint
from forerun.models.loader import build_model, open_checkpoint

_SLAB_ROWS = 4096


class Target:
    def __init__(self, config: EngineConfig) -> None:
        self._checkpoint = open_checkpoint(config.model, config.revision, config.lora)
        self.model = build_model(self._checkpoint)

    def identity(self) -> dict[str, Any]:
        """The part of config.json that every kind of head has."""
        model = self.model
        return {
            VERSION_KEY: VERSION,
            "target": self._checkpoint.name,
            "hidden_size": model.hidden,
            "vocab_size": model.vocab_size,
            "rms_norm_eps": model.epsilon,
            "fingerprint": fingerprint(self._checkpoint, model),
        }

    def embedding_size(self) -> float:
        """The root mean square of its first rows."""
        shape = self.model.vocab_size, self.model.hidden
        rows = self._checkpoint.tensor("model.embed_tokens.weight", shape).floats(0, _SLAB_ROWS)
        return float(torch.tensor(rows).square().mean().sqrt())

    def tables(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The embedding and the output layer, in bf16."""
        shape = self.model.vocab_size, self.model.hidden
        embedding = self.weight("model.embed_tokens", shape, torch.bfloat16)
        is_own = "lm_head.weight" in self._checkpoint
        return embedding, self.weight("lm_head", shape, torch.bfloat16) if is_own else embedding

    def weight(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        stored, out = (
            self._checkpoint.tensor(f"{name}.weight", shape),
            torch.empty(shape, dtype=dtype),
        )
        step = _SLAB_ROWS if len(shape) > 1 else shape[0]
        for first in range(0, shape[0], step):
            out[first : first + step] = torch.tensor(stored.floats(first, first + step))
        return out
