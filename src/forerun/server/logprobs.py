"""Logprobs in OpenAI's two layouts and vLLM's, and tokens as text."""

import codecs
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple, Self

from forerun.config import SamplingParams
from forerun.logprobs import Entry, packed
from forerun.outputs import TokenLogprobs
from forerun.server.wire import Json, Lazy
from forerun.text import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Scores(NamedTuple):
    """Writes a reply's logprobs, with `top` alternatives where the layout limits them."""

    tokenizer: Tokenizer
    top: int
    as_ids: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, params: SamplingParams, as_ids: bool | None = None) -> Self:
        listed = len(params.logprob_token_ids)
        return cls(tokenizer, listed + 1 if listed else params.logprobs or 0, bool(as_ids))

    def entries(self, positions: Sequence[TokenLogprobs]) -> Lazy:
        """For chat and the Responses API."""

        def entry(scores: TokenLogprobs) -> Json:
            likeliest = list(map(self._described, _by_rank(scores)[: self.top]))
            return self._described(_own(scores)) | {"top_logprobs": likeliest}

        return Lazy(entry, positions)

    def columns(
        self,
        tokens: Sequence[int],
        positions: Sequence[TokenLogprobs | None],
        offsets: Sequence[int],
    ) -> Json:
        """For completions. A prompt's first token has no scores."""
        return {
            "tokens": Lazy(self._label, tokens),
            "token_logprobs": Lazy(lambda scores: scores and _finite(_own(scores)[1]), positions),
            "top_logprobs": Lazy(lambda scores: scores and self._by_label(scores), positions),
            "text_offset": Lazy(int, offsets),
        }

    def by_id(self, positions: Sequence[TokenLogprobs | None]) -> Lazy:
        """vLLM's `prompt_logprobs`."""

        def entry(scores: TokenLogprobs) -> Json:
            return {
                str(id): {"logprob": _finite(value), "rank": rank, "decoded_token": self._text(id)}
                for id, value, rank in packed(scores).entries()
            }

        return Lazy(lambda scores: scores and entry(scores), positions)

    def _described(self, entry: Entry) -> Json:
        token, logprob, _ = entry
        text = self._label(token) if self.as_ids else self._text(token)
        spelling = list(self.tokenizer.spelling(token))
        return {"token": text, "logprob": _finite(logprob), "bytes": spelling}

    def _by_label(self, scores: TokenLogprobs) -> dict[str, float]:
        labelled: dict[str, float] = {}
        for token, logprob, _ in _by_rank(scores):  # of two that read alike, the likelier stays
            labelled.setdefault(self._label(token), _finite(logprob))
        return labelled

    def _label(self, token: int) -> str:
        return f"token_id:{token}" if self.as_ids else label(self.tokenizer, token)

    def _text(self, token: int) -> str:
        return self.tokenizer.spelling(token).decode(errors="backslashreplace")


def label(tokenizer: Tokenizer, token: int) -> str:
    spelling = tokenizer.spelling(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def spell_out(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """The text that each token completes, special tokens included."""
    spellings: Iterable[bytes] = (
        tokenizer.opening_piece(token)
        if at == 0 and tokenizer.piece(token)
        else tokenizer.spelling(token)
        for at, token in enumerate(tokens)
    )
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return [utf8.decode(each, at == len(tokens)) for at, each in enumerate(spellings, 1)]


def _own(scores: TokenLogprobs) -> Entry:
    return next(packed(scores).entries())


def _by_rank(scores: TokenLogprobs) -> list[Entry]:
    return sorted(packed(scores).entries(), key=itemgetter(2))


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
