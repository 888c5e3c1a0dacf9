"""The items of a response's output, each with the events that open, extend and close it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from forerun.outputs import TokenLogprobs
from forerun.server.conversation import arguments_of
from forerun.server.response_tools import SEARCH, Target
from forerun.server.wire import Json, Lazy, new_id


class OutputItem(ABC):
    def __init__(self, id_prefix: str, index: int) -> None:
        self.id = new_id(id_prefix)
        self.status = "in_progress"
        self._index = index
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def as_json(self) -> Json: ...

    def open(self) -> list[Json]:
        return [self._about_item("added")]

    @abstractmethod
    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Json]: ...

    def close(self, status: str) -> list[Json]:
        self.status = status
        return [self._about_item("done")]

    def _about_item(self, stage: str) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self._index, "item": self.as_json()}

    def _event(self, kind: str, **fields: object) -> Json:
        where = {"item_id": self.id, "output_index": self._index}
        return {"type": f"response.{kind}", **where, **fields}


class _Call(OutputItem):
    """Its text is the JSON of the arguments, as the model writes them."""

    def __init__(self, id_prefix: str, index: int, target: Target) -> None:
        super().__init__(id_prefix, index)
        self._name = target.name
        self._named = {"name": target.name}
        self._named |= {"namespace": target.namespace} if target.namespace else {}
        self._call_id = new_id("call_")

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Json]:
        self._pieces.append(text)
        return []

    def _shared_fields(self) -> Json:
        return {"id": self.id, "status": self.status, "call_id": self._call_id}


class _FunctionCall(_Call):
    def as_json(self) -> Json:
        own = {"type": "function_call", "arguments": self.text}
        return own | self._shared_fields() | self._named

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Json]:
        self._pieces.append(text)
        return [self._event("function_call_arguments.delta", delta=text)]

    def close(self, status: str) -> list[Json]:
        done = self._event("function_call_arguments.done", name=self._name, arguments=self.text)
        return [done, *super().close(status)]


class _CustomCall(_Call):
    _input = ""

    def as_json(self) -> Json:
        own = {"type": "custom_tool_call", "input": self._input}
        return own | self._shared_fields() | self._named

    def close(self, status: str) -> list[Json]:
        """A model may misname the one argument. Anything else goes to the tool as it stands."""
        arguments = arguments_of(self.text)
        meant = arguments.get("input", next(iter(arguments.values()), ""))
        self._input = meant if isinstance(meant, str) else self.text
        return [
            self._event("custom_tool_call_input.delta", delta=self._input),
            self._event("custom_tool_call_input.done", input=self._input),
            *super().close(status),
        ]


class _SearchCall(_Call):
    def as_json(self) -> Json:
        own = {"type": "tool_search_call", "execution": "client"}
        return own | self._shared_fields() | {"arguments": arguments_of(self.text)}


def call(index: int, target: Target) -> OutputItem:
    if target.type == "custom":
        return _CustomCall("ctc_", index, target)
    if target.type == SEARCH:
        return _SearchCall("tsc_", index, target)
    return _FunctionCall("fc_", index, target)


class _Prose(OutputItem):
    """An item whose content is one part of text."""

    @abstractmethod
    def _part(self) -> Json: ...

    @abstractmethod
    def _text_done(self) -> Json: ...

    def open(self) -> list[Json]:
        return [*super().open(), self._about_part("added")]

    def close(self, status: str) -> list[Json]:
        return [self._text_done(), self._about_part("done"), *super().close(status)]

    def _about_part(self, stage: str) -> Json:
        return self._event(f"content_part.{stage}", content_index=0, part=self._part())

    def _shared_fields(self) -> Json:
        content = [self._part()] if self._pieces else []
        return {"id": self.id, "status": self.status, "content": content}


class Thought(_Prose):
    def __init__(self, index: int) -> None:
        super().__init__("rs_", index)

    def as_json(self) -> Json:
        return {"type": "reasoning", "summary": [], **self._shared_fields()}

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Json]:
        self._pieces.append(text)
        return [self._event("reasoning_text.delta", content_index=0, delta=text)]

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}

    def _text_done(self) -> Json:
        return self._event("reasoning_text.done", content_index=0, text=self.text)


class Answer(_Prose):
    def __init__(self, index: int, entries: Callable[[list[TokenLogprobs]], Lazy]) -> None:
        super().__init__("msg_", index)
        self._entries = entries
        self._logprobs: list[TokenLogprobs] = []

    def as_json(self) -> Json:
        return {"type": "message", "role": "assistant", **self._shared_fields()}

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Json]:
        self._pieces.append(text)
        self._logprobs += logprobs
        scored: Lazy | tuple[()] = self._entries(logprobs) if logprobs else ()
        return [self._event("output_text.delta", content_index=0, delta=text, logprobs=scored)]

    def _part(self) -> Json:
        scored = self._entries(list(self._logprobs))
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": scored}

    def _text_done(self) -> Json:
        scored = self._entries(self._logprobs)
        return self._event("output_text.done", content_index=0, text=self.text, logprobs=scored)
