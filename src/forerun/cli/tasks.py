"""What one row of a file asks of the engine, and how its result is written."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from forerun.cli import results
from forerun.cli.prompts import explain
from forerun.config import SamplingParams
from forerun.errors import ForerunError
from forerun.outputs import Delta

if TYPE_CHECKING:
    from forerun.engine.request import InputProcessor, Request


class Task(ABC):
    requests: Sequence["Request"] = ()
    error: str | None = None

    @abstractmethod
    def hear(self, delta: Delta) -> None:
        """Its `prompt_index` counts among this task's requests."""

    def fail(self, error: ForerunError) -> None:
        self.error = explain(error)

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """The result, once every request has ended."""


class PromptTask(Task):
    """A row in Forerun's own form."""

    def __init__(self) -> None:
        self.known: dict[str, Any] = {}

    def prepare(self, processor: "InputProcessor", prompt: Any, params: SamplingParams) -> None:
        from forerun.engine.replies import prepare_reply  # too slow to load for --help

        request, self._read = prepare_reply(processor, prompt, params)
        self.requests = [request]

    def hear(self, delta: Delta) -> None:
        if result := self._read(delta).result:
            self.known |= results.as_row(result)

    def fields(self) -> dict[str, Any]:
        return self.known if self.error is None else self.known | {"error": self.error}
