"""`forerun prime`."""

from typing import Annotated, Any

import typer

from forerun.cli import flags, interrupts, results, terminal
from forerun.config import EngineConfig
from forerun.config.checks import number
from forerun.config.weight_cache import WeightCache
from forerun.errors import ForerunError, OptionError


def prime(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The model to guess for.")],
    minutes: Annotated[float, typer.Option(metavar="N", help="The most time to write for.")] = 5,
    quantization: Annotated[
        str | None, typer.Option(metavar="int8|int4", help="The model's format while it writes.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where it runs.")] = "auto",
    threads: flags.Threads = None,
    revision: flags.Revision = None,
    weight_cache_dir: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="[default: ~/.cache/forerun/weights]")
    ] = None,
) -> None:
    """Note what a model usually writes, so that later runs of it draft better."""
    seconds = 60 * number(0.001, 1e6)("--minutes", minutes)
    given: dict[str, Any] = {"device": device, "threads": threads, "revision": revision}
    given |= {"quantization": quantization, "weight_cache_dir": weight_cache_dir}
    config = EngineConfig(model=model, **given)
    if not (cache := WeightCache.of(None, config.weight_cache_dir, None)).is_on:
        raise OptionError("the table is kept in the weight cache, which is off")
    from forerun.models.disk.private import make_private
    from forerun.training import priming

    if fault := make_private(cache.folder):
        raise ForerunError(f"the weight cache {cache.folder} {fault}")
    interrupts.make_catchable()
    with terminal.progress("Priming") as advance:
        path, tokens = priming.prime(config, cache.folder, seconds, advance)
    terminal.note(f"saved the guesses from {results.count(tokens, 'token')} as {path}")
