"""Tidies a command's memory once its model has loaded."""

import gc


def settle() -> None:
    """Starts the collector, if `main` stopped it. What exists by now lives for ever."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
