"""The options of speculative decoding, under the names that vLLM and FastDeploy use."""

from typing import Any, Literal, get_args

from forerun.config.checks import (
    boolean,
    integer,
    model_name,
    number,
    one_of,
    option,
    options,
    refusal,
)
from forerun.errors import OptionError

MAX_SPECULATIVE_TOKENS = 63
MAX_NGRAM_SIZE = 32

Method = Literal[
    "naive", "ngram", "suffix", "recycle", "draft_model", "mtp", "eagle3", "dflash", "dspark"
]
METHODS = get_args(Method)
BLOCK_METHODS = ("dflash", "dspark")
MODEL_METHODS = ("draft_model", "mtp", "eagle3", *BLOCK_METHODS)
ALIASES = {"prompt_lookup_max": "max_ngram_size", "prompt_lookup_min": "min_ngram_size"}
_MODEL_KEYS = {"quantization": None, "num_model_steps": None, "mtp_strategy": "default"}
format_or_none = one_of("int8", "int4", "none", wint8="int8", wint4="int4")


def _verify_strategy(name: str, value: Any) -> Any:
    if isinstance(value, str) and value == "topp":
        raise OptionError(f"{name} 'topp' would change the output; use 'target_match'", name)
    # The greedy rule is target_match at temperature 0, so one rule serves both.
    return one_of("target_match", greedy="target_match")(name, value)


@options(aliases=ALIASES)
class SpeculativeConfig:
    """How drafts are made. No setting here changes the output.

    With no `method`, every drafter that needs no download runs, a checkpoint's own head among
    them, and `model` gives a draft model or a head in that one's place, or is "auto" for one
    that is published beside the model. A `method` runs alone, and "naive" makes no drafts.
    `num_speculative_tokens` is a ceiling, or with `adaptive=False` every draft's length.
    """

    method: Method | None = option(one_of(*METHODS), default=None)
    model: str | None = option(model_name, default=None)
    quantization: Literal["int8", "int4", "none"] | None = option(format_or_none, default=None)
    num_model_steps: int | None = option(integer(1, MAX_SPECULATIVE_TOKENS), default=None)
    mtp_strategy: Literal["default", "with_ngram"] = option(
        one_of("default", "with_ngram"), default="default"
    )
    num_speculative_tokens: int | None = option(integer(1, MAX_SPECULATIVE_TOKENS), default=None)
    adaptive: bool = option(boolean, default=True)
    max_ngram_size: int | None = option(integer(1, MAX_NGRAM_SIZE), default=None)
    min_ngram_size: int | None = option(integer(1, MAX_NGRAM_SIZE), default=None)
    suffix_decoding_max_tree_depth: int = option(integer(1, 256), default=64)
    suffix_decoding_max_cached_requests: int = option(integer(0, 2**20), default=10_000)
    suffix_decoding_max_spec_factor: float | None = option(number(0, 1e6), default=None)
    suffix_decoding_min_token_prob: float = option(number(0, 1), default=0.0)
    verify_strategy: Literal["target_match"] = option(_verify_strategy, default="target_match")

    def __post_init__(self) -> None:
        if self.model is None and self.method in ("draft_model", "eagle3"):
            hint = "" if self.method == "draft_model" else "; 'auto' looks beside the target"
            raise OptionError(f"method {self.method!r} needs a model{hint}", "model")
        if self.model and self.method not in (None, *MODEL_METHODS):
            raise OptionError(f"method {self.method!r} takes no model", "model")
        if self.method not in (None, *MODEL_METHODS):
            self.refuse_model_keys()
        if not self.adaptive and not ((self.method or self.model) and self.num_speculative_tokens):
            raise OptionError(
                "adaptive can be false only with a method and num_speculative_tokens", "adaptive"
            )
        falls_short = 0 < (self.num_model_steps or 0) < (self.num_speculative_tokens or 0)
        if falls_short and not self.adaptive and self.mtp_strategy == "default":
            expected = "at least num_speculative_tokens when adaptive is false"
            raise refusal("num_model_steps", expected, self.num_model_steps)
        shortest, longest = self.min_ngram_size, self.max_ngram_size
        if shortest is not None and longest is not None and shortest > longest:
            raise refusal("min_ngram_size", f"at most max_ngram_size ({longest})", shortest)

    def refuse_model_keys(self) -> None:
        """For when no draft model or head runs. With no `method`, only the checkpoint can tell."""
        for key, default in _MODEL_KEYS.items():
            if getattr(self, key) != default:
                raise OptionError(
                    f"{key} applies to a draft model or a head, and none is used", key
                )
