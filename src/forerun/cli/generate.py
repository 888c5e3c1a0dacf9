"""`forerun generate`."""

import dataclasses
import sys
from typing import Annotated

import typer

from forerun.cli import batch, flags, loading, terminal
from forerun.cli.loading import load
from forerun.cli.printer import ReplyPrinter
from forerun.cli.prompts import Framing, require_text, require_utf8
from forerun.config import EngineConfig, SamplingParams
from forerun.config.defaults import Defaults
from forerun.errors import OptionError


def generate(
    params: SamplingParams,
    config: EngineConfig,
    defaults: Defaults,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help='Read from stdin if absent or "-".')
    ] = None,
    system: flags.System = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    thinking: flags.Thinking = None,
    as_json: flags.AsJson = False,
    show_drafts: flags.ShowDrafts = False,
    source: Annotated[
        str | None,
        typer.Option("--input", metavar="FILE", help='Prompts as JSON lines; "-" is stdin.'),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option("--output", metavar="FILE", help="The results of --input. [default: stdout]"),
    ] = None,
    replicas: loading.Replicas = None,
    ray_address: loading.RayAddress = None,
) -> None:
    """Answer one prompt, or a file of them."""
    framing, scale = Framing(system, raw), loading.Scale.of(replicas, ray_address)
    if raw and thinking is not None:
        raise OptionError("--thinking is a switch in the chat template, which --raw leaves out")
    defaults = dataclasses.replace(defaults, thinking=thinking)
    if source is not None:
        if prompt is not None:
            raise OptionError("give either PROMPT or --input, not both")
        if show_drafts:
            raise OptionError(
                "--show-drafts colours one reply; with --input, see each row's metrics"
            )
        target = "-" if target is None else target
        failures = batch.run(config, defaults, scale, params, framing, source, target)
        raise typer.Exit(1 if failures else 0)
    if scale:
        raise OptionError("--replicas needs --input; a single reply runs on one engine")
    if target is not None:
        raise OptionError("--output needs --input; redirect stdout to save a single reply")
    text = _read_stdin(raw) if prompt is None or prompt == "-" else prompt
    framed = framing.text(require_utf8(text, "the prompt"))
    with load(config, defaults) as driver:
        ReplyPrinter(show_drafts).print(driver, framed, params, as_json)


def _read_stdin(raw: bool) -> str:
    if sys.stdin.isatty():
        terminal.note("Type the prompt, then Enter and Ctrl-D.")
    require_text(given := sys.stdin.buffer.read(), "stdin")
    text = given.decode("utf-8-sig", "surrogateescape")
    # The newline that ends a file or an `echo` is no part of a message. Raw text stays exact.
    return text if raw else text.removesuffix("\n").removesuffix("\r")
