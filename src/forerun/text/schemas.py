"""How much of a JSON schema a grammar can enforce."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from forerun import sandbox
from forerun.config.structured import MAX_GRAMMAR_LENGTH
from forerun.text.lark import json_rule

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_MAX_CACHED = 32


def settled(schema: dict[str, Any]) -> dict[str, Any]:
    """`relaxed`, through a sandbox. A schema past a limit is left for its compiling to refuse."""
    text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    try:
        return _settled(text) if len(text) <= MAX_GRAMMAR_LENGTH else schema
    except sandbox.Exceeded:
        return schema


@functools.lru_cache(_MAX_CACHED)
def _settled(text: str) -> dict[str, Any]:
    return sandbox.run(relaxed, json.loads(text))


def relaxed(schema: dict[str, Any]) -> dict[str, Any]:
    """In a sandbox: `schema` without the keywords, formats and patterns that do not compile."""
    if compile_problem(schema) is None:
        return schema
    own = schema.get("x-guidance")
    options = (own if isinstance(own, dict) else {}) | {"lenient": True}
    return {**_without_odd_patterns(schema), "x-guidance": options}


def compile_problem(schema: Mapping[str, Any]) -> str | None:
    """In a sandbox."""
    from llguidance import LLMatcher

    try:
        failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {json_rule(schema)}")
    except ValueError as error:
        failed, messages = True, [str(error)]
    return messages[0].splitlines()[0][:300] if failed else None


def _without_odd_patterns(schema: Any) -> Any:
    """Look-around and back-references, which llguidance refuses even when it is lenient."""
    if isinstance(schema, list):
        return list(map(_without_odd_patterns, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: _without_odd_patterns(each) for name, each in value.items()}
        else:
            kept[key] = value if key in ("const", "enum") else _without_odd_patterns(value)
    if "pattern" in kept and compile_problem({"type": "string", "pattern": kept["pattern"]}):
        del kept["pattern"]
    keys = kept.get("patternProperties")
    if isinstance(keys, dict) and compile_problem({"patternProperties": dict.fromkeys(keys, True)}):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)  # or it would rule the keys that they matched
    return kept
