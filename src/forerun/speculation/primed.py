"""What the model usually writes after up to three tokens, from the table of `forerun prime`."""

import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from forerun.config.weight_cache import GUESSES_SUFFIX, WeightCache
from forerun.errors import one_line
from forerun.models.disk.private import fault_of, is_own_file
from forerun.models.model import Model
from forerun.speculation.proposer import Guess, Proposer, ProposerContext, SequenceView

GUESSES = 6
_DOUBT = 3  # the occurrences of a context that its shorter one counts as
_TOKEN_BITS = 21
_MASKS = [(1 << size * _TOKEN_BITS) - 1 for size in (3, 2, 1, 0)]
_ENTRY = np.dtype([("context", "<i8"), ("tokens", "<i4", GUESSES), ("chances", "<f4", GUESSES)])

_log = logging.getLogger("forerun.speculation")


def table_path(folder: Path, model: Model) -> Path:
    """Formats and fine-tunes of a model share a table, since a wrong guess changes no result."""
    shape = f"{type(model).__name__} {model.vocab_size} {model.hidden} {model.depth}"
    return folder / f"{hashlib.sha256(shape.encode()).hexdigest()}{GUESSES_SUFFIX}"


def _extended(context: int, token: int) -> int:
    return (context << _TOKEN_BITS | token + 1) & _MASKS[0]


def _context_of(tokens: Sequence[int]) -> int:
    return reduce(_extended, tokens[-3:], 0)


class Tally:
    """The model's distributions, summed for each context."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._sums: dict[int, Counter[int]] = defaultdict(Counter)

    def add(self, before: Sequence[int], chances: dict[int, float]) -> None:
        for context in {_context_of(before) & mask for mask in _MASKS}:
            self._counts[context] += 1
            self._sums[context].update(chances)

    def table(self) -> NDArray[Any]:
        """Each context's mean, leaning on that of the next shorter context."""
        best: dict[int, dict[int, float]] = {}
        for context in sorted(self._counts):
            shorter = next((context & it for it in _MASKS if context > it), -1)
            sums, count = self._sums[context].copy(), self._counts[context] + _DOUBT
            sums.update({token: _DOUBT * it for token, it in best.get(shorter, {}).items()})
            best[context] = {token: it / count for token, it in sums.most_common(GUESSES)}
        table = np.zeros(len(best), _ENTRY)
        table["context"] = list(best)
        for tokens, chances, own in zip(
            table["tokens"], table["chances"], best.values(), strict=True
        ):
            tokens[: len(own)], chances[: len(own)] = list(own), list(own.values())
        return table


class _Context:
    __slots__ = ("_context", "_drafter")

    def __init__(self, drafter: "PrimedProposer", context: int) -> None:
        self._drafter, self._context = drafter, context

    def guesses(self) -> list[Guess]:
        return self._drafter.guesses_after(self._context)

    def after(self, token: int) -> "_Context":
        return _Context(self._drafter, _extended(self._context, token))


class PrimedProposer(Proposer):
    name = "primed"

    def __init__(self, table: NDArray[Any]) -> None:
        self._contexts, self._tokens, self._chances = (table[it] for it in _ENTRY.names or ())

    @classmethod
    def load(cls, setup: ProposerContext) -> Self | None:
        config, model = setup.config, setup.target.model
        cache = WeightCache.of(config.weight_cache, config.weight_cache_dir, config.weight_cache_gb)
        if not (cache.is_on and setup.asks_for(cls.name)):
            return None
        path = table_path(cache.folder, model)
        if not os.path.isfile(path) or fault_of(cache.folder) or not is_own_file(path.lstat()):
            return None
        try:
            table = np.array(np.lib.format.open_memmap(path, "r"))
            if not _is_sound(table, model.vocab_size):
                raise ValueError("it is damaged")
        except Exception as error:  # NumPy's parser of headers raises many kinds
            _log.warning("passing over %s: %s; run `forerun prime` again", path, one_line(error))
            return None
        return cls(table)

    def cursor(self, seq: SequenceView) -> _Context:
        return _Context(self, _context_of(seq.tokens))

    def guesses_after(self, context: int) -> list[Guess]:
        for mask in _MASKS:
            if (row := self._row_of.get(context & mask)) is not None:
                pairs = zip(self._tokens[row].tolist(), self._chances[row].tolist(), strict=True)
                return [pair for pair in pairs if pair[1]]
        return []

    @cached_property
    def _row_of(self) -> dict[int, int]:
        return dict(zip(self._contexts.tolist(), range(len(self._contexts)), strict=True))


def _is_sound(table: NDArray[Any], vocab_size: int) -> bool:
    if table.dtype != _ENTRY or table.ndim != 1:
        return False
    tokens, chances = table["tokens"], table["chances"]
    return bool(np.all((tokens >= 0) & (tokens < vocab_size) & (chances >= 0) & (chances <= 1)))
