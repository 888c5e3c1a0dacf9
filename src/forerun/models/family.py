"""Which family a checkpoint belongs to."""

from collections.abc import Callable

from forerun.errors import ModelError, one_line
from forerun.models.decoder import Decoder
from forerun.models.families import ernie, gemma, glm, llama, mistral, qwen
from forerun.models.settings import Settings

Family = Callable[[Settings], Decoder]

_ENTRY_POINTS = "forerun.models"
# By model_type, which is all that some configs give.
_BUILT_IN: dict[str, tuple[str, Family]] = {
    "llama": ("LlamaForCausalLM", llama.llama),
    "mistral": ("MistralForCausalLM", mistral.mistral),
    "qwen2": ("Qwen2ForCausalLM", qwen.qwen2),
    "qwen3": ("Qwen3ForCausalLM", qwen.qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen.qwen3_moe),
    "ernie4_5": ("Ernie4_5ForCausalLM", ernie.ernie),
    "ernie4_5_moe": ("Ernie4_5_MoeForCausalLM", ernie.ernie_moe),
    "glm4_moe": ("Glm4MoeForCausalLM", glm.glm_moe),
    "gemma3_text": ("Gemma3ForCausalLM", gemma.Gemma3),
    "gemma3": ("Gemma3ForConditionalGeneration", gemma.Gemma3),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", qwen.qwen3_vl),
}
_OLD_SPELLINGS: dict[str, Family] = {"Ernie4_5_ForCausalLM": ernie.ernie}  # in its first uploads
_families = dict(_BUILT_IN.values()) | _OLD_SPELLINGS


def register(architecture: str, family: Family) -> None:
    """From now on, `family` describes the checkpoints whose config names this architecture."""
    _families[architecture] = family


def describe(settings: Settings) -> Decoder:
    match settings.config.get("architectures"):
        case [str(architecture), *_]:
            pass
        case _:
            model_type = str(settings.config.get("model_type"))
            architecture = _BUILT_IN[model_type][0] if model_type in _BUILT_IN else model_type
    family = _families.get(architecture) or _installed(settings, architecture)
    refuse_quantized(settings)
    return family(settings)


def refuse_quantized(settings: Settings) -> None:
    if quantization := settings.config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise ModelError(
            f"{settings.name}: checkpoints with a quantization_config"
            f"{f' of {method!r}' if method else ''} are not supported; "
            "use a GGUF, or the unquantized model with quantization int8 or int4"
        )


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
    known = sorted({*_families, *points.names} - _OLD_SPELLINGS.keys())
    raise ModelError(
        f"{settings.name}: the architecture {architecture!r} is not supported; "
        f"Forerun runs {', '.join(known)}"
    )
