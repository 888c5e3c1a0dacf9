"""SentencePiece's rules, as parts of a tokenizer.json."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Step = dict[str, Any]

SPACE = "▁"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # types of piece, which GGUF took over
_LONGEST_PIECE = 512  # characters


def merges_of(best_first: Iterable[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best piece, however they divide it."""
    return [
        (piece[:cut], piece[cut:])
        for piece in best_first
        for cut in range(min(len(piece) - 1, _LONGEST_PIECE), 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]


def spacing(adds_prefix: bool, before: Sequence[Step] = ()) -> dict[str, Step]:
    """The normalizer, which starts with the steps `before`, and the decoder."""
    normalizers = [*before, _replace(" ", SPACE)]
    decoders = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_prefix:
        normalizers.append({"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def framing(bos: tuple[int, str] | None, eos: tuple[int, str] | None) -> Step:
    """The post-processor that puts these ids, with their spellings, around a plain prompt."""
    frame: list[Step] = [{"Sequence": {"id": "A", "type_id": 0}}]
    special = {}
    for role, token, place in (("bos", bos, 0), ("eos", eos, 2)):
        if token:
            frame.insert(place, {"SpecialToken": {"id": role, "type_id": 0}})
            special[role] = {"id": role, "ids": [token[0]], "tokens": [token[1]]}
    return {"type": "TemplateProcessing", "single": frame, "pair": frame, "special_tokens": special}


def _replace(old: str, new: str) -> Step:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
