"""The base of every request's schema: strict types, refusals by name, and unknown fields."""

import functools
import logging
import operator
import re
import threading
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from forerun.config.checks import brief
from forerun.server.body import spell
from forerun.server.errors import ApiError
from forerun.server.foreign import INSTEAD, Unsupported
from forerun.server.wire import Json, encode
from forerun.text.chat import ONLY_TEXT

MEDIA = re.compile("(input_)?(image|audio|video|file)(_url|_embeds)?")  # types of a message's part

_MAX_NOTICES = 256

_log = logging.getLogger("forerun.server")

T = TypeVar("T")
# A list that reports its first bad entry alone, since there may be a million.
Many = Annotated[list[T], Field(fail_fast=True)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    unsupported: ClassVar[Unsupported] = {}
    # Fields that leave the reply as it is.
    hints: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="after")
    def _sort_extras(self, info: ValidationInfo) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported:
                neutral = self.unsupported[name]
                if value is not None and value not in neutral:
                    advice = f" or give {encode(neutral[0])}" if neutral else ""
                    advice += f", and use {INSTEAD[name]}" if name in INSTEAD else ""
                    raise PydanticCustomError(
                        "unsupported_parameter",
                        "this server does not support it; leave it out{advice}",
                        {"field": name, "advice": advice},
                    )
            elif name not in self.hints and info.context is not None:
                info.context.append(("ignoring the unknown field %s", name))
        return self


class Skipped(BaseModel):
    """A tool that only its maker's service can run, or a past use of one."""

    model_config = ConfigDict(strict=True, extra="allow")

    type: str

    @model_validator(mode="after")
    def _give_notice(self, info: ValidationInfo) -> Self:
        if info.context is not None:
            info.context.append(("skipping %s: this server has no built-in tools", self.type))
        return self


def by_type(default: str, skipped: str, **members: type[BaseModel]) -> Any:
    """A union whose member is chosen by `type`. `skipped` is a regex for the start of others."""

    def choose(value: Any) -> str:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        name = str(kind or default)
        return "<>" if name not in members and re.match(skipped, name) else f"<{name}>"

    # In brackets, or `_path` could take a tag for a key of the body.
    tagged = (Annotated[it, Tag(f"<{name}>")] for name, it in (members | {"": Skipped}).items())
    complaint = f"its type should be one of {', '.join(members)}"
    return Annotated[
        functools.reduce(operator.or_, tagged),
        Discriminator(choose, custom_error_type="item_type", custom_error_message=complaint),
    ]


F = TypeVar("F", bound=Fields)
_building = threading.Lock()


def build(schema: type[Fields]) -> None:
    """At first use, since building them all would delay the start. Two threads must not."""
    with _building:
        schema.model_rebuild()


class Validator:
    """Checks bodies, and logs each thing that they ignore the first time that it comes."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def check(self, schema: type[F], body: Json) -> F:
        notices: list[tuple[str, str]] = []
        build(schema)
        try:
            fields = schema.model_validate(body, context=notices)
        except ValidationError as error:
            raise _explain(error.errors(include_url=False, include_input=False), body) from None
        self._report(notices[:_MAX_NOTICES])
        return fields

    def _report(self, notices: Iterable[tuple[str, str]]) -> None:
        for message, name in notices:
            notice = message, brief(name)
            with self._lock:
                if notice not in self._logged and len(self._logged) < _MAX_NOTICES:
                    self._logged.add(notice)
                    _log.warning(*notice)


def _explain(errors: list[ErrorDetails], body: Json) -> ApiError:
    """A union fails once for each member. The deepest failure is in the member that was meant."""
    paths = [_path(error, body) for error in errors]
    path = max(paths, key=len)
    there = [error for error, own in zip(errors, paths, strict=True) if own == path]
    reasons = dict.fromkeys(map(_reason, there))
    part = functools.reduce(lambda at, step: at[step], path[:-1], body)  # type: ignore[index]
    if path and _is_media(part if path[-1] == "type" else _member(part, path[-1])):
        reasons = {ONLY_TEXT: None}
    code = there[0]["type"] if there[0]["type"] == "unsupported_parameter" else None
    return ApiError(f"{spell(path)}: {', or '.join(reasons)}", spell(path), code=code)


def _member(container: Any, key: str | int) -> Any:
    return container[key] if isinstance(container, list) and isinstance(key, int) else None


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and bool(MEDIA.fullmatch(str(part.get("type"))))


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
