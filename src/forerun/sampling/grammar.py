"""Compiles structured outputs, so that no grammar can crash the engine or hold up a step.

A sandbox screens each grammar first. A light one, as nearly all are, then runs in this process,
within tight limits. A heavy one runs in another process, and so does any reply that outgrows
those limits. The masks are the same in both.
"""

import contextlib
import functools
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from forerun import sandbox
from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError
from forerun.sampling.workers import Processes, Source, Worker
from forerun.text import Tokenizer
from forerun.text.lark import unenforceable

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from forerun.sampling.matchers import Vocabulary

_MAX_CACHED = 32
# A light grammar compiles again in a caller's thread, whose stack may be as small as 2 MB.
_SCREENING = {"seconds": 0.3, "stack_bytes": 1 << 20}


class Grammars:
    """Compiles grammars for one vocabulary, from any thread and without the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self.end_ids = sorted(id for id in end_ids if id < vocab_size)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._cached = functools.lru_cache(_MAX_CACHED)(functools.partial(Grammar, self))
        self.vocabulary: Vocabulary | None = None
        self.processes = Processes(lambda: self.source)

    @functools.cached_property
    def source(self) -> Source:
        return self._pieces, self.end_ids, self._tokenizer.definition()

    def prepare(self) -> None:
        """Does ahead all that holds the GIL for a time that grows with the vocabulary."""
        if self.end_ids:
            self._index(starts_sandbox=False)  # which takes memory, and pauses nothing later
            _ = self.source

    def compile(self, shape: StructuredOutputsParams) -> "Grammar":
        if not self.end_ids:
            raise unenforceable("the model has no end-of-turn token")
        self._index(starts_sandbox=True)
        with self._lock:
            grammar = self._cached(shape)
        grammar.compile()
        return grammar

    def _index(self, starts_sandbox: bool) -> None:
        from forerun.sampling import matchers

        with self._lock:
            if not self.vocabulary:
                with ThreadPoolExecutor(1) as meanwhile:  # a sandbox takes as long to start
                    if starts_sandbox:
                        shape = StructuredOutputsParams(regex="a")
                        meanwhile.submit(sandbox.run, matchers.screen, shape)
                    encode = functools.partial(self._tokenizer.encode, add_special_tokens=False)
                    self.vocabulary = matchers.Vocabulary(self._pieces, self.end_ids, encode)

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        return list(map(self._tokenizer.piece, range(self._vocab_size)))


class Grammar:
    """One shape, shared by all the requests that ask for it."""

    def __init__(self, grammars: Grammars, shape: StructuredOutputsParams) -> None:
        self.end_ids = frozenset(grammars.end_ids)
        self.start: LLMatcher | None = None  # None if it is heavy. It is copied before it moves
        self.first_mask = b""
        self.worker = Worker(grammars.processes, shape)
        self._grammars, self._shape = grammars, shape
        self._lock = threading.Lock()
        self._refusal: str | None = None

    def compile(self) -> None:
        with self._lock:
            if not (self.first_mask or self._refusal):
                try:
                    self.first_mask = self._compile_light() or self.worker.first_mask().result()
                except OptionError as error:
                    self._refusal = str(error)
        if self._refusal:
            raise OptionError(self._refusal, "structured_outputs")

    def _compile_light(self) -> bytes | None:
        from forerun.sampling import matchers

        assert self._grammars.vocabulary
        with contextlib.suppress(sandbox.Exceeded):
            if light := sandbox.run(matchers.screen, self._shape, **_SCREENING):
                grammar, limits = light[0], matchers.light_limits(light[1])
                with contextlib.suppress(OptionError):  # the full limits have the last word
                    self.start, mask = self._grammars.vocabulary.compile(grammar, limits)
                    return mask
        return None
