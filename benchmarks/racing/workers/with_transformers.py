"""transformers, with its weights quantized as it loads."""

from typing import Any

import torch
from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import quantize_
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

from protocol import Generate, Ids, Stopwatch, serve


class Streamer(BaseStreamer):
    def __init__(self, watch: Stopwatch) -> None:
        self.watch, self.saw_prompt = watch, False

    def put(self, value: torch.Tensor) -> None:
        if self.saw_prompt:
            self.watch.tokens_came(value.numel())
        self.saw_prompt = True

    def end(self) -> None:
        pass


def quantized(name: str, bits: int, readable: bool) -> Any:
    """The fastest of each width that needs no compiling, which torchao's int8 does.

    Dynamic int8 has one scale for a whole input, and its replies end at once. So bf16 takes its
    place where they are read.
    """
    if bits == 8 and not readable:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return quantize_dynamic(model, {torch.nn.Linear: per_channel_dynamic_qconfig}, inplace=True)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if bits == 4:
        quantize_(model, PrototypeInt4WeightOnlyConfig(group_size=128))
    return model


def load(
    model: str, bits: int, threads: int, readable: bool, generation: dict[str, Any]
) -> Generate:
    torch.set_num_threads(threads)
    target = quantized(model, bits, readable)
    end = target.generation_config.eos_token_id

    def generate(prompts: list[Ids], tokens: int, endless: bool, watch: Stopwatch) -> list[Ids]:
        width = max(map(len, prompts))
        ids = torch.tensor([[end] * (width - len(one)) + one for one in prompts])
        mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in prompts])
        rows = target.generate(
            ids,
            attention_mask=mask,
            do_sample=False,
            max_new_tokens=tokens,
            min_new_tokens=tokens if endless else None,
            streamer=Streamer(watch),
            **generation,
        )[:, width:].tolist()
        return [row[: row.index(end) + 1] if end in row else row for row in rows]

    return generate


serve(load)
