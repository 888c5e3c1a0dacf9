"""Errors in OpenAI's form, and in Anthropic's on its routes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from forerun.errors import ContextError, ForerunError, ModelError, OptionError, PromptError
from forerun.server import limits
from forerun.server.streams import QueueFull
from forerun.server.wire import Json, encode

_LONGEST_MESSAGE = 1000
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        # Either may quote the request, which can be megabytes long.
        self.message = _clipped(message)
        self.param = param and _clipped(param)
        self.status = status
        self.code = code
        self.headers = headers

    def body(self) -> Json:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> Json:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(self.status, usual)
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str = "") -> Response:
        body = self.anthropic_body() if "/v1/messages" in path else self.body()
        return json_response(body, self.status, self.headers)


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(body), status, headers, "application/json")


def translate(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.detail, status=error.status_code, headers=error.headers)
        case QueueFull():
            message = "the queue is full; try again shortly"
            return ApiError(message, status=429, code="queue_full", headers={"Retry-After": "1"})
        case ForerunError():
            return ApiError(str(error), status=500)
    return ApiError("the server failed; its log has the cause", status=500)


def check_tokenizable(field: str, characters: int) -> None:
    """For text that is tokenized although the context may not hold it."""
    if characters > (most := limits.MAX_TOKENIZED_CHARACTERS):
        message = f"{field}: the prompt is too long: it has more than {most} characters"
        raise ApiError(message, field, code="context_length_exceeded")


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


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."
