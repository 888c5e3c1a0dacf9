"""Tiny random checkpoints, written by transformers so that they have the real file layout."""

import functools
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
EOS_ID = 2
TOKENIZER_SIZE = 320
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = (
    "The sky is blue because the air scatters short waves of light more than long ones. "
    "In the evening the light crosses more air, and the reds and oranges are what is left. "
    "A system, a user and an assistant take turns: one asks, and another answers the question."
)


@functools.cache
def _trained_tokenizer() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer.to_str()


def write_tiny_tokenizer(folder: Path) -> Path:
    """A byte-level BPE tokenizer with a ChatML template."""
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    ).save_pretrained(folder)
    return folder


def write_tiny_llama(
    folder: Path | str, *, dtype: str = "float32", seed: int = 0, **config_overrides: Any
) -> Path:
    settings = {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 160,
        "vocab_size": TOKENIZER_SIZE,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": EOS_ID,
    }
    model = LlamaForCausalLM(LlamaConfig(**settings | config_overrides))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data = _random_weight(name, parameter.shape, generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return write_tiny_tokenizer(Path(folder))


def _random_weight(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """The usual initial values give flat logits and flat attention, which hide most faults."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith("norm.weight"):
        return 1 + 0.2 * noise
    if name.endswith("bias"):
        return 0.3 * noise
    # Logits and attention scores both get a standard deviation of about 2.
    gains = {"lm_head": 2.0, "embed_tokens": 2.0, "q_proj": 1.4, "k_proj": 1.4}
    return noise * gains.get(name.split(".")[-2], 1.0) / shape[1] ** 0.5
