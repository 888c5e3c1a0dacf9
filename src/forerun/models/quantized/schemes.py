"""What a config says of its quantized weights, and which variants are refused.

Each layer's own tensors say whether it is quantized, so lists of layers to skip are not read.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from forerun.backends.levels import LAYOUTS
from forerun.errors import ModelError
from forerun.models.settings import Settings
from forerun.models.source import ModelFiles

KEY = "quantization_config"
_ADVICE = "use a GGUF, or the unquantized model with quantization int8 or int4"
_MXFP4_BITS = 4.25
_NVIDIA_BLOCK = 128

Block = tuple[int, int]  # the rows and inputs that share a scale


class Scheme(NamedTuple):
    """Layers may differ, so it lists what is possible, and their shapes settle the rest."""

    method: str
    bits: Sequence[int] = (8,)
    blocks: Sequence[Block] = ()  # beside a scale for a tensor or for a row
    may_be_symmetric: bool = True
    may_have_zero_points: bool = False
    may_reorder: bool = False  # GPTQ's inputs; the others store indices only where they do
    lowered_zero_points: bool = False  # stored as one less


class _Section:
    """An object of a quantization config. Names are compared in lower case, as writers vary."""

    def __init__(self, model: str, method: str, values: object) -> None:
        self._model, self.method = model, method
        if not isinstance(values, dict):
            raise self.refusal(f"{values!r} in place of an object")
        self.values: dict[str, Any] = values

    def section(self, values: object) -> "_Section":
        return _Section(self._model, self.method, values)

    def choice(self, key: str, usual: Any, *others: object) -> Any:
        value = self.values.get(key)
        own = value.lower() if isinstance(value, str) else usual if value is None else value
        if not any(own == it and type(own) is type(it) for it in (usual, *others)):
            raise self.refusal(f"{key} {value!r}")
        return own

    def without(self, *keys: str) -> None:
        if key := next(filter(self.values.get, keys), None):
            raise self.refusal(key)

    def groups(self, usual: int = -1) -> list[Block]:
        size = usual if (given := self.values.get("group_size")) is None else given
        if type(size) is not int or size == 0 or size < -1:
            raise self.refusal(f"group_size {size!r}")
        return [(1, size)] if size > 0 else []

    def blocks(self, key: str) -> list[Block]:
        match value := self.values.get(key):
            case None:
                return []
            case [int(rows), int(inputs)] if rows > 0 and inputs > 0:
                return [(rows, inputs)]
        raise self.refusal(f"{key} {value!r}")

    def refusal(self, variant: str) -> ModelError:
        return ModelError(
            f"{self._model}: {self.method} checkpoints with {variant} are not supported; {_ADVICE}"
        )


def config_beside(files: ModelFiles, config: dict[str, Any]) -> dict[str, Any]:
    """Older writers kept their quantization_config under another name, or in a file of its own."""
    if config.get(KEY):
        return {}
    if older := config.get("compression_config"):
        return {KEY: older}
    for filename, method in (
        ("hf_quant_config.json", "modelopt"),
        ("quantize_config.json", "gptq"),
    ):
        if own := files.json(filename):
            return {KEY: {"quant_method": method} | own}
    return {}


def read_scheme(settings: Settings) -> Scheme | None:
    """None if the config names no method that has a reader here."""
    config = settings.config.get(KEY)
    if (method := _method(config)) not in _METHODS:
        return None
    return _METHODS[method](_Section(settings.name, method, config))


def refuse_quantized(settings: Settings, supported: str | None = None) -> None:
    """Unless the weights can be read. A family that reads a method itself takes no other."""
    if not (config := settings.config.get(KEY)):
        return
    method = _method(config)
    if not (method == supported.lower() if supported else read_scheme(settings)):
        raise ModelError(
            f"{settings.name}: checkpoints with a {KEY}{f' of {method!r}' if method else ''} "
            f"are not supported{' in this family' if method in _METHODS else ''}; {_ADVICE}"
        )


def least_bits(settings: Settings) -> float:
    """That a weight can take once it is loaded."""
    if scheme := read_scheme(settings):
        return LAYOUTS["int4"].bits if min(scheme.bits) <= 4 else 8.0
    # Any other method passes only with a family that reads it.
    return _MXFP4_BITS if settings.config.get(KEY) else 16.0


def _method(config: object) -> str:
    if not isinstance(config, dict):
        return ""
    return str(config.get("quant_method") or ("modelopt" if "quant_algo" in config else "")).lower()


def _awq(config: _Section) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        config.choice(key, "gemm")
    config.choice("pack_dtype", "int32")
    config.without("rotation", "adapter")
    if str(config.values.get("backend")).lower() == "llm-awq":
        raise config.refusal("backend 'llm-awq'")
    own = [config, *_overrides(config)]
    return Scheme(
        "awq",
        [it.choice("bits", 4) for it in own],
        [block for it in own for block in it.groups(128)],
        may_be_symmetric=False,  # as its writers store zero points whatever the config says
        may_have_zero_points=True,
    )


def _gptq(config: _Section) -> Scheme:
    formats = [config.choice(key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")]
    config.without("is_marlin_format")
    own = [config, *_overrides(config)]
    for it in own:
        it.choice("pack_dtype", "int32")
        it.without("rotation", "adapter", "activation")
    symmetric = config.choice("sym", True, False)
    symmetries = {it.choice("sym", symmetric, not symmetric) for it in own}
    bits, reorders = config.choice("bits", 4, 2, 3, 8), config.choice("desc_act", True, False)
    return Scheme(
        "gptq",
        [it.choice("bits", bits, 2, 3, 4, 8) for it in own],
        [block for it in own for block in it.groups()],
        may_be_symmetric=True in symmetries,
        may_have_zero_points=False in symmetries or config.values.get("sym") is None,
        may_reorder=any(it.choice("desc_act", reorders, not reorders) for it in own),
        lowered_zero_points="gptq_v2" not in formats,
    )


def _overrides(config: _Section) -> list[_Section]:
    """GPTQModel's settings for the layers that match a pattern."""
    patterns = config.section(config.values.get("dynamic") or {})
    return [config.section(it or {}) for it in patterns.values.values()]


