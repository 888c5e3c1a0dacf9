"""Rows in the form of OpenAI's Batch API, which are answered as the server would answer them."""

import json
from collections.abc import Mapping
from typing import Any

from forerun.cli.tasks import Task
from forerun.config.checks import brief
from forerun.engine.request import InputProcessor
from forerun.errors import ForerunError
from forerun.outputs import Delta
from forerun.server import body
from forerun.server.builder import ResponseBuilder, Usage
from forerun.server.endpoints import OPENAI_ENDPOINTS
from forerun.server.errors import ApiError
from forerun.server.fields import Validator
from forerun.server.gathering import Gathered
from forerun.server.wire import new_id

_VALIDATOR = Validator()  # one for all rows, so that an unknown field is reported once


class OpenAiTask(Task):
    """The body's `model` is not checked, since such files are mostly written for another."""

    def __init__(
        self, row: Mapping[str, Any], processor: InputProcessor, model: str, has_flags: bool
    ) -> None:
        self._custom_id = row.get("custom_id")
        self._gathered = Gathered()
        self._refusal: ApiError | None = None
        try:
            if has_flags:
                raise ApiError(
                    "a row in OpenAI's form takes its options from its body; "
                    "leave out the sampling flags, --system and --raw"
                )
            self._reply = _reply_to(row, processor, model)
            self.requests = self._reply.requests
        except ApiError as error:
            self._refuse(error)

    def hear(self, delta: Delta) -> None:
        try:
            if not self._refusal:
                self._gathered.add(delta)
        except ApiError as error:
            self._refuse(error)

    def fail(self, error: ForerunError) -> None:
        self._refuse(self._reply.explain(error))

    def fields(self) -> dict[str, Any]:
        if refusal := self._refusal:
            response = {"status_code": refusal.status, "request_id": "", "body": refusal.body()}
        else:
            usage = Usage.of(self.requests, self._gathered.results)
            whole = self._reply.whole(self._gathered.choices(), usage)
            response = {"status_code": 200, "request_id": self._reply.id, "body": whole}
        return {
            "id": new_id("batch_req_"),
            "custom_id": self._custom_id,
            "response": response,
            "error": refusal and {"code": refusal.code or "invalid_request", "message": self.error},
        }

    def _refuse(self, error: ApiError) -> None:
        self._refusal, self.error = error, error.message


def _reply_to(row: Mapping[str, Any], processor: InputProcessor, model: str) -> ResponseBuilder:
    if (method := row.get("method", "POST")) != "POST":
        raise ApiError(f"method must be POST, not {brief(method)}", "method")
    url = row.get("url")
    if not isinstance(url, str) or url not in OPENAI_ENDPOINTS:
        raise ApiError(f"url must be one of {', '.join(OPENAI_ENDPOINTS)}, not {brief(url)}", "url")
    endpoint = OPENAI_ENDPOINTS[url]
    options = _VALIDATOR.check(endpoint.schema, body.parse(json.dumps(row.get("body")).encode()))
    if options.stream:
        raise ApiError("stream: a row of a file cannot be streamed", "stream")
    return endpoint.reply_to(options, processor, model)
