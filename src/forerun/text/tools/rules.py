"""Builds a grammar in llguidance's Lark syntax.

Its lexer is greedy and never steps back. So text that ends at a tag is one lazy lexeme, and a
literal that competes with JSON is split where JSON's own lexemes are.
"""

import json
from collections.abc import Callable, Iterable

ANY_TEXT = "/(?s:.*)/"
SPACES = r"/[ \t\r\n]*/"


def quote(*texts: str) -> str:
    """One lexeme for each text."""
    return " ".join(json.dumps(text, ensure_ascii=False) for text in texts if text)


def one_of(alternatives: Iterable[str]) -> str:
    return "(" + " | ".join(alternatives) + ")"


def containing(tag: str) -> str:
    """As a beginning to exclude, this rules out `tag` anywhere in a text."""
    return f"{ANY_TEXT} {quote(tag)}"


class Rules:
    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._heads: dict[tuple[str, str], str] = {}
        self._built: dict[str, str] = {}

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def once(self, key: str, body: Callable[[], str]) -> str:
        """A rule that is slow to build, and is used in several places."""
        if key not in self._built:
            self._built[key] = self.rule(body())
        return self._built[key]

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it matches, and beats the others that could go on."""
        return self._define("lazy", body)

    def terminal(self, body: str) -> str:
        return self._define("TEXT", body)

    def tag(self, tag: str) -> str:
        token_id = self._special_id(tag)
        return self.lazy(quote(tag)) if token_id is None else f"<[{token_id}]>"

    def text_without(self, tag: str, not_starting: Iterable[str] = ()) -> str:
        """Any text, or none, in which `tag` is not spelled out."""
        excluded = [containing(tag), *not_starting]
        return self.terminal("/(?s:.+)/" + _excluding(excluded)) + "?"

    def text_through(self, tag: str, not_starting: Iterable[str] = ()) -> str:
        """Any text up to and including the first `tag`."""
        if self._special_id(tag) is not None:
            return f"{self.text_without(tag, not_starting)} {self.tag(tag)}"
        return self.lazy(self.terminal(f"({containing(tag)})" + _excluding(not_starting)))

    def grammar(self, start: str) -> str:
        lines = [
            f"{name}{'[lazy]' if kind == 'lazy' else ''}: {body}"
            for (kind, body), name in self._heads.items()
        ]
        return "\n".join([f"start: {start}", *lines, ""])

    def _define(self, kind: str, body: str) -> str:
        return self._heads.setdefault((kind, body), f"{kind}_{len(self._heads)}")


def _excluding(beginnings: Iterable[str]) -> str:
    return "".join(f" & ~({beginning} {ANY_TEXT})" for beginning in beginnings)
