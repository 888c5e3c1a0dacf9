"""Rewrites a command line that has other engines' flags as one with only Forerun's."""

import json
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forerun.cli import config_file, flags, jsontext
from forerun.config import SamplingParams
from forerun.config.checks import brief, merged, suggestion
from forerun.config.defaults import Defaults
from forerun.config.foreign import rules
from forerun.config.foreign.translation import Entry, Translation, as_flag, entries, spellings
from forerun.errors import OptionError

_NUMBER = re.compile(r"-[\d.]+")
_OWN_JSON = ("--speculative-config", "--hf-overrides")
_NAMING_THE_MODEL = {"--model", "-m", "--hf-repo", "-hf", "-hfr", "--model-url", "-mu"}


class Refused(Exception):
    """Its arguments are an `OptionError` for each flag that is refused."""


class Rewritten(NamedTuple):
    arguments: list[str]
    defaults: Defaults
    notices: list[str]


def rewrite(command: str, own: Mapping[str, bool], arguments: Sequence[str]) -> Rewritten:
    """`own` says of each of the command's flags whether it takes a value."""
    line = _Line(command, own)
    line.read(arguments)
    if line.config is not None:  # read again behind the file's flags, so that the line's own win
        path, line = line.config, _Line(command, own)
        line.read_file(path)
        line.read(arguments)
    if {"-h", "--help"} & {*line.kept}:
        return Rewritten(["--help"], Defaults(), [])
    translation = line.translate()
    settings, translated = translation.settings, []
    model = [settings.pop("model")] if "model" in settings else []
    for key in [key for key in settings if as_flag(key) in own]:
        translated += _spelled(as_flag(key), own[as_flag(key)], settings.pop(key))
    variables = {key: str(settings.pop(key)) for key in [*settings] if key.startswith("HF_")}
    defaults = Defaults.take(translation)
    for key in settings:
        is_per_request = key in flags.FLAGS[SamplingParams]
        advice = f"give {key} in each request" if is_per_request else "leave it out"
        translation.refuse(translation.sources[key], f"{command} has no such setting; {advice}")
    if translation.refusals:
        raise Refused(*translation.refusals)
    os.environ.update(variables)  # the hub's client is imported later, and reads them then
    rewritten = [*translated, *line.kept, "--", *model, *line.positional]
    return Rewritten(rewritten, defaults, translation.notices)


class _Line:
    def __init__(self, command: str, own: Mapping[str, bool]) -> None:
        self.kept: list[str] = []  # the command's own flags, for typer
        self.positional: list[str] = []
        self.config: str | None = None
        self._own = {**own, "--config": True}
        self._model_in_file: list[str] = []
        foreign = entries("vLLM and FastDeploy", "llama.cpp").items()
        self._table = {name: entry for name, entry in foreign if name not in own}
        self._table |= entries("own", "serve") if command == "serve" else entries("own")
        self._given: dict[str, tuple[Entry, Any]] = {}  # by name, of which the last use counts
        self._translation = Translation()

    def read(self, arguments: Sequence[str]) -> None:
        words = deque(arguments)
        while words:
            word = words.popleft()
            if word == "--":
                self.positional += words
                break
            if _is_flag(word):
                self._read_flag(word, words)
            else:
                self.positional.append(word)

    def read_file(self, path: str) -> None:
        try:
            given = config_file.read_flags(path)
        except ValueError as error:
            return self._translation.refuse("--config", str(error))
        for name, values in given.items():
            entry = self._table.get(name.replace("_", "-"))
            if isinstance(values, bool):
                switch = name if values else f"--no-{name[2:]}"
                self.read([f"{name}={json.dumps(values)}" if entry else switch])
            elif name == "--model":
                self._model_in_file = values[:1]
            elif entry and entry.takes == "=..." and values:
                self.read([name, *values])
            elif entry and len(values) != 1:
                self.read([f"{name}={json.dumps(values)}"])
            else:
                self.read([f"{name}={value}" for value in values])

    def translate(self) -> Translation:
        translation = self._translation
        if not self.positional and not self._given.keys() & _NAMING_THE_MODEL:
            # As in `--served-model-name NAME MODEL`, where the flag took one word too many.
            lists = (value for entry, value in self._given.values() if entry.takes == "=...")
            spare: list[str] = next((values for values in lists if values[1:]), [])
            self.positional = self._model_in_file or ([spare.pop()] if spare else [])
        for name, (entry, value) in self._given.items():
            translation.add(name, entry.rule, value)
        if "model" not in translation.settings and self.positional:
            translation.settings["model"] = self.positional.pop(0)
        translation.settings["keeps_lora"] = any(it.startswith("--lora=") for it in self.kept)
        translation.finish()
        return translation

    def _read_flag(self, word: str, words: deque[str]) -> None:
        typed, has_value, attached = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        name, *path = [typed] if typed in self._table else typed.split(".")
        name = name.replace("_", "-")
        found = (it for it in spellings(name) if it[0] in self._table or it[0] in self._own)
        known, is_on = next(found, (None, True))
        entry = self._table.get(known or "")
        takes_value = bool(entry.takes) if entry else self._own.get(known or "", False)
        if known is None or (takes_value and known != name) or (path and not entry):
            hint = suggestion(name, self._own) or suggestion(name, self._table)
            self._translation.refusals.append(OptionError(f"no such flag: {brief(typed)}{hint}"))
        elif takes_value and not (has_value or words):
            self._translation.refuse(name, "it needs a value")
        elif name == "--config":
            self.config = attached if has_value else words.popleft()
        elif entry is None:
            value = [attached] if has_value else [words.popleft()] if takes_value else []
            self.kept.append("=".join([known if is_on else f"--no-{known[2:]}", *value]))
        elif not takes_value:
            is_followed = not has_value and words and words[0].lower() in (*rules.TRUTHS, "auto")
            said = words.popleft() if is_followed else attached
            self._given[name] = entry, rules.TRUTHS.get(said.lower(), True) == is_on
        elif entry.takes == "=...":
            values = [attached if has_value else words.popleft()]
            while not has_value and words and not _is_flag(words[0]):
                values.append(words.popleft())
            self._given[name] = entry, values
        else:
            self._store(name, path, entry, attached if has_value else words.popleft())

    def _store(self, name: str, path: list[str], entry: Entry, text: str) -> None:
        """vLLM lets `--flag.key value` stand for a key of the flag's JSON."""
        if path:
            earlier = rules.literal(self._given.get(name, (entry, {}))[1])
            key = rules.nested(path, rules.literal(text))
            text = json.dumps(merged(earlier, key) if isinstance(earlier, dict) else key)
        try:
            self._given[name] = entry, jsontext.parse(text) if name in _OWN_JSON else text
        except ValueError as error:
            self._translation.refuse(name, str(error))


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-" and not _NUMBER.fullmatch(word)


def _spelled(flag: str, takes_value: bool, value: Any) -> list[str]:
    if not takes_value:
        return [flag if value else f"--no-{flag[2:]}"]
    if isinstance(value, list) and flag == "--served-model-name":
        return [f"{flag}={each}" for each in value]
    return [f"{flag}={value if isinstance(value, str) else json.dumps(value)}"]
