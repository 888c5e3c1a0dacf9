"""Loads an engine or starts replicas. No command imports either until its options are checked."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from forerun.cli import advice, interrupts, memory, results, terminal
from forerun.config import EngineConfig
from forerun.config.defaults import Defaults
from forerun.config.foreign.names import explaining_name
from forerun.errors import OptionError, needing_extra

if TYPE_CHECKING:
    from forerun.driver import Driver
    from forerun.engine.request import InputProcessor
    from forerun.replicas.driver import ReplicaDriver
    from forerun.replicas.relay import Relay

Replicas = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=1024, help="Run N engines, on Ray.")
]
RayAddress = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="The Ray cluster for them. [default: a private one]"),
]

_THINKING_SWITCH = re.compile(r"enable_thinking|reasoning_effort|\b(if|not|and|or) thinking\b")
_ROW_GAP_SECONDS = 2.0  # nobody watches a row grow, and a lost replica costs only this much work


@contextlib.contextmanager
def load(config: EngineConfig, defaults: Defaults) -> Iterator["Driver"]:
    from forerun.driver import Driver

    interrupts.make_catchable()
    with terminal.progress("Loading") as advance:
        driver = Driver(config, on_load=advance, defaults=defaults)
    memory.settle()
    with contextlib.closing(driver):
        advice.note_unquantized(driver.engine.runner, config)
        _note_missing_switch(driver.processor)
        yield driver


def _note_missing_switch(processor: "InputProcessor") -> None:
    if (thinking := processor.defaults.thinking) is None:
        return
    if not _THINKING_SWITCH.search(processor.tokenizer.template.source(with_tools=False)):
        hint = "" if thinking else "; --thinking-token-budget 0 ends a thought at once"
        terminal.note(f"the model's chat template has no switch for thinking{hint}")


class Scale(NamedTuple):
    replicas: int
    address: str | None

    @classmethod
    def of(cls, replicas: int | None, address: str | None) -> "Scale | None":
        if replicas is None and address is not None:
            raise OptionError("--ray-address needs --replicas")
        if address == "" or address == "local":
            raise OptionError("--ray-address must name a cluster; leave it out for a private one")
        if address and "://" in address:  # Ray Client, which cannot stream, or the dashboard
            raise OptionError(
                "--ray-address takes the head node's HOST:PORT, or auto, and no URL; "
                "run the command on a node of the cluster"
            )
        return cls(replicas, address) if replicas else None

    @contextlib.contextmanager
    def frontend(
        self, config: EngineConfig, max_queued: int, template: str | None = None, gap: float = 0.0
    ) -> Iterator[tuple["Relay", "InputProcessor"]]:
        from forerun.replicas import cluster

        memory.settle()
        cluster.check_device(config.device)
        cluster.prepare(self.address)
        with needing_extra("ray", "--replicas"):
            from forerun.replicas.frontend import open_frontend
        interrupts.make_catchable()  # a cluster would keep replicas that were not taken down
        terminal.note(f"starting {results.count(self.replicas, 'replica')}")
        with (
            explaining_name(config.model),
            contextlib.redirect_stdout(sys.stderr),  # Ray prints its alerts, among the results
            open_frontend(config, *self, max_queued, template, gap) as opened,
        ):
            yield opened

    @contextlib.contextmanager
    def driver(self, config: EngineConfig, defaults: Defaults) -> Iterator["ReplicaDriver"]:
        with self.frontend(config, sys.maxsize, gap=_ROW_GAP_SECONDS) as (relay, processor):
            from forerun.replicas.driver import ReplicaDriver

            _note_missing_switch(processor := processor.with_defaults(defaults))
            yield ReplicaDriver(relay, processor, 2 * self.replicas * config.max_num_seqs)
