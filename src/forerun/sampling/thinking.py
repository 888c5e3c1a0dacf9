"""A budget for thinking. Like a draw, what it forces depends only on the tokens before."""

import codecs
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from forerun.errors import ModelError
from forerun.text import Tokenizer
from forerun.text.tools.formats import recognise

_MAX_WAIT = 16  # tokens past the budget, for a thought to open or a character to end


class Verdict(NamedTuple):
    position: int
    closes: bool  # whether the closing tag is forced from there


@dataclass(frozen=True)
class ThinkingBudget:
    tokenizer: Tokenizer
    vocab_size: int
    start: int  # of the reply
    end: int  # the first position at which the thought is closed
    opening: bytes  # empty if the prompt has opened it
    endings: tuple[bytes, ...]
    closing_ids: list[int]

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, vocab_size: int, prompt_ids: Sequence[int], tokens: int
    ) -> Self:
        try:
            source = tokenizer.template.source(with_tools=False)
        except ModelError:  # a model with no template may still be prompted to think
            source = ""
        bounds = recognise(source, tokenizer.architecture).thought_bounds
        opening, *endings = (it.encode() for it in bounds)
        controls, tags = tokenizer.controls.ids, opening + endings[0]
        turn = itertools.takewhile(
            lambda id: id not in controls or tokenizer.spelling(id) in tags, reversed(prompt_ids)
        )
        said = b"".join(map(tokenizer.spelling, [*turn][::-1]))
        is_begun = opening in said and endings[0] not in said.rpartition(opening)[2]
        whole = tokenizer.token_id(bounds[1])
        closing_ids = tokenizer.encode(bounds[1], False) if whole is None else [whole]
        return cls(
            tokenizer,
            vocab_size,
            len(prompt_ids),
            len(prompt_ids) + tokens,
            b"" if is_begun else opening,
            tuple(endings),
            closing_ids if max(closing_ids, default=0) < vocab_size else [],
        )

    def verdict(self, tokens: Sequence[int]) -> Verdict | None:
        """None until `tokens`, which begin with the prompt, settle it."""
        text = b"".join(map(self.tokenizer.spelling, tokens[self.start : self.end]))
        for position in range(self.end, min(len(tokens), self.end + _MAX_WAIT) + 1):
            if position > self.end:
                text += self.tokenizer.spelling(tokens[position - 1])
            opened = text.lstrip()
            if not opened.startswith(self.opening):
                if not self.opening.startswith(opened):
                    return Verdict(position, False)
            elif any(ending in opened[len(self.opening) :] for ending in self.endings):
                return Verdict(position, False)
            elif codecs.utf_8_decode(text[-4:], "ignore")[1] == len(text[-4:]):
                return Verdict(position, True)
        last = self.end + _MAX_WAIT
        is_open = text.lstrip().startswith(self.opening)
        return Verdict(last, is_open) if len(tokens) >= last else None
