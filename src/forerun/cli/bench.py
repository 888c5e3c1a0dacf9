"""`forerun bench`."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import jsontext, results, terminal
from forerun.cli.loading import load
from forerun.cli.prompts import Framing
from forerun.cli.rows import Case, read_cases
from forerun.config import EngineConfig, SamplingParams
from forerun.config.checks import brief, integer
from forerun.config.defaults import Defaults
from forerun.errors import OptionError, PromptError, needing_extra

if TYPE_CHECKING:
    from forerun.driver import Driver
    from forerun.engine.request import Request

OWN_PROMPTS = Path(__file__).parents[1] / "bench" / "prompts.jsonl"
MAX_TOKENS = 96


def bench(
    params: SamplingParams,
    config: EngineConfig,
    defaults: Defaults,
    prompts: Annotated[
        str | None,
        typer.Option(
            "--prompts", metavar="FILE", help="Prompts as JSON lines. [default: ten of its own]"
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            "--limit", metavar="N", help="Use N prompts, taken evenly from the categories."
        ),
    ] = None,
    concurrency: Annotated[
        int, typer.Option("--concurrency", metavar="N", help="Requests that run at once.")
    ] = 1,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    plot: Annotated[
        str | None,
        typer.Option("--plot", metavar="FILE", help="Also save a chart, such as speed.png."),
    ] = None,
) -> None:
    """Compare plain and speculative decoding on this machine: greedy, 96 tokens, unless set."""
    integer(1, config.max_num_seqs)("--concurrency", concurrency)
    if limit is not None:
        integer(1)("--limit", limit)
    save_plot = _plotter(plot) if plot is not None else None
    params = dataclasses.replace(
        params,
        temperature=params.temperature or 0,
        max_tokens=max(MAX_TOKENS, params.min_tokens)
        if params.max_tokens is None
        else params.max_tokens,
    )
    cases = read_cases(
        str(OWN_PROMPTS) if prompts is None else prompts, params, Framing(None, raw)
    )[:limit]
    with load(config, defaults) as driver:
        report = {
            "model": config.model,
            **({"lora": config.lora} if config.lora else {}),
            "quantization": config.quantization,
            "isa": driver.isa,
            "concurrency": concurrency,
            **_measure(driver, _distinct_requests(driver, cases), concurrency),
        }
    from forerun.bench.report import render

    terminal.write(jsontext.line(report) if as_json else render(report))
    if save_plot:
        save_plot(report)
    raise typer.Exit(0 if report["identical"] else 1)


def _distinct_requests(driver: "Driver", cases: Sequence[Case]) -> list[tuple[str, "Request"]]:
    requests: dict[tuple[int, ...], tuple[str, Request]] = {}
    for case in cases:
        try:
            request = driver.prepare(case.prompt, case.params)
        except PromptError as error:
            raise PromptError(f"line {case.line} of the prompts: {error}") from None
        requests.setdefault(request.prompt_ids, (case.category, request))
    if repeats := len(cases) - len(requests):
        terminal.note(
            f"left out {results.count(repeats, 'repeated prompt')}, which would be replayed"
        )
    return list(requests.values())


def _measure(
    driver: "Driver", requests: Sequence[tuple[str, "Request"]], concurrency: int
) -> dict[str, Any]:
    from forerun.bench.ab import ABBenchmark
    from forerun.bench.report import summarize

    benchmark = ABBenchmark(driver.engine, driver.processor.tokenizer)
    rounds = []
    with terminal.progress("Measuring") as advance:
        for start in range(0, len(requests), concurrency):
            advance(start, len(requests))
            categories, together = zip(*requests[start : start + concurrency], strict=True)
            rounds.append(
                (categories[0] if len(set(categories)) == 1 else "mixed", benchmark.run(together))
            )
    return summarize(rounds)


def _plotter(path: str) -> Callable[[dict[str, Any]], None]:
    """Checks now what would otherwise fail after the whole run."""
    with needing_extra("plot", "--plot", OptionError):
        from forerun.bench import plot
    if Path(path).suffix[1:].lower() not in plot.FORMATS:
        raise OptionError(f"--plot needs a name that ends in .png, .svg or .pdf, not {brief(path)}")
    if not Path(path).parent.is_dir():
        raise OptionError(f"--plot: there is no folder {brief(str(Path(path).parent))}")
    return lambda report: plot.save(report, path)
