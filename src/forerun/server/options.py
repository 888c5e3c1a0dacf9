"""The fields that all generating routes share, and how they become `SamplingParams`."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from forerun.config import SamplingParams, StructuredOutputsParams
from forerun.config.structured import structured_outputs
from forerun.errors import ContextError, ModelError, OptionError, PromptError
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.fields import Fields, Many
from forerun.server.wire import Json

TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=0)]

_GUIDES = ("json", "regex", "choice", "grammar")
_SMALLEST_TOP_P = 1e-30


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
    hints = frozenset({"name", "description", "strict"})

    definition: Json | None = Field(None, alias="schema")


class Format(NamedSchema):
    """Chat puts a schema under `json_schema`, and the Responses API beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> Json:
        schema = (self.json_schema or self).definition
        if schema is not None:  # llama.cpp's clients give one with the type json_object too
            return {"json": schema}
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
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "moderation": (),
        # vLLM's and FastDeploy's
        "allowed_token_ids": (),
        "bad_words": ([],),
        "bad_words_token_ids": ([],),
        "enable_thinking": (),
        "guided_whitespace_pattern": (),
        "include_reasoning": (True,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "prompt_token_ids": (),
        "reasoning_max_tokens": (),
        "return_tokens_as_token_ids": (False,),
        "skip_special_tokens": (True,),
        "structural_tag": (),
        "thinking_token_budget": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        # llama.cpp's
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "grammar": ("",),
        "json_schema": (),
        "lora": ([],),
        "mirostat": (0,),
        "n_predict": (-1,),
        "n_probs": (0,),
        "repeat_penalty": (1,),
        "top_n_sigma": (-1,),
        "typical_p": (1,),
        "xtc_probability": (0,),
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
    logit_bias: Json | None = None
    cache_salt: str | None = None
    prediction: Prediction | None = None
    speculate: bool | None = None
    structured_outputs: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None

    def sampling(self, **own: Any) -> SamplingParams:
        """`own` has the options that each route spells in its own way."""
        return SamplingParams(
            temperature=self.temperature,
            # OpenAI takes 0 to mean the likeliest token alone.
            top_p=_SMALLEST_TOP_P if self.top_p == 0 else self.top_p,
            **{name: getattr(self, name) for name in _SPELLED_ALIKE},
            prediction=self.prediction.as_text() if self.prediction else None,
            **own,
        )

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
        return option

    @contextlib.contextmanager
    def naming_fields(self) -> Iterator[None]:
        with blaming(self.prompt_field):
            try:
                yield
            except OptionError as error:
                raise error_about(self.field_of(error.option), error) from None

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
        return given


_SPELLED_ALIKE = (
    *("top_k", "min_p", "seed", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("cache_salt", "speculate"),
)


class ChoiceOptions(Options):
    """What the two routes that reply with `choices` share."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Options.unsupported,
        "max_output_tokens": (),
        "reasoning": ({},),
    }

    n: int | None = None
    best_of: int | None = None
    max_tokens: TokenCount | None = None
    response_format: Format | None = None
    return_token_ids: bool | None = None

    def sampling(self, **own: Any) -> SamplingParams:
        params = super().sampling(n=self.n, **own)
        if self.best_of not in (None, 1, params.n):
            message = "best_of: this server supports it only when it equals n"
            raise ApiError(message, "best_of", code="unsupported_parameter")
        return params

    def reply_format(self) -> tuple[str, Format | None]:
        return "response_format", self.response_format


@contextlib.contextmanager
def blaming(prompt_field: str) -> Iterator[None]:
    """Turns what the engine refuses into a 400. A `ModelError` here is a missing template."""
    try:
        yield
    except OptionError as error:
        raise error_about(error.option, error) from None
    except (PromptError, ModelError) as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        raise error_about(prompt_field, error, code) from None


def error_about(field: str | None, error: Exception, code: str | None = None) -> ApiError:
    message = str(error).removeprefix("structured_outputs: ")
    named = field is None or message.startswith(field)
    return ApiError(message if named else f"{field}: {message}", field, code=code)
