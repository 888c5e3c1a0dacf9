"""One value in the XML form: how its text is read as JSON, and its grammar.

The templates write a string bare, a list or an object as JSON, and the rest as Python prints it.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from forerun.config import StructuredOutputsParams
from forerun.text.lark import rule_of
from forerun.text.tools.json_reader import parse_json
from forerun.text.tools.literals import CONSTANTS, literal_as_json, literal_rule
from forerun.text.tools.rules import Rules, containing, quote
from forerun.text.tools.values import branches_of, types_of

VALUE_END = "</parameter>"
_LAST_LINE = f"\n{VALUE_END}\n"


def lines_after_value(keys: Iterable[str]) -> list[str]:
    """The lines that end a value whose closing tag is missing, if `keys` may follow."""
    return ["</function>\n</tool_call>", *(f"<parameter={key}>" for key in sorted(keys))]


class Value:
    def __init__(self, part: object, root: Mapping[str, Any]) -> None:
        self._part, self._root = part, root
        self._branches = branches = branches_of(part, root)
        self._types = types_of(branches)
        self._strings = [it for each in branches for it in each.choices or () if type(it) is str]
        is_plain = all(each.is_plain for each in branches)
        self.is_free = is_plain and any(each.takes_any_string for each in branches)
        self.words = self._spellings() if is_plain and self._strings else []

    def is_text(self, constrained: bool) -> bool:
        """Whether it is known beforehand to be a bare string, and so can stream."""
        return self._types == {"string"} and not self._is_quoted(constrained)

    def as_json(self, text: str, constrained: bool) -> str:
        """Text that is nothing else is a string, even if the schema wants none."""
        quoted = self._is_quoted(constrained)
        if (literal := literal_as_json(text.strip())) and (quoted or text not in self._strings):
            value = parse_json(literal)
            is_admitted = any(branch.admits(value) for branch in self._branches)
            if "string" not in self._types or (quoted if isinstance(value, str) else is_admitted):
                return literal
        return json.dumps(text, ensure_ascii=False)

    def rule(self, rules: Rules) -> str:
        """The grammar of all that follows the opening tag."""
        newline, end = quote("\n"), quote(_LAST_LINE)
        if self.is_free:
            return rules.lazy(rules.terminal(f"{newline} {containing(VALUE_END)} {newline}"))
        if self.words:
            lines = [f"\n{word}{_LAST_LINE}" for word in dict.fromkeys(self.words)]
            return rules.terminal(rule_of(StructuredOutputsParams(choice=lines)))
        return f"{newline} {literal_rule(rules, self._part, self._root)} {end}"

    def _is_quoted(self, constrained: bool) -> bool:
        """Only JSON's grammar can keep a string within a pattern, a format or a length."""
        return constrained and not (self.is_free or self.words)

    def _spellings(self) -> list[str]:
        """Every text that the value can have, if they can be listed."""
        values: list[object] = []
        for branch in self._branches:
            if branch.choices is None and not branch.types <= {"boolean", "null"}:
                return []
            values += branch.choices or filter(branch.admits, CONSTANTS)
        words = [json.dumps(it, ensure_ascii=False) for it in values if not isinstance(it, str)]
        words += [str(it) for it in values if isinstance(it, bool | None)]
        return [] if any(VALUE_END in it for it in self._strings) else [*self._strings, *words]
