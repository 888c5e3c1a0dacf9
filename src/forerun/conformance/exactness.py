"""The whole engine on tiny models: a reply must have the same bits however it was computed."""

import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from forerun.config import SamplingParams, SpeculativeConfig
from forerun.conformance.checking import Mismatch, close, same
from forerun.conformance.random_model import write_random_model
from forerun.llm import LLM
from forerun.outputs import RequestOutput
from forerun.sampling.verify import Draft
from forerun.speculation.cost import BatchShape
from forerun.speculation.speculator import Speculator, TargetSequence

# From the newest token and those that will follow it.
Shape = Callable[[int, Sequence[int], random.Random], Draft]


_TOKENS = 128
SHAPE = {
    "vocab_size": _TOKENS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}
_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "use_qk_norm": True,
    "attention_bias": True,
    "num_nextn_predict_layers": 1,
}


def tree(vocabulary: int, max_right: int = 8, decoys: int = 12) -> Shape:
    """Drafts whose right path lies scattered among wrong branches."""

    def shape(root: int, future: Sequence[int], chooser: random.Random) -> Draft:
        tokens, parents, depths = [root], [-1], [0]
        tip, right = 0, chooser.randint(0, max_right)
        moves = [True] * right + [False] * decoys
        chooser.shuffle(moves)
        for is_right in moves:
            parent = tip if is_right else chooser.randrange(len(tokens))
            if depths[parent] >= len(future):
                continue
            truth = future[depths[parent]]
            tokens.append(truth if is_right else (truth + len(tokens)) % vocabulary)
            parents.append(parent)
            depths.append(depths[parent] + 1)
            tip = len(tokens) - 1 if is_right else tip
        return Draft(tokens, parents, ["script"] * len(tokens))

    return shape


class ScriptedSpeculator(Speculator):
    """Drafts in every step, whatever it costs."""

    def __init__(self, results: Sequence[RequestOutput], shape: Shape) -> None:
        super().__init__(SpeculativeConfig(method="naive"), [])
        self._texts = [r.prompt_token_ids + o.token_ids for r in results for o in r.outputs]
        self._shape = shape
        self._chooser = random.Random(0)

    def may_draft(self, targets: Sequence[TargetSequence]) -> bool:
        return True

    def propose(
        self, seqs: Sequence[TargetSequence], load: BatchShape, draft_budget: int
    ) -> dict[TargetSequence, Draft]:
        drafts = {}
        for seq in seqs:
            known = len(seq.tokens)
            text = next((text for text in self._texts if text[:known] == seq.tokens), [])
            future = text[known : seq.length_limit - 1]
            drafts[seq] = self._shape(seq.tokens[-1], future, self._chooser).truncated(
                draft_budget + 1
            )
            draft_budget -= len(drafts[seq].tokens) - 1
        return drafts


class Model(NamedTuple):
    config: dict[str, Any]
    dtype: str
    quantization: str | None
    error: float  # of its logprobs, beside the CPU backend's in float32


MODELS = {
    "Llama, bf16": Model({"model_type": "llama"}, "bfloat16", None, 0.03),
    "Mistral, int4": Model({"model_type": "mistral", "sliding_window": 20}, "float16", "int4", 0.2),
    "GLM with experts and MTP": Model(
        {"model_type": "glm4_moe", **_EXPERTS}, "float32", None, 0.01
    ),
}
_SLIDING = {"head_dim": 16, "sliding_window": 20, "sliding_window_pattern": 2}
GEMMA = Model({"model_type": "gemma3_text", **_SLIDING}, "bfloat16", None, 0.03)
_DELTA_NET = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
HYBRID = Model({"model_type": "qwen3_5_text", **_DELTA_NET}, "float16", None, 0.03)


def check_exactness(device: str, threads: int | None, model: Model) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_random_model(Path(scratch, "model"), SHAPE | model.config, model.dtype)
        options = {"device": device, "threads": threads, "quantization": model.quantization}
        return _check(str(folder), options | {"kv_cache_tokens": 256}, model)


def _check(folder: str, options: dict[str, Any], model: Model) -> float:
    chooser, plain = random.Random(0), {"speculative_config": {"method": "naive"}}
    ids = [chooser.randrange(_TOKENS) for _ in range(60)]
    prompts = [{"prompt_token_ids": ids[:length]} for length in (5, 60, 37)]
    common: dict[str, Any] = {"max_tokens": 7, "logprobs": 2}
    params = [
        SamplingParams(temperature=0, prompt_logprobs=_TOKENS, **common),
        SamplingParams(temperature=0.9, seed=1, top_p=0.9, repetition_penalty=1.2, **common),
        SamplingParams(temperature=1.0, seed=2, n=2, **common),
    ]
    llm = LLM(folder, enable_prefix_caching=False, **plain, **options)
    alone = [llm.generate(*each)[0] for each in zip(prompts, params, strict=True)]
    [reference] = LLM(folder, kv_cache_dtype="float32", **plain).generate(prompts[0], params[0])
    error = close("logprobs", _prompt_scores(alone[0]), _prompt_scores(reference), model.error)

    # Chunks, trees and a prefix hit, in so few pages that one reply has to give way.
    llm = LLM(folder, **plain, **options | {"kv_cache_tokens": 128, "max_num_batched_tokens": 33})
    llm._driver.engine.speculator = ScriptedSpeculator(alone, tree(_TOKENS, 4, 5))
    _compare("trees", llm.generate(prompts, params), alone, kept=True)

    has_head = "num_nextn_predict_layers" in model.config
    itself = {"model": folder, "quantization": model.quantization or "none"}
    drafter = {
        "adaptive": False,
        "num_speculative_tokens": 2,
        **({"method": "mtp"} if has_head else itself),
    }
    llm = LLM(folder, speculative_config=drafter, **options)
    _compare("a drafter", llm.generate(prompts, params), alone, kept=not has_head)
    return error


def _compare(
    how: str, results: Sequence[RequestOutput], alone: Sequence[RequestOutput], kept: bool
) -> None:
    for found, expected in zip(results, alone, strict=True):
        same(f"replies alone and with {how}", found.outputs, expected.outputs)
        same(
            f"prompt logprobs alone and with {how}", found.prompt_logprobs, expected.prompt_logprobs
        )
    if not sum(it.metrics.accepted if kept else it.metrics.drafted for it in results):
        raise Mismatch(f"with {how}, no draft was {'kept' if kept else 'made'}")


def _prompt_scores(result: RequestOutput) -> list[list[float]]:
    scored = filter(None, result.prompt_logprobs or [])
    return [[each[token].logprob for token in range(_TOKENS)] for each in scored]
