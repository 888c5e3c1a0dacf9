"""Logprobs in OpenAI's two layouts, and tokens as text."""

import codecs
from collections.abc import Iterable, Sequence
from operator import itemgetter

from forerun.logprobs import Entry, packed
from forerun.outputs import TokenLogprobs
from forerun.server.wire import Json, Lazy
from forerun.text import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def entries(tokenizer: Tokenizer, positions: Sequence[TokenLogprobs], top: int) -> Lazy:
    """For chat and the Responses API."""

    def entry(scores: TokenLogprobs) -> Json:
        likeliest = [_described(tokenizer, each) for each in _by_rank(scores)[:top]]
        return _described(tokenizer, _own(scores)) | {"top_logprobs": likeliest}

    return Lazy(entry, positions)


def columns(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    positions: Sequence[TokenLogprobs | None],
    offsets: Sequence[int],
) -> Json:
    """For completions. A prompt's first token has no scores."""
    return {
        "tokens": Lazy(lambda token: label(tokenizer, token), tokens),
        "token_logprobs": Lazy(lambda scores: scores and _finite(_own(scores)[1]), positions),
        "top_logprobs": Lazy(lambda scores: scores and _by_label(tokenizer, scores), positions),
        "text_offset": Lazy(int, offsets),
    }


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


def _described(tokenizer: Tokenizer, entry: Entry) -> Json:
    spelling = tokenizer.spelling(entry[0])
    text = spelling.decode(errors="backslashreplace")
    return {"token": text, "logprob": _finite(entry[1]), "bytes": list(spelling)}


def _by_label(tokenizer: Tokenizer, scores: TokenLogprobs) -> dict[str, float]:
    labelled: dict[str, float] = {}
    for token, logprob, _ in _by_rank(scores):  # of two tokens that read alike, the likelier stays
        labelled.setdefault(label(tokenizer, token), _finite(logprob))
    return labelled


def _own(scores: TokenLogprobs) -> Entry:
    return next(packed(scores).entries())


def _by_rank(scores: TokenLogprobs) -> list[Entry]:
    return sorted(packed(scores).entries(), key=itemgetter(2))


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
