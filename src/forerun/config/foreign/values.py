"""The rules of the few options whose values need more than a reader."""

import os
import re
from typing import Any

from forerun.config.checks import brief
from forerun.config.foreign.rules import (
    Notice,
    Outcome,
    Refusal,
    Settings,
    file_text,
    literal,
    mapping,
    positive,
)
from forerun.config.speculative import MAX_SPECULATIVE_TOKENS, METHODS

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "max_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_STORED_METHODS = (
    *("awq", "gptq", "moe_wna16", "compressed-tensors"),
    *("fp8", "fbgemm_fp8", "modelopt", "modelopt_fp8"),
)
_DRAFT_TYPES = {
    "none": "naive",
    "draft-simple": "draft_model",
    "draft-mtp": "mtp",
    "draft-eagle3": "eagle3",
    "draft-dflash": "dflash",
    "draft-dflash2": "dflash",
    "draft-dspark": "dspark",
}


def quantization(value: Any) -> Outcome:
    name = str(value).lower()
    if name in ("int8", "int4", "wint8", "wint4"):
        return {"quantization": name.removeprefix("w")}
    if name in ("none", "gguf", "mxfp4"):  # which the files say for themselves
        return {}
    if name.removeprefix("auto_").removesuffix("_marlin") in _STORED_METHODS:
        return Notice("a checkpoint says how it is quantized; if it is not, use int8 or int4")
    return Refusal(f"use int8 or int4 with the unquantized model, or a GGUF, not {brief(value)}")


def draft_quantization(value: Any) -> Outcome:
    return {"quantization": "none"} if str(value).lower() == "none" else quantization(value)


def method(value: Any) -> Outcome:
    name = str(value).lower().removesuffix("_gpu")
    if name.endswith("_mtp"):  # vLLM has a name for each family's head
        name = "mtp"
    name = "dflash" if name == "dflash2" else name
    if name not in METHODS:
        return Refusal(f"use one of {', '.join(METHODS)}, not {brief(value)}")
    return {"method": name}


def draft_types(value: str) -> Outcome:
    """Several at once are what runs when no method is named."""
    types = value.split(",")
    if unknown := [it for it in types if it not in _DRAFT_TYPES and not it.startswith("ngram-")]:
        return Refusal(f"use {', '.join(_DRAFT_TYPES)} or an ngram type, not {brief(unknown[0])}")
    if len(types) == 1 and value in _DRAFT_TYPES:
        return {"speculative_config": {"method": _DRAFT_TYPES[value]}}
    return Notice("lookup drafters run by default, beside any head or --draft, which may be auto")


def draft_length(value: Any) -> Outcome:
    if literal(value) == 0:
        return {"speculative_config": {"method": "naive"}}
    ceiling = min(positive(value), MAX_SPECULATIVE_TOKENS)
    return {"speculative_config": {"num_speculative_tokens": ceiling}}


def draft(value: str) -> Outcome:
    """Older lines of llama.cpp give a length here."""
    is_length = value.isdecimal() and not os.path.exists(value)
    return draft_length(value) if is_length else {"draft": value}


def generation_overrides(value: Any) -> Outcome:
    given = mapping(value)
    if given.pop("do_sample", None) is False:
        given["temperature"] = 0
    if others := [key for key in given if key not in _SAMPLING]:
        return Refusal(f"it can set {', '.join(_SAMPLING)}, but not {brief(others[0])}")
    return given


def rope_scaling(value: Any) -> Outcome:
    """llama.cpp names a type, and vLLM took a whole object."""
    if value in ("none", "linear", "yarn"):
        value = {"rope_type": "default" if value == "none" else value}
    return {"hf_overrides": {"rope_scaling": mapping(value)}}


def hub_gguf(value: str) -> str:
    """llama.cpp's choice, when a repository comes with no quantization."""
    repository = value.removesuffix(":latest")
    return repository if ":" in repository else f"{repository}:Q4_K_M"


def hub_url(value: str) -> Outcome:
    found = re.fullmatch(
        r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/resolve/([^/]+)/([^?]+).*", value
    )
    if not found:
        return Refusal("download the file and give its path, or write owner/repo:QUANT")
    revision = {} if found[2] == "main" else {"revision": found[2]}
    return {"model": f"{found[1]}:{found[3]}"} | revision


def named_adapter(given: list[str]) -> Outcome:
    """vLLM takes NAME=PATH, or an object with those two."""
    match [literal(it) for it in given]:
        case [{"name": str(name), "path": str(path)}]:
            pass
        case [str(pair)] if "=" in pair:
            name, _, path = pair.partition("=")
        case _:
            return Refusal("give one NAME=PATH, which is merged into the model")
    return {"lora": path, "lora_name": name}


def scaled_adapter(value: str) -> Outcome:
    path, _, scale = value.rpartition(":")
    if "," in path or literal(scale) != 1:
        return Refusal("one adapter is merged, at its own scale; give it as --lora")
    return {"lora": path}


def one_key(keys: list[str]) -> Outcome:
    return {"api_key": keys[0]} if len(keys) == 1 else Refusal("give exactly one key")


def key_file(path: str) -> Outcome:
    lines = map(str.strip, file_text(path).splitlines())
    return one_key([line for line in lines if line and not line.startswith("#")])


def combined(given: Settings) -> tuple[Settings, dict[str, str]]:
    """Settles what means something only beside another option. Gives refusals by setting."""
    settings, refusals = dict(given), {}
    if file := settings.pop("hub_file", None):
        if "model" in settings:
            settings["model"] = f"{settings['model'].partition(':')[0]}:{file}"
        else:
            refusals["hub_file"] = "it needs --hf-repo"
    if (tokenizer := settings.pop("tokenizer", None)) and tokenizer != str(settings.get("model")):
        refusals["tokenizer"] = "the model's own is used; put the files in the model's folder"
    if name := settings.pop("lora_name", None):
        settings["served_model_name"] = [name]  # the model's own names would promise no adapter
    has_lora = settings.pop("keeps_lora", False) or "lora" in settings
    if settings.pop("needs_lora", False) and not has_lora:
        refusals["needs_lora"] = "one adapter is merged for all requests; give it as --lora"
    if settings.pop("idle_lora", False) and has_lora:
        refusals["idle_lora"] = "an adapter is merged, so it always applies"
    # llama.cpp divides its context among its slots, if their number is given.
    context, is_shared = settings.pop("context", None), settings.pop("unified", False)
    if context is not None:
        slots = 1 if is_shared else settings.get("max_num_seqs", 1)
        can_divide = isinstance(context, int) and isinstance(slots, int) and slots > 0
        settings.setdefault("max_model_len", context // slots if can_divide else context)
    return settings, refusals
