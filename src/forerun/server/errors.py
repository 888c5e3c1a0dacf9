"""Errors in OpenAI's form."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from forerun.errors import ForerunError
from forerun.server.streams import QueueFull
from forerun.server.wire import Json, encode

_LONGEST_MESSAGE = 1000
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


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

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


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


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."
