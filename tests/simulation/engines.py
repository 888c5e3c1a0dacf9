"""The models, formats, limits and drafters that a scenario draws its engine from."""

import copy
import math
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from forerun.config import EngineConfig
from forerun.training import priming
from tiny_adapters import write_adapter
from tiny_blocks import BlockReference
from tiny_gguf import convert, mixed
from tiny_gguf_drafters import block_gguf, eagle3_gguf
from tiny_heads import Eagle3Reference, load_target, write_every_head
from tiny_models import FAMILIES, write_tiny
from tiny_quantized import write_quantized

# The options that results depend on, and which the reference engine therefore shares.
DECISIVE = ("model", "quantization", "kv_cache_dtype", "max_model_len", "lora")
TRAINED = Path(__file__).parents[1] / "fixtures" / "head-v1"
# Each layout, and inputs in and out of order, among experts, fused tensors and heads.
QUANTIZED = {
    "llama": "awq",
    "qwen3_moe": "gptq desc_act",
    "phi3": "gptq zero points",
    "qwen3_next": "w4a16 zero points",
    "gemma3_text": "w8a8",
    "latent head": "fp8 by block",
}


class Model(NamedTuple):
    folder: Path
    head: dict | None = None  # the `speculative_config` that selects it
    is_small: bool = False  # in vocabulary and context, and without a byte-level tokenizer
    lora: Path | None = None


class Zoo(NamedTuple):
    models: dict[str, Model]
    useless_drafter: Path
    hybrid_drafter: Path
    cache: Path  # for one scenario at a time


def write_zoo(folder):
    models = {family: Model(write_tiny(family, folder / family)) for family in FAMILIES}
    for name, (target, head) in write_every_head(folder / "heads").items():
        models[f"{name} head"] = Model(target, head)
    trained = {"method": "mtp", "model": TRAINED / "head"}
    models["trained head"] = Model(TRAINED / "target", trained, is_small=True)
    block = {"method": "dflash", "model": TRAINED / "block"}
    models["trained block"] = models["trained head"]._replace(head=block)
    models |= _published(models["eagle3 head"].folder, folder / "published")
    for name, format in QUANTIZED.items():
        stored, _ = write_quantized(models[name].folder, folder / format, format)
        models[f"{name} in {format}"] = models[name]._replace(folder=stored)
    models["every GGUF type"] = Model(mixed(folder / "gguf").write(folder / "mixed.gguf"))
    base = models["qwen2"].folder  # which, as its own drafter, runs without the adapter
    models["qwen2"] = Model(base, lora=write_adapter(base, folder / "adapter", size=0.03))
    useless = write_tiny("llama", folder / "useless", seed=1, num_hidden_layers=1)
    (folder / "weights").mkdir(0o700)
    with mock.patch.object(priming, "MAX_TOKENS", 200):
        for family in FAMILIES:
            config = EngineConfig(model=models[family].folder, threads=1)
            priming.prime(config, folder / "weights", math.inf, lambda *_: None)
    return Zoo(models, useless, models["qwen3_5_text"].folder, folder / "cache")


def _published(source, folder):
    """A GGUF with drafters beside it, for `auto` to find."""
    folder.mkdir()
    model, target = convert(source).write(folder / "m-F32.gguf"), load_target(source)
    block_gguf(source, BlockReference(target, "dflash2")).write(folder / "dflash-m-F32.gguf")
    eagle3_gguf(source, Eagle3Reference(target)).write(folder / "eagle3-m-F32.gguf")
    methods = "dflash", "eagle3"
    return {f"published {it}": Model(model, {"method": it, "model": "auto"}) for it in methods}


def draw_engine(rng, zoo, model):
    """The fields of an `EngineConfig`."""
    caches_prefixes = rng.random() < 0.8
    return {
        "model": model.folder,
        "lora": model.lora,
        "quantization": rng.choice([None, "int8", "int4"]),
        "kv_cache_dtype": rng.choice(["float16", "float32", "int8"]),
        "max_model_len": None if model.is_small else rng.choice([None, None, 150]),
        "threads": rng.choice([1, 1, 1, 2]),
        "max_num_seqs": rng.choice([1, 3, 8, 64]),
        "max_num_batched_tokens": rng.choice([5, 17, 64, 512]),
        "kv_cache_tokens": rng.choice([480, 480, 640, 4096]),
        "enable_prefix_caching": caches_prefixes,
        "prefix_cache_dir": zoo.cache if caches_prefixes and rng.random() < 0.5 else None,
        "prefix_cache_gb": rng.choice([None, None, 2e-4]),
        "speculative_config": _draw_speculation(rng, zoo, model),
        "gpu_memory_utilization": copy.copy(rng).choice([None, 0.5]),
        **_draw_weight_cache(copy.copy(rng), zoo),
    }


def _draw_weight_cache(rng, zoo):
    """Scenarios share the folder, so later ones map what earlier ones packed, or evict it."""
    return {
        "weight_cache": rng.random() < 0.6,
        "weight_cache_dir": zoo.cache.with_name("weights"),
        "weight_cache_gb": rng.choice([None, None, None, 2e-3]),
    }


def _draw_speculation(rng, zoo, model):
    if model.head:
        config = dict(model.head)
    elif rng.random() < 0.65:
        drafter = rng.choice([model.folder] * 3 + [zoo.useless_drafter] * 2 + [zoo.hybrid_drafter])
        config = {"method": "draft_model", "model": drafter}
    else:
        config = {"method": rng.choice(["ngram", "suffix", "recycle", "naive", None, None])}
    has_model = bool(model.head) or "model" in config
    if config["method"] not in (None, "naive") and rng.random() < 0.25:
        config |= {"adaptive": False, "num_speculative_tokens": rng.randint(1, 9)}
    else:
        config["num_speculative_tokens"] = rng.choice([None, None, 2, 63])
        if has_model:
            config["num_model_steps"] = rng.choice([None, None, 2])
            config["method"] = rng.choice([None, config["method"]])
    if has_model:
        config["quantization"] = rng.choice(["none", "int8", "int4"])
        config["mtp_strategy"] = rng.choice(["default", "with_ngram"])
    return config | {
        "min_ngram_size": rng.choice([None, 1, 2]),
        "max_ngram_size": rng.choice([None, 2, 7]),
        "suffix_decoding_max_tree_depth": rng.choice([None, 3]),
        "suffix_decoding_max_cached_requests": rng.choice([None, 0, 2]),
        "suffix_decoding_max_spec_factor": rng.choice([None, 1.5]),
        "suffix_decoding_min_token_prob": rng.choice([None, 0.3]),
    }
