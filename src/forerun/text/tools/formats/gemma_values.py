"""The grammar of values as Gemma 4 writes them: bare keys in sorted order, and a tag for quotes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from forerun.text.lark import json_rule
from forerun.text.schemas import compile_problem
from forerun.text.tools.literals import literal_rule
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import resolve, standalone
from forerun.text.tools.values import branches_of, demands_of

QUOTE = '<|"|>'
BARE_KEY = re.compile(r'[^:,{}\[\]<"]*')
_ANY_KEY = r'/[^:,{}\[\]<"\s][^:,{}\[\]<"\n]*/'
_SCALARS = frozenset({"null", "boolean", "integer", "number"})
_NUMBER_LIMITS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNDERSTOOD = _NUMBER_LIMITS | {"type", "items", "minItems", "maxItems"}
_UNDERSTOOD |= {"properties", "required", "additionalProperties"}
_MAX_DEPTH = 8  # a schema may refer to itself


class Values:
    """The values of one tool. What this notation cannot keep within its schema is JSON."""

    def __init__(self, rules: Rules, name: str, root: Mapping[str, Any]) -> None:
        self._rules, self._name, self._root = rules, name, root
        self._quote = rules.tag(QUOTE)

    def rule(self, part: object, depth: int = 0) -> str:
        key = json.dumps([self._name, part, depth])
        return self._rules.once(key, lambda: self._native(part, depth) or self._json(part))

    def _json(self, part: object) -> str:
        return json_rule(standalone(part, self._root))

    def _native(self, part: object, depth: int) -> str | None:
        schema = resolve(part, self._root)
        demands = demands_of(schema)
        if depth > _MAX_DEPTH:
            return None
        if depth and demands == {"anyOf"}:
            members = filter(self._is_possible, schema["anyOf"])
            return one_of(self.rule(member, depth + 1) for member in members)
        is_choice = bool(depth) and demands <= {"type", "enum", "const"}
        if not is_choice and not demands <= _UNDERSTOOD:
            return None
        [branch] = branches_of(schema, self._root)
        options: list[str | None] = []
        if branch.choices is not None:
            if branch.types - _SCALARS - {"string"}:
                return None
            texts = [choice for choice in branch.choices if isinstance(choice, str)]
            if any(QUOTE in text for text in texts):
                return None
            options += map(self._string, texts)
        elif "string" in branch.types:
            options.append(f"{self._quote} {self._rules.text_through(QUOTE)}")
        if "array" in branch.types:
            options.append(self._list(schema, depth + 1))
        if "object" in branch.types:
            options.append(self._object(schema, depth + 1))
        if scalars := sorted(branch.types & _SCALARS):
            options.append(literal_rule(self._rules, {**schema, "type": scalars}, self._root))
        return one_of(filter(None, options)) if options and all(options) else None

    def _string(self, text: str) -> str:
        return f"{self._quote} {quote(text)} {self._quote}"

    def _list(self, schema: Mapping[str, Any], depth: int) -> str | None:
        items, least = schema.get("items", True), schema.get("minItems", 0)
        most = schema.get("maxItems")
        if isinstance(items, list) or not self._is_possible(items):
            return None
        if type(least) is not int or type(most) not in (int, type(None)):
            return None
        if most is not None and most < max(least, 2):
            return f'"[" {self.rule(items, depth)}{"" if least else "?"} "]"' if most == 1 else None
        item = self.rule(items, depth)
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f'"[" ({item} ("," {item}){count}){"" if least else "?"} "]"'

    def _object(self, schema: Mapping[str, Any], depth: int) -> str | None:
        listed, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", not listed)
        if not set(required) <= set(listed) or (listed and others is not False):
            return None
        if others is not False:
            pair = self._rules.rule(f'{_ANY_KEY} ":" {self.rule(others, depth)}')
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # From the last key back: `rest` is what may follow a pair, and `firsts` may come first.
        rest, firsts = "", list[str]()
        for key in sorted(listed, key=str.lower)[::-1]:
            if key not in required and not self._is_possible(listed[key]):
                continue
            is_bare = key and key == key.strip() and BARE_KEY.fullmatch(key)
            label = quote(key) if is_bare else self._string(key)
            pair = self._rules.rule(f'{label} ":" {self.rule(listed[key], depth)}')
            firsts = [f"{pair} {rest}", *([] if key in required else firsts)]
            rest = self._rules.rule(f'("," {pair}){"" if key in required else "?"} {rest}')
        pairs = one_of(firsts) + ("" if required else "?") if firsts else ""
        return f'"{{" {pairs} "}}"'

    def _is_possible(self, part: object) -> bool:
        return part is True or not compile_problem(standalone(part, self._root))
