"""`/v1/responses`, which keeps nothing between requests."""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from forerun.engine.request import InputProcessor, Request
from forerun.outputs import Delta, TokenLogprobs
from forerun.server.builder import ResponseBuilder, Usage, named_event
from forerun.server.conversation import TurnReader
from forerun.server.errors import ApiError
from forerun.server.logprobs import Scores
from forerun.server.response_items import Answer, OutputItem, Thought, call
from forerun.server.response_tools import Target
from forerun.server.responses_request import ResponseRequest
from forerun.server.wire import Json
from forerun.text import Tokenizer
from forerun.text.tools import CallStart, ChatPlan, Content, Event, Reasoning

# What a response repeats of its request, with the value for a field that was left out.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
}


class _Scored(NamedTuple):
    text: str  # that the token released
    scores: TokenLogprobs


def prepare(body: ResponseRequest, processor: InputProcessor, model: str) -> ResponseBuilder:
    tools = body.offered()
    plan = body.plan(processor.tokenizer, [tool for _, tool in tools])
    request = body.prepare_turn(processor, plan, logprobs=body.alternatives())
    targets = {tool.name: target for target, tool in tools}
    return ResponsesBuilder(body, request, plan, targets, processor.tokenizer, model)


class ResponsesBuilder(ResponseBuilder):
    repeats_itself = True

    def __init__(
        self,
        body: ResponseRequest,
        request: Request,
        plan: ChatPlan,
        targets: Mapping[str, Target],
        tokenizer: Tokenizer,
        model: str,
    ) -> None:
        super().__init__("resp_", body, [request])
        self._entries = Scores.of(tokenizer, request.params).entries
        self._reader = TurnReader(plan, body)
        self._targets = targets
        self._items: list[OutputItem] = []
        self._unsent: list[_Scored] = []  # tokens whose text is still held back
        self._status = "in_progress"
        self._numbers = itertools.count()
        self._envelope = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p if body.top_p is None else body.top_p,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            **_REPEATED,
            **body.model_dump(include=set(_REPEATED), exclude_none=True, by_alias=True),
        }

    def begin(self) -> Iterable[str]:
        return itertools.chain(self._announce("created"), self._announce("in_progress"))

    def keep_alive(self) -> Iterable[str]:
        return self._announce("in_progress")  # a comment would not reset Codex's idle timer

    def push(self, delta: Delta) -> Iterator[str]:
        return self._frame(self._events(delta))

    def end(self, usage: Usage) -> Iterator[str]:
        return self._announce(self._status, usage)

    def fail(self, error: ApiError) -> Iterator[str]:
        self._status = "failed"
        response = self._response() | {"error": {"code": "server_error", "message": error.message}}
        return self._frame([{"type": "response.failed", "response": response}])

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        for _ in self._events(deltas[0]):
            pass
        return self._response(usage)

    def _events(self, delta: Delta) -> Iterator[Json]:
        for at, events in enumerate(self._reader.read(delta)):
            if delta.logprobs:
                self._unsent.append(_Scored(delta.token_texts[at], delta.logprobs[at]))
            for each in events:
                yield from self._add(each)
        if delta.finish_reason:
            if not self._items:
                yield from self._add(Content(""))
            self._status = "completed" if delta.finish_reason == "stop" else "incomplete"
            yield from self._items[-1].close(self._status)

    def _add(self, news: Event) -> Iterator[Json]:
        scored, self._unsent = self._unsent, []
        last, index = self._items[-1] if self._items else None, len(self._items)
        if isinstance(news, CallStart):
            target = self._targets.get(news.name, Target("function", news.name))
            yield from self._open(call(index, target))
            return
        if isinstance(news, Content) and not isinstance(last, Answer):
            scored = _without_markup(scored, news.text)
            yield from self._open(Answer(index, self._entries))
        elif isinstance(news, Reasoning) and not isinstance(last, Thought):
            yield from self._open(Thought(index))
        yield from self._items[-1].extend(news.text, [each.scores for each in scored])

    def _open(self, item: OutputItem) -> list[Json]:
        closing = self._items[-1].close("completed") if self._items else []
        self._items.append(item)
        return closing + item.open()

    def _response(self, usage: Usage | None = None) -> Json:
        was_cut = self._status == "incomplete"
        return self._envelope | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if was_cut else None,
            "output": [item.as_json() for item in self._items],
            "usage": usage.for_response(self._reader.reasoning_tokens) if usage else None,
        }

    def _announce(self, stage: str, usage: Usage | None = None) -> Iterator[str]:
        return self._frame([{"type": f"response.{stage}", "response": self._response(usage)}])

    def _frame(self, events: Iterable[Json]) -> Iterator[str]:
        for each in events:
            yield from named_event(each | {"sequence_number": next(self._numbers)})


def _without_markup(scored: list[_Scored], opening: str) -> list[_Scored]:
    """Leaves out tokens, such as `</think>`, that lie wholly ahead of an answer's `opening`."""
    ahead = "".join(each.text for each in scored).rfind(opening)
    for at, each in enumerate(scored):
        if ahead <= 0 or len(each.text) > ahead:
            return scored[at:]
        ahead -= len(each.text)
    return []
