"""The options of speculative decoding, under the names that vLLM and FastDeploy use."""

from typing import Any, Literal

from forerun.config.checks import boolean, integer, one_of, refusal
from forerun.config.options import option, options
from forerun.errors import OptionError

MAX_SPECULATIVE_TOKENS = 63
MAX_NGRAM_SIZE = 32

METHODS = ("naive", "ngram")

# Refused by name, since a user who brings them from another engine has misspelled nothing.
UNSUPPORTED_METHODS = ("suffix", "mtp", "eagle3", "draft_model")
UNSUPPORTED_KEYS = (
    "model",
    "quantization",
    "num_model_steps",
    "mtp_strategy",
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
)


def _method(name: str, value: Any) -> Any:
    if isinstance(value, str) and value in UNSUPPORTED_METHODS:
        supported = " or ".join(map(repr, METHODS))
        raise OptionError(f"this version does not support {name} {value!r}; use {supported}", name)
    return one_of(*METHODS)(name, value)


def _verify_strategy(name: str, value: Any) -> Any:
    if isinstance(value, str) and value == "topp":
        raise OptionError(f"{name} 'topp' would change the output; use 'target_match'", name)
    # The greedy rule is target_match at temperature 0, so one rule serves both.
    return one_of("target_match", greedy="target_match")(name, value)


@options(
    aliases={"prompt_lookup_max": "max_ngram_size", "prompt_lookup_min": "min_ngram_size"},
    unsupported=UNSUPPORTED_KEYS,
)
class SpeculativeConfig:
    """How drafts are made. No setting here changes the output.

    `method=None` picks the best drafter that needs no second download, and "naive" makes no
    drafts. `num_speculative_tokens` is a ceiling, or with `adaptive=False` every draft's length.
    """

    method: Literal["naive", "ngram"] | None = option(_method, default=None)
    num_speculative_tokens: int | None = option(integer(1, MAX_SPECULATIVE_TOKENS), default=None)
    adaptive: bool = option(boolean, default=True)
    max_ngram_size: int | None = option(integer(1, MAX_NGRAM_SIZE), default=None)
    min_ngram_size: int | None = option(integer(1, MAX_NGRAM_SIZE), default=None)
    verify_strategy: Literal["target_match"] = option(_verify_strategy, default="target_match")

    def __post_init__(self) -> None:
        if not self.adaptive and (self.method is None or self.num_speculative_tokens is None):
            raise OptionError(
                "adaptive can be false only with a method and num_speculative_tokens", "adaptive"
            )
        shortest, longest = self.min_ngram_size, self.max_ngram_size
        if shortest is not None and longest is not None and shortest > longest:
            raise refusal("min_ngram_size", f"at most max_ngram_size ({longest})", shortest)
