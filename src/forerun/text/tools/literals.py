"""Values in JSON or as Python prints them, which is how Jinja writes `True` and `None`."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from forerun.text.lark import json_rule
from forerun.text.schemas import compile_problem
from forerun.text.tools.json_reader import parse_json
from forerun.text.tools.rules import Rules, one_of, quote
from forerun.text.tools.tool import standalone
from forerun.text.tools.values import branches_of, type_of, types_of

CONSTANTS = (True, False, None)


def literal_as_json(text: str) -> str | None:
    """None if the text is a value in neither language."""
    try:
        parse_json(text)
    except ValueError:
        if text not in map(str, CONSTANTS) and not text.startswith(("[", "{", "'", '"')):
            return None
        try:
            written = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
            return written.encode().decode()  # an escape may have decoded to a lone surrogate
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError):
            return None
    return text


def literal_rule(rules: Rules, part: object, root: Mapping[str, Any]) -> str:
    """JSON within `part` of `root`, or Python's word for a constant that it allows."""
    schema, types = standalone(part, root), types_of(branches_of(part, root))
    words = [
        quote(str(constant))
        for constant in CONSTANTS
        if type_of(constant) in types and not compile_problem(schema | {"const": constant})
    ]
    return one_of([rules.rule(json_rule(schema)), *words])
