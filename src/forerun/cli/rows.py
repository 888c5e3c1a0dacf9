"""A file of prompts, one to a line."""

import dataclasses
import io
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO, cast

from forerun.cli import jsontext, rows
from forerun.cli.prompts import Framing, require_text, require_utf8
from forerun.config import SamplingParams
from forerun.config.checks import brief, suggestion
from forerun.errors import OptionError, PromptError

_PROMPTS = ("prompt", "messages", "prompt_token_ids")
_OPTIONS = tuple(field.name for field in dataclasses.fields(SamplingParams))
_FIELDS = ("id", *_PROMPTS, *_OPTIONS)
_ROW_START = re.compile(rb'(\xef\xbb\xbf)?\s*[{"][^\0]{3}')


def open_lines(source: str) -> TextIO:
    file = sys.stdin.fileno() if source == "-" else source
    return open(file, encoding="utf-8", errors="surrogateescape", closefd=source != "-")


def require_rows(lines: TextIO, source: str) -> None:
    """Refuses a file that is not text. In one that starts as a row does, a NUL is a bad row."""
    start = cast(io.BufferedReader, lines.buffer).peek()
    if not _ROW_START.match(start):
        require_text(start, "stdin" if source == "-" else source)


def numbered(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff").rstrip()  # joined files have a mark at each seam
        if line:
            yield number, line


def preview(lines: TextIO) -> Iterator[tuple[int, str]]:
    """The rows of a file that can seek, which is then back where it was."""
    start = lines.tell()
    yield from numbered(lines)
    lines.seek(start)


def parse(line: str) -> dict[str, Any]:
    """The row's fields, less the null ones: tables are exported with a null in each gap."""
    require_utf8(line, "the row")
    if line in ("[", "{"):
        raise PromptError("each row must be whole on one line, with no array around the rows")
    try:
        row = jsontext.parse(line)
    except ValueError as error:
        raise PromptError(str(error)) from None
    if isinstance(row, str):
        return {"prompt": row}
    if not isinstance(row, dict):
        raise PromptError(f"a row must be a JSON object or string, not {brief(row)}")
    return {key: value for key, value in row.items() if value is not None}


def interpret(
    row: dict[str, Any], defaults: SamplingParams, framing: Framing
) -> tuple[Any, SamplingParams]:
    """The row's prompt and options."""
    for key in row:
        if key not in _FIELDS:
            hint = suggestion(key, _FIELDS) or "; put data of your own in 'id'"
            raise OptionError(f"unknown field {brief(key)}{hint}", key)
    given = {key: _whole(row[key]) for key in _OPTIONS if key in row}
    params = dataclasses.replace(defaults, **given)
    match [(key, row[key]) for key in _PROMPTS if key in row]:
        case [("prompt", str(text))]:
            return framing.text(text), params
        case [("prompt", other)]:
            raise PromptError(f"prompt must be a string, not {brief(other)}")
        case [("messages", messages)]:
            return framing.conversation(messages), params
        case [("prompt_token_ids", ids)]:
            return {"prompt_token_ids": ids}, params
    raise PromptError("a row must have exactly one of prompt, messages and prompt_token_ids")


def _whole(value: Any) -> Any:
    """pandas writes 40 as 40.0 in a column with gaps. From 2**53 on, it may have lost digits."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


class Case(NamedTuple):
    line: int
    category: str
    prompt: Any
    params: SamplingParams


def read_cases(source: str, params: SamplingParams, framing: Framing) -> list[Case]:
    """One from each category in turn, so that any first few are a fair sample."""
    cases = []
    with rows.open_lines(source) as lines:
        rows.require_rows(lines, source)
        for number, line in rows.numbered(lines):
            try:
                row = rows.parse(line)
                category = " ".join(str(row.pop("category", "prompts")).split())
                cases.append(
                    Case(number, category, *rows.interpret(_first_turn(row), params, framing))
                )
            except (PromptError, OptionError) as error:
                raise PromptError(f"{source}, line {number}: {error}") from None
    if not cases:
        raise PromptError(f"{source} holds no prompts")
    seen: Counter[str] = Counter()
    turns = {}
    for case in cases:
        turns[case.line] = seen[case.category]
        seen[case.category] += 1
    return sorted(cases, key=lambda case: turns[case.line])


def _first_turn(row: dict[str, Any]) -> dict[str, Any]:
    """Also takes the prompts of Spec-Bench, MT-Bench and OpenAI's batches, without the rest."""
    match row:
        case {"body": {"messages": messages} | {"input": list(messages)}}:
            return {"messages": messages}
        case {"body": {"prompt": text} | {"input": text}}:
            return {"prompt": text}
        case {"turns": [first, *_]}:
            return {"prompt": first}
        case {"turns": other}:
            raise PromptError(f"turns must be a list of texts, not {brief(other)}")
    return row
