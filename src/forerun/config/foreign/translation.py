"""Turns a whole set of foreign options into settings, notices and refusals."""

import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from forerun.config.checks import brief, merged, suggestion
from forerun.config.foreign import values
from forerun.config.foreign.rules import Notice, Refusal, Rule, Settings, Substitute
from forerun.config.foreign.table import TABLE
from forerun.config.speculative import ALIASES, SpeculativeConfig
from forerun.errors import OptionError

_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z0-9-]*)")
_DRAFTING_KEYS = [*(it.name for it in dataclasses.fields(SpeculativeConfig)), *ALIASES]

_log = logging.getLogger("forerun")


class Entry(NamedTuple):
    takes: str  # "", "=" or "=...", as in the table
    rule: Rule


@functools.cache
def entries(*sections: str) -> dict[str, Entry]:
    """By name. A later section's rule replaces an earlier one's."""
    return {
        name: Entry(sign + rest, rule)
        for section in sections
        for names, rule in TABLE[section]
        for name, sign, rest in (word.partition("=") for word in names.split())
    }


def spellings(name: str) -> list[tuple[str, bool]]:
    """The switches that `name` could stand for, and whether it turns each on."""
    found = [(name, True)]
    if name.startswith("--no-"):
        found.append(("--" + name.removeprefix("--no-"), False))
    plain, is_on = found[-1]
    for prefix, opposite in ("--enable-", "--disable-"), ("--disable-", "--enable-"):
        if plain.startswith(prefix):
            found.append((opposite + plain.removeprefix(prefix), not is_on))
    return found


def as_flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


class Translation:
    """It gathers refusals and raises none, so that a user hears of them all at once."""

    def __init__(self) -> None:
        self.settings: Settings = {}
        self.sources: dict[str, str] = {}  # the option that each setting came from
        self.refusals: list[OptionError] = []
        self._ignored: dict[str, list[str]] = {}  # names by reason; a value may be a secret
        self._substituted: dict[str, list[str]] = {}

    @property
    def notices(self) -> list[str]:
        ignored = [f"ignoring {', '.join(names)}: {why}" for why, names in self._ignored.items()]
        return ignored + [f"{', '.join(names)}: {it}" for it, names in self._substituted.items()]

    def add(self, name: str, rule: Rule, value: Any, within: str = "") -> None:
        try:
            outcome = rule(value)
        except ValueError as error:
            outcome = Refusal(str(error))
        if isinstance(outcome, Substitute):
            self._substituted.setdefault(outcome.effect, []).append(name)
            outcome = outcome.settings
        if isinstance(outcome, Notice):
            self._ignored.setdefault(outcome.reason, []).append(name)
        elif isinstance(outcome, Refusal):
            self.refusals.append(OptionError(f"{within}{name}: {outcome.advice}", name))
        elif not within and "model" in outcome.keys() & self.settings.keys():
            self.refuse(name, "the model is named twice; give one")
        else:
            self.settings = merged(self.settings, outcome)
            self.sources = dict.fromkeys(outcome, name) | self.sources

    def refuse(self, name: str, advice: str) -> None:
        self.refusals.append(OptionError(f"{name}: {advice}", name))

    def add_keywords(
        self, given: Mapping[str, Any], own: Collection[str], *sections: str, within: str = ""
    ) -> None:
        """One of `own` passes as it is, unless the table reads its value."""
        table = entries(*sections)
        for key, value in given.items():
            found = next((it for it in spellings(as_flag(key)) if it[0] in table), None)
            if found and value is not None:
                self.add(key, table[found[0]].rule, value if found[1] else not value, within)
            elif key in own and value is not None:
                self.settings = merged(self.settings, {key: value})
            elif not found and key not in own:
                hint = suggestion(key, [*own, *(_as_keywords(it) for it in table)])
                hint = hint or "; docs/options.md lists the options"
                self.refusals.append(OptionError(f"{within}unknown option {brief(key)}{hint}", key))

    def finish(self) -> None:
        """Once an engine's options have all been added."""
        self.settings, refusals = values.combined(self.settings)
        for key, advice in refusals.items():
            self.refuse(self.sources[key], advice)
        given = self.settings.get("speculative_config")
        if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
            outer, sources, self.settings = self.settings, self.sources, {}
            self.add_keywords(
                given, _DRAFTING_KEYS, "speculative_config", within="speculative_config: "
            )
            self.settings, self.sources = outer | {"speculative_config": self.settings}, sources

    def announce(self) -> None:
        """For a caller in Python: raises the refusals as one error, or logs the notices."""
        if self.refusals:
            message = ". ".join(_as_keywords(str(it)) for it in self.refusals)
            raise OptionError(message, self.refusals[0].option)
        for notice in self.notices:
            log_once(_as_keywords(notice))


def adopted(given: Mapping[str, Any], own: Collection[str], section: str) -> Settings:
    """The keywords of one call in Python, without those of other engines."""
    translation = Translation()
    translation.add_keywords(given, own, section)
    translation.announce()
    return translation.settings


@functools.cache
def log_once(notice: str) -> None:
    """A script may make its options anew for each of a million prompts."""
    _log.warning("%s", notice)


def _as_keywords(message: str) -> str:
    return _FLAG.sub(lambda flag: flag[1].replace("-", "_"), message)