def _compressed_tensors(config: _Section) -> Scheme:
    formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    config.without("transform_config", "moe_sparsity_config")
    config.section(config.values.get("sparsity_config") or {}).choice("format", "dense")
    usual = config.choice("format", "dense", "mixed-precision", *formats)
    bits, blocks, symmetries = [], [], set()
    for entry in config.section(config.values.get("config_groups") or {}).values.values():
        group = config.section(entry)
        if not group.values.get("weights"):  # only activations are quantized
            continue
        if group.choice("format", usual, *formats) == "dense":
            raise config.refusal("format 'dense', whose weights are still to be rounded,")
        weights = config.section(group.values["weights"])
        is_float = weights.choice("type", "int", "float") == "float"
        bits.append(weights.choice("num_bits", 8, *([] if is_float else [2, 4])))
        symmetries.add(weights.choice("symmetric", True, is_float))
        weights.choice("strategy", "tensor", "channel", "group", "block")
        blocks += weights.groups() + weights.blocks("block_structure")
    return Scheme(
        "compressed-tensors",
        bits or [8],
        blocks,
        may_be_symmetric=True in symmetries,
        may_have_zero_points=False in symmetries,
    )


def _fp8(config: _Section) -> Scheme:
    # GPTQModel divides by its weight_scale_inv, where every other writer multiplies.
    config.without("weight_scale_semantics", "weight_scale_method")
    config.choice("fmt", "e4m3", "e5m2")
    for key in ("expert_dtype", "store_dtype"):
        config.choice(key, "fp8")
    return Scheme("fp8", blocks=config.blocks("weight_block_size") or [(128, 128)])


def _modelopt(config: _Section) -> Scheme:
    config = config.section(config.values.get("quantization") or config.values)
    algorithms = "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "w8a16_fp8"
    own = [config]
    if config.choice("quant_algo", *algorithms, "mixed_precision") == "mixed_precision":
        layers = config.section(config.values.get("quantized_layers"))
        own = [config.section(it) for it in layers.values.values()]
    sizes = {_NVIDIA_BLOCK}
    for it in own:
        it.choice("quant_algo", *algorithms)
        sizes.update(size for _, size in it.groups())
    return Scheme("modelopt", blocks=[(size, size) for size in sorted(sizes)])


_METHODS: dict[str, Callable[[_Section], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
}
