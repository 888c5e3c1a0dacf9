"""The tokenizer.json and tokenizer_config.json that a GGUF's keys imply."""

from typing import Any

import numpy as np

from forerun.models.gguf.ending import FIM_ROLES, ROLES, ending_ids
from forerun.models.gguf.metadata import Metadata
from forerun.models.gguf.splitting import SPLITTINGS, Step, byte_level
from forerun.text import pieces
from forerun.text.pieces import CONTROL, NORMAL, UNKNOWN, USER_DEFINED

_SPECIAL = (CONTROL, UNKNOWN)
# No key says so, but Phi-3's added tokens swallow the space after them, apart from these.
_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",  # as the format spells it
    "cls_token": "cls",
}


class Vocabulary:
    def __init__(self, metadata: Metadata, max_tokens: int) -> None:
        self._templates = metadata.under("tokenizer")
        self._keys = keys = metadata.under("tokenizer.ggml")
        keys.only("model", "gpt2", "llama", "gemma4")
        self._is_gemma4 = keys.text("model") == "gemma4"  # SentencePiece's form, with its merges
        is_phi = metadata.text("general.architecture", "") == "phi3"
        self._strips = is_phi and keys.text("model") == "llama"
        self._is_byte_level = keys.text("model") == "gpt2"
        if self._is_byte_level:
            keys.only("pre", *SPLITTINGS)
        self._tokens = keys.texts("tokens")
        if len(self._tokens) > max_tokens:
            raise keys.refusal(
                "tokens", f"has {len(self._tokens)} entries, and the embedding {max_tokens}"
            )
        self._types = keys.numbers("token_type", len(self._tokens))
        # Not plain text, and so matched whole in a prompt.
        is_added = np.isin(self._types, (*_SPECIAL, USER_DEFINED))
        self._added: dict[str, int] = {
            self._tokens[id]: id for id in np.flatnonzero(is_added).tolist() if self._is_real(id)
        }

    def bos_id(self) -> int | None:
        return self._id("bos")

    def end_of_turn_ids(self) -> list[int]:
        stated = {role: self._id(role) for role in ROLES}
        for role in FIM_ROLES:  # as in llama.cpp, a wrong id for so minor a role counts as none
            id = self._keys.integer(f"{role}_token_id", -1, least=-1)
            stated[role] = id if 0 <= id < len(self._tokens) else None
        # llama.cpp's default. In most byte-level vocabularies it is a comma, which must not count.
        default = 11 if self._is_byte_level else 2
        if stated["eos"] is None and default in self._added.values():
            stated["eos"] = default
        return ending_ids(self._tokens, stated)

    def tokenizer_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for key, role in _ROLES.items():
            # Some converters fill a role that the model lacks with an ordinary token.
            if (id := self._id(role)) is not None and self._tokens[id] in self._added:
                config[key] = self._tokens[id]
        keys = {"default": "chat_template", "tool_use": "chat_template.tool_use"}
        config["chat_template"] = {
            name: self._templates.text(key) for name, key in keys.items() if key in self._templates
        }
        return config

    def tokenizer(self) -> dict[str, Any]:
        ids = {
            token: id
            for id, token in enumerate(self._tokens)
            if token and (token[0] != "[" or self._is_real(id))  # a call for each would be slow
        }
        ids |= self._added
        added = [
            {"id": id, "content": token, "special": self._types[id].item() in _SPECIAL}
            | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
            | {"rstrip": self._strips and token not in _UNSTRIPPED}
            for token, id in self._added.items()
        ]
        kind = self._byte_level if self._is_byte_level else self._sentencepiece
        return {"added_tokens": added, **kind(ids)}

    def _byte_level(self, ids: dict[str, int]) -> dict[str, Any]:
        splitting = SPLITTINGS[self._keys.text("pre")]
        model = {"type": "BPE", "vocab": ids, "merges": self._stated_merges(ids)}
        return {
            "normalizer": {"type": "NFC"} if splitting.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitting.steps},
            "model": model | {"ignore_merges": splitting.whole_words},
            "post_processor": self._framing(splitting.adds_bos),
            "decoder": byte_level(False),
        }

    def _sentencepiece(self, ids: dict[str, int]) -> dict[str, Any]:
        unknown = (token for token, id in self._added.items() if self._types[id] == UNKNOWN)
        merges = self._stated_merges(ids) if self._is_gemma4 else self._merges_by_score(ids)
        model = {"type": "BPE", "vocab": ids, "merges": merges}
        fallback = {"byte_fallback": True, "fuse_unk": True, "unk_token": next(unknown, None)}
        return {
            "model": model | fallback,
            "post_processor": self._framing(adds_bos=True),
            **pieces.spacing(self._keys.flag("add_space_prefix", not self._is_gemma4)),
        }

    def _stated_merges(self, ids: dict[str, int]) -> list[str]:
        """The library refuses other bad merges, but prints a panic over one that is too long."""
        merges = self._keys.texts("merges")
        longest = max(map(str.encode, merges), key=len, default=b"").decode()
        if merges and longest.replace(" ", "", 1) not in ids:
            raise self._keys.refusal("merges", f"has {longest[:80]!r}, which joins no tokens")
        return merges

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        scores = self._keys.numbers("scores", len(self._tokens)).astype(float)
        ranked = np.argsort(-scores, kind="stable")
        ordinary = ranked[self._types[ranked] == NORMAL].tolist()
        return pieces.merges_of((self._tokens[id] for id in ordinary if self._is_real(id)), ids)

    def _framing(self, adds_bos: bool) -> Step:
        def added(role: str, is_default: bool) -> tuple[int, str] | None:
            id = self._id(role)
            is_needed = role == "bos" and self._is_gemma4  # its early files wrongly say no
            if id is not None and (is_needed or self._keys.flag(f"add_{role}_token", is_default)):
                return id, self._tokens[id]
            return None

        return pieces.framing(added("bos", adds_bos), added("eos", False))

    def _id(self, role: str) -> int | None:
        key = f"{role}_token_id"
        id = self._keys.integer(key, -1, least=-1)
        if id in (-1, 2**32 - 1):  # both say that there is none
            return None
        if id >= len(self._tokens):
            raise self._keys.refusal(key, f"is {id}, but there are {len(self._tokens)} tokens")
        return id

    def _is_real(self, id: int) -> bool:
        """The converter makes up a name for each row that only pads the embedding."""
        token = self._tokens[id]
        return bool(token) and not (token.startswith("[PAD") and token == f"[PAD{id}]")
