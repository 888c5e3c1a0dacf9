"""The API key, other origins and the log. Plain ASGI, as every chunk of a stream passes here."""

import hashlib
import hmac
import logging
import time
import urllib.parse
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.config.checks import brief
from forerun.server.errors import ApiError
from forerun.server.metrics import Metrics

CLIENT_LEFT = 499  # nginx's status for it

_OPEN = ("/", "/health")  # the page is what asks for the key
_PROBES = ("/health", "/metrics")
_NOTES = "forerun.notes"

_log = logging.getLogger("forerun.server")


def note(scope: Scope, **facts: int | str) -> None:
    """Adds to the request's line in the log. `status` replaces the one that was sent."""
    scope[_NOTES].update(facts)


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN or self._has_key(scope):
            return await self._app(scope, receive, send)
        refusal = ApiError(
            "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' "
            "or as 'x-api-key: KEY'",
            status=401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )
        await refusal.response(scope["path"])(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = bearer if scheme.lower() == b"bearer" else None, headers.get(b"x-api-key")
        digests = (_digest(key.strip()) for key in keys if key is not None)
        return any(hmac.compare_digest(digest, self._digest) for digest in digests)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not even reveal the key's."""
    return hashlib.sha256(key).digest()


class AllowOrigins(CORSMiddleware):
    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        exposed = ["Retry-After", "X-Request-Id"]
        super().__init__(app, origins, ["GET", "POST"], ["*"], expose_headers=exposed)

    def preflight_response(self, request_headers: Headers) -> Response:
        if self.is_allowed_origin(origin := request_headers["origin"]):
            return super().preflight_response(request_headers)
        message = f"a page at {brief(origin)} may not call this server; add it to --allowed-origins"
        _log.warning("%s", message)  # a browser shows nobody the answer to a preflight
        return ApiError(message).response()


class LogRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        facts = scope[_NOTES] = {}
        sent_status = 500

        async def send_and_watch(message: Message) -> None:
            nonlocal sent_status
            sent_status = message.get("status", sent_status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_watch)
        finally:
            status = facts.pop("status", sent_status)
            # A label must come from a fixed set, which paths do not.
            self._metrics.count_request(getattr(scope.get("route"), "path", "other"), status)
            if status != 200 or scope["path"] not in _PROBES:
                _log.info(
                    "%s %s %d %.3fs%s",
                    scope["method"],
                    urllib.parse.quote(scope["path"][:100]),
                    status,
                    time.perf_counter() - start,
                    "".join(f" {name}={value}" for name, value in facts.items()),
                )
