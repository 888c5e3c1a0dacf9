"""`/v1/chat/completions`."""

import dataclasses
from collections.abc import Iterator, Sequence

from forerun.engine.request import InputProcessor, Request
from forerun.outputs import Delta
from forerun.server.builder import ChoicesBuilder, ResponseBuilder, Usage, event
from forerun.server.chat_request import ChatRequest
from forerun.server.conversation import TurnReader
from forerun.server.logprobs import Scores
from forerun.server.wire import Json, new_id
from forerun.text import Tokenizer
from forerun.text.tools import CallArguments, CallStart, ChatPlan, Content, Event, Reasoning


def prepare(body: ChatRequest, processor: InputProcessor, model: str) -> ResponseBuilder:
    plan = body.plan(processor.tokenizer)
    request = body.prepare_turn(
        processor, plan, logprobs=body.alternatives(), prompt_logprobs=body.prompt_logprobs
    )
    return ChatBuilder(body, request, plan, processor.tokenizer, model)


class ChatBuilder(ChoicesBuilder):
    def __init__(
        self, body: ChatRequest, request: Request, plan: ChatPlan, tokenizer: Tokenizer, model: str
    ) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__("chatcmpl-", kind, model, body, [request])
        self._scores = Scores.of(tokenizer, request.params, body.return_tokens_as_token_ids)
        self._readers = [TurnReader(plan, body) for _ in range(request.params.n)]
        self._callers: set[int] = set()  # the choices that have called a tool
        self._shows_drafters = bool(body.return_token_drafters)
        self._shows_tokens = self._shows_ids or self._shows_drafters
        self._has_begun = False

    def push(self, delta: Delta) -> Iterator[str]:
        if not self._has_begun:  # not before, since clients time the first chunk as the first token
            self._has_begun = True
            for index in range(len(self._readers)):
                yield from self._role_chunk(index, {} if index else self._about_prompt(delta))
        for part in _by_token(delta) if self._shows_drafters else [delta]:
            choice = self._choice(part)
            if choice["delta"] or part.finish_reason or part.logprobs or self._shows_tokens:
                yield from self._chunk(choice)

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        choices = list(map(self._choice, deltas))
        for choice in choices:
            said = choice.pop("delta")
            for call in said.get("tool_calls", ()):
                del call["index"]
            silence = None if "tool_calls" in said else ""
            choice["message"] = {"role": "assistant", "content": silence, "refusal": None} | said
        return self._body(choices, usage) | self._about_prompt(deltas[0])

    def _about_prompt(self, first: Delta) -> Json:
        about: Json = {"prompt_token_ids": self.requests[0].prompt_ids} if self._shows_ids else {}
        if first.prompt_logprobs:
            about["prompt_logprobs"] = self._scores.by_id(first.prompt_logprobs)
        return about

    def _role_chunk(self, index: int, about_prompt: Json) -> Iterator[str]:
        said = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": said, "logprobs": None, "finish_reason": None}
        if not about_prompt:
            return self._chunk(choice)
        return event(self._envelope | {"choices": [choice]} | about_prompt)

    def _choice(self, delta: Delta) -> Json:
        said: Json = {}
        for events in self._readers[delta.index].read(delta):
            for each in events:
                _add(said, each)
        if "tool_calls" in said:
            self._callers.add(delta.index)
        has_called = delta.finish_reason == "stop" and delta.index in self._callers
        choice: Json = {
            "index": delta.index,
            "delta": said,
            "logprobs": None,
            "finish_reason": "tool_calls" if has_called else delta.finish_reason,
        }
        if delta.logprobs is not None:
            scored = self._scores.entries(delta.logprobs)
            choice["logprobs"] = {"content": scored, "refusal": None}
        if self._shows_ids:
            choice["token_ids"] = delta.token_ids
        if self._shows_drafters:
            choice["token_drafters"] = delta.token_drafters
        return choice

    def _reasoning_tokens(self) -> int:
        return sum(reader.reasoning_tokens for reader in self._readers)


def _by_token(delta: Delta) -> Iterator[Delta]:
    """A delta for each token, so that a client can tell whose text is whose."""
    count = max(1, len(delta.token_ids))
    for at in range(count):
        own = slice(at, at + 1)
        yield dataclasses.replace(
            delta,
            token_ids=delta.token_ids[own],
            token_texts=delta.token_texts[own],
            token_drafters=delta.token_drafters[own],
            logprobs=delta.logprobs and delta.logprobs[own],
            finish_reason=delta.finish_reason if at + 1 == count else None,
        )


def _add(said: Json, news: Event) -> None:
    match news:
        case Content(text=text):
            said["content"] = said.get("content", "") + text
        case Reasoning(text=text):
            said["reasoning_content"] = said["reasoning"] = said.get("reasoning", "") + text
        case CallStart(index=index, name=name):
            function = {"name": name, "arguments": ""}
            said.setdefault("tool_calls", []).append(
                {"index": index, "id": new_id("call_"), "type": "function", "function": function}
            )
        case CallArguments(index=index, text=text):
            calls = said.setdefault("tool_calls", [])
            if not calls or calls[-1]["index"] != index:
                calls.append({"index": index, "function": {"arguments": ""}})
            calls[-1]["function"]["arguments"] += text
