"""Formats that write arguments as keys and values of their own, which we turn into JSON."""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence, Set
from typing import Any

from forerun.errors import OptionError
from forerun.text.schemas import compile_problem
from forerun.text.tools.cursor import Cursor, Reading, Sink
from forerun.text.tools.formats.base import Callables, Format
from forerun.text.tools.reply import Reply
from forerun.text.tools.rules import Rules
from forerun.text.tools.tool import SHAPING_KEYWORDS, resolve, standalone
from forerun.text.tools.values import keys_of, property_of


class Pairs(Format):
    key_text: re.Pattern[str]  # the keys that it can write, as `[class]*`

    @abstractmethod
    def read_end(self, cursor: Cursor) -> Reading[bool]:
        """Takes what follows the last argument, if it comes next."""

    @abstractmethod
    def read_key(self, cursor: Cursor) -> Reading[str | None]:
        """Takes all that comes ahead of a value."""

    @abstractmethod
    def read_value(
        self, cursor: Cursor, reply: Reply, part: object, root: Mapping[str, Any], unused: Set[str]
    ) -> Reading[bool]:
        """Passes on a value as JSON. True if it came to its end. `unused` keys may follow."""

    @abstractmethod
    def pair_rule(self, rules: Rules, key: str, part: object, root: Mapping[str, Any]) -> str:
        """The grammar of one argument, whose schema is `part` of `root`."""

    @abstractmethod
    def any_pairs_rule(self, rules: Rules) -> str:
        """The grammar of arguments with any keys and values."""

    def sequence_rule(self, rules: Rules, pairs: Sequence[tuple[str, bool]]) -> str:
        """Puts the rules of arguments in a row. Each comes with whether it is required."""
        return " ".join(pair if is_required else f"{pair}?" for pair, is_required in pairs)

    def read_pairs(self, cursor: Cursor, reply: Reply, name: str) -> Reading[bool]:
        """Starts the call if arguments or their end follow, and streams them. True at their end."""
        complete = yield from self.read_end(cursor)
        key = None if complete else (yield from self.read_key(cursor))
        if key is None and not complete:
            return False
        reply.start_call(name)
        reply.arguments("{")
        cursor.settle()
        root = reply.tools[name].schema
        separator, unused = "", keys_of(root)
        while key is not None:
            reply.arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            unused.discard(key)
            closed = yield from self.read_value(cursor, reply, property_of(root, key), root, unused)
            cursor.settle()
            if not closed:
                return False
            complete = yield from self.read_end(cursor)
            key = None if complete else (yield from self.read_key(cursor))
        # Without the end more arguments may have been meant, so the JSON is left open.
        if complete:
            reply.arguments("}")
            cursor.settle()
        return complete

    def pairs_rule(self, rules: Rules, callables: Callables, name: str) -> str:
        root, strict = callables.schemas[name], name in callables.strict
        schema = resolve(root, root)
        required = schema.get("required", [])
        keys = list(dict.fromkeys([*schema.get("properties", {}), *required]))
        is_plain = all(map(self.key_text.fullmatch, keys)) and not SHAPING_KEYWORDS & schema.keys()
        if strict and not is_plain:
            raise OptionError(
                f"this model's calls can enforce only a plain list of properties for {name!r}",
                "tools",
            )
        if not keys and not strict and schema.get("additionalProperties") is not False:
            return self.any_pairs_rule(rules)
        pairs = [
            (rules.rule(self.pair_rule(rules, key, property_of(root, key), root)), key in required)
            for key in keys
            # An optional property may be one that no value satisfies.
            if key in required or not compile_problem(standalone(property_of(root, key), root))
        ]
        return self.sequence_rule(rules, pairs)


def escaping(sink: Sink) -> Sink:
    """Passes text on as the inside of a JSON string."""
    return lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])
