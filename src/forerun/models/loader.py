"""From what a user calls a model to its checkpoint, and from that to its family."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from forerun.errors import ModelError, OptionError, one_line
from forerun.models.checkpoint import ADAPTER, ADAPTER_WEIGHTS, Checkpoint
from forerun.models.families import (
    deepseek,
    ernie,
    gemma,
    gemma4,
    glm,
    gpt_oss,
    lfm2,
    llama,
    mistral3,
    phi,
    qwen,
)
from forerun.models.families.qwen_hybrid import QwenHybrid
from forerun.models.gguf.choice import choose, choose_drafter, drafters, parts_of, unchosen
from forerun.models.gguf.header import MAGIC
from forerun.models.model import Model
from forerun.models.quantized.schemes import refuse_quantized
from forerun.models.settings import Settings
from forerun.models.source import ModelFiles, locate

_GGUF = ".gguf"
_HEAD_ON_HUB = re.compile(r"([\w-][\w.-]*/[\w.-]+)/mtp/?")

Family = Callable[[Settings], Model]
_Pick = Callable[[str, str, Sequence[str]], str]  # a file, from a repository, a QUANT and a listing

_ENTRY_POINTS = "forerun.models"
# By model_type, which is all that some configs give.
_BUILT_IN: dict[str, tuple[str, Family]] = {
    "llama": ("LlamaForCausalLM", llama.llama),
    "mistral": ("MistralForCausalLM", llama.mistral),
    "qwen2": ("Qwen2ForCausalLM", qwen.qwen2),
    "qwen3": ("Qwen3ForCausalLM", qwen.qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen.qwen3_moe),
    "ernie4_5": ("Ernie4_5ForCausalLM", ernie.ernie),
    "ernie4_5_moe": ("Ernie4_5_MoeForCausalLM", ernie.ernie_moe),
    "glm4_moe": ("Glm4MoeForCausalLM", glm.glm_moe),
    "gemma3_text": ("Gemma3ForCausalLM", gemma.Gemma3),
    "gemma3": ("Gemma3ForConditionalGeneration", gemma.Gemma3),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", qwen.qwen3_vl),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", QwenHybrid),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", QwenHybrid),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", QwenHybrid),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", QwenHybrid),
    "qwen3_next": ("Qwen3NextForCausalLM", QwenHybrid),
    "phi3": ("Phi3ForCausalLM", phi.Phi3),
    "ministral3": ("Ministral3ForCausalLM", mistral3.Ministral3),
    "mistral3": ("Mistral3ForConditionalGeneration", mistral3.mistral3),
    "deepseek_v3": ("DeepseekV3ForCausalLM", deepseek.deepseek_v3),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", deepseek.glm_moe_lite),
    "gpt_oss": ("GptOssForCausalLM", gpt_oss.GptOss),
    "gemma4_text": ("Gemma4ForCausalLM", gemma4.Gemma4),
    "gemma4": ("Gemma4ForConditionalGeneration", gemma4.Gemma4),
    "gemma4_unified_text": ("Gemma4UnifiedForCausalLM", gemma4.gemma4_unified),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", gemma4.gemma4_unified),
    "lfm2": ("Lfm2ForCausalLM", lfm2.Lfm2),
    "lfm2_moe": ("Lfm2MoeForCausalLM", lfm2.Lfm2Moe),
}
_OLD_SPELLINGS: dict[str, Family] = {"Ernie4_5_ForCausalLM": ernie.ernie}  # in its first uploads
_families = dict(_BUILT_IN.values()) | _OLD_SPELLINGS


def open_checkpoint(model: str, revision: str | None = None, lora: str | None = None) -> Checkpoint:
    """`model` is a folder, a hub name, either with `:QUANT` after it, or a GGUF file. It may be an
    adapter, which names its base. `lora` is merged into whatever `model` gives."""
    adapter = _locate_adapter(lora) if lora else None
    checkpoint = _open_model(model, revision)
    return _adapted(checkpoint, adapter) if adapter else checkpoint


def open_drafter(model: str, method: str | None) -> Checkpoint:
    return _open_model(model, None, pick=partial(choose_drafter, method=method))


def head_beside(checkpoint: Checkpoint) -> Checkpoint | None:
    """The MTP head that a Paddle repository keeps in a folder."""
    files = getattr(checkpoint, "head_files", None)
    return _open_safetensors(files) if files else None


def drafters_beside(
    checkpoint: Checkpoint, method: str | None
) -> list[tuple[str, Callable[[], Checkpoint]]]:
    """Those that are named as llama.cpp names them, the best first, each with a way to open it."""
    files, own = checkpoint.home
    return [
        (name, partial(_open_gguf, name, files.afresh(), name))
        for name in drafters(own, files.listing(_GGUF), method)
    ]


def _open_model(
    model: str, revision: str | None, is_base: bool = False, pick: _Pick = choose
) -> Checkpoint:
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        return _open_file(model, path.absolute(), revision)
    place, _, quant = model.rpartition(":")
    if place and quant and not os.path.isdir(path) and not os.path.isabs(quant):
        return _open_quant(model, place, quant, revision, pick)
    if model.lower().endswith(_GGUF) and not os.path.isdir(path):
        raise ModelError(f"{model}: no such file; for one on the hub, write owner/repo:QUANT")
    if (head := _HEAD_ON_HUB.fullmatch(model)) and not os.path.exists(head[1]):
        from forerun.models.paddle import HeadFolder

        return _open_safetensors(HeadFolder(locate(head[1], revision)))
    files = locate(model, revision)
    weights = set(files.listing(".safetensors"))
    if not weights and (ggufs := files.listing(_GGUF)):
        raise unchosen(model, ggufs)
    if files.size(ADAPTER) is None:
        return _open_safetensors(files)
    # Some trainers save the model's config.json with an adapter, and none of its weights.
    is_whole = files.size("config.json") is not None and any(
        "/" not in name and name != ADAPTER_WEIGHTS for name in weights
    )
    if not is_whole and is_base:
        raise ModelError(f"{model} is an adapter too")
    if not is_whole:
        return _adapted(_open_base(files), files)
    checkpoint = _open_safetensors(files)
    return _adapted(checkpoint, files) if ADAPTER_WEIGHTS in weights else checkpoint


def _open_safetensors(files: ModelFiles) -> Checkpoint:
    checkpoint = Checkpoint(files)
    kind = checkpoint.config.get("architectures") or checkpoint.config.get("model_type")
    if "ernie4_5" not in str(kind).lower():
        return checkpoint
    from forerun.models.paddle import open_ernie

    return open_ernie(checkpoint)


def _locate_adapter(lora: str) -> ModelFiles:
    from forerun.models.lora.adapter import read_settings

    if lora.lower().endswith(_GGUF):
        raise ModelError(f"{lora}: GGUF adapters are not supported; give peft's folder")
    if os.path.isfile(os.path.expanduser(lora)):
        raise ModelError(f"{lora} is a file; give the folder that holds {ADAPTER}")
    read_settings(files := locate(lora))
    return files


def _open_base(adapter: ModelFiles) -> Checkpoint:
    from forerun.models.lora.adapter import read_settings

    model, revision = read_settings(adapter).base
    try:
        is_local = os.path.exists(os.path.expanduser(model))
        base = _open_model(model, None if is_local else revision, is_base=True)
        build_model(base)  # which refuses such bases as bitsandbytes's, with the advice below
    except ModelError as error:
        raise ModelError(
            f"{adapter.name} is an adapter, and its base does not load: {error}. "
            "To use another base, give that as the model and the adapter as lora"
        ) from error
    return base


def _adapted(base: Checkpoint, adapter: ModelFiles) -> Checkpoint:
    from forerun.models.lora.checkpoint import AdaptedCheckpoint

    if isinstance(base, AdaptedCheckpoint):
        if base.holds(adapter):
            return base
        logging.getLogger("forerun").warning(
            "%s has an adapter already, and %s is merged on top of it", base.name, adapter.name
        )
    return AdaptedCheckpoint(base, adapter)


def _open_file(model: str, path: Path, revision: str | None) -> Checkpoint:
    if revision is not None:
        raise OptionError(f"revision is for hub models, and {model} is a file", "revision")
    files = ModelFiles(model, path.parent)
    # Other programs keep GGUFs under a hash, with no suffix.
    if path.suffix.lower() != _GGUF and b"".join(files.chunks(path.name, 0, len(MAGIC))) != MAGIC:
        raise ModelError(
            f"{model} is a file, and not a GGUF; give the folder that holds config.json"
        )
    return _open_gguf(model, files, path.name)


def _open_quant(
    model: str, place: str, quant: str, revision: str | None, pick: _Pick
) -> Checkpoint:
    def needed(files: ModelFiles) -> list[str]:
        return parts_of(pick(place, quant, files.listing(_GGUF)))

    files = locate(place, revision, needed)
    return _open_gguf(model, files, needed(files)[0])


def _open_gguf(model: str, files: ModelFiles, filename: str) -> Checkpoint:
    from forerun.models.gguf.checkpoint import GgufCheckpoint  # the gguf package is slow to import

    return GgufCheckpoint(model, files, filename)


def register(architecture: str, family: Family) -> None:
    """From now on, `family` describes the checkpoints whose config names this architecture."""
    _families[architecture] = family


def build_model(settings: Settings) -> Model:
    match settings.config.get("architectures"):
        case [str(architecture), *_]:
            pass
        case _:
            model_type = str(settings.config.get("model_type"))
            architecture = _BUILT_IN[model_type][0] if model_type in _BUILT_IN else model_type
    family = _families.get(architecture) or _installed(settings, architecture)
    refuse_quantized(settings, getattr(family, "quantization_method", None))
    model = family(settings)
    model.built_by = family
    if isinstance(settings, Checkpoint):
        settings.spellings = model.spellings
    return model


def _installed(settings: Settings, architecture: str) -> Family:
    """Only code that the user installed runs, never a checkpoint's."""
    from importlib.metadata import entry_points

    points = entry_points(group=_ENTRY_POINTS)
    for point in points.select(name=architecture):
        try:
            family: Family = point.load()
        except Exception as error:  # importing a package can raise anything
            reason = f"{type(error).__name__}: {one_line(error)}"
            raise ModelError(f"cannot load {point.value}, for {architecture}: {reason}") from error
        return family
    built_in = dict(_BUILT_IN.values()) | _OLD_SPELLINGS
    added = ", ".join(sorted({*_families, *points.names} - built_in.keys()))
    raise ModelError(
        f"{settings.name}: the architecture {architecture!r} is not supported; "
        f"docs/models.md lists those that are{f' built in, beside {added}' if added else ''}, "
        "and docs/families.md shows how to add one"
    )
