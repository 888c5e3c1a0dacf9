"""`forerun chat`."""

import dataclasses
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from forerun.cli import flags, terminal
from forerun.cli.loading import load
from forerun.cli.printer import ReplyPrinter
from forerun.cli.prompts import Framing, Message, require_text, require_utf8
from forerun.config import EngineConfig, SamplingParams
from forerun.config.defaults import Defaults
from forerun.errors import ContextError, PromptError

if TYPE_CHECKING:
    from forerun.driver import Driver

COMMANDS = "/clear starts over, and /exit or Ctrl-D ends the chat"


def chat(
    params: SamplingParams,
    config: EngineConfig,
    defaults: Defaults,
    system: flags.System = None,
    thinking: flags.Thinking = None,
    as_json: flags.AsJson = False,
    show_drafts: flags.ShowDrafts = False,
) -> None:
    """Hold a conversation, one line to a turn."""
    framing = Framing(system)
    with load(config, dataclasses.replace(defaults, thinking=thinking)) as driver:
        _converse(driver, params, framing, as_json, show_drafts)


def _converse(
    driver: "Driver", params: SamplingParams, framing: Framing, as_json: bool, show_drafts: bool
) -> None:
    interactive = sys.stdin.isatty()
    history: list[Message] = []
    failed = False
    for line in _typed_lines() if interactive else _piped_lines():
        word = line.strip()
        if word == "/exit":
            break
        if word == "/clear":
            history = []
            continue
        if not word:
            continue
        reply = ReplyPrinter(show_drafts)
        asked = [*history, {"role": "user", "content": line}]
        try:
            if re.fullmatch("/[a-z?]+", word):
                raise PromptError(f"there is no command {word}; {COMMANDS}")
            require_utf8(line, "the message")
            reply.print(driver, framing.conversation(asked), params, as_json)
        except PromptError as error:
            crowded = history and isinstance(error, ContextError)
            terminal.error(f"{error}{'; /clear forgets the earlier turns' if crowded else ''}")
            failed = True
            continue
        except KeyboardInterrupt:
            if not interactive:
                raise
            terminal.write("\n")
            terminal.note("stopped")
            if not reply.text:
                continue
        history = [*asked, {"role": "assistant", "content": reply.text}]
    # A script must learn that a turn was skipped. A person has seen it and moved on.
    raise typer.Exit(1 if failed and not interactive else 0)


def _typed_lines() -> Iterator[str]:
    import readline

    readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
    terminal.note(f"{COMMANDS}. Ctrl-C stops a reply.")
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # input() would put its prompt among the replies
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except EOFError:
            terminal.note("")
            return


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer):
        if not number:
            require_text(line, "stdin")
        yield line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
