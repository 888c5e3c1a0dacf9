"""LFM2's strings. They may be JSON's or Python's, and LFM2.5's templates escape nothing in them."""

import re
from collections.abc import Callable, Collection

from forerun.text.tools.cursor import Cursor, Reading
from forerun.text.tools.tool import NAME_CHARACTER

CLOSER = "<|tool_call_end|>"
# Takes what follows a quote, and whether the string could be whole there.
Ending = Callable[[str, bool], bool]

_PLAIN = re.compile(r"""[^"'\\]*""")
_TELLING = re.compile(rf"""=.|[("']|{re.escape(CLOSER)}""", re.DOTALL)
_LOOKAHEAD = 256
_NEXT_KEY = re.compile(r"\s*,\s*([^\s=,()<]+)\s*=[^\\=]")
_CALL_END = r"\s*(?:,\s*)?\)\s*"
_NEXT_CALL = re.compile(rf"{_CALL_END},\s*({NAME_CHARACTER}+)\(")
_LAST_CALL = re.compile(rf"{_CALL_END}(?:,\s*)?(?:\]\s*)?{re.escape(CLOSER)}")
_LIST_END = re.compile(rf"{_CALL_END}(?:,\s*)?(?:\]|\Z)")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.|\Z)", re.DOTALL)
_PYTHON = {"\\": "\\", "'": "'", '"': '"', "n": "\n", "r": "\r", "t": "\t"}
_ESCAPES = {"'": _PYTHON, '"': _PYTHON | {"/": "/", "b": "\b", "f": "\f"}}


def argument_ending(keys: Collection[str], tools: Collection[str]) -> Ending:
    """A quote ends an argument only where the call goes on after it."""

    def ends(ahead: str, is_whole: bool) -> bool:
        for pattern, declared in ((_NEXT_KEY, keys), (_NEXT_CALL, tools)):
            if match := pattern.match(ahead):
                return is_whole or match[1] in declared
        return bool(_LAST_CALL.match(ahead) or (is_whole and _LIST_END.match(ahead)))

    return ends


def item_ending(ahead: str, is_whole: bool) -> bool:
    return ahead.lstrip()[:1] in ("", *",:)]}")


def read_string(cursor: Cursor, ends: Ending | None) -> Reading[str | None]:
    """None if it is cut off. Without `ends`, a grammar has seen to it that quotes are escaped."""
    mark, pieces, depth = cursor.take(), [], 0
    while True:
        pieces.append(plain := (yield from cursor.span(_PLAIN)))
        depth += sum(map(plain.count, "([{")) - sum(map(plain.count, ")]}"))
        if not (piece := cursor.take()):
            return None
        if piece == "\\":
            yield from cursor.peek()
            piece += cursor.take()
        if ends is None:
            if piece == mark:
                return _unescaped("".join(pieces), mark)
        elif piece == mark or (piece == "\\'" and mark == "'" and ends is not item_ending):
            ahead = yield from cursor.look(_TELLING, _LOOKAHEAD)
            if ends(ahead, piece == mark and depth <= 0):
                return _meant("".join(pieces) + piece[:-1], mark)
        pieces.append(piece)


def _meant(text: str, mark: str) -> str:
    if len(text) >= 4 and text[:2] == text[-2:] == mark * 2:
        return _unescaped(text[2:-2], mark)
    is_verbatim = mark == "'" and mark in text and "\\'" not in text
    return text if is_verbatim else _unescaped(text, mark)


def _unescaped(text: str, mark: str) -> str:
    """One backslash that begins no escape shows that none does, as in a path or a pattern."""
    known = _ESCAPES[mark]
    if not all(len(code) > 1 or code in known for code in _ESCAPE.findall(text)):
        return text
    text = _ESCAPE.sub(lambda it: known.get(it[1]) or chr(int(it[1][1:], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins the pairs
