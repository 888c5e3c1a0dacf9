"""One engine, with the calls that a frontend makes to it."""

import asyncio
import os
import socket
import sys
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any, NamedTuple

from forerun.config import EngineConfig
from forerun.engine.loading import load_engine
from forerun.engine.request import Request
from forerun.errors import ForerunError
from forerun.outputs import Delta
from forerun.replicas.identity import Identity, identify
from forerun.server.service import Service
from forerun.server.streams import MAX_UNREAD, Gauges

Message = list[Delta] | ForerunError

_MAX_HELD = MAX_UNREAD // 4  # or one message could make the frontend take its reader for a slow one


class Terms(NamedTuple):
    """What a frontend must know to prepare requests, beside its tokenizer."""

    generation_config: Mapping[str, Any]
    end_of_turn_ids: frozenset[int]
    vocab_size: int
    max_len: int
    cache_tokens: int


class Status(NamedTuple):
    id: str
    place: str
    identity: Identity
    terms: Terms
    gauges: Gauges


class Replica:
    """Errors for a user travel as values, since Ray wraps raised ones in tracebacks."""

    def __init__(self, config: EngineConfig, id: str) -> None:
        self._id = id
        self._error: ForerunError | None = None
        self._has_told = False
        try:
            engine, self._processor = load_engine(config)
            self._identity = identify(engine, self._processor)
        except ForerunError as error:
            self._error = error
            return
        self._service = Service(engine, sys.maxsize)  # the frontend bounds the queue
        self._processor.grammars.prepare()

    async def status(self) -> Status | ForerunError:
        if self._error:
            self._has_told = True
            return self._error
        place = f"process {os.getpid()} on {socket.gethostname()}"
        terms = Terms(*(getattr(self._processor, name) for name in Terms._fields))
        return Status(self._id, place, self._identity, terms, self._service.gauges())

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        if self._has_told if self._error else not self._service.alive:
            raise RuntimeError("the engine is not running")

    async def flush(self) -> None:
        """Before it is ended, which Ray may do without running what is due at exit."""
        if not self._error:
            await asyncio.to_thread(self._service.close)

    async def generate(
        self, request: Request, gap_seconds: float, *, to: str
    ) -> AsyncGenerator[Message, None]:
        """It accepts with an empty list, and ends with no result if another should take over."""
        if self._error or to != self._id or not self._service.alive:
            return
        yield []
        held: list[Delta] = []
        due = 0.0
        try:
            request = await asyncio.to_thread(self._processor.compile, request)
            with self._service.submit([request]) as stream:
                async for deltas in stream:
                    held += deltas
                    now = time.monotonic()
                    if now >= due or held[-1].result or len(held) >= _MAX_HELD:
                        yield held
                        held, due = [], now + gap_seconds
        except ForerunError as error:
            if self._service.alive:
                yield error
