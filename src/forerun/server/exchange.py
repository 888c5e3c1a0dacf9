"""Carries one generating request from its body to its last byte, or to its client's leaving."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import chain, islice

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.errors import ForerunError
from forerun.outputs import Delta
from forerun.server import limits
from forerun.server.builder import ResponseBuilder, Usage
from forerun.server.errors import ApiError
from forerun.server.gathering import Gathered
from forerun.server.metrics import Metrics
from forerun.server.middleware import CLIENT_LEFT, note
from forerun.server.streams import Dispatcher, Stream
from forerun.server.wire import pieces

_CHUNK_BYTES = 2**15  # which take a few milliseconds to encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Exchange(Response):
    """`prepare` tokenizes and compiles, in threads. What it raises is answered as an error, since
    nothing has been sent by then."""

    def __init__(
        self,
        prepare: Callable[[], Awaitable[ResponseBuilder]],
        dispatcher: Dispatcher,
        metrics: Metrics,
    ) -> None:
        super().__init__()
        self._prepare = prepare
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._clock = asyncio.get_running_loop().time

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        answering = asyncio.create_task(self._answer())
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            was_cut_short = answering.cancel()
        if was_cut_short:
            note(scope, status=CLIENT_LEFT)
            await asyncio.wait([answering])
        else:
            answering.result()

    async def _answer(self) -> None:
        reply = await self._prepare()
        note(self._scope, id=reply.id)
        self._gathered = Gathered(results_alone=reply.is_streamed and not reply.repeats_itself)
        await (self._stream if reply.is_streamed else self._gather)(reply)

    async def _stream(self, reply: ResponseBuilder) -> None:
        with self._dispatcher.submit(reply.requests) as stream:
            await self._start(reply, _STREAM_HEADERS)
            await self._write(_joined(reply.begin()))
            try:
                await self._relay(stream, reply)
            except (ForerunError, ApiError) as error:
                failure = reply.explain(error)
                note(self._scope, status=failure.status)
                ending = reply.fail(failure)
            else:
                ending = reply.end(await self._usage(reply))
        await self._write(_joined(ending))
        await self._send({"type": "http.response.body"})

    async def _relay(self, stream: Stream, reply: ResponseBuilder) -> None:
        """Silence counts from the last write, since a reply may hold its tokens back."""
        while True:
            try:
                async with asyncio.timeout_at(self._written_at + limits.KEEP_ALIVE_SECONDS):
                    deltas = await anext(stream, None)
            except TimeoutError:
                await self._write(_joined(reply.keep_alive()))
                continue
            if deltas is None:
                return
            self._on_events(deltas)
            await self._write(_joined(chain.from_iterable(map(reply.push, deltas))))

    async def _gather(self, reply: ResponseBuilder) -> None:
        with self._dispatcher.submit(reply.requests) as stream:
            try:
                async for deltas in stream:
                    self._on_events(deltas)
            except ForerunError as error:
                raise reply.explain(error) from None
            usage = await self._usage(reply)
            whole = await run_in_threadpool(lambda: reply.whole(self._gathered.choices(), usage))
            chunks = _joined(pieces(whole))
            opening = list(islice(chunks, 2))
            headers = [(b"content-type", b"application/json")]
            if len(opening) == 1:
                headers.append((b"content-length", b"%d" % len(opening[0])))
            await self._start(reply, headers)
            await self._write(chain(opening, chunks))
            await self._send({"type": "http.response.body"})

    async def _start(self, reply: ResponseBuilder, headers: list[tuple[bytes, bytes]]) -> None:
        headers = [*headers, (b"x-request-id", reply.id.encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._written_at = self._clock()

    async def _write(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._written_at = self._clock()
            if len(chunk) >= _CHUNK_BYTES:
                await asyncio.sleep(0)  # a fast reader would otherwise keep the loop to itself

    def _on_events(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            self._gathered.add(delta)
            if delta.result:
                self._metrics.count_result(delta.result)

    async def _usage(self, reply: ResponseBuilder) -> Usage:
        results = self._gathered.results
        if reply.requests[0].prediction_ids:  # matching it with the reply takes a while
            usage = await run_in_threadpool(Usage.of, reply.requests, results)
        else:
            usage = Usage.of(reply.requests, results)
        metrics = [result.metrics for result in results.values()]
        note(
            self._scope,
            prompt=usage.prompt,
            cached=usage.cached,
            generated=usage.completion,
            drafted=sum(each.drafted for each in metrics),
            accepted=sum(each.accepted for each in metrics),
            first_token=f"{min(each.time_to_first_token for each in metrics):.3f}s",
        )
        return usage


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _joined(texts: Iterable[str]) -> Iterator[bytes]:
    chunk = ""
    for text in texts:
        chunk += text
        if len(chunk) >= _CHUNK_BYTES:
            yield chunk.encode()
            chunk = ""
    if chunk:
        yield chunk.encode()
