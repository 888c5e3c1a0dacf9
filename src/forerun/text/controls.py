"""Keeps what users and tools say from being read as control tokens, which would forge a turn."""

import functools
import re
from collections import Counter

import tokenizers
from tokenizers import AddedToken, normalizers

# A noncharacter. It splits a token's spelling, and goes once the added tokens have been found.
MARK = "\ufdd0"
_LOOKS_SPECIAL = re.compile("<[|\uff5c].+[|\uff5c]>")  # DeepSeek does not flag its roles as special


class ChatText(str):
    """A chat's prompt, with the same prompt made from marked messages."""

    marked: str


class Controls:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self.ids = frozenset(
            id
            for id, token in self._added.items()
            if token.special or _LOOKS_SPECIAL.fullmatch(token.content)
        )
        self._firsts = {self._added[id].content[:1] for id in self.ids} - {""}

    def mark(self, text: str) -> str:
        """Marks every possible start, since a template may join or edit what lies between."""
        for first in self._firsts:
            text = text.replace(first, first + MARK)
        return text

    def encode_marked(self, text: str) -> list[int]:
        reader, ids = self._reader
        [encoding] = reader.encode_batch_fast([text], add_special_tokens=False)
        return [ids.get(id, id) for id in encoding.ids]

    def unforged(self, ids: list[int], marked: str) -> list[int]:
        """`ids`, unless the messages gave them a control token."""
        literal = self.encode_marked(marked)
        return literal if self.ids & (Counter(ids) - Counter(literal)).keys() else ids

    @functools.cached_property
    def _reader(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """It shares the tokenizer's model, and may number the added tokens in its own way."""
        backend, reader = self._backend, tokenizers.Tokenizer(self._backend.model)
        steps = [normalizers.Replace(MARK, ""), backend.normalizer]
        reader.normalizer = normalizers.Sequence([it for it in steps if it is not None])
        reader.pre_tokenizer = backend.pre_tokenizer
        states = {id: token.__getstate__() for id, token in sorted(self._added.items())}
        for id in self.ids:  # or it would be found again once the mark has gone
            states[id]["normalized"] = False
        reader.add_tokens([AddedToken(**state) for state in states.values()])
        return reader, {reader.token_to_id(it.content) or 0: id for id, it in self._added.items()}
