"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from forerun.engine.request import InputProcessor, Request
from forerun.outputs import CompletionOutput, Delta
from forerun.server.builder import ResponseBuilder, Usage, named_event
from forerun.server.conversation import TurnReader, arguments_of
from forerun.server.errors import ApiError, check_tokenizable
from forerun.server.messages_request import MessagesRequest
from forerun.server.wire import Json, encode, new_id
from forerun.text.tools import CallArguments, CallStart, ChatPlan, Content, Event


def prepare(body: MessagesRequest, processor: InputProcessor, model: str) -> ResponseBuilder:
    plan = body.plan(processor.tokenizer)
    ids, limit = body.tokens(processor, plan.prompt), body.length_limit()
    room = min(processor.max_len, processor.cache_tokens) - len(ids)
    if limit is not None:  # the API requires one, so agents send the most that Claude could write
        limit = min(limit, max(1, body.min_tokens or 0, room))
    params = body.sampling(structured_outputs=plan.constraint, max_tokens=limit)
    request = processor.prepare({"prompt_token_ids": ids}, params, plan.markers)
    return MessagesBuilder(body, request, plan, model, room)


def count_tokens(body: MessagesRequest, processor: InputProcessor) -> Json:
    with body.naming_fields():
        prompt = body.plan(processor.tokenizer).prompt
        check_tokenizable("messages", len(prompt))
        return {"input_tokens": len(processor.tokenizer.encode(prompt, False))}


class MessagesBuilder(ResponseBuilder):
    def __init__(
        self, body: MessagesRequest, request: Request, plan: ChatPlan, model: str, room: int
    ) -> None:
        """`room` is what the context and the cache leave for the reply."""
        super().__init__("msg_", body, [request])
        self._reader = TurnReader(plan, body)
        self._limit, self._room = body.length_limit(), room
        self._blocks: list[Json] = []
        self._pieces: list[str] = []  # of the last block
        self._envelope = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def begin(self) -> Iterable[str]:
        message = self._message(Usage(prompt=len(self.requests[0].prompt_ids)))
        return named_event({"type": "message_start", "message": message})

    def keep_alive(self) -> Iterable[str]:
        return named_event({"type": "ping"})

    def push(self, delta: Delta) -> Iterable[str]:
        return chain.from_iterable(map(named_event, self._events(delta)))

    def end(self, usage: Usage) -> Iterator[str]:
        last = {"type": "message_delta", "delta": self._ending, "usage": self._counts(usage)}
        yield from named_event(last)
        yield from named_event({"type": "message_stop"})

    def fail(self, error: ApiError) -> Iterable[str]:
        return named_event(error.anthropic_body())

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        for _ in self._events(deltas[0]):
            pass
        return self._message(usage)

    def _events(self, delta: Delta) -> Iterator[Json]:
        for news in chain.from_iterable(self._reader.read(delta)):
            yield from self._add(news)
        if delta.result:
            if not self._blocks:  # programs take the first block for granted
                yield from self._open({"type": "text", "text": ""})
            yield from self._close()
            self._ending |= self._stop(delta.result.outputs[0])

    def _add(self, news: Event) -> Iterator[Json]:
        if isinstance(news, CallStart):
            call = {"type": "tool_use", "id": new_id("toolu_"), "name": news.name, "input": {}}
            yield from self._open(call)
            return
        if not isinstance(news, CallArguments):
            kind = "text" if isinstance(news, Content) else "thinking"
            if not self._blocks or self._blocks[-1]["type"] != kind:
                signed = {"signature": ""} if kind == "thinking" else {}
                yield from self._open({"type": kind, kind: "", **signed})
            yield self._about_block("delta", delta={"type": f"{kind}_delta", kind: news.text})
        self._pieces.append(news.text)

    def _open(self, block: Json) -> Iterator[Json]:
        if self._blocks:
            yield from self._close()
        self._blocks.append(block)
        yield self._about_block("start", content_block=dict(block))

    def _close(self) -> Iterator[Json]:
        block, text, self._pieces = self._blocks[-1], "".join(self._pieces), []
        if block["type"] == "tool_use":  # sent whole, since clients raise at JSON that is broken
            block["input"] = arguments_of(text)
            news = {"type": "input_json_delta", "partial_json": encode(block["input"])}
            yield self._about_block("delta", delta=news)
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = self.id  # clients drop a thought that has none. It is not checked
            yield self._about_block(
                "delta", delta={"type": "signature_delta", "signature": self.id}
            )
        yield self._about_block("stop")

    def _about_block(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _stop(self, output: CompletionOutput) -> Json:
        if output.finish_reason != "stop":
            is_full = len(output.token_ids) == self._room != self._limit
            return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens"}
        if isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        has_called = any(block["type"] == "tool_use" for block in self._blocks)
        return {"stop_reason": "tool_use" if has_called else "end_turn"}

    def _message(self, usage: Usage) -> Json:
        said = {"content": self._blocks, "usage": self._counts(usage)}
        return self._envelope | said | self._ending

    def _counts(self, usage: Usage) -> Json:
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        }
