"""Checks of single values, and the frozen dataclasses whose fields each name one."""

import dataclasses
import difflib
import functools
import json
import numbers
import os
import reprlib
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar, dataclass_transform

from forerun.errors import OptionError

INT32_MAX = 2**31 - 1

Check = Callable[[str, Any], Any]  # (the option's name, its value) -> the value to store


T = TypeVar("T")


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print integers of thousands of digits.
        return repr(x) if x.bit_length() <= 128 else f"<an integer of {x.bit_length()} bits>"


def brief(value: object) -> str:
    """`value` as a short line."""
    text = " ".join(_Brief().repr(value).splitlines())
    return text if len(text) <= 60 else text[:57] + "..."


def suggestion(word: object, known: Collection[str]) -> str:
    """A question naming the entry of `known` that `word` probably misspells, or nothing."""
    near = difflib.get_close_matches(word[:100].lower(), known, 1) if isinstance(word, str) else []
    return f"; did you mean {near[0]!r}?" if near else ""


def refusal(option: str, allowed: str, value: object, hint: str = "") -> OptionError:
    return OptionError(f"{option} must be {allowed}, not {brief(value)}{hint}", option)


def is_integer(value: Any, low: float, high: float) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        return False
    return low <= int(value) <= high


def is_number(value: Any, low: float, high: float) -> bool:
    if isinstance(value, numbers.Integral):  # it may be too large for a float
        return is_integer(value, low, high)
    return isinstance(value, numbers.Real) and low <= float(value) <= high  # false for NaN


def integer(low: int, high: int = INT32_MAX) -> Check:
    def check(option: str, value: Any) -> int:
        if not is_integer(value, low, high):
            raise refusal(option, f"an integer from {low} to {high}", value)
        return int(value)

    return check


def number(low: float, high: float) -> Check:
    def check(option: str, value: Any) -> float:
        if not is_number(value, low, high):
            raise refusal(option, f"a number from {low:g} to {high:g}", value)
        return float(value)

    return check


def boolean(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refusal(option, "true or false", value)
    return value


def text(max_length: int) -> Check:
    def check(option: str, value: Any) -> str:
        if not isinstance(value, str) or not 0 < len(value) <= max_length:
            raise refusal(option, f"a string of 1 to {max_length} characters", value)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise refusal(option, "valid UTF-8", value) from None
        return str(value)

    return check


def one_of(*names: str, **aliases: str) -> Check:
    """Accepts `names`, and the keys of `aliases` as other spellings of their values."""
    known = {name: name for name in names} | aliases

    def check(option: str, value: Any) -> str:
        if not isinstance(value, str) or value not in known:
            allowed = " or ".join(map(repr, known))
            raise refusal(option, allowed, value, suggestion(value, known))
        return known[value]

    return check


def items(option: str, value: Any, what: str, limit: int) -> list[Any]:
    """The entries of a list, tuple, set or array."""
    allowed = f"a list of at most {limit} {what}"
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise refusal(option, allowed, value)
    try:
        entries = [entry for _, entry in zip(range(limit + 1), value, strict=False)]
    except TypeError:  # an array of no dimensions
        raise refusal(option, allowed, value) from None
    if len(entries) > limit:
        raise refusal(option, allowed, value)
    return entries


def json_object(option: str, value: Any) -> dict[str, Any] | None:
    """A copy, or None for an empty one."""
    try:
        if isinstance(value, Mapping):
            return dict(json.loads(json.dumps(dict(value), allow_nan=False))) or None
    except (TypeError, ValueError, RecursionError):
        pass
    raise refusal(option, "a mapping that JSON could hold", value)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, in which a mapping changes a mapping and does not replace it."""
    result = dict(base)
    for key, new in changes.items():
        old = result.get(key)
        are_mappings = isinstance(old, Mapping) and isinstance(new, Mapping)
        result[key] = merged(result[key], new) if are_mappings else new
    return result


def model_name(name: str, value: Any) -> str:
    model = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(model, str) or not model or "\0" in model:
        raise refusal(name, "a folder or a Hugging Face model name", value)
    return model


def option(check: Check, *, default: Any = dataclasses.MISSING, hash: bool | None = None) -> Any:
    """A field. With no default it is required; otherwise None stands for the default."""
    return dataclasses.field(default=default, hash=hash, metadata={"check": check})


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(option,))
def options(
    *,
    aliases: Mapping[str, str] | None = None,
    adopt: Callable[[Mapping[str, Any], Collection[str]], dict[str, Any]] | None = None,
) -> Callable[[type[T]], type[T]]:
    """`aliases` maps other spellings to fields. `adopt` deals with keywords that are neither."""

    def decorate(plain: type[T]) -> type[T]:
        cls: Any = dataclasses.dataclass(frozen=True, kw_only=True)(plain)
        fields = {field.name: field for field in dataclasses.fields(cls)}
        spellings = {name: name for name in fields} | dict(aliases or {})
        store = cls.__init__
        listed = textwrap.shorten(", ".join(fields), 240, placeholder=" ...")

        @functools.wraps(store)
        def init(self: T, /, **given: Any) -> None:
            values: dict[str, Any] = {}
            if adopt and not given.keys() <= spellings.keys():
                given = adopt(given, spellings)
            for key, value in given.items():
                if key not in spellings:
                    hint = suggestion(key, spellings) or f"; the options are {listed}"
                    raise OptionError(f"unknown option {brief(key)}{hint}", key)
                if value is None:
                    continue
                name = spellings[key]
                value = fields[name].metadata["check"](key, value)
                if values.setdefault(name, value) != value:
                    both = " and ".join(k for k in given if spellings.get(k) == name)
                    raise OptionError(f"{both} are the same option but differ; give one", key)
            for name, field in fields.items():
                if field.default is dataclasses.MISSING and name not in values:
                    raise OptionError(f"{name} is required", name)
            store(self, **values)

        cls.__init__ = init
        return plain

    return decorate
