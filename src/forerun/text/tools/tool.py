"""A function that the model may call, and the schema of its arguments."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import OptionError
from forerun.text.schemas import compile_problem, relaxed

# Wider than OpenAI's rule, as MCP servers use dots and slashes. No format has to escape these.
NAME_CHARACTER = r"[\w.:/-]"
_NAME = re.compile(NAME_CHARACTER + "{1,128}")


# Keywords that bear on which properties an object has, beyond `properties` and `required`.
SHAPING_KEYWORDS = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "const", "enum"}
    | {"patternProperties", "minProperties", "maxProperties"}
)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False

    @property
    def schema(self) -> dict[str, Any]:
        """The schema of the arguments. A tool without one takes none."""
        return dict(self.parameters or {"type": "object", "properties": {}})

    def declaration(self) -> dict[str, Any]:
        """The tool as templates expect it. Some fail on a missing field, so none is left out."""
        return {"name": self.name, "description": self.description or "", "parameters": self.schema}


def check_tools(tools: Sequence[Tool]) -> None:
    names = set()
    for at, tool in enumerate(tools):
        if not _NAME.fullmatch(tool.name):
            raise OptionError(
                f"the name of tools[{at}] must be 1 to 128 letters, digits or any of _-.:/", "tools"
            )
        if tool.name in names:
            raise OptionError(f"two tools are named {tool.name!r}", "tools")
        names.add(tool.name)
        kind = tool.schema.get("type", "object")
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            raise OptionError(f"the parameters of {tool.name!r} must be of type object", "tools")
        try:
            json.dumps(tool.declaration(), ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(f"tool {tool.name!r} is not valid JSON: {error}", "tools") from None


def enforceable_schema(tool: Tool) -> dict[str, Any]:
    """The whole schema if it compiles. A tool that is not strict settles for as much as does."""
    schema = _closed(tool.schema | {"type": "object"})
    problem = compile_problem(schema)
    if problem is None:
        return schema
    if tool.strict:
        raise OptionError(f"the schema of {tool.name!r} cannot be enforced: {problem}", "tools")
    lenient = relaxed(schema)
    return lenient if compile_problem(lenient) is None else {"type": "object"}


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes the parameters that it lists, though JSON Schema would allow others."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, Mapping) or not isinstance(required, list):
        return schema
    if SHAPING_KEYWORDS & schema.keys() or any(str(key) not in listed for key in required):
        return schema
    return schema | {"additionalProperties": schema.get("additionalProperties", False)}


def resolve(schema: object, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follows one `$ref` within `root`. What cannot be followed reads as allowing anything."""
    if not isinstance(schema, Mapping):
        return {}
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return schema
    target: object = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    beside = {key: value for key, value in schema.items() if key != "$ref"}
    return {**target, **beside} if isinstance(target, Mapping) else schema


def standalone(part: object, root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of `root` as a schema of its own, whose references still reach into `root`."""
    moved = _rebased(part)
    options = {"x-guidance": root["x-guidance"]} if "x-guidance" in root else {}
    definitions = {} if moved == part else {"$defs": {"root": _rebased(root)}}
    return {"allOf": [moved], **definitions, **options}


def _rebased(value: object) -> object:
    if isinstance(value, list):
        return [_rebased(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    moved = {key: _rebased(item) for key, item in value.items()}
    reference = value.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
