"""A budget for thinking. Like a draw, what it forces depends only on the tokens before."""

import codecs
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from forerun.errors import ModelError
from forerun.text import Tokenizer
from forerun.text.tools.formats import recognise

_MAX_WAIT = 32  # tokens past the budget, for a thought to open, or a character or a tag to end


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
    reopening: bytes  # of a later thought, where a reply can have several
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
        found = recognise(source, tokenizer.architecture)
        opening, *endings = (it.encode() for it in found.thought_bounds)
        closing = found.thought_bounds[1]
        whole = tokenizer.token_id(closing)
        closing_ids = tokenizer.encode(closing, False) if whole is None else [whole]
        return cls(
            tokenizer,
            vocab_size,
            len(prompt_ids),
            len(prompt_ids) + tokens,
            b"" if _ends_in_thought(tokenizer, prompt_ids, opening, endings[0]) else opening,
            found.later_thought.encode(),
            tuple(endings),
            closing_ids if max(closing_ids, default=0) < vocab_size else [],
        )

    def verdict(self, tokens: Sequence[int]) -> Verdict | None:
        """None until `tokens`, which begin with the prompt, settle it."""
        text, last = self._spelled(tokens[self.start : self.end]), self.end + _MAX_WAIT
        for position in range(self.end, min(len(tokens), last) + 1):
            if position > self.end:
                text += self.tokenizer.spelling(tokens[position - 1])
            thought = self._open_thought(text)
            if thought is None:
                may_open = len(opened := text.lstrip()) < len(self.opening)
                if position == last or not (may_open and self.opening.startswith(opened)):
                    return Verdict(position, False)
            elif position == last or self._can_end(thought):
                return Verdict(position, True)
        return None

    def forced(self, verdict: Verdict, tokens: Sequence[int], path: Sequence[int]) -> int | None:
        """The next token of the closing tag, if one is due after `tokens` and `path`."""
        past = len(tokens) + len(path) - verdict.position
        if past < 0 or not (self.reopening or past < len(self.closing_ids)):
            return None
        reach = len(self.reopening) + len(self.closing_ids)  # a token has a byte at least
        recent = [*tokens[max(self.start, len(tokens) - reach) :], *path]
        for done, token in enumerate(self.closing_ids[: past + 1]):
            cut = len(recent) - done
            if recent[cut:] == self.closing_ids[:done] and (
                (verdict.closes and done == past)
                or (self.reopening and self._spelled(recent[:cut]).endswith(self.reopening))
            ):
                return token
        return None

    def _open_thought(self, reply: bytes) -> bytes | None:
        if self.reopening and self.reopening in reply:
            thought = reply.rpartition(self.reopening)[2]
        elif (opened := reply.lstrip()).startswith(self.opening):
            thought = opened.removeprefix(self.opening)
        else:
            return None
        return None if any(ending in thought for ending in self.endings) else thought

    def _can_end(self, thought: bytes) -> bool:
        """Not within a character, or within what may be the model's own ending."""
        begun = tuple(it[:size] for it in self.endings for size in range(1, len(it)))
        is_whole = codecs.utf_8_decode(thought[-4:], "ignore")[1] == len(thought[-4:])
        return is_whole and not thought.endswith(begun)

    def _spelled(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.tokenizer.spelling, ids))


def _ends_in_thought(
    tokenizer: Tokenizer, ids: Sequence[int], opening: bytes, closing: bytes
) -> bool:
    controls, tags = tokenizer.controls.ids, opening + closing
    turn = itertools.takewhile(
        lambda id: id not in controls or tokenizer.spelling(id) in tags, reversed(ids)
    )
    said = b"".join(map(tokenizer.spelling, [*turn][::-1]))
    before, found, thought = said.rpartition(opening)
    # A tag within a sentence is only spoken of.
    is_spoken_of = before.rpartition(b"\n")[2].rpartition(b":")[2].strip() and thought.strip()
    return bool(found) and closing not in thought and not is_spoken_of
