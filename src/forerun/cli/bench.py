"""`forerun bench`."""

import dataclasses
import gc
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
from forerun.config.foreign.rules import literal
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
    threads: Annotated[
        str | None,
        typer.Option(
            "--threads",
            metavar="N,...",
            help="CPU threads; several give a curve. [default: the fast cores]",
        ),
    ] = None,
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
    configs = (
        [config] if threads is None else [_with_threads(config, it) for it in threads.split(",")]
    )
    for flag, value in ("--plot", plot), ("--prefix-cache-dir", config.prefix_cache_dir):
        if len(configs) > 1 and value is not None:
            raise OptionError(f"{flag} is for a single run; give one number to --threads")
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
    from forerun.bench.report import render, render_curve

    reports = []
    for own in configs:
        gc.collect()  # the last engine's memory and threads
        reports.append(report := _report(own, defaults, cases, concurrency))
        if as_json:
            terminal.write(jsontext.line(report))
    if not as_json:
        terminal.write(render(report) if len(reports) == 1 else render_curve(reports))
    if save_plot:
        save_plot(report)
    raise typer.Exit(0 if all(it["identical"] for it in reports) else 1)


def _with_threads(config: EngineConfig, count: str) -> EngineConfig:
    return dataclasses.replace(config, threads=literal(count))


def _report(
    config: EngineConfig, defaults: Defaults, cases: Sequence[Case], concurrency: int
) -> dict[str, Any]:
    from forerun.backends.cpu.limits import usable_cores

    with load(config, defaults) as driver:
        return {
            "model": config.model,
            **({"lora": config.lora} if config.lora else {}),
            "quantization": config.quantization,
            "isa": driver.isa,
            "threads": config.threads or usable_cores(),
            "concurrency": concurrency,
            **_measure(driver, _distinct_requests(driver, cases), concurrency),
        }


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
