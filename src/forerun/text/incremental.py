"""A reply's text, released token by token."""

import codecs
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence

from forerun.text.tokenizer import Tokenizer


class StopStrings:
    """Sorted once for all the choices of a request, so that a token costs little however many."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._sorted = sorted(set(strings) - {""})
        self._firsts = {string[0] for string in self._sorted}
        by_last: dict[str, list[str]] = {}
        for string in self._sorted:
            by_last.setdefault(string[-1], []).append(string)
        self._by_last = {last: tuple(strings) for last, strings in by_last.items()}

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def earliest(self, text: str, old: int) -> tuple[int, str] | None:
        """The start of the first that ends after the `old` characters. Of two that start together
        the shorter sorts first, and it is the one that ends first."""
        matches = [
            (end - len(string), string)
            for end in range(old + 1, len(text) + 1)
            if text.endswith(candidates := self._by_last.get(text[end - 1], ()), 0, end)
            for string in candidates
            if text.endswith(string, 0, end)
        ]
        return min(matches, default=None)

    def start_of_partial(self, text: str) -> int:
        """Where the longest tail of `text` that is a proper prefix of one begins."""
        for start, character in enumerate(text):
            if character in self._firsts:
                after = bisect_right(self._sorted, tail := text[start:])
                if after < len(self._sorted) and self._sorted[after].startswith(tail):
                    return start
        return len(text)


class TextStream:
    """Holds back split characters, and any tail that could begin a stop string.

    It works on each token's bytes. The tokenizers library's own stream decodes an ever longer
    window while a reply ends in invalid bytes, and has no way to release that window at the end.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: StopStrings | None = None,
        visible_special_ids: Collection[int] = (),
        keeps_stop: bool = False,
    ) -> None:
        """`visible_special_ids` are special tokens to spell out."""
        self._markers, self._keeps_stop = visible_special_ids, keeps_stop
        self.stopped_by: str | None = None
        self._tokenizer = tokenizer
        self._stop = stop
        self._started = any(map(tokenizer.piece, prompt_ids))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The text that this token releases. A stop string counts only if it ends in this token."""
        piece = self._tokenizer.piece(token_id)
        if token_id in self._markers:
            piece, self._started = self._tokenizer.spelling(token_id), True
        if not piece or self.stopped_by is not None:
            return ""
        if not self._started:
            piece, self._started = self._tokenizer.opening_piece(token_id), True
        text = self._held + self._utf8.decode(piece)
        if not self._stop:
            return text

        if may_stop and (match := self._stop.earliest(text, len(self._held))):
            start, self.stopped_by = match
            return text[:start] + self.stopped_by * self._keeps_stop
        cut = self._stop.start_of_partial(text)
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""
        if self.stopped_by is not None:
            return ""
        text, self._held = self._held + self._utf8.decode(b"", final=True), ""
        return text
