"""The fields that all generating routes share, and how they become `SamplingParams`."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictFloat, StrictInt

from forerun.config import SamplingParams, StructuredOutputsParams
from forerun.config.structured import structured_outputs
from forerun.engine.request import InputProcessor
from forerun.errors import OptionError
from forerun.server import foreign, limits
from forerun.server.errors import ApiError, blaming, error_about
from forerun.server.fields import Fields, Many
from forerun.server.foreign import Unsupported
from forerun.server.wire import Json
from forerun.text.schemas import settled

TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=-1)]  # llama.cpp's -1 is no limit
BiasPair = Annotated[tuple[StrictInt, StrictFloat | Literal[False]], Field(strict=False)]

_GUIDES = ("json", "regex", "choice", "grammar")
_SMALLEST_TOP_P = 1e-30
_USUAL_REPLY = 256  # tokens, for a reply with no limit of its own


class Addressed(Fields):
    """A body that may name its model."""

    model: str | None = None


class TextPart(Fields):
    hints = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class Prediction(Fields):
    type: Literal["content"] | None = None
    content: str | Many[TextPart]

    def as_text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class StreamOptions(Fields):
    hints = frozenset({"include_obfuscation"})

    include_usage: bool | None = None


class NamedSchema(Fields):
    hints = frozenset({"name", "description"})

    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class Format(NamedSchema):
    """Chat puts a schema under `json_schema`, and the Responses API beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> Json:
        named = self.json_schema or self
        schema = named.definition
        if schema is not None:  # llama.cpp's clients give one with the type json_object too
            return {"json": schema if named.strict or self.strict else settled(schema)}
        if self.type == "json_schema":
            raise OptionError("the type json_schema needs a schema", "structured_outputs")
        return {"json_object": True}


