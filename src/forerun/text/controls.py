"""Keeps what users and tools say from being read as control tokens, which would forge a turn.

A chat is rendered twice: as it is, and with a mark after each character of theirs that could begin
such a token. The second is used only if the first has a control token that the second lacks, so
ordinary text cannot get other ids than transformers gives it.
"""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from forerun.text.roles import Turn

# Noncharacters. They split a token's spelling, and go once the added tokens have been found.
_MARK = chr(0xFDD0) + chr(0xFDEF)
_ESCAPED_MARK = json.dumps(_MARK)[1:-1]
_TRUSTED = ("system", "developer", "assistant")
# Many models do not flag their markup as special, such as DeepSeek its roles.
_BARRED = re.compile("<[|\uff5c].+[|\uff5c]>")
_TAG = re.compile(r"<\S+>|\[\S+\]")
# Clients write these into a user's message on purpose, where they give it no new authority.
_WRITTEN_BY_CLIENTS = re.compile("</?(think|tool_call|tool_response)>")


class ChatText(str):
    """A chat's prompt, with the same prompt made from marked messages."""

    marked: str


class Controls:
    """The special tokens, and the other added tokens that are markup in the chat `templates`."""

    def __init__(self, backend: tokenizers.Tokenizer, templates: str) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self.ids = frozenset(
            id
            for id, token in self._added.items()
            if token.special
            or _BARRED.fullmatch(token.content)
            or (_TAG.fullmatch(token.content) and token.content in templates)
        )
        spellings = {token.content for token in self._added.values()}
        controls = {self._added[id].content for id in self.ids}
        lent = {
            token.content
            for token in self._added.values()
            if not token.special and _WRITTEN_BY_CLIENTS.fullmatch(token.content)
        }
        self._in_results = _beginnings(controls, spellings)
        self._in_requests = _beginnings(controls - lent, spellings)
        # Such a token has other spellings, such as in capitals or in full-width forms.
        self.can_be_disguised = backend.normalizer is not None and any(
            self._added[id].normalized for id in self.ids
        )

    def marked(self, turn: Turn) -> Turn:
        role = turn["role"]
        if role in _TRUSTED:
            return turn
        beginnings = self._in_requests if role == "user" else self._in_results
        return {key: it if key == "role" else _marked(it, beginnings) for key, it in turn.items()}

    def literal(self, text: str) -> ChatText:
        return chat_text(text, _marked(text, self._in_results))

    def unforged(self, ids: list[int], text: ChatText, add_special_tokens: bool) -> list[int]:
        """The `ids` of `text`, unless the messages gave them a control token."""
        literal = self._encode_marked(text.marked, add_special_tokens)
        return literal if self.ids & (Counter(ids) - Counter(literal)).keys() else ids

    def _encode_marked(self, text: str, add_special_tokens: bool) -> list[int]:
        reader, renumbered = self._reader
        [encoding] = reader.encode_batch([text], add_special_tokens=add_special_tokens)
        ids: list[int] = []
        for at, id in enumerate(encoding.ids):
            # A token that the post-processor adds has no place in the text, and has its own id.
            if (id in renumbered or id in self.ids) and (span := encoding.token_to_chars(at)):
                id, source = renumbered.get(id, id), text[slice(*span)]
                if id in self.ids and _MARK in source and (parts := self._in_parts(id, source)):
                    ids += parts
                    continue
            ids.append(id)
        return ids

    def _in_parts(self, id: int, source: str) -> list[int]:
        """The vocabulary itself may hold a control token, and so reach it from plain text."""
        content = self._added[id].content
        if content.strip("\u2581") not in source.replace(_MARK, ""):  # it stands for the unknown
            return []
        return [token.id for letter in content for token in self._backend.model.tokenize(letter)]

    @functools.cached_property
    def _reader(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """It shares the tokenizer's model, and may number the added tokens in its own way."""
        backend, reader = self._backend, tokenizers.Tokenizer(self._backend.model)
        steps = [normalizers.Replace(_MARK, ""), backend.normalizer]
        reader.normalizer = normalizers.Sequence([it for it in steps if it is not None])
        reader.pre_tokenizer = backend.pre_tokenizer
        reader.post_processor = backend.post_processor
        states = {id: token.__getstate__() for id, token in sorted(self._added.items())}
        for id in self.ids:  # or it would be found again once the mark has gone
            states[id]["normalized"] = False
        reader.add_tokens([AddedToken(**state) for state in states.values()])
        own = {reader.token_to_id(token.content): id for id, token in self._added.items()}
        return reader, {theirs: id for theirs, id in own.items() if theirs not in (id, None)}


def chat_text(plain: str, marked: str) -> ChatText:
    text = ChatText(plain)
    text.marked = marked.replace(_ESCAPED_MARK, _MARK)  # a template may write it as JSON
    return text


def _marked(value: Any, beginnings: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return beginnings.sub(rf"\g<0>{_MARK}", value)
    if isinstance(value, Mapping):
        return {_marked(key, beginnings): _marked(it, beginnings) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [_marked(it, beginnings) for it in value]
    return value


def _beginnings(controls: set[str], added: set[str]) -> re.Pattern[str]:
    """Finds each first character of a control token, wherever it is, since a template may join or
    edit what follows. It spares those that begin another added token, which so keeps its id."""
    firsts = {it[0] for it in controls if len(it) > 1}
    prefixes = {it[:end] for it in controls for end in range(1, len(it))}
    spared = {
        it
        for it in added - controls - prefixes
        if it[:1] in firsts and controls.isdisjoint(itertools.accumulate(it))
    }
    return re.compile(f"(?={_any_of(firsts)})(?!{_any_of(spared)}).", re.DOTALL)


def _any_of(texts: Collection[str]) -> str:
    """A pattern in the shape of a trie, so that thousands of texts cost no more than a few."""
    if len(texts) < 2 or "" in texts:
        return re.escape(min(texts)) if texts else "(?!)"
    groups: Iterable[tuple[str, Iterable[str]]] = itertools.groupby(sorted(texts), lambda it: it[0])
    branches = (re.escape(first) + _any_of([it[1:] for it in group]) for first, group in groups)
    return f"(?:{'|'.join(branches)})"
