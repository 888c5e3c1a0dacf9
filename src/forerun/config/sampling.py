"""The options of one request."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.config import checks
from forerun.config.checks import INT32_MAX, boolean, integer, number, option, options, refusal
from forerun.config.foreign.translation import adopted
from forerun.config.structured import StructuredOutputsParams, structured_outputs
from forerun.errors import ModelError, OptionError

MAX_CHOICES = 128
MAX_LOGPROBS = 1024
MAX_LISTED_LOGPROBS = 256  # in all of a request's choices: each takes a pass over the logits
MAX_PATTERN_SIZE = 256
MAX_STOPS = 1024
MAX_STOP_LENGTH = 4096
MAX_PREDICTION_LENGTH = 2**20

# What applies when neither the request nor the model says: the model's own distribution.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}

# A 0 that nobody asked for, which a server's default may replace. It is known by its identity,
# since writers such as YAML's refuse a subclass of float.
NO_PENALTY = float("0")


def _penalty(name: str, value: Any) -> float:
    return value if value is NO_PENALTY else float(number(-2, 2)(name, value))


def _top_p(name: str, value: Any) -> float:
    if not checks.is_number(value, 0, 1) or value == 0:
        raise refusal(name, "a number above 0 and at most 1", value)
    return float(value)


def _top_k(name: str, value: Any) -> int:
    if not checks.is_integer(value, -1, math.inf):
        raise refusal(name, "a positive integer, or 0 or -1 for no limit", value)
    return min(max(int(value), 0), INT32_MAX)


def _stop(name: str, value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else checks.items(name, value, "strings", MAX_STOPS)
    return tuple(checks.text(MAX_STOP_LENGTH)(name, stop) for stop in stops)


def _prediction(name: str, value: Any) -> str | None:
    is_empty = isinstance(value, str) and not value  # as for a file that is still to be written
    return None if is_empty else checks.text(MAX_PREDICTION_LENGTH)(name, value)


def _token_id(name: str, value: Any) -> int:
    if not checks.is_integer(value, 0, INT32_MAX):
        raise OptionError(
            f"a token id in {name} must be an integer from 0 to {INT32_MAX}, "
            f"not {checks.brief(value)}",
            name,
        )
    return int(value)


def _stop_token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(_token_id(name, id) for id in checks.items(name, value, "token ids", MAX_STOPS))


def _logit_bias(name: str, value: Any) -> dict[int, float] | None:
    if not isinstance(value, Mapping):
        raise refusal(name, "a mapping from token id to bias", value)
    biases: dict[int, float] = {}
    for key, bias in value.items():
        # JSON objects have only strings for keys.
        is_decimal = isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key)
        token = _token_id(name, int(key) if is_decimal else key)
        if token in biases:
            raise OptionError(f"{name} names token {token} twice", name)
        if not checks.is_number(bias, -100, 100):
            raise OptionError(
                f"{name} of token {token} must be a number from -100 to 100, "
                f"not {checks.brief(bias)}",
                name,
            )
        biases[token] = float(bias)
    return biases or None


def _logprob_token_ids(name: str, value: Any) -> tuple[int, ...]:
    ids = checks.items(name, value, "token ids", MAX_LISTED_LOGPROBS)
    return tuple(_token_id(name, id) for id in ids)


def _thinking_budget(name: str, value: Any) -> int | None:
    budget: int = integer(-1)(name, value)
    return None if budget == -1 else budget  # vLLM's and llama.cpp's "no limit"


@options()
class RepetitionDetectionParams:
    """Ends a reply once its last tokens are one pattern, `min_count` times over."""

    max_pattern_size: int = option(integer(0, MAX_PATTERN_SIZE), default=0)  # 0 is off
    min_pattern_size: int = option(integer(0, MAX_PATTERN_SIZE), default=0)
    min_count: int = option(integer(0, 1024), default=0)

    def __post_init__(self) -> None:
        if self.min_pattern_size > self.max_pattern_size:
            raise refusal("min_pattern_size", "at most max_pattern_size", self.min_pattern_size)
        if self.max_pattern_size and self.min_count < 2:
            raise refusal("min_count", "at least 2", self.min_count)


def _repetition_detection(name: str, value: Any) -> RepetitionDetectionParams:
    if isinstance(value, RepetitionDetectionParams):
        return value
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise refusal(name, 'a mapping such as {"max_pattern_size": 8, "min_count": 4}', value)
    try:
        return RepetitionDetectionParams(**value)
    except OptionError as error:
        raise OptionError(f"{name}: {error}", name) from None


@options(adopt=functools.partial(adopted, section="SamplingParams"))
class SamplingParams:
    """How to draw tokens and when to stop.

    `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty`, when left unset, come from
    the model's `generation_config.json`. A `seed` that is unset or -1 is random, and an unset
    `max_tokens` runs to the end of the context. `max_tokens=0` generates nothing, which serves
    `prompt_logprobs`.
    """

    n: int = option(integer(1, MAX_CHOICES), default=1)
    # The limits of temperature and repetition_penalty keep scaled logits finite in float32.
    temperature: float | None = option(number(0, 1e6), default=None)
    top_p: float | None = option(_top_p, default=None)
    top_k: int | None = option(_top_k, default=None)  # stored as 0 when there is no limit
    min_p: float | None = option(number(0, 1), default=None)
    seed: int | None = option(integer(-(2**63), 2**64 - 1), default=None)
    max_tokens: int | None = option(integer(0), default=None)
    min_tokens: int = option(integer(0), default=0)
    stop: Sequence[str] = option(_stop, default=())  # stored as a tuple
    stop_token_ids: Sequence[int] = option(_stop_token_ids, default=())  # stored as a tuple
    include_stop_str_in_output: bool = option(boolean, default=False)
    skip_special_tokens: bool = option(boolean, default=True)
    thinking_token_budget: int | None = option(_thinking_budget, default=None)
    repetition_detection: RepetitionDetectionParams | None = option(
        _repetition_detection, default=None
    )
    ignore_eos: bool = option(boolean, default=False)
    repetition_penalty: float | None = option(number(1e-6, 1e6), default=None)
    presence_penalty: float = option(_penalty, default=NO_PENALTY)
    frequency_penalty: float = option(_penalty, default=NO_PENALTY)
    logit_bias: dict[int, float] | None = option(_logit_bias, default=None, hash=False)
    logprobs: int | None = option(integer(0, MAX_LOGPROBS), default=None)
    logprob_token_ids: Sequence[int] = option(_logprob_token_ids, default=())  # stored as a tuple
    prompt_logprobs: int | None = option(integer(0, MAX_LOGPROBS), default=None)
    structured_outputs: StructuredOutputsParams | None = option(structured_outputs, default=None)
    cache_salt: str | None = option(checks.text(4096), default=None)
    # Neither of these changes the output.
    prediction: str | None = option(_prediction, default=None)
    speculate: bool = option(boolean, default=True)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle would lose the identity of `NO_PENALTY`, so the class's default stands in."""
        return {name: value for name, value in vars(self).items() if value is not NO_PENALTY}

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.logprob_token_ids and self.logprobs is None:
            object.__setattr__(self, "logprobs", len(self.logprob_token_ids))  # as in vLLM
        if len(self.logprob_token_ids) * self.n > MAX_LISTED_LOGPROBS:
            message = f"logprob_token_ids times n must be at most {MAX_LISTED_LOGPROBS}"
            raise OptionError(message, "logprob_token_ids")
        if self.ignore_eos and self.structured_outputs:
            raise OptionError(
                "ignore_eos cannot go with structured_outputs, which ends the reply", "ignore_eos"
            )

    def with_defaults(self, generation_config: Mapping[str, Any]) -> "SamplingParams":
        """A copy in which only `seed` and `max_tokens` may still be unset."""
        filled: dict[str, Any] = {}
        for name, neutral in _NEUTRAL.items():
            if getattr(self, name) is None:
                value = generation_config.get(name)
                filled[name] = neutral if value is None else value
        do_sample = generation_config.get("do_sample")
        try:
            if (
                do_sample is not None
                and self.temperature is None
                and not boolean("do_sample", do_sample)
            ):
                filled["temperature"] = 0.0
            return dataclasses.replace(self, **filled)
        except OptionError as error:
            raise ModelError(f"in the model's generation_config.json, {error}") from None
