"""One client's connection: uvicorn's, with bounds on what a client can make it hold."""

import asyncio
import contextlib
import http
import logging
import os
import socket
import time
from typing import Any

import httptools
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from forerun.server import limits
from forerun.server.errors import ApiError

_TICK_SECONDS = 0.1
_LOG_SECONDS = 10.0

_log = logging.getLogger("forerun.server")


class Capacity:
    """The connections that the limit on open files allows. Past that limit the system would reset
    every new one, a health check's too, and tell nobody."""

    def __init__(self, connections: int) -> None:
        self.connections = connections
        self._quiet_until = 0.0

    def report(self) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _LOG_SECONDS
            _log.warning(
                "over %d connections are open, so the idlest are closed; raise `ulimit -n`",
                self.connections,
            )


class Connection(HttpToolsProtocol):
    _head_timer: asyncio.TimerHandle | None = None  # runs while headers are awaited
    _write_timer: asyncio.TimerHandle | None = None  # runs while the socket is full
    _head_bytes = 0  # received since the parser last passed anything on

    def __init__(self, capacity: Capacity, **options: Any) -> None:
        super().__init__(**options)
        self._capacity = capacity
        self._heard_at = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # any unsent byte could keep the connection open
        self._expect_head()
        if len(self.connections) > self._capacity.connections:
            self._make_room()

    def shutdown(self) -> None:
        super().shutdown()
        self._wait_for_client(limits.SHUTDOWN_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._head_timer)
        _cancel(self._write_timer)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._heard_at = time.monotonic()
        self._head_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._refuse(ApiError("the request is not valid HTTP/1.1"))
        if self._head_bytes > limits.MAX_HEAD_BYTES:
            message = f"the headers are larger than {limits.MAX_HEAD_BYTES} bytes"
            self._refuse(ApiError(message, status=431))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        _cancel(self._head_timer)
        if not self._offers_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    def _make_room(self) -> None:
        self._capacity.report()
        others = [it for it in self.connections if isinstance(it, Connection) and it is not self]
        if idle := [it for it in others if it._is_idle()]:
            min(idle, key=lambda it: it._heard_at).transport.close()
        else:
            self.app = _health_alone(self.app)

    def _is_idle(self) -> bool:
        """It waits for a request, or for the rest of one."""
        awaits = self.cycle is None or self.cycle.response_complete or self.cycle.more_body
        return awaits and not (self.flow.write_paused or self.transport.is_closing())

    def _wait_for_client(self, seconds: float) -> None:
        """The time that a reply takes to generate does not count."""
        if self not in self.connections:
            return
        if seconds <= 0:
            _log.warning("closed a connection whose client held up the shutdown")
            return self._drop()
        seconds -= _TICK_SECONDS * (self.flow.write_paused or self._is_idle())
        self.loop.call_later(_TICK_SECONDS, self._wait_for_client, seconds)

    def _parse(self, data: bytes) -> bytes:
        """Returns what is left to parse.

        Java's HTTP client and `curl --http2` offer an upgrade with their request, and the parser
        then skips its body. So such a request is parsed again, without the offer.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not self._offers_upgrade():
                raise
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and b"upgrade" in dict(self.headers)

    def _refuse(self, error: ApiError) -> None:
        self.logger.warning("closed a connection: %s", error.message)
        response = error.response()
        lines = [f"HTTP/1.1 {error.status} {http.HTTPStatus(error.status).phrase}".encode()]
        lines += [b"%s: %s" % header for header in response.raw_headers]
        self.transport.write(b"\r\n".join([*lines, b"connection: close", b"", response.body]))
        self.transport.close()

    def _expect_head(self) -> None:
        _cancel(self._head_timer)
        self._head_timer = self.loop.call_later(limits.PATIENCE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def _expect_progress(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        patience = limits.PATIENCE_SECONDS
        self._write_timer = self.loop.call_later(patience, self._check_progress, unsent)

    def _check_progress(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            return self._expect_progress()
        self._drop()

    def _drop(self) -> None:
        """Not `abort`, which uvloop ignores on a transport that is waiting to close."""
        number = self.transport.get_extra_info("socket").fileno()
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(number)) as connection:
            connection.shutdown(socket.SHUT_RDWR)


def _health_alone(app: ASGIApp) -> ASGIApp:
    """For a connection beyond the capacity, while all the others are busy."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        headers = {"Connection": "close", "Retry-After": "1"}
        refusal = ApiError("too many connections are open", status=503, headers=headers)
        await (app if scope["path"] == "/health" else refusal.response(scope["path"]))(
            scope, receive, send
        )

    return answer


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
