"""Runs one prompt and prints its reply, with `--show-drafts` in the colours of its drafters."""

import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any

from forerun.cli import jsontext, results, terminal
from forerun.config import SamplingParams
from forerun.outputs import Delta, Metrics

_CODES = {"ngram": 32, "suffix": 36, "recycle": 33, "primed": 93, "prediction": 34, "grammar": 31}
_MODEL_CODE = 35  # a draft model or a head; an engine has one at most


if TYPE_CHECKING:
    from forerun.driver import Driver


def _paint(delta: Delta) -> str:
    pieces = zip(delta.token_texts, delta.token_drafters, strict=True)
    return "".join(_coloured(terminal.escape(text), drafter) for text, drafter in pieces)


def _legend(metrics: Metrics, in_colour: bool) -> str:
    parts = [
        f"{_coloured(name, name if in_colour else None)} {counts.accepted} of {counts.drafted}"
        for name, counts in sorted(metrics.by_drafter.items())
    ]
    return f"drafts kept: {', '.join(parts) or 'none were made'}"


def _coloured(text: str, drafter: str | None) -> str:
    return f"\x1b[{_CODES.get(drafter, _MODEL_CODE)}m{text}\x1b[0m" if drafter and text else text


class ReplyPrinter:
    """`text` is the first choice so far, and stays readable after an interrupt."""

    def __init__(self, show_drafts: bool) -> None:
        self._show_drafts = show_drafts
        self.text = ""

    def print(self, driver: "Driver", prompt: Any, params: SamplingParams, as_json: bool) -> None:
        from forerun.engine.replies import prepare_reply  # too slow to load for --help

        as_json |= params.logprobs is not None or params.prompt_logprobs is not None
        request, read = prepare_reply(driver.processor, prompt, params)
        if not as_json:
            terminal.write(_heading(0, params.n))
        with closing(driver.run([request])) as deltas:
            for delta in map(read, deltas):
                result = delta.result
                if delta.index == 0:
                    self.text += delta.text
                    if not as_json:
                        painted = self._show_drafts
                        terminal.write(_paint(delta) if painted else delta.text, escaped=painted)
        assert result is not None
        if as_json:
            terminal.write(jsontext.line(results.as_row(result)))
        else:
            terminal.write("\n")
            for output in result.outputs[1:]:
                terminal.write(f"{_heading(output.index, params.n)}{output.text}\n")
        if self._show_drafts:
            print(_legend(result.metrics, sys.stderr.isatty()), file=sys.stderr)
        terminal.note(results.summary(result, driver.isa))


def _heading(index: int, choices: int) -> str:
    return f"--- choice {index + 1} of {choices} ---\n" if choices > 1 else ""
