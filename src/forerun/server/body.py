"""From a request's bytes to JSON that is safe to hand to any other code."""

import asyncio
import json
import math
from collections.abc import Iterable
from typing import Any

from starlette.requests import Request

from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.wire import Json


async def read(request: Request) -> bytes:
    headers = request.headers
    # A web page can post other types to any address without the browser asking for permission.
    if "origin" in headers and not headers.get("content-type", "").startswith("application/json"):
        raise ApiError("a browser must send Content-Type: application/json", status=415)
    _check_size(int(headers.get("content-length", 0)))
    data = bytearray()
    clock = asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(limits.PATIENCE_SECONDS) as patience:
            async for chunk in request.stream():
                data += chunk
                _check_size(len(data))
                patience.reschedule(clock() + limits.PATIENCE_SECONDS)
    except TimeoutError:
        closing = {"Connection": "close"}
        raise ApiError("the body stopped arriving", status=408, headers=closing) from None
    return bytes(data)


def parse(data: bytes) -> Json:
    _check_count(data, b",", "commas", limits.MAX_BODY_COMMAS)
    _check_count(data, b"[{:", "opening brackets and colons", limits.MAX_BODY_OPENINGS)
    try:
        value = json.loads(data.decode("utf-8-sig"), parse_int=_integer, parse_float=_real)
    except RecursionError:
        raise ApiError(f"the body is nested more than {limits.MAX_BODY_DEPTH} deep") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    _check_members(value, ())
    return value


def spell(path: Iterable[str | int]) -> str:
    """A field's name as OpenAI writes it: `messages[0].content`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path)
    return "".join(steps).removeprefix(".").encode(errors="backslashreplace").decode()


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise ApiError(f"the body is larger than {limits.MAX_BODY_BYTES} bytes", status=413)


def _check_count(data: bytes, marks: bytes, name: str, most: int) -> None:
    if sum(map(data.count, marks)) > most:
        raise ApiError(f"the body has more than {most} {name}", status=413)


def _integer(digits: str) -> int | float:
    """Converting takes quadratic time, so what no float could hold counts as infinite."""
    return int(digits) if len(digits) <= 308 else math.inf


def _real(digits: str) -> float:
    """Python's own code gives up the GIL now and then, which the parser's would hold throughout."""
    return float(digits)


def _check_members(container: Json | list[Any], path: tuple[str | int, ...]) -> None:
    if len(path) >= limits.MAX_BODY_DEPTH:
        raise _flaw(path[:1], f"is nested more than {limits.MAX_BODY_DEPTH} deep")
    members: Iterable[tuple[str | int, Any]]
    members = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in members:
        if _is_broken_text(key) or _is_broken_text(value):
            raise _flaw((*path, key), "is not valid Unicode: it has a lone surrogate")
        if isinstance(value, float) and not math.isfinite(value):
            raise _flaw((*path, key), "is not a finite number")
        if isinstance(value, dict | list):
            _check_members(value, (*path, key))


def _is_broken_text(value: object) -> bool:
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return True
    return False


def _flaw(path: Iterable[str | int], complaint: str) -> ApiError:
    field = spell(path)
    return ApiError(f"{field} {complaint}", field)
