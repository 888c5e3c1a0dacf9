"""The tokens that a model declares outside tokenizer.json, added as transformers adds them."""

import logging
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer

from forerun.errors import ModelError

_DECODER, _EXTRA = "added_tokens_decoder", "extra_special_tokens"
_ADDITIONAL = "additional_special_tokens"  # the older name for _EXTRA
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_Fields = dict[str, Any]  # AddedToken's arguments


class AddedTokens:
    """`config` is tokenizer_config.json, and `read` gives the JSON files of the older layout."""

    def __init__(
        self, name: str, config: dict[str, Any], read: Callable[[str], dict[str, Any] | None]
    ) -> None:
        self._name = name
        self._is_older = _DECODER not in config
        older = (read("special_tokens_map.json") or {}) if self._is_older else {}

        extra = config.get(_EXTRA) or config.get(_ADDITIONAL, config.get(_EXTRA))
        roles = dict.fromkeys(_ROLES) | config | older
        roles = {key: value for key, value in roles.items() if key.endswith("_token")}
        for table in (extra, older.get(_EXTRA)):
            roles |= table if isinstance(table, dict) else {}
        self._roles = {
            key: self._fields(value, key)
            for key, value in roles.items()
            if isinstance(value.get("content") if isinstance(value, dict) else value, str)
        }
        self.named: dict[str, str] = {key: each["content"] for key, each in self._roles.items()}

        # The older name counts only where no file has a list under the newer.
        lists = [each for each in (extra, older.get(_EXTRA)) if isinstance(each, list)]
        if not lists and isinstance(additional := (config | older).get(_ADDITIONAL), list):
            self._extras = [self._fields(each, _ADDITIONAL) for each in additional]
        else:
            self._extras = [self._fields(each, _EXTRA) for tokens in lists for each in tokens]

        if self._is_older:
            special = {*self.named.values(), *(each["content"] for each in self._extras if lists)}
            ids = read("added_tokens.json") or {}
            entries = [(id, {"content": it, "special": it in special}) for it, id in ids.items()]
            self._numbered = self._by_id(entries, "added_tokens.json")
        elif isinstance(decoder := config[_DECODER] or {}, dict):
            self._numbered = self._by_id(decoder.items(), _DECODER)
        else:
            raise self._refusal(_DECODER, decoder, "a table of tokens")

    def add_to(self, backend: Tokenizer) -> None:
        """A new token takes the next free id, so the order decides the ids."""
        held = {id: it.__getstate__() for id, it in backend.get_added_tokens_decoder().items()}
        numbered = dict(sorted((self._numbered | (held if self._is_older else {})).items()))
        known = {each["content"] for each in (*held.values(), *numbered.values())}
        new = [it for it in (*self._roles.values(), *self._extras) if it["content"] not in known]
        wanted = [
            each | {"special": True} if each["content"] in self.named.values() else each
            for each in (*numbered.values(), *new)
        ]
        # Most models repeat tokenizer.json, and adding a token rebuilds the library's matcher.
        by_content = {each["content"]: each for each in held.values()}
        if any(by_content.get(each["content"]) != each for each in wanted):
            backend.add_tokens([AddedToken(**each) for each in wanted])
            self._note_moved(backend, numbered)

    def _note_moved(self, backend: Tokenizer, numbered: dict[int, _Fields]) -> None:
        for id, each in numbered.items():
            if (given := backend.token_to_id(each["content"])) not in (id, None):
                logging.getLogger("forerun").warning(
                    "%s: the token %r is declared with id %d and gets %d, as in transformers",
                    self._name,
                    each["content"],
                    id,
                    given,
                )
                return

    def _by_id(self, entries: Iterable[tuple[object, object]], place: str) -> dict[int, _Fields]:
        numbered = {}
        for id, token in entries:
            try:
                number = int(str(id))
            except ValueError:
                raise self._refusal(place, id, "a token id") from None
            numbered[number] = self._fields(token, place)
        return numbered

    def _fields(self, token: object, place: str) -> _Fields:
        """A token is saved as an object, or as a string if it is special."""
        saved = token if isinstance(token, dict) else {"content": token, "special": True}
        fields: _Fields = {key: saved[key] for key in ("content", *_FLAGS) if key in saved}
        try:
            fields["content"].encode()  # refuses all but a string of valid Unicode
            AddedToken(**fields)
        except (KeyError, AttributeError, TypeError, UnicodeError):
            raise self._refusal(place, token, "a token") from None
        return fields

    def _refusal(self, place: str, value: object, expected: str) -> ModelError:
        shown = reprlib.repr(value)
        return ModelError(f"{self._name}: the tokenizer's {place} has {shown}, not {expected}")
