"""`forerun train-head`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import flags, interrupts, terminal
from forerun.cli.prompts import Framing
from forerun.cli.rows import read_cases
from forerun.config import EngineConfig, SamplingParams
from forerun.config.checks import number, one_of
from forerun.config.speculative import format_or_none
from forerun.errors import needing_extra

if TYPE_CHECKING:
    from forerun.training.job import Prompts, Report

_MIN_TIMED = 32  # tokens


def train_head(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The model to draft for.")],
    output: Annotated[
        Path, typer.Option(metavar="FOLDER", help="A new folder, or one to resume in.")
    ],
    kind: Annotated[
        str | None,
        typer.Option(
            metavar="mtp|block", help="A token a pass, or DFlash's. [default: as before, or mtp]"
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(
            metavar="N", help="The time for all of it, over all runs. [default: as before, or 60]"
        ),
    ] = None,
    prompts: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Rows as for bench. [default: the model writes them]"),
    ] = None,
    held_out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Prompts to measure on, and never train on.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template for the files.")] = False,
    max_data_gb: Annotated[
        float, typer.Option(metavar="N", help="The most disk that recorded states may take.")
    ] = 16,
    quantization: Annotated[
        str, typer.Option(metavar="int8|int4|none", help="The model's format while it runs.")
    ] = "int8",
    device: Annotated[str, typer.Option(metavar="NAME", help="Where it runs and trains.")] = "auto",
    threads: flags.Threads = None,
    revision: flags.Revision = None,
    lora: Annotated[
        str | None, typer.Option(metavar="ADAPTER", help="A LoRA adapter to merge into the model.")
    ] = None,
) -> None:
    """Train a draft head on the model's own replies, for use with --draft."""
    from forerun.training.clock import Clock
    from forerun.training.folder import Folder, kind_of

    folder = Folder(output)
    stored = folder.stored_config() or {}
    before = stored.get("minutes", 60)
    kind = one_of("mtp", "block")("--kind", kind_of(stored) if kind is None else kind)
    clock = Clock(60 * number(0.01, 1e6)("--minutes", before if minutes is None else minutes))
    max_bytes = 1e9 * number(0.0001, 1e6)("--max-data-gb", max_data_gb)
    format = format_or_none("--quantization", quantization)
    settings: dict[str, Any] = {"quantization": None if format == "none" else format}
    config = EngineConfig(
        model=model, device=device, threads=threads, revision=revision, lora=lora, **settings
    )
    to_learn, to_measure = _read(prompts, raw), _read(held_out, raw)
    with needing_extra("train", "train-head"):
        from forerun.training.job import Job

    def note(message: str) -> None:
        terminal.note(f"{message}; {clock.describe()}")

    interrupts.make_catchable()
    try:
        report = Job(config, folder, clock, note).run(to_learn, to_measure, max_bytes, kind)
    except KeyboardInterrupt:
        terminal.note("stopped; the same command resumes")
        raise
    terminal.write(_render(report, output))


def _read(source: str | None, raw: bool) -> "Prompts":
    cases = read_cases(source, SamplingParams(), Framing(None, raw)) if source is not None else []
    return {f"{source}, line {case.line}": case.prompt for case in cases}


def _render(report: "Report", output: Path) -> str:
    from forerun.training.acceptance import share

    lines = [
        f"Drafts kept, greedy, in {report.tokens} tokens of {report.prompts} held-out replies:",
        "depth  trainer  engine",
    ]
    for depth, counts in report.engine.by_depth.items():
        lines.append(f"{depth:5}  {share(report.trainer[depth]):>7}  {share(counts):>6}")
    speedup, timed = report.engine.speedup, report.engine.timed_tokens
    figure = f"{speedup:.2f}x on {timed} tokens" if timed >= _MIN_TIMED else "no time to measure"
    lines.append(f"Speed-up over plain decoding, with --draft {output}: {figure}")
    return "\n".join(lines) + "\n"
