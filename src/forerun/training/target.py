"""What training takes from the model's checkpoint."""

import math
from typing import Any

import torch

from forerun.config import EngineConfig
from forerun.models.heads.trained import ARCHITECTURE, VERSION, VERSION_KEY, fingerprint
from forerun.models.loader import build_model, open_checkpoint

WINDOW = 512  # a head is never asked to look further back than it was trained to
_COMMON_IDS = 8192  # that the engine scores, with those that a request holds
_SLAB_ROWS = 4096


class Target:
    def __init__(self, config: EngineConfig) -> None:
        self._checkpoint = open_checkpoint(config.model, config.revision, config.lora)
        self.model = build_model(self._checkpoint)

    def head_config(self) -> dict[str, Any]:
        """One narrow Llama layer, whatever the model's family."""
        model, shape = self.model, self.model.attention
        kv_heads = max(1, round(model.hidden / (4 * shape.head_dim)))
        return {
            "architectures": [ARCHITECTURE],
            VERSION_KEY: VERSION,
            "target": self._checkpoint.name,
            "hidden_size": model.hidden,
            "vocab_size": model.vocab_size,
            "draft_vocab_size": min(model.vocab_size, _COMMON_IDS),
            "intermediate_size": 128 * math.ceil(model.hidden / 96),
            "num_attention_heads": 2 * kv_heads,
            "num_key_value_heads": kv_heads,
            "head_dim": shape.head_dim,
            "rope_theta": 100_000.0,
            "sliding_window": WINDOW,
            "rms_norm_eps": model.epsilon,
            "fingerprint": fingerprint(self._checkpoint, model),
        }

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
