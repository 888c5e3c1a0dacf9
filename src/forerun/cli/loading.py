"""Loads the engine, which no command imports until its options have been checked."""

from typing import TYPE_CHECKING

from forerun.cli import interrupts, terminal
from forerun.config import EngineConfig

if TYPE_CHECKING:
    from forerun.driver import Driver


def load(config: EngineConfig) -> "Driver":
    from forerun.driver import Driver

    interrupts.make_catchable()
    with terminal.progress("Loading") as advance:
        return Driver(config, on_load=advance)
