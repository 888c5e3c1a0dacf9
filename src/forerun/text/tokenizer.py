"""A model's tokenizer: its tokenizer.json, and the tokens that its other files add."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from forerun.errors import ModelError, PromptError
from forerun.text.added_tokens import AddedTokens
from forerun.text.chat import ChatTemplate, read_messages
from forerun.text.controls import ChatText, Controls, chat_text
from forerun.text.roles import Turn

# Each thread has a cache. The library's 10,000 words take 4 MB in each, and are no quicker.
_CACHED_WORDS = 256
_MAX_ID = 2**32 - 1  # that the library takes. It gives no text for one that it lacks
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [byte for byte in range(0x21, 0x100) if chr(byte).isprintable()]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}


class Files(Protocol):
    """The files of a model."""

    @property
    def name(self) -> str: ...

    def find(self, filename: str) -> Path | None: ...

    def json(self, filename: str) -> dict[str, Any] | None: ...

    def text(self, filename: str) -> str | None: ...


class Tokenizer:
    def __init__(
        self, files: Files, chat_template: str | None = None, trusts_messages: bool = False
    ) -> None:
        """With `trusts_messages`, users and tools can spell out special tokens."""
        config = files.json("tokenizer_config.json") or {}
        added = AddedTokens(files.name, config, files.json)
        self.named_tokens = named = added.named
        self.published_class = str(config.get("tokenizer_class") or "PreTrainedTokenizerFast")
        self._trusts_messages = trusts_messages
        self._backend = _load(files, config, named)
        added.add_to(self._backend)
        sources = {"default": chat_template} if chat_template else _template_sources(files, config)
        self.template = ChatTemplate(files.name, sources, named)
        self._pieces: dict[int, bytes] = {}
        # Models of different families can share a template, and yet reply in different ways.
        model = files.json("config.json") or {}
        self.architecture = str(model.get("architectures") or model.get("model_type")).lower()

        self.eos_id = self.token_id(named["eos_token"]) if "eos_token" in named else None

    @functools.cached_property
    def size(self) -> int:
        """Not before it is needed, like the next: copying the vocabulary would delay the start."""
        return int(max(self._backend.get_vocab().values(), default=-1)) + 1

    @functools.cached_property
    def longest_token_chars(self) -> int:
        # A normalizer can compose up to four characters into one. Characters that a tokenizer
        # discards, such as spaces that an added token strips, are not counted.
        composed = 1 if self._backend.normalizer is None else 4
        return composed * max(map(len, self._backend.get_vocab()), default=1)

    @functools.cached_property
    def controls(self) -> Controls:
        return Controls(self._backend, self.template.all_sources())

    def definition(self) -> str:
        return str(self._backend.to_str())

    def differing_token(self, other: "Tokenizer") -> str | None:
        """A token that the two number differently. Added tokens may differ: few drafts use them."""
        ours, theirs = self._backend, other._backend
        differing = ours.get_vocab().items() ^ theirs.get_vocab().items()
        # By id: an added token may be in the base vocabulary too, and GGUF's always are.
        added = ours.get_added_tokens_decoder().keys() | theirs.get_added_tokens_decoder().keys()
        return min((token for token, id in differing if id not in added), default=None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(
                f"the prompt is not valid Unicode: character {error.start} is a lone surrogate"
            ) from None
        # Only the batch calls release the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids = list(encoding.ids)
        if isinstance(text, ChatText):
            return self.controls.unforged(ids, text, add_special_tokens)
        return ids

    def encode_literally(self, text: str) -> list[int]:
        """With no control token, whatever the text spells."""
        return self.encode(self.controls.literal(text), False)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        **template_kwargs: Any,
    ) -> str:
        variables = {**template_kwargs, "add_generation_prompt": add_generation_prompt}
        return self.chat_text(
            read_messages(messages), lambda turns: self.template.render(turns, variables)
        )

    def chat_text(self, turns: list[Turn], render: Callable[[list[Turn]], str]) -> str:
        """A prompt in which, to `encode`, all that users and tools said is text."""
        plain = render(turns)
        if self._trusts_messages:
            return plain
        marked = list(map(self.controls.marked, turns))
        if marked != turns:
            return chat_text(plain, render(marked))
        return chat_text(plain, plain) if self.controls.can_be_disguised else plain

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens. Broken characters become U+FFFD."""
        data = bytearray()
        started = False
        for token_id in ids:
            data += self.piece(token_id) if started else self.opening_piece(token_id)
            started = started or bool(self.piece(token_id))
        return data.decode(errors="replace")

    def piece(self, token_id: int) -> bytes:
        """The bytes that a token adds to a text. Special and unknown ids add none."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self._find_piece(token_id)
        return self._pieces[token_id]

    def spelling(self, token_id: int) -> bytes:
        """Like `piece`, with a special token spelled out."""
        if not 0 <= token_id <= _MAX_ID:
            return b""
        return self.piece(token_id) or (self._backend.id_to_token(token_id) or "").encode()

    def token_id(self, text: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(text)
        return token_id

    def special_id(self, text: str) -> int | None:
        """The id of the special token that is spelled so."""
        token_id = self.token_id(text)
        return None if token_id is None or self.piece(token_id) else token_id

    def opening_piece(self, token_id: int) -> bytes:
        """Like `piece` for a text's first token, whose leading space SentencePiece drops."""
        piece = self.piece(token_id)
        alone = self._backend.decode([token_id]) if piece else ""
        return piece if "\ufffd" in alone else alone.encode()

    def _find_piece(self, token_id: int) -> bytes:
        if not 0 <= token_id <= _MAX_ID:
            return b""
        alone = self._backend.decode([token_id])
        if "\ufffd" in alone:  # part of a character, which the library cannot give as bytes
            token = self._backend.id_to_token(token_id) or ""
            if match := _FALLBACK_BYTE.fullmatch(token):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in token):
                return bytes(_BYTE_OF[character] for character in token)
        # The second copy is decoded as it would be in the middle of a text.
        return self._backend.decode([token_id, token_id])[len(alone) :].encode()


