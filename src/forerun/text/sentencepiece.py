"""The tokenizer.json that a SentencePiece tokenizer.model implies."""

import base64
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from forerun.text import pieces
from forerun.text.pieces import CONTROL, NORMAL, SPACE, UNKNOWN, USER_DEFINED, Step

# The numbers of fields in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_IS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _ADDS_PREFIX, _SQUEEZES_SPACES, _ESCAPES_SPACES = 2, 3, 4, 5

_UNIGRAM, _BPE = 1, 2
_VARINT, _COUNTED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_DAMAGED = "it is damaged, or is no SentencePiece model"


class _Piece(NamedTuple):
    text: str
    score: float
    type: int


def definition(data: bytes, config: Mapping[str, Any], named: Mapping[str, str]) -> dict[str, Any]:
    """`config` is tokenizer_config.json, which `named` some tokens. It may raise a ValueError."""
    try:
        vocabulary, trainer, normalizer = _parse(data)
    except (IndexError, KeyError, TypeError, AttributeError, struct.error, UnicodeError):
        raise ValueError(_DAMAGED) from None
    if not vocabulary:
        raise ValueError(_DAMAGED)
    if trainer.get(_SPACE_IS_SUFFIX) or not normalizer.get(_ESCAPES_SPACES, True):
        raise ValueError("only models that mark a space before its word are supported")
    ids = {piece.text: id for id, piece in enumerate(vocabulary)}
    adds_prefix = normalizer.get(_ADDS_PREFIX, True) and config.get("add_prefix_space") is not False
    added = [
        {"id": id, "content": piece.text, "special": piece.type != USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
        | {"normalized": SPACE in piece.text and not adds_prefix}  # or no space would match it
        for id, piece in enumerate(vocabulary)
        if piece.type in (UNKNOWN, CONTROL, USER_DEFINED)
    ]

    def frame(role: str, default: bool) -> tuple[int, str] | None:
        token = named.get(f"{role}_token", "")
        is_added = config.get(f"add_{role}_token", default) and token in ids
        return (ids[token], token) if is_added else None

    is_ernie = str(config.get("tokenizer_class")).startswith("Ernie")
    return {
        "added_tokens": added,
        "model": _model(vocabulary, ids, trainer),
        "post_processor": pieces.framing(frame("bos", not is_ernie), frame("eos", False)),
        **pieces.spacing(bool(adds_prefix), _cleaning(normalizer)),
    }


def _model(vocabulary: list[_Piece], ids: dict[str, int], trainer: dict[int, Any]) -> Step:
    unknown = next((it.text for it in vocabulary if it.type == UNKNOWN), None)
    common = {"byte_fallback": bool(trainer.get(_BYTE_FALLBACK))}
    algorithm = trainer.get(_ALGORITHM, _UNIGRAM)
    if algorithm == _UNIGRAM:
        # The other pieces have a score of 0, which would make them the best.
        least = min(it.score for it in vocabulary)
        scored = [(it.text, it.score if it.type == NORMAL else least) for it in vocabulary]
        return {"type": "Unigram", "vocab": scored, "unk_id": ids.get(unknown or "")} | common
    if algorithm != _BPE:
        raise ValueError("only BPE and unigram models are supported")
    ranked = sorted((it for it in vocabulary if it.type == NORMAL), key=lambda it: -it.score)
    merges = pieces.merges_of((it.text for it in ranked), ids)
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    return model | {"fuse_unk": True, "unk_token": unknown} | common


def _cleaning(normalizer: dict[int, Any]) -> list[Step]:
    steps: list[Step] = []
    if table := normalizer.get(_CHARACTER_MAP):
        encoded = base64.b64encode(table).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    if normalizer.get(_SQUEEZES_SPACES, True):
        extra = {"Regex": r"\A +| +\z| (?= )"}
        steps.append({"type": "Replace", "pattern": extra, "content": ""})
    return steps


def _parse(data: bytes) -> tuple[list[_Piece], dict[int, Any], dict[int, Any]]:
    vocabulary = []
    specs: dict[int, dict[int, Any]] = {_TRAINER: {}, _NORMALIZER: {}}
    for number, value in _fields(data):
        if number == _PIECES:
            piece = dict(_fields(value))
            [score] = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
            vocabulary.append(_Piece(piece[_TEXT].decode(), score, piece.get(_TYPE, NORMAL)))
        elif number in specs:
            specs[number].update(_fields(value))
    return vocabulary, specs[_TRAINER], specs[_NORMALIZER]


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protobuf message's numbered fields, each an integer or bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, kind = divmod(tag, 8)
        size, at = _varint(message, at) if kind in (_VARINT, _COUNTED) else (_FIXED_BYTES[kind], at)
        if kind == _VARINT:
            yield number, size
            continue
        if at + size > len(message):
            raise IndexError(at + size)
        yield number, message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for shift in range(0, 64, 7):
        byte, at = message[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise IndexError(at)
