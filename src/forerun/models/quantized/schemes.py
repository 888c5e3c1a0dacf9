"""Which quantized checkpoints can be read."""

from forerun.errors import ModelError
from forerun.models.settings import Settings


def refuse_quantized(settings: Settings, supported: str | None = None) -> None:
    if quantization := settings.config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        if method and method == supported:
            return
        raise ModelError(
            f"{settings.name}: checkpoints with a quantization_config"
            f"{f' of {method!r}' if method else ''} are not supported; "
            "use a GGUF, or the unquantized model with quantization int8 or int4"
        )
