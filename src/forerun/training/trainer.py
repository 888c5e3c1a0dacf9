"""The second part of a job: distilling the recorded states into a head."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from forerun.models.heads.trained import COMMON_IDS
from forerun.training.batches import Batch, shuffled
from forerun.training.clock import Clock
from forerun.training.folder import Folder, TrainingError
from forerun.training.muon import Muon
from forerun.training.network import COMMON, Network, product
from forerun.training.replies import Sample
from forerun.training.shards import Shard

_STATE_WEIGHT = 22.0  # beside the cross-entropy
_RATE = 0.19  # over the square root of the width
_WARM_UP_STEPS = 10
_FALLING_SHARE = 0.7  # of the time, in which the rate goes to zero
_MIN_ROWS, _MAX_ROWS, _ROWS_PER_MINUTE = 1024, 8192, 128  # a longer job can afford calmer steps
_TRAINED_IDS = 2048  # with those that a batch holds
_SLAB = 256
_SAVE_SECONDS = 60


def saved_seconds(folder: Folder) -> float:
    """The job's time at its last checkpoint, or 0."""
    if not folder.checkpoint.exists():
        return 0.0
    try:
        with safe_open(folder.checkpoint, "pt") as file:
            return float(file.metadata()["spent"])
    except SafetensorError as error:
        raise TrainingError(f"{folder.checkpoint} is damaged ({error}); delete it") from error


class Trainer:
    def __init__(self, network: Network, shards: Sequence[Shard], folder: Folder) -> None:
        self.steps = self.rows = 0
        self._network, self._shards, self._folder = network, shards, folder
        self._optimizer = Muon(network.weights, network.compute_dtype)
        uses = sum(np.bincount(it.tokens, minlength=len(network.output)) for it in shards)
        order = torch.tensor(np.argsort(-uses, kind="stable"))
        self._common = order[:COMMON].clone()
        self._ranks = order.argsort().to(network.device)
        if folder.checkpoint.exists():
            with safe_open(folder.checkpoint, "pt") as file, torch.no_grad():
                self.steps, self.rows = (int(file.metadata()[it]) for it in ("steps", "rows"))
                for name, tensor in self._state().items():
                    tensor.copy_(file.get_tensor(name))

    def run(self, clock: Clock, end: float, on_save: Callable[[], None]) -> None:
        """Trains until the job has spent `end` seconds. The rate follows the clock, so it has
        fallen by then on any machine."""
        start = max(it.spent for it in self._shards)
        rows = min(max(round((end - start) / 60 * _ROWS_PER_MINUTE), _MIN_ROWS), _MAX_ROWS)
        peak, due = _RATE / self._network.output.shape[1] ** 0.5, clock.spent + _SAVE_SECONDS
        for samples in shuffled(self._shards, rows, self.steps):
            if (now := clock.spent) >= end:
                break
            falling = (end - now) / max(end - start, end - now) / _FALLING_SHARE
            self._learn(samples, peak * min(1, (self.steps + 1) / _WARM_UP_STEPS, falling))
            if now > due and end - now > _SAVE_SECONDS / 2:
                self.save(clock.spent)
                on_save()
                due = clock.spent + _SAVE_SECONDS

    def save(self, spent: float) -> None:
        state = {name: it.detach().cpu() for name, it in self._state().items()}
        counts = {"spent": str(spent), "steps": str(self.steps), "rows": str(self.rows)}
        self._folder.write(self._folder.checkpoint, save(state, counts))
        self.export()

    def export(self) -> None:
        tensors = self._network.exported() | {COMMON_IDS: self._common}
        self._folder.write(self._folder.weights, save(tensors))

    def _learn(self, samples: Sequence[Sample], rate: float) -> None:
        network = self._network
        batch = Batch.of(samples, network.device)
        with network.precision():
            steps = network(batch, 1 + len(network.going_on), network.going_on)
            rows, guessed = map(torch.cat, zip(*steps, strict=True))
        guessed.backward(self._gradient(guessed.detach(), batch.states[rows], batch.following))
        if not torch.nn.utils.clip_grad_norm_(network.weights.values(), 1.0).isfinite():
            raise TrainingError("the gradient is not finite; the last checkpoint is whole")
        self._optimizer.step(rate)
        self.steps, self.rows = self.steps + 1, self.rows + len(batch.scored)

    def _gradient(self, guessed: Tensor, true: Tensor, present: Tensor) -> Tensor:
        """Of the cross-entropy with the target's chances, plus the states' squared error. Worked
        out by slabs, so that the logits stay in the processor's cache."""
        ranks = self._ranks.index_fill(0, present, -1)
        count = int((ranks < _TRAINED_IDS).sum())
        scorer = self._network.scorer(ranks.argsort()[: count + -count % _SLAB])
        gradient = (guessed - true) * (2 * _STATE_WEIGHT / true.shape[1])
        for slab, *both in zip(*(it.split(_SLAB) for it in (gradient, guessed, true)), strict=True):
            own, wanted = (product(it.to(scorer.dtype), scorer).float().softmax(1) for it in both)
            slab += product((own - wanted).to(scorer.dtype), scorer.T)
        return gradient / len(gradient)

    def _state(self) -> dict[str, Tensor]:
        momenta = {f"momentum.{name}": it for name, it in self._optimizer.momenta.items()}
        return self._network.weights | momenta
