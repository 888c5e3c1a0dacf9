"""The routes that generate: each one's body, and what makes a reply from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from forerun.engine.request import InputProcessor
from forerun.server import chat, completions, llama_cpp, messages, responses
from forerun.server.builder import ResponseBuilder
from forerun.server.chat_request import ChatRequest
from forerun.server.messages_request import MessagesRequest
from forerun.server.options import Options
from forerun.server.responses_request import ResponseRequest


class Endpoint(NamedTuple):
    schema: type[Options]
    prepare: Callable[[Any, InputProcessor, str], ResponseBuilder]

    def reply_to(self, options: Options, processor: InputProcessor, model: str) -> ResponseBuilder:
        with options.naming_fields():
            return self.prepare(options, processor, model)


OPENAI_ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatRequest, chat.prepare),
    "/v1/completions": Endpoint(completions.CompletionRequest, completions.prepare),
    "/v1/responses": Endpoint(ResponseRequest, responses.prepare),
}
ENDPOINTS = OPENAI_ENDPOINTS | {
    "/v1/messages": Endpoint(MessagesRequest, messages.prepare),
    "/completion": Endpoint(llama_cpp.NativeRequest, llama_cpp.complete),
    "/infill": Endpoint(llama_cpp.InfillRequest, llama_cpp.infill),
}
