"""The socket, and uvicorn on it."""

import contextlib
import functools
import os
import resource
import socket
import sys
from collections.abc import Generator
from typing import Any

import psutil
import uvicorn
from starlette.types import ASGIApp

from forerun.errors import ForerunError
from forerun.server.connection import Capacity, Connection

# Longer than clients and proxies keep an idle connection, so that they never reuse a closing one.
_KEEP_ALIVE_SECONDS = 75
_WANTED_FILES = 10240 if sys.platform == "darwin" else 2**16  # macOS refuses more
_SPARE_FILES = 64  # for sandboxes, imports and the connections that are being accepted


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError):
        reason = "there is no such host"
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
    raise ForerunError(f"cannot listen on {host} port {port}: {reason}")


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _room_for_connections() -> int:
    """The usual soft limit of 1,024 files is for programs that call `select`, so it is raised."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < _WANTED_FILES:
        with contextlib.suppress(ValueError, OSError):
            wanted = _WANTED_FILES if hard < 0 else min(hard, _WANTED_FILES)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return max(soft - psutil.Process().num_fds() - _SPARE_FILES, 1)


class Server(uvicorn.Server):
    """`run([listener])` serves until `stop` has been called and running requests have ended."""

    def __init__(self, app: ASGIApp) -> None:
        connection: Any = functools.partial(Connection, Capacity(_room_for_connections()))
        config = uvicorn.Config(
            app,
            http=connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    def stop(self) -> None:
        self.should_exit = True

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Signals are left to the caller. Uvicorn would die of SIGTERM after shutting down."""
        yield
