"""Tidies a command's memory once its model has loaded."""

import contextlib
import gc


def settle() -> None:
    """Starts the collector, if `main` stopped it. What exists by now lives for ever."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    trim()


def trim() -> None:
    """glibc keeps what parsing a vocabulary and packing weights have freed, tens of megabytes."""
    import ctypes

    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
