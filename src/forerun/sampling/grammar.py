"""Compiles structured outputs, so that no grammar can crash the engine or hold up a step.

A sandbox screens each grammar first. A light one, as nearly all are, then runs in this process,
within tight limits. A heavy one runs in a process of its own, and so does any reply that outgrows
those limits. The masks are the same in both.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from forerun import sandbox
from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError
from forerun.text import Tokenizer
from forerun.text.lark import unenforceable

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from forerun.sampling.matchers import Vocabulary

_MAX_CACHED = 32
# A light grammar compiles again in a caller's thread, whose stack may be as small as 2 MB.
_SCREENING = {"seconds": 0.3, "stack_bytes": 1 << 20}
_INDEXING_SECONDS = 60.0
_IDLE_SECONDS = 3.0  # after which a heavy grammar's process ends, until it is needed again
_PROCESSES = threading.Semaphore(4)  # for heavy grammars, each within the sandbox's memory

_Call = Callable[[sandbox.Sandbox], bytes]


class Grammars:
    """Compiles grammars for one vocabulary, from any thread and without the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self.end_ids = sorted(id for id in end_ids if id < vocab_size)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._cached = functools.lru_cache(_MAX_CACHED)(functools.partial(Grammar, self))
        self.vocabulary: Vocabulary | None = None

    @functools.cached_property
    def source(self) -> tuple[list[bytes], list[int], str]:
        """What another process makes the vocabulary from."""
        return self._pieces(), self.end_ids, self._tokenizer.definition()

    def prepare(self) -> None:
        """Does ahead all that holds the GIL for a time that grows with the vocabulary."""
        if self.end_ids:
            self._index()
            _ = self.source

    def compile(self, shape: StructuredOutputsParams) -> "Grammar":
        if not self.end_ids:
            raise unenforceable("the model has no end-of-turn token")
        self._index()
        with self._lock:
            grammar = self._cached(shape)
        grammar.compile()
        return grammar

    def _index(self) -> None:
        from forerun.sampling import matchers

        with self._lock:
            if not self.vocabulary:
                with ThreadPoolExecutor(1) as meanwhile:  # a sandbox takes as long to start
                    meanwhile.submit(
                        sandbox.run, matchers.screen, StructuredOutputsParams(regex="a")
                    )
                    encode = functools.partial(self._tokenizer.encode, add_special_tokens=False)
                    self.vocabulary = matchers.Vocabulary(self._pieces(), self.end_ids, encode)

    def _pieces(self) -> list[bytes]:
        return list(map(self._tokenizer.piece, range(self._vocab_size)))


class Grammar:
    """One shape, shared by all the requests that ask for it."""

    def __init__(self, grammars: Grammars, shape: StructuredOutputsParams) -> None:
        self.end_ids = frozenset(grammars.end_ids)
        self.start: LLMatcher | None = None  # None if it is heavy. It is copied before it moves
        self.first_mask = b""
        self.worker = Worker(grammars, shape)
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
            if grammar := sandbox.run(matchers.screen, self._shape, **_SCREENING):
                with contextlib.suppress(OptionError):  # the full limits have the last word
                    self.start, mask = self._grammars.vocabulary.compile(grammar, matchers.LIGHT)
                    return mask
        return None


class Worker:
    """A grammar in a process of its own, and the thread that puts questions to it in turn."""

    def __init__(self, grammars: Grammars, shape: StructuredOutputsParams) -> None:
        self._grammars, self._shape = grammars, shape
        self._questions: queue.SimpleQueue[tuple[Future[bytes], _Call]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._has_thread = False
        self._first_mask = b""
        self._ended: list[int] = []

    def first_mask(self) -> Future[bytes]:
        return self._ask(lambda _: self._first_mask)

    def mask(self, key: int, reply: Sequence[int]) -> Future[bytes]:
        """`key` names a reply, until it is given to `forget`."""
        from forerun.sampling.matchers import Heavy

        def call(process: sandbox.Sandbox) -> bytes:
            ended, self._ended = self._ended, []
            return process.call(Heavy.mask, key, reply, ended)

        return self._ask(call)

    def forget(self, key: int) -> None:
        self._ended.append(key)

    def _ask(self, call: _Call) -> Future[bytes]:
        answer: Future[bytes] = Future()
        with self._lock:
            self._questions.put((answer, call))
            if not self._has_thread:
                threading.Thread(target=self._work, name="forerun-grammar", daemon=True).start()
                self._has_thread = True
        return answer

    def _work(self) -> None:
        process: sandbox.Sandbox | None = None
        with _PROCESSES:
            while question := self._next(_IDLE_SECONDS if process and process.is_alive else 0):
                answer, call = question
                if not answer.set_running_or_notify_cancel():
                    continue
                try:
                    if not (process and process.is_alive):
                        process = self._start()
                    with _refusing("the grammar is too ambiguous or too large to follow: it"):
                        answer.set_result(call(process))
                except Exception as error:
                    answer.set_exception(error)
            if process:
                process.close()

    def _next(self, seconds: float) -> tuple[Future[bytes], _Call] | None:
        with contextlib.suppress(queue.Empty):
            return self._questions.get(timeout=seconds)
        with self._lock:
            self._has_thread = not self._questions.empty()
            return self._questions.get() if self._has_thread else None

    def _start(self) -> sandbox.Sandbox:
        from forerun.sampling.matchers import Heavy

        process = sandbox.Sandbox()
        try:
            with _refusing("the grammar cannot be compiled: it"):
                process.call(Heavy.index, *self._grammars.source, seconds=_INDEXING_SECONDS)
                self._first_mask = process.call(Heavy.compile, self._shape)
        except Exception:
            process.close()
            raise
        return process


@contextlib.contextmanager
def _refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except sandbox.Exceeded as error:
        raise unenforceable(f"{subject} {error}") from None
