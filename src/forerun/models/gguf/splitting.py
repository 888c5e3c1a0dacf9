"""What `tokenizer.ggml.pre` stands for: how text is split before byte-level BPE merges it."""

from typing import Any, NamedTuple

Step = dict[str, Any]  # of a tokenizer.json


class Splitting(NamedTuple):
    steps: list[Step]
    composes: bool = False  # to Unicode's NFC
    whole_words: bool = False  # a word that is a token is not built by merges
    adds_bos: bool = False  # unless the file says otherwise


def byte_level(splits_as_gpt2: bool) -> Step:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": splits_as_gpt2,
    }


def _by_pattern(
    words: str, numbers: str, after_symbols: str = r"\r\n", letters: str = r"\p{L}"
) -> list[Step]:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[{after_symbols}]*"
    return _in_turn(f"{words}|{numbers}|{symbols}|{_SPACES}")


def _in_turn(*patterns: str) -> list[Step]:
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    return [*(split | {"pattern": {"Regex": it}} for it in patterns), byte_level(False)]


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+"
_MARKED = r"\p{L}\p{M}"  # a combining mark stays in its word
_MARKED_WORDS = f"{_CONTRACTIONS}|{_LEAD}[{_MARKED}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"

_THREE_DIGITS = _by_pattern(_WORDS, r"\p{N}{1,3}")
_LLAMA3 = Splitting(_THREE_DIGITS, whole_words=True, adds_bos=True)
_QWEN = Splitting(_by_pattern(_WORDS, r"\p{N}"), composes=True)
_STARCODER = Splitting([{"type": "Digits", "individual_digits": True}, byte_level(True)])

SPLITTINGS = {
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "lfm2": _LLAMA3,
    "smaug-bpe": Splitting(_THREE_DIGITS),
    "dbrx": Splitting(_THREE_DIGITS),
    "gpt-4o": Splitting(
        _by_pattern(f"(?:{_CASED_WORDS}){_CONTRACTIONS}?", r"\p{N}{1,3}", r"\r\n/")
    ),
    "deepseek-v3": Splitting(
        _in_turn(
            r"\p{N}{1,3}", _HAN_AND_KANA, rf"{_DEEPSEEK_WORDS}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
        )
    ),
    "tekken": Splitting(
        _by_pattern(_CASED_WORDS, r"\p{N}", r"\r\n/"), whole_words=True, adds_bos=True
    ),
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "refact": _STARCODER,
    "gpt-2": Splitting([byte_level(True)]),
    "qwen2": _QWEN,
    "deepseek-r1-qwen": _QWEN,
    "qwen35": Splitting(_by_pattern(_MARKED_WORDS, r"\p{N}", letters=_MARKED), composes=True),
    "glm4": Splitting(_THREE_DIGITS, whole_words=True),
    "chatglm-bpe": Splitting(_THREE_DIGITS),
}
