"""The items of a response's output, each with the events that open, extend and close it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from forerun.outputs import TokenLogprobs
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
    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> Json: ...

    def close(self, status: str) -> list[Json]:
        self.status = status
        return [self._about_item("done")]

    def _about_item(self, stage: str) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self._index, "item": self.as_json()}

    def _event(self, kind: str, **fields: object) -> Json:
        where = {"item_id": self.id, "output_index": self._index}
        return {"type": f"response.{kind}", **where, **fields}


class Call(OutputItem):
    def __init__(self, index: int, name: str) -> None:
        super().__init__("fc_", index)
        self._name = name
        self._call_id = new_id("call_")

    def as_json(self) -> Json:
        return {
            "type": "function_call",
            "id": self.id,
            "status": self.status,
            "call_id": self._call_id,
            "name": self._name,
            "arguments": self.text,
        }

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> Json:
        self._pieces.append(text)
        return self._event("function_call_arguments.delta", delta=text)

    def close(self, status: str) -> list[Json]:
        done = self._event("function_call_arguments.done", name=self._name, arguments=self.text)
        return [done, *super().close(status)]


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

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> Json:
        self._pieces.append(text)
        return self._event("reasoning_text.delta", content_index=0, delta=text)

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

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> Json:
        self._pieces.append(text)
        self._logprobs += logprobs
        scored: Lazy | tuple[()] = self._entries(logprobs) if logprobs else ()
        return self._event("output_text.delta", content_index=0, delta=text, logprobs=scored)

    def _part(self) -> Json:
        scored = self._entries(list(self._logprobs))
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": scored}

    def _text_done(self) -> Json:
        scored = self._entries(self._logprobs)
        return self._event("output_text.done", content_index=0, text=self.text, logprobs=scored)
