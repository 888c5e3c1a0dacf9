"""Collects the events of one reply."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from forerun.text.tools.cursor import SPACE, Sink
from forerun.text.tools.tool import Tool


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the JSON text of a call's arguments."""

    index: int
    text: str


Event = Content | Reasoning | CallStart | CallArguments


class Trimmed:
    """Holds white space back until more text shows that it is not the layout around a tag."""

    def __init__(self, sink: Sink, *, keep_leading: bool) -> None:
        self.keep_leading = keep_leading
        self._sink = sink
        self._started = False
        self._held: list[str] = []

    def write(self, text: str) -> None:
        body = text.rstrip(SPACE)
        if body:
            ready = "".join(self._held) + body
            self._held.clear()
            self._sink(ready if self._started or self.keep_leading else ready.lstrip(SPACE))
            self._started = True
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        if self._started or self.keep_leading:
            self._sink("".join(self._held))
        self._held.clear()


class Reply:
    def __init__(self, tools: Mapping[str, Tool], constrained: bool) -> None:
        self.tools = tools
        self.constrained = constrained  # whether a grammar shaped the calls
        self.calls = 0
        self.prose = Trimmed(self.content, keep_leading=True)
        self.thought = Trimmed(self._reasoning, keep_leading=False)
        self._events: list[Event] = []

    def content(self, text: str) -> None:
        if text:
            self._events.append(Content(text))

    def start_call(self, name: str) -> None:
        self._events.append(CallStart(self.calls, name))
        self.calls += 1
        self.prose.keep_leading = False

    def arguments(self, text: str) -> None:
        if text:
            self._events.append(CallArguments(self.calls - 1, text))

    def drain(self) -> list[Event]:
        """The events since the last call, with neighbours of one kind joined."""
        joined: list[Event] = []
        for _, group in itertools.groupby(self._events, type):
            first, *others = events = list(group)
            if isinstance(first, CallStart) or not others:
                joined += events
                continue
            text = "".join(each.text for each in events if not isinstance(each, CallStart))
            joined.append(dataclasses.replace(first, text=text))
        self._events.clear()
        return joined

    def _reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text))