def _load(files: Files, config: dict[str, Any], named: dict[str, str]) -> tokenizers.Tokenizer:
    definition = files.text(filename := "tokenizer.json")
    path = files.find(filename := "tokenizer.model") if definition is None else None
    if definition is None and path is None:
        raise ModelError(f"{files.name} has no tokenizer.json or tokenizer.model")
    try:
        if path:
            from forerun.text import sentencepiece

            definition = json.dumps(sentencepiece.definition(path.read_bytes(), config, named))
        backend = tokenizers.Tokenizer.from_str(definition or "")
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # as the library's panics are
        if (merge := _stray_merge(definition or "")) is not None:
            reason = f"its tokenizer's list of merges has {merge[:80]!r}, which joins no tokens"
            raise ModelError(f"{files.name}: {reason}") from error
        raise ModelError(f"{files.name}: cannot read {filename}: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model._resize_cache(_CACHED_WORDS)
    return backend


def _stray_merge(definition: str) -> str | None:
    """Sought only once the library has failed, since it takes half as long as loading."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        model = json.loads(definition)["model"]
        tokens = set(model["vocab"])
        for merge in model["merges"]:
            parts = merge.split(" ") if isinstance(merge, str) else merge
            if len(parts) != 2 or not tokens >= {*parts, "".join(parts)}:
                return " ".join(parts)
    return None


def _template_sources(files: Files, config: dict[str, Any]) -> dict[str, object]:
    """Chat templates by name, unchecked: a broken one must not stop plain generation."""
    paths = {
        "default": files.find("chat_template.jinja"),
        "tool_use": files.find("additional_chat_templates/tool_use.jinja"),
    }
    if any(paths.values()):
        return {name: path for name, path in paths.items() if path}
    saved = config.get("chat_template")
    if isinstance(saved, list):
        entries = [entry for entry in saved if isinstance(entry, dict)]
        return {str(entry.get("name")): entry.get("template") for entry in entries}
    return dict(saved) if isinstance(saved, dict) else {"default": saved}
