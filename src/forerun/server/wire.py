"""JSON as it is sent."""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Json = dict[str, Any]

_ITEMS_AT_ONCE = 8


class Lazy:
    """An array whose items are made as it is written. As objects, logprobs take 40 times their
    packed size, and encoding many in one call would hold the GIL for seconds."""

    def __init__(self, make: Callable[[Any], Any], sources: Sequence[Any]) -> None:
        self.make, self.sources = make, sources

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, self.sources)


class _HoldsLazy(Exception):
    pass


def _meet(value: object) -> None:
    raise _HoldsLazy if isinstance(value, Lazy) else TypeError(f"{type(value)} is not JSON")


# ASCII only, since some clients split a stream's lines at U+2028 and U+0085 too.
encode = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=_meet
).encode


def pieces(value: Any) -> Iterator[str]:
    """`encode` for a value that may hold `Lazy` arrays."""
    if isinstance(value, Lazy):
        yield "["
        for start in range(0, len(value.sources), _ITEMS_AT_ONCE):
            items = list(map(value.make, value.sources[start : start + _ITEMS_AT_ONCE]))
            yield "," * bool(start) + encode(items)[1:-1]
        yield "]"
        return
    try:
        yield encode(value)
    except _HoldsLazy:
        is_object = isinstance(value, dict)
        for at, member in enumerate(value):
            yield "," if at else "{" if is_object else "["
            if is_object:
                yield f"{encode(member)}:"
            yield from pieces(value[member] if is_object else member)
        yield "}" if is_object else "]"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
