"""Prompts that ask a model for the text between a prefix and a suffix."""

from collections.abc import Iterable, Sequence

from forerun.errors import ModelError
from forerun.text.tokenizer import Tokenizer

# The tokens ahead of the prefix, the suffix and the middle, as each family spells them.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    tuple(f"<\uff5cfim\u2581{it}\uff5c>" for it in ("begin", "hole", "end")),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),
    ("[PREFIX]", "[SUFFIX]"),  # Mistral puts the suffix first, and goes on from the prefix
)
_REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>")
_NEXT_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>", "<EOT>")


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._encode = tokenizer, tokenizer.encode_literally
        whole = (ids for names in _SPELLINGS if len(ids := self._known(names)) == len(names))
        self._marks = next(whole, [])
        if not self._marks:
            raise ModelError("this model has no fill-in tokens; use a code model that has them")
        self.end_ids = self._marks + self._known([*_REPOSITORY, *_NEXT_FILE, *_ENDS])

    def prompt(
        self,
        prefix: str,
        suffix: str,
        files: Sequence[tuple[str, str]] = (),
        room: int | None = None,
    ) -> list[int]:
        """`files` are the names and texts of others. To fit in `room`, they give way first, and
        then what is furthest from the gap, where the prefix may keep three quarters."""
        start = self._tokenizer.encode("", True)[:1]
        context, before, after = self._context(files), self._encode(prefix), self._encode(suffix)
        if room is not None:
            room = max(0, room - len(start) - len(self._marks))
            after = after[: max(room // 4, room - len(before))]
            before = _last(before, room - len(after))
            context = _last(context, room - len(after) - len(before))
        opening, gap, *middle = self._marks
        if not middle:
            return [*start, gap, *after, opening, *context, *before]
        return [*start, *context, opening, *before, gap, *after, *middle]

    def _context(self, files: Sequence[tuple[str, str]]) -> list[int]:
        if not files:
            return []
        repository, next_file = self._known(_REPOSITORY)[:1], self._known(_NEXT_FILE)[:1]
        ids = repository + self._encode("project\n") if repository else []
        for name, text in files:
            ids += next_file + self._encode(f"{name}\n{text}" + "\n" * (not next_file))
        return ids + next_file + self._encode("filename\n") if next_file else ids

    def _known(self, names: Iterable[str]) -> list[int]:
        return [id for id in map(self._tokenizer.token_id, names) if id is not None]


def _last(ids: list[int], count: int) -> list[int]:
    return ids[max(0, len(ids) - count) :]