class Options(Addressed):
    hints = frozenset(
        {
            *("user", "store", "metadata", "include", "service_tier", "safety_identifier"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
            *("request_id", "priority", "cache_prompt", "guided_decoding_backend"),
        }
    )
    unsupported: ClassVar[Unsupported] = foreign.EVERYWHERE
    # The fields that stand for an option of the engine. The first that is given counts.
    spellings: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
        "thinking_token_budget": (
            *("thinking_token_budget", "reasoning_max_tokens"),
            *("thinking_budget_tokens", "reasoning_budget_tokens"),
        ),
    }
    prompt_field: ClassVar[str]

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: Many[int] | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Json | Many[BiasPair] | None = None
    cache_salt: str | None = None
    prediction: Prediction | None = None
    speculate: bool | None = None
    structured_outputs: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    grammar: str | None = None
    json_schema: Json | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    repetition_detection: Json | None = None
    logprob_token_ids: Many[int] | None = None
    thinking_token_budget: int | None = None
    reasoning_max_tokens: int | None = None
    thinking_budget_tokens: int | None = None
    reasoning_budget_tokens: int | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None

    def sampling(self, **own: Any) -> SamplingParams:
        """`own` has the options that a route works out in its own way."""
        stop = self.value_of("stop") or ()
        shared = {
            **{name: self.value_of(name) for name in _TAKEN_AS_GIVEN},
            # OpenAI takes 0 to mean the likeliest token alone.
            "top_p": _SMALLEST_TOP_P if self.top_p == 0 else self.top_p,
            "stop": [stop] if isinstance(stop, str) else list(filter(None, stop)),
            "repetition_penalty": self._repetition_penalty(),
            "logit_bias": _as_mapping(self.logit_bias),
            "prediction": self.prediction.as_text() if self.prediction else None,
            "max_tokens": self.length_limit(),
        }
        return SamplingParams(**shared | own)

    def length_limit(self) -> int | None:
        limit: int | None = self.value_of("max_tokens")
        return None if limit is None or limit < 0 else limit

    def tokens(
        self, processor: InputProcessor, prompt: str | list[int], add_special_tokens: bool = False
    ) -> list[int]:
        """The prompt's ids, truncated if that was asked for."""
        size, is_text = self.truncate_prompt_tokens, isinstance(prompt, str)
        if isinstance(prompt, str):
            is_cut = size is not None and len(prompt) <= limits.MAX_TOKENIZED_CHARACTERS
            encode = processor.tokenizer.encode if is_cut else processor.encode
            prompt = encode(prompt, add_special_tokens)
        if size is None:
            return prompt
        size = self.prompt_room(processor) if size == -1 else size
        if len(prompt) <= size or self.truncation_side == "right":
            return prompt[:size]
        added = processor.tokenizer.encode("", is_text and add_special_tokens)[:1]
        start = added if added == prompt[:1] and size > 1 else []  # a model needs its BOS
        return start + prompt[len(prompt) - size + len(start) :]

    def prompt_room(self, processor: InputProcessor) -> int:
        """The tokens that a prompt may have. The reply is left up to half of the context."""
        context, limit = min(processor.max_len, processor.cache_tokens), self.length_limit()
        return context - min(_USUAL_REPLY if limit is None else limit, context // 2)

    def output(self) -> StructuredOutputsParams | None:
        """The one constraint that the request puts on its reply."""
        given = self._constraints()
        if len(given) > 1:
            raise ApiError(f"give only one of {' and '.join(given)}", list(given)[-1])
        for constraint in given.values():
            keys = constraint.constraint() if isinstance(constraint, Format) else constraint
            return structured_outputs("structured_outputs", keys)
        return None

    @abstractmethod
    def reply_format(self) -> tuple[str, Format | None]:
        """The field in which OpenAI's own API asks for JSON on this route, and its value."""

    def may_need_a_grammar(self) -> bool:
        return bool(self._constraints() or getattr(self, "tools", None))

    def field_of(self, option: str | None) -> str | None:
        """The field of this request that an option of the engine came from."""
        if option == "structured_outputs":
            return next(iter(self._constraints()), "tools")
        if option is None or option not in self.spellings:
            return option
        fields = self.spellings[option]
        return next((field for field in fields if getattr(self, field) is not None), fields[0])

    def value_of(self, option: str) -> Any:
        return getattr(self, self.field_of(option) or option)

    @contextlib.contextmanager
    def naming_fields(self) -> Iterator[None]:
        with blaming(self.prompt_field):
            try:
                yield
            except OptionError as error:
                raise error_about(self.field_of(error.option), error) from None

    def _repetition_penalty(self) -> Any:
        """llama.cpp looks back over `repeat_last_n` tokens, and the engine over all."""
        if self.field_of("repetition_penalty") == "repeat_penalty" and self.repeat_penalty != 1:
            if self.repeat_last_n == 0:
                return 1.0
            if self.repeat_last_n not in (None, -1):
                message = "repeat_last_n: a penalty looks at all tokens; leave it out or give -1"
                raise ApiError(message, "repeat_last_n", code="unsupported_parameter")
        return self.value_of("repetition_penalty")

    def _constraints(self) -> dict[str, Format | Json]:
        given: dict[str, Format | Json] = {}
        field, format = self.reply_format()
        if format and format.type != "text":
            given[field] = format
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs
        for kind in _GUIDES:
            if (guide := getattr(self, f"guided_{kind}")) is not None:
                given[f"guided_{kind}"] = {kind: guide}
        if self.grammar:
            given["grammar"] = {"grammar": self.grammar}
        if self.json_schema is not None:
            given["json_schema"] = {"json": self.json_schema}
        return given


_TAKEN_AS_GIVEN = (
    *("temperature", "top_k", "min_p", "seed", "min_tokens", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "cache_salt", "speculate", "logprob_token_ids"),
    *("include_stop_str_in_output", "skip_special_tokens", "repetition_detection"),
    "thinking_token_budget",
)


def _as_mapping(biases: Json | list[tuple[int, float]] | None) -> Mapping[Any, Any] | None:
    """llama.cpp takes pairs, in which false bans the token."""
    if not isinstance(biases, list):
        return biases
    return {token: -100 if bias is False else bias for token, bias in biases}


class ChoiceOptions(Options):
    """What the two routes that reply with `choices` share."""

    unsupported: ClassVar[Unsupported] = {
        **Options.unsupported,
        "max_output_tokens": (),
        "reasoning": ({},),
    }
    spellings: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **Options.spellings,
        "max_tokens": ("max_completion_tokens", "max_tokens", "n_predict"),
        "n": ("n", "n_cmpl"),
    }

    n: int | None = None
    n_cmpl: int | None = None
    best_of: int | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n_predict: TokenCount | None = None
    response_format: Format | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    prompt_logprobs: TopLogprobs | None = None

    def sampling(self, **own: Any) -> SamplingParams:
        params = super().sampling(n=self.value_of("n"), **own)
        if self.best_of not in (None, 1, params.n):
            message = "best_of: this server supports it only when it equals n"
            raise ApiError(message, "best_of", code="unsupported_parameter")
        return params

    def reply_format(self) -> tuple[str, Format | None]:
        return "response_format", self.response_format
