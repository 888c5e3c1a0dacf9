"""Servers to measure, and a client that costs little, since it shares their cores."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from peer import Peer


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def fetch(self, path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", data) as reply:
            return reply.read()


@contextlib.contextmanager
def _running(command: Sequence[object]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(port, process.pid)
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    server.fetch("/health")
                    break
                time.sleep(0.02)
            else:
                raise SystemExit(f"this did not start: {' '.join(words)}")
            yield server
        finally:
            process.terminate()


def forerun_server(model: str, *flags: object) -> contextlib.AbstractContextManager[Server]:
    return _running([sys.executable, "-m", "forerun", "serve", model, *flags])


def peer_server(peer: Peer, *flags: object) -> contextlib.AbstractContextManager[Server]:
    program = peer.folder / "bin/llama-server"
    return _running([program, "-m", peer.weights, "-t", peer.threads, "--cache-ram", 0, *flags])


@dataclass
class Streamed:
    sent: float
    status: int = 0
    arrivals: list[float] = field(default_factory=list)  # of each read that held text
    tokens: int = 0

    @property
    def pauses(self) -> list[float]:
        return [later - at for at, later in zip(self.arrivals, self.arrivals[1:], strict=False)]


async def stream(server: Server, body: dict[str, Any], leave_after: int | None = None) -> Streamed:
    """One chat completion. Only its last event is parsed."""
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    result, received = Streamed(time.perf_counter()), bytearray()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(head.encode() + data)
    while len(result.arrivals) != leave_after and (piece := await reader.read(1 << 16)):
        received += piece
        if piece.count(b'"content":"') > piece.count(b'"content":""'):
            result.arrivals.append(time.perf_counter())
    writer.close()
    result.status = int(received.split(maxsplit=2)[1]) if received else 0
    if b'"completion_tokens"' in received:
        last = received[received.rindex(b"data: {") + 6 :].partition(b"\n")[0]
        result.tokens = json.loads(last)["usage"]["completion_tokens"]
    return result
