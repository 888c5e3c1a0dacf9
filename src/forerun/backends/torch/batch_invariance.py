"""Finds out whether a device gives a row the same bits wherever in a tile it stands."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import torch

from forerun.backends.tape import Step, Tape
from forerun.backends.torch.attention import BLOCK_KEYS, Block, attend
from forerun.backends.torch.matrix import DeviceMatrix
from forerun.backends.torch.storage import DeviceCache
from forerun.backends.torch.tiles import TILE_ROWS, multiply, normalize

_Trial = tuple[Callable[[torch.Tensor], torch.Tensor], tuple[int, ...]]  # and a row's shape


def batch_variant_operations(
    tape: Tape, device: torch.device, compute_dtype: torch.dtype
) -> set[str]:
    """Tries each operation that sums, in the model's own shapes."""
    trials = {
        (step.name, kind): trial
        for index, step in enumerate(tape.steps)
        for kind, trial in _trials(step, tape.steps[index + 1 :], compute_dtype)
    }
    return {name for (name, _), trial in trials.items() if not _is_steady(trial, device)}


def _trials(
    step: Step, later: list[Step], compute_dtype: torch.dtype
) -> Iterator[tuple[Hashable, _Trial]]:
    match step:
        case ("linear" | "linear_heads" | "experts" | "mixture", _):
            for it in _matrices(step):
                product = partial(multiply, matrix=it, compute_dtype=compute_dtype)
                yield (it.format, it.rows, it.inputs), (product, (it.inputs,))
        case ("rms_norm" | "norm_heads", (_, weights, epsilon)):
            shape = tuple(weights.shape)
            yield shape, (partial(normalize, weights=weights, epsilon=epsilon), shape)
        case ("attention" | "layer_attention", (_, cache, _, scale, *_)):
            # The output projection comes next, and shows how wide the queries are.
            projection = next((it for each in later for it in _matrices(each)), None)
            if projection and projection.inputs % (cache.shape.heads * cache.shape.head_dim) == 0:
                yield cache.shape, (partial(_attend, cache, scale), (projection.inputs,))


def _matrices(step: Step) -> list[DeviceMatrix]:
    return [it for it in step.arguments if isinstance(it, DeviceMatrix)]


def _attend(cache: DeviceCache, scale: float, queries: torch.Tensor) -> torch.Tensor:
    device = queries.device
    layer = _noise(len(cache.entries[0]), BLOCK_KEYS, cache.shape.heads, cache.shape.head_dim).to(
        device
    )
    hidden = torch.zeros(TILE_ROWS, 1, BLOCK_KEYS, dtype=torch.bool, device=device)
    return attend(queries, layer, [Block(torch.arange(BLOCK_KEYS, device=device), hidden)], scale)


def _is_steady(trial: _Trial, device: torch.device) -> bool:
    function, shape = trial
    rows = _noise(TILE_ROWS, *shape).to(device)
    with _one_thread():
        expected = function(rows)
    moved = function(rows.roll(1, 0))
    return moved.equal(expected.roll(1, 0)) and function(rows[-3:]).equal(expected[-3:])


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
