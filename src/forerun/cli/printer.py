"""Runs one prompt and prints its reply."""

import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any

from forerun.cli import colours, jsontext, results, terminal
from forerun.config import SamplingParams
from forerun.logprobs import Unpacker

if TYPE_CHECKING:
    from forerun.driver import Driver


class ReplyPrinter:
    """`text` is the first choice so far, and stays readable after an interrupt."""

    def __init__(self, show_drafts: bool) -> None:
        self._show_drafts = show_drafts
        self.text = ""

    def print(self, driver: "Driver", prompt: Any, params: SamplingParams, as_json: bool) -> None:
        as_json |= params.logprobs is not None or params.prompt_logprobs is not None
        request = driver.prepare(prompt, params)
        if not as_json:
            terminal.write(_heading(0, params.n))
        with closing(driver.run([request])) as deltas:
            for delta in map(Unpacker(), deltas):
                result = delta.result
                if delta.index == 0:
                    self.text += delta.text
                    if not as_json:
                        painted = self._show_drafts
                        terminal.write(
                            colours.paint(delta) if painted else delta.text, escaped=painted
                        )
        assert result is not None
        if as_json:
            terminal.write(jsontext.line(results.as_row(result)))
        else:
            terminal.write("\n")
            for output in result.outputs[1:]:
                terminal.write(f"{_heading(output.index, params.n)}{output.text}\n")
        if self._show_drafts:
            print(colours.legend(result.metrics, sys.stderr.isatty()), file=sys.stderr)
        terminal.note(results.summary(result, driver.isa))


def _heading(index: int, choices: int) -> str:
    return f"--- choice {index + 1} of {choices} ---\n" if choices > 1 else ""
