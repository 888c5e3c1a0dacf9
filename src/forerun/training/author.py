"""The conversations to record. With no prompts given, the model writes the user's turn too
(Magpie, arXiv 2406.08464)."""

import dataclasses
import random
from collections.abc import Generator, Sequence
from typing import Any

from forerun.config import SamplingParams
from forerun.engine.request import InputProcessor
from forerun.errors import ForerunError
from forerun.training import openings
from forerun.training.replies import MAX_TOKENS, Conversation, Turn

GREEDY = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=96)
_USER = SamplingParams(temperature=1.0, min_p=0.02, top_p=1.0, top_k=0, min_tokens=4, max_tokens=96)
_REPLY_TOKENS = 128
_TEXT_TOKENS, _SENTENCE_TOKENS = (48, 256), 40
_PASTING_SHARE = 0.25
_UNAIDED_SHARE = 0.16  # of the other turns, which get no opening
_FOLLOW_UP_SHARE = 0.4  # of pasted texts
_TEMPERATURES = (0.3, 0.6, 0.9)
_WORD_TRIES = 200
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


class Author:
    def __init__(self, processor: InputProcessor, seed: str) -> None:
        self._tokenizer = tokenizer = processor.tokenizer
        self._chooser = random.Random(seed)
        room = min(MAX_TOKENS, processor.max_len)
        self._max_prompt = room - min(_REPLY_TOKENS, room // 2)
        self._start = tokenizer.encode("", True)
        try:
            chat = tokenizer.render_chat([{"role": "user", "content": _MARK}])
            before, _, after = chat.partition(_MARK)
            self._before, self._after = (tokenizer.encode(it, False) for it in (before, after))
        except ForerunError:  # a base model just goes on from the start of a text
            self._before, self._after = self._start, []
        self._before = self._before or [tokenizer.eos_id or 0]

    def answer(self, prompt: Sequence[int], params: SamplingParams | None = None) -> Conversation:
        params = params or SamplingParams(
            temperature=self._chooser.choice(_TEMPERATURES),
            seed=self._chooser.getrandbits(64),
            max_tokens=_REPLY_TOKENS,
        )
        yield Turn(self._shortened(prompt), params, True)

    def invent(self) -> Conversation:
        if self._chooser.random() < _PASTING_SHARE:
            question = yield from self._pasted()
        else:
            question = yield from self._written(self._question())
        yield from self.answer([*question, *self._after])

    def ask(self) -> Conversation:
        """The user's turn alone."""
        yield self._question()._replace(is_last=True)

    def as_prompt(self, question: Sequence[int]) -> list[int]:
        return [*self._without_end(question), *self._after]

    def _question(self) -> Turn:
        is_unaided = self._chooser.random() < _UNAIDED_SHARE
        return self._turn(self._before, "" if is_unaided else self._opening(openings.QUESTIONS))

    def _pasted(self) -> Generator[Turn, list[int], list[int]]:
        """Users often paste a text, and replies copy from it. The model writes it in place, so that
        its rows are data too. Some have no template, since in a user's turn they drift into orders.
        """
        start = self._chooser.choice([self._before, self._start])
        opening = self._opening(openings.TEXTS)
        least = self._chooser.randint(*_TEXT_TOKENS)
        length = {"min_tokens": least, "max_tokens": least + _SENTENCE_TOKENS, "stop": [".", "\n"]}
        text = yield from self._written(self._turn(start, opening, **length))
        if self._chooser.random() < _FOLLOW_UP_SHARE:
            opening = "\n\n" + self._opening(openings.FOLLOW_UPS)
            return (yield from self._written(self._turn(text, opening, max_tokens=32, stop=["?"])))
        return text + self._tokenizer.encode("\n\n" + self._opening(openings.TASKS), False)

    def _written(self, turn: Turn) -> Generator[Turn, list[int], list[int]]:
        written = yield turn
        return self._without_end([*turn.prompt, *written])

    def _turn(self, start: Sequence[int], opening: str, **length: Any) -> Turn:
        prompt = self._shortened([*start, *self._tokenizer.encode(opening, False)])
        params = dataclasses.replace(
            _USER,
            seed=self._chooser.getrandbits(64),
            stop_token_ids=[it for it in self._after[:1] if not self._tokenizer.piece(it)],
            **length,
        )
        return Turn(prompt, params, False)

    def _opening(self, choices: Sequence[str]) -> str:
        return self._chooser.choice(choices).format(word=self._word(False), Name=self._word(True))

    def _word(self, is_name: bool) -> str:
        """It may be a word's first part, which the model then finishes."""
        for _ in range(_WORD_TRIES):
            piece = self._tokenizer.piece(self._chooser.randrange(self._tokenizer.size))
            word = piece[1:].decode(errors="replace")
            if piece[:1] == b" " and len(word) > 3 and word.isalpha() and word.istitle() == is_name:
                return word
        return "The" if is_name else "the"

    def _without_end(self, tokens: Sequence[int]) -> list[int]:
        return list(tokens if self._tokenizer.piece(tokens[-1]) else tokens[:-1])

    def _shortened(self, prompt: Sequence[int]) -> list[int]:
        """A long prompt loses its middle, since a head sees only recent tokens anyway."""
        most = self._max_prompt
        return (
            list(prompt)
            if len(prompt) <= most
            else [*prompt[: most // 2], *prompt[most // 2 - most :]]
        )
