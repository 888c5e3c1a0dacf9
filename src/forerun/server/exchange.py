"""Carries one generating request from its body to its last byte, or to its client's leaving."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.errors import ForerunError
from forerun.outputs import Delta
from forerun.server.errors import json_response
from forerun.server.gathering import Gathered
from forerun.server.metrics import Metrics
from forerun.server.middleware import CLIENT_LEFT, note
from forerun.server.reply import Reply
from forerun.server.streams import Dispatcher, Stream
from forerun.server.usage import Usage

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Exchange(Response):
    """`prepare` tokenizes and compiles, so it runs in a thread. What it raises is answered as an
    error, since nothing has been sent by then."""

    def __init__(
        self, prepare: Callable[[], Reply], dispatcher: Dispatcher, metrics: Metrics
    ) -> None:
        super().__init__()
        self._prepare = prepare
        self._dispatcher = dispatcher
        self._metrics = metrics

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
        reply = await run_in_threadpool(self._prepare)
        note(self._scope, id=reply.id)
        self._gathered = Gathered(results_alone=reply.is_streamed)
        with self._dispatcher.submit(reply.requests) as stream:
            await (self._stream if reply.is_streamed else self._gather)(reply, stream)

    async def _stream(self, reply: Reply, stream: Stream) -> None:
        headers = [*_STREAM_HEADERS, (b"x-request-id", reply.id.encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(reply.begin())
        try:
            async for deltas in stream:
                self._hear(deltas)
                if reply.is_slow:
                    await self._write(await run_in_threadpool(_events, reply, deltas))
                else:
                    await self._write(_events(reply, deltas))
        except ForerunError as error:
            failure = reply.explain(error)
            note(self._scope, status=failure.status)
            ending = reply.fail(failure)
        else:
            ending = reply.end(await self._usage(reply))
        await self._send({"type": "http.response.body", "body": ending.encode()})

    async def _gather(self, reply: Reply, stream: Stream) -> None:
        try:
            async for deltas in stream:
                self._hear(deltas)
        except ForerunError as error:
            raise reply.explain(error) from None
        usage = await self._usage(reply)
        headers = {"x-request-id": reply.id}
        response = await run_in_threadpool(
            lambda: json_response(reply.whole(self._gathered.choices(), usage), headers=headers)
        )
        await response(self._scope, self._receive, self._send)

    async def _write(self, events: str) -> None:
        if events:
            body = events.encode()
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    def _hear(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            self._gathered.add(delta)
            if delta.result:
                self._metrics.count_result(delta.result)

    async def _usage(self, reply: Reply) -> Usage:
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


def _events(reply: Reply, deltas: Sequence[Delta]) -> str:
    return "".join(map(reply.push, deltas))
