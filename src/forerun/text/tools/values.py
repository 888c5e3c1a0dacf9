"""What a schema says of one argument, for the formats that write a string without quotes."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from forerun.text.tools.tool import SHAPING_KEYWORDS, resolve

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_KEYWORDS = SHAPING_KEYWORDS | (
    {"type", "not", "if", "pattern", "format", "minLength", "maxLength"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"}
    | {"properties", "required", "additionalProperties", "propertyNames"}
)


@dataclass(frozen=True)
class Branch:
    """One member of a union, or a whole schema that is no union."""

    types: frozenset[str]  # with "integer" wherever there is "number"
    choices: list[Any] | None
    is_plain: bool  # types and choices are all that it demands
    items: object  # their schema, if it takes every list of such items, or else False

    @property
    def takes_any_string(self) -> bool:
        return self.is_plain and "string" in self.types and self.choices is None

    def admits(self, value: object) -> bool:
        """Exact for a plain branch. Another may still reject the value."""
        return type_of(value) in self.types and (self.choices is None or value in self.choices)


def type_of(value: object) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "integer" if is_whole else _TYPE_NAMES.get(type(value), "array")


def property_of(root: Mapping[str, Any], key: str) -> object:
    """The schema of an argument. One that `root` does not describe may be anything."""
    schema = resolve(root, root)
    listed = schema.get("properties")
    if isinstance(listed, Mapping) and key in listed:
        return listed[key]
    return schema.get("additionalProperties") or True


def keys_of(root: Mapping[str, Any]) -> set[str]:
    listed = resolve(root, root).get("properties")
    return set(listed) if isinstance(listed, Mapping) else set()


def types_of(branches: list[Branch]) -> frozenset[str]:
    """The JSON types that a schema allows, or more."""
    return frozenset(name for branch in branches for name in branch.types)


def demands_of(schema: Mapping[str, Any]) -> set[str]:
    """The keywords of a schema that limit its values."""
    return set(_KEYWORDS & schema.keys())


def branches_of(part: object, root: Mapping[str, Any]) -> list[Branch]:
    branches, waiting = [], [part]
    seen: set[object] = set()  # references may form a cycle
    while waiting:
        if (member := waiting.pop()) is False:
            continue
        schema = resolve(member, root)
        keywords = demands_of(schema)
        only = min(keywords) if len(keywords) == 1 else ""
        inner = schema.get(only)
        if only == "$ref" and isinstance(inner, str) and inner not in seen:
            seen.add(inner)
            waiting.append(schema)
        elif isinstance(inner, list) and (
            only in ("anyOf", "oneOf") or (only == "allOf" and len(inner) == 1)
        ):
            waiting += [] if id(inner) in seen else inner
            seen.add(id(inner))
        else:
            branches.append(_branch(schema, keywords))
    return branches


def choices_of(schema: Mapping[str, Any]) -> list[Any] | None:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else None


def _branch(schema: Mapping[str, Any], keywords: Set[str]) -> Branch:
    named = schema.get("type") or list(_TYPE_NAMES.values())
    types = frozenset(map(str, named if isinstance(named, list) else [named]))
    if "number" in types:
        types |= {"integer"}
    if (choices := choices_of(schema)) is not None:
        choices = [choice for choice in choices if type_of(choice) in types]
        types = frozenset(map(type_of, choices))
    items = schema.get("items", True)
    is_list = "array" in types and keywords <= {"type", "items"} and not isinstance(items, list)
    return Branch(types, choices, keywords <= {"type", "enum", "const"}, is_list and items)
