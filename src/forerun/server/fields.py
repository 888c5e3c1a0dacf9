"""The base of every request's schema: strict types, refusals by name, and unknown fields."""

import logging
import threading
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from forerun.config.checks import brief
from forerun.server.body import spell
from forerun.server.errors import ApiError
from forerun.server.wire import Json, encode

_MAX_UNKNOWN_FIELDS = 256

_log = logging.getLogger("forerun.server")

T = TypeVar("T")
# A list that reports its first bad entry alone, since there may be a million.
Many = Annotated[list[T], Field(fail_fast=True)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    # Options that would change the reply, each with the values beside null that would not.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # Fields that leave the reply as it is.
    hints: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="after")
    def _sort_extras(self, info: ValidationInfo) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported:
                neutral = self.unsupported[name]
                if value is not None and value not in neutral:
                    advice = f" or give {encode(neutral[0])}" if neutral else ""
                    raise PydanticCustomError(
                        "unsupported_parameter",
                        "this server does not support it; leave it out{advice}",
                        {"field": name, "advice": advice},
                    )
            elif name not in self.hints and info.context is not None:
                info.context.append(name)
        return self


F = TypeVar("F", bound=Fields)


class Validator:
    """Checks bodies, and logs each unknown field the first time that it comes."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def check(self, schema: type[F], body: Json) -> F:
        unknown: list[str] = []
        try:
            fields = schema.model_validate(body, context=unknown)
        except ValidationError as error:
            raise _explain(error.errors(include_url=False, include_input=False), body) from None
        self._report(unknown[:_MAX_UNKNOWN_FIELDS])
        return fields

    def _report(self, names: Iterable[str]) -> None:
        for name in map(brief, names):
            with self._lock:
                if name not in self._logged and len(self._logged) < _MAX_UNKNOWN_FIELDS:
                    self._logged.add(name)
                    _log.warning("ignoring the unknown field %s", name)


def _explain(errors: list[ErrorDetails], body: Json) -> ApiError:
    """A union fails once for each member. The deepest failure is in the member that was meant."""
    paths = [_path(error, body) for error in errors]
    path = max(paths, key=len)
    there = [error for error, own in zip(errors, paths, strict=True) if own == path]
    reasons = dict.fromkeys(map(_reason, there))
    code = there[0]["type"] if there[0]["type"] == "unsupported_parameter" else None
    return ApiError(f"{spell(path)}: {', or '.join(reasons)}", spell(path), code=code)


def _reason(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return "input should be an object"
    return error["msg"][:1].lower() + error["msg"][1:]


def _path(error: ErrorDetails, body: Any) -> list[str | int]:
    """The error's place in the body, without the steps that only name a member of a union."""
    path: list[str | int] = []
    for step in error["loc"]:
        if (isinstance(body, dict) and step in body) or (
            isinstance(body, list) and isinstance(step, int)
        ):
            body = body[step]  # type: ignore[index]
            path.append(step)
    if error["type"] == "missing":
        path.append(error["loc"][-1])
    if error["type"] == "unsupported_parameter":
        path.append(error["ctx"]["field"])
    return path
