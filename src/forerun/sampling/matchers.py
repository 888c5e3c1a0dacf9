"""llguidance's matchers: the vocabulary that they read, their limits, and compiling one.

All of this also runs in sandboxes, so it imports little.
"""

import os
from collections.abc import Callable, Collection, Sequence

import llguidance
import tokenizers
from llguidance import LLMatcher

from forerun import sandbox
from forerun.config import StructuredOutputsParams
from forerun.text.lark import grammar_of, longest_lexeme, unenforceable

_LIGHT_STATES, _LIGHT_ITEMS = 50_000, 10_000
_LIGHT_FORCED_BYTES = 400_000
_FULL = llguidance.LLParserLimits(verbose_errors=False)
_MAX_TOKEN_SECONDS = 0.5  # for a heavy grammar to take a token, or to give a mask
_SPECIAL_MARK = b"\xff"  # llguidance's sign for a token that no text can match
# All forced text is tokenized again for each mask and draft, which use only its first tokens.
_MAX_EXACT_CHARACTERS = 1024


def light_limits(lexeme_bytes: int) -> llguidance.LLParserLimits:
    """Within these, a call to a matcher takes about 0.1 ms, and 0.1 s in the worst grammars that we
    could write. Within llguidance's own it can take a minute. A schema of 150 tools fits.

    No limit counts forced text, all of which one call works out. But each of its lexemes takes an
    item, and each byte of a lexeme a state."""
    items = _LIGHT_FORCED_BYTES // min(lexeme_bytes, _LIGHT_STATES)
    return llguidance.LLParserLimits(
        initial_lexer_fuel=50_000,
        step_lexer_fuel=50_000,
        step_max_items=min(items, _LIGHT_ITEMS),
        max_lexer_states=_LIGHT_STATES,
        max_grammar_size=100_000,
        verbose_errors=False,
    )


class Vocabulary:
    """The tokens as replies decode them, so that what a grammar matched is what a user reads."""

    bos_token_id = None

    def __init__(
        self, pieces: Sequence[bytes], end_ids: list[int], encode: Callable[[str], list[int]]
    ) -> None:
        self._encode = encode
        self.eos_token_id = end_ids[0]
        self.tokens = [
            (id not in end_ids and piece) or _SPECIAL_MARK + b"<%d>" % id
            for id, piece in enumerate(pieces)
        ]
        self.indexed: llguidance.LLTokenizer | None = None  # while the index itself calls it
        self.indexed = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=end_ids)

    def __call__(self, data: bytes) -> list[int]:
        """Forced text, as the model would write it. SentencePiece puts a space before a text."""
        text = data.decode()
        near, far = text[:_MAX_EXACT_CHARACTERS], text[_MAX_EXACT_CHARACTERS:]
        return self._exact(near) + self._greedy(far) if far else self._exact(near)

    def compile(self, grammar: str, limits: llguidance.LLParserLimits) -> tuple[LLMatcher, bytes]:
        """A matcher at the start of a reply, and its mask."""
        assert self.indexed
        text = LLMatcher.grammar_from_lark(grammar)
        matcher = LLMatcher(self.indexed, text, log_level=0, limits=limits)
        mask = matcher.compute_bitmask()
        check(matcher)
        # One step forth and back finds a grammar that drafters cannot use.
        if not matcher.is_stopped():
            trial, bits = matcher.deep_copy(), int.from_bytes(mask, "little")
            trial.consume_token((bits & -bits).bit_length() - 1)
            trial.rollback(1)
            check(trial)
        return matcher, mask

    def _exact(self, text: str) -> list[int]:
        data = text.encode()
        for lead in ("", "\n"):
            ids, spelled = self._encode(lead + text), b""
            for start in reversed(range(len(ids))):
                known = ids[start] < len(self.tokens)
                spelled = (self.tokens[ids[start]] if known else _SPECIAL_MARK) + spelled
                if spelled == data:
                    return ids[start:]
        # The text spells a special token, or the tokenizer normalizes it.
        return self._greedy(text)

    def _greedy(self, text: str) -> list[int]:
        return self.indexed.greedy_tokenize(text) if self.indexed else []


def next_mask(matcher: LLMatcher) -> tuple[bytes, list[int]]:
    """With the one token that it allows, if so, which the matcher has then taken. Forced text that
    passes a limit is cut short, and llguidance reports that only when the next token is taken."""
    mask = matcher.compute_bitmask()
    if mask.count(0) != len(mask) - 1 or matcher.is_stopped() or matcher.is_accepting():
        return mask, []
    bits = int.from_bytes(mask, "little")
    forced = [bits.bit_length() - 1] if bits.bit_count() == 1 else []
    matcher.consume_tokens(forced)
    return mask, forced


def check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise unenforceable(_summary(matcher.get_error()))


def _summary(error: str) -> str:
    """A syntax error goes on to quote the grammar, and a regex's names its cause last."""
    first, *rest = error.strip().splitlines()
    causes = [line.removeprefix("error:") for line in rest if line.startswith("error:")]
    return "".join([first[:300], *causes[:1]])


def screen(shape: StructuredOutputsParams) -> tuple[str, int] | None:
    """In a sandbox: the grammar and its longest lexeme, if it is within the light limits."""
    grammar = grammar_of(shape)
    text = LLMatcher.grammar_from_lark(grammar)
    if not LLMatcher.validate_grammar(text, limits=light_limits(1)):
        return grammar, longest_lexeme(grammar)
    if error := LLMatcher.validate_grammar(text, limits=_FULL):
        raise unenforceable(_summary(error))
    return None


class Heavy:
    """In a sandbox: one grammar at a time, and a matcher for each reply that follows it."""

    _vocabulary: Vocabulary
    _start: LLMatcher | None
    _replies: dict[int, tuple[LLMatcher, int]]  # each with the count of tokens that it has taken

    @classmethod
    def index(cls, pieces: Sequence[bytes], end_ids: list[int], definition: str) -> None:
        encode = tokenizers.Tokenizer.from_str(definition).encode_batch_fast
        cls._vocabulary = Vocabulary(
            pieces, end_ids, lambda text: encode([text], add_special_tokens=False)[0].ids
        )
        sandbox.allow_memory()

    @classmethod
    def compile(cls, shape: StructuredOutputsParams) -> bytes:
        cls._replies, cls._start = {}, None
        cls._start, mask = cls._vocabulary.compile(grammar_of(shape), _FULL)
        return mask

    @classmethod
    def mask(cls, key: int, reply: Sequence[int], ended: Collection[int]) -> bytes:
        """`reply` only grows from one call with this key to the next."""
        os.nice(10)  # this thread: the engine's would all wait for one that it displaced
        assert cls._start
        for other in ended:
            cls._replies.pop(other, None)
        matcher, taken = cls._replies.get(key) or (cls._start.deep_copy(), 0)
        for token in reply[taken:]:
            sandbox.allow_seconds(_MAX_TOKEN_SECONDS)
            matcher.consume_token(token)
        sandbox.allow_seconds(_MAX_TOKEN_SECONDS)
        mask, forced = next_mask(matcher)
        cls._replies[key] = matcher, len(reply) + len(forced)
        check(matcher)
        return mask
