"""The routes that generate: each one's body, and what makes a reply from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from forerun.engine.request import InputProcessor
from forerun.server import chat, completions, responses
from forerun.server.builder import ResponseBuilder
from forerun.server.chat_request import ChatRequest
from forerun.server.options import Options
from forerun.server.responses_request import ResponseRequest


class Endpoint(NamedTuple):
    schema: type[Options]
    prepare: Callable[[Any, InputProcessor, str], ResponseBuilder]

    def reply_to(self, options: Options, processor: InputProcessor, model: str) -> ResponseBuilder:
        with options.naming_fields():
            return self.prepare(options, processor, model)


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatRequest, chat.prepare),
    "/v1/completions": Endpoint(completions.CompletionRequest, completions.prepare),
    "/v1/responses": Endpoint(ResponseRequest, responses.prepare),
}
