"""Reads text that is still arriving.

A reader is a generator that yields when it needs more text. It never learns where the text was
cut, so its result cannot depend on that, and it never steps back, so it takes linear time.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self) -> None:
        self._ended = True

    def settle(self, keep: str = "") -> str:
        """Returns what was taken since the last call. The next record starts with `keep`.

        A reader settles what it has made a call of, so what is left when it gives up is content.
        """
        taken = "".join(self._taken)
        self._taken = [keep]
        return taken

    def take(self, count: int = 1) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        self._taken.append(piece)
        return piece

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Reading[bool]:
        while True:
            ahead = self._text[self._at : self._at + len(literal)]
            if ahead == literal or self._ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def look(self, stop: re.Pattern[str], limit: int) -> Reading[str]:
        """What lies ahead, through the first `stop` or for `limit` characters. Takes nothing."""
        while True:
            ahead = self._text[self._at : self._at + limit]
            if match := stop.search(ahead):
                return ahead[: match.end()]
            if self._ended or len(ahead) == limit:
                return ahead
            yield

    def accept(self, literal: str) -> Reading[bool]:
        found = yield from self.sees(literal)
        if found:
            self.take(len(literal))
        return found

    def accept_cut_off(self, literal: str) -> bool:
        """Takes the rest of a text that has ended inside `literal`."""
        cut_off = self._ended and literal.startswith(self._text[self._at : self._at + len(literal)])
        if cut_off:
            self.take(len(literal))
        return cut_off

    def span(self, run: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Takes the characters of one class, given as the pattern `[class]*`."""
        pieces = []
        while (yield from self.peek()):
            match = run.match(self._text, self._at)
            if not match or not match[0]:
                break
            pieces.append(self.take(len(match[0])))
            if sink:
                sink(pieces[-1])
        return "".join(pieces)

    def skip_space(self) -> Reading[str]:
        return (yield from self.span(_SPACES))

    def accept_after_space(self, literal: str) -> Reading[bool]:
        yield from self.skip_space()
        return (yield from self.accept(literal))

    def until(self, sink: Sink, *tags: str, due: bool = False) -> Reading[str | None]:
        """Passes text on up to the first of `tags`, and takes that too. None means the end.

        Where a tag is `due`, a text that ends inside one is taken to have been cut off there.
        """
        tag = yield from self.before(sink, *tags, due=due)
        if tag:
            self.take(len(tag))
        return tag

    def before(self, sink: Sink, *tags: str, due: bool = False) -> Reading[str | None]:
        """As `until`, but leaves the tag."""
        candidate = re.compile("|".join(re.escape(tag[0]) for tag in tags) or "(?!)")
        while (yield from self.peek()):
            match = candidate.search(self._text, self._at)
            sink(self.take((match.start() if match else len(self._text)) - self._at))
            if match:
                for tag in tags:
                    if (yield from self.sees(tag)):
                        return tag
                    if due and self.accept_cut_off(tag):
                        return None
                sink(self.take())
        return None
