"""One run of a job: whatever of the data, the training and the verdict is left to do."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from forerun.backends import open_backend
from forerun.backends.cpu.limits import usable_cores
from forerun.backends.torch.memory import DeviceMemory
from forerun.config import EngineConfig
from forerun.outputs import DraftCounts
from forerun.training import shards, verdict
from forerun.training.acceptance import acceptance, share
from forerun.training.block import BlockNetwork
from forerun.training.clock import Clock
from forerun.training.folder import Folder, TrainingError
from forerun.training.gathering import HELD_OUT, Gatherer
from forerun.training.network import Network
from forerun.training.replies import Sample
from forerun.training.stepping import SteppingNetwork
from forerun.training.target import Target
from forerun.training.trainer import Trainer, saved_seconds

Prompts = Mapping[str, Any]  # by where each came from

_NETWORKS: dict[str, type[Network]] = {"mtp": SteppingNetwork, "block": BlockNetwork}

# Shares of the time.
_HELD_OUT_SHARE, _FINISHED_SHARE = 0.08, 0.2  # at most; the second if only a verdict is left
_DATA_END = 0.5
_PROGRESS_SHARE = 0.03  # of the training, for measuring it
_TIMING_SHARE, _MAX_TIMING_SECONDS = 0.05, 30.0
_CHAIN_COST = 2.0  # a reply's time with the verdict's fixed chains, over its time in a plain batch


class Report(NamedTuple):
    trainer: dict[int, DraftCounts]
    engine: verdict.Verdict
    prompts: int
    tokens: int


class Job:
    def __init__(
        self, config: EngineConfig, folder: Folder, clock: Clock, note: Callable[[str], None]
    ) -> None:
        self._config, self._folder, self._clock, self._note = config, folder, clock, note
        timing = min(_TIMING_SHARE * clock.total, _MAX_TIMING_SECONDS)
        self._closing_seconds = timing + verdict.EXIT_SECONDS

    def run(
        self, prompts: Prompts, held_out: Prompts, max_bytes: float, kind: str = "mtp"
    ) -> Report:
        folder, network_type = self._folder, _NETWORKS[kind]
        backend = open_backend(self._config.device, self._config.threads)
        device = backend.device if isinstance(backend, DeviceMemory) else torch.device("cpu")
        torch.set_num_threads(self._config.threads or usable_cores())
        prompts, held_out = _set_apart(prompts, held_out)
        target = Target(self._config)
        config = (
            network_type.describe(target)
            | target.identity()
            | {
                "prompts": _digest(list(prompts.values())),
                "minutes": self._clock.total / 60,
            }
        )
        with folder.locked():
            replies = self._gather(config, prompts, held_out, max_bytes)
            if not folder.is_finished:
                self._train(network_type(target, config, device), replies)
            self._note("measuring the head in the engine")
            driver = verdict.load(self._config, folder.path)  # which refuses a damaged head
            network = network_type(target, config, device)
            network.restore(load_file(folder.weights))
            figures = acceptance(network, replies, verdict.DEPTH)
            engine = verdict.measure(driver, self._config, folder.path, replies, self._clock)
            tokens = sum(len(it.tokens) - it.reply for it in replies)
            return Report(figures, engine, len(replies), tokens)

    def _gather(
        self, config: dict[str, Any], prompts: Prompts, held_out: Prompts, max_bytes: float
    ) -> list[Sample]:
        """The held-out replies. Each run makes them anew, and learns what the verdict will take."""
        folder, clock = self._folder, self._clock
        folder.check(config)
        clock.earlier = max([saved_seconds(folder), *(it.spent for it in shards.find(folder))])
        if clock.earlier > clock.total:
            raise TrainingError(
                f"this job has already used {clock.earlier / 60:.1f} minutes; raise --minutes"
            )
        if folder.checkpoint.exists() and not shards.find(folder):
            raise TrainingError(f"the job's data is gone; delete {folder.work} to begin again")
        start = clock.spent
        gatherer = Gatherer(self._config, folder, clock)
        loading = clock.spent - start
        tokenized, held_out_ids = gatherer.tokenize(prompts), gatherer.tokenize(held_out)
        allowed = _FINISHED_SHARE if folder.is_finished else _HELD_OUT_SHARE
        replies = gatherer.held_out(held_out_ids, allowed * clock.total)
        self._closing_seconds += loading + _CHAIN_COST * gatherer.answering_seconds
        folder.claim(config)
        if folder.is_finished:
            self._note(f"the head in {folder.path} is finished")
        elif not folder.checkpoint.exists():
            self._note("making data")
            end = _DATA_END * (clock.total - self._closing_seconds + loading)
            gatherer.record(tokenized, end, max_bytes, self._note)
        return replies

    def _train(self, network: Network, replies: list[Sample]) -> None:
        folder, clock = self._folder, self._clock
        if not (stored := shards.find(folder)):
            raise TrainingError("there was no time left to make data; raise --minutes")
        trainer = Trainer(network, stored, folder)
        due = 0.0

        def report() -> None:
            nonlocal due
            line = f"training: {trainer.rows:,} tokens"
            if (start := clock.spent) >= due:
                line += f", {share(acceptance(network, replies, 1)[1])} of held-out drafts kept"
                due = start + (clock.spent - start) / _PROGRESS_SHARE
            self._note(line)

        start = clock.spent
        report()
        self._closing_seconds += (verdict.DEPTH + 1) * (clock.spent - start)
        trainer.run(clock, clock.total - self._closing_seconds, report)
        if not trainer.steps:
            raise TrainingError("there was no time left to train; raise --minutes")
        trainer.export()
        folder.finish()


def _set_apart(prompts: Prompts, held_out: Prompts) -> tuple[Prompts, Prompts]:
    """Unless it is given some to hold out, it takes up to a tenth of the prompts, evenly."""
    if not held_out and len(prompts) >= 10:
        held_out = dict(list(prompts.items())[:: max(10, len(prompts) // HELD_OUT)][:HELD_OUT])
    apart = {_digest(it) for it in held_out.values()}
    rest = {place: it for place, it in prompts.items() if _digest(it) not in apart}
    if prompts and not rest:
        raise TrainingError("every prompt is also held out, which leaves none to train on")
    return rest, held_out


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
