"""The options of an engine, fixed when its model loads."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from forerun.config.checks import (
    boolean,
    integer,
    json_object,
    model_name,
    number,
    one_of,
    option,
    options,
    refusal,
    text,
)
from forerun.config.speculative import SpeculativeConfig
from forerun.config.weight_cache import GIGABYTES
from forerun.errors import OptionError

MAX_MODEL_LEN = 2**24
MAX_CACHE_TOKENS = 2**30


def _speculative_config(name: str, value: Any) -> SpeculativeConfig:
    if isinstance(value, SpeculativeConfig):
        return value
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise refusal(name, 'a mapping such as {"method": "ngram"}', value)
    try:
        return SpeculativeConfig(**value)
    except OptionError as error:
        # Keys such as `model` are also options of the engine, so say where this one is.
        raise OptionError(f"{name}: {error}", error.option) from None


def _folder(name: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise refusal(name, "the path of a folder", value)
    return path


def _fixed_folder(name: str, value: Any) -> str:
    """A replica has another working directory, and may have another home."""
    return path if (path := _folder(name, value)).startswith("~") else os.path.abspath(path)


def _adapter(name: str, value: Any) -> str:
    """A command line gives a list, since llama.cpp's may repeat the flag."""
    if isinstance(value, list) and len(value) > 1:
        raise OptionError(f"{name} takes one adapter; merge the others into the model first", name)
    return model_name(name, value[0] if isinstance(value, list) and value else value)


@options()
class EngineConfig:
    """Which model to load, in which format, and how much work to run at once."""

    model: str = option(model_name)
    quantization: Literal["int8", "int4"] | None = option(
        one_of("int8", "int4", wint8="int8", wint4="int4"), default=None
    )
    speculative_config: SpeculativeConfig = option(_speculative_config, default=SpeculativeConfig())
    device: str = option(text(100), default="auto")
    threads: int | None = option(integer(1, 1024), default=None)
    # These limits leave room for sums and rounding up within the kernels' 32-bit indices.
    max_model_len: int | None = option(integer(1, MAX_MODEL_LEN), default=None)
    max_num_seqs: int = option(integer(1, 2**14), default=64)
    max_num_batched_tokens: int = option(integer(1, 2**20), default=512)
    kv_cache_tokens: int | None = option(integer(1, MAX_CACHE_TOKENS), default=None)
    kv_cache_dtype: Literal["float16", "float32", "int8"] = option(
        one_of("float16", "float32", "int8", auto="float16"), default="float16"
    )
    enable_prefix_caching: bool = option(boolean, default=True)
    revision: str | None = option(text(255), default=None)
    hf_overrides: Mapping[str, Any] | None = option(json_object, default=None, hash=False)
    special_tokens_in_messages: bool = option(boolean, default=False)
    prefix_cache_dir: str | None = option(_folder, default=None)
    prefix_cache_gb: float = option(GIGABYTES, default=10.0)
    # The environment of the process that loads the model decides what these leave unset.
    weight_cache: bool | None = option(boolean, default=None)
    weight_cache_dir: str | None = option(_fixed_folder, default=None)
    weight_cache_gb: float | None = option(GIGABYTES, default=None)
    lora: str | None = option(_adapter, default=None)
    gpu_memory_utilization: float | None = option(number(0, 1), default=None)

    def __post_init__(self) -> None:
        if self.prefix_cache_dir and not self.enable_prefix_caching:
            raise OptionError(
                "prefix_cache_dir needs prefix caching, which is off", "prefix_cache_dir"
            )
