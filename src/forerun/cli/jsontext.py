"""JSON in and out: one line, and nothing that the standard leaves out or leaves open."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from forerun.config.checks import brief

# JSON allows these raw, but they drive terminals, split lines, or have no UTF-8 form.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def parse(text: str) -> Any:
    """The value that `text` spells. Raises ValueError, with a message of one line."""
    try:
        return json.loads(
            text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite
        )
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except RecursionError:
        reason = "nested too deeply"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"not valid JSON ({reason})")


def line(value: Any) -> str:
    """`value` and a newline. Dataclasses become objects, and other iterables arrays."""
    text = json.dumps(value, ensure_ascii=False, default=_plain)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, Iterable) else dataclasses.asdict(value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {brief(key)} is repeated")
        fields[key] = value
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{brief(text)} is not a finite number")
    return number
