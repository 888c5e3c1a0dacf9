"""`forerun cache`."""

import time
from typing import Annotated

import typer

from forerun.cli import results, terminal
from forerun.config.weight_cache import GUESSES_SUFFIX, WeightCache


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete them all. Running models are not disturbed.")
    ] = False,
    weight_cache_dir: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="[default: ~/.cache/forerun/weights]")
    ] = None,
) -> None:
    """List or clear the packed weights that make a second start quick."""
    from forerun.models.packed.store import Store

    settings = WeightCache.of(None, weight_cache_dir, None)
    entries = (store := Store(settings.folder, settings.max_bytes)).entries()
    size = sum(it.bytes for it in entries)
    total = f"{results.count(len(entries), 'model')}, {size / 1e9:.2f} GB"
    if tables := list(store.folder.glob(f"{'[0-9a-f]' * 64}{GUESSES_SUFFIX}")):
        total += f", and {results.count(len(tables), 'primed table')}"
    if clear:
        store.clear()
        for table in tables:
            table.unlink(missing_ok=True)
        return terminal.note(f"deleted {total}, from {store.folder}")
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used_at))
        model, format, isa = (str(entry.label.get(it, "?")) for it in ("model", "format", "isa"))
        line = f"{entry.bytes / 1e9:6.2f} GB  {'in use' if entry.is_in_use else used:16}"
        line += f"  {format:9}  {isa:8}  {model}"
        terminal.write(f"{line.encode(errors='backslashreplace').decode()}\n")
    terminal.note(f"{total}, in {store.folder}{'' if settings.is_on else '; the cache is off'}")
