"""A quick test of the kernels at the first start on a kind of GPU, since a compiler's fault would
otherwise show only as bad text. `forerun check-backend` is the thorough one."""

import platform
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import triton

from forerun.backends.contract import (
    Backend,
    CacheShape,
    Draw,
    Filters,
    Floats,
    Format,
    Logits,
    Ops,
    Tensor,
)
from forerun.backends.cuda.findings import Finding
from forerun.backends.cuda.gpu import Gpu
from forerun.backends.noise import gumbel
from forerun.backends.torch import devices
from forerun.backends.torch.matrix import DeviceMatrix
from forerun.batch import Slot, SlotTable
from forerun.errors import DeviceError, InsufficientMemoryError, type_and_message
from forerun.pages import pages_for

_PASSED = "passed"
_TOLERANCE = 0.02  # of a row's typical value, which bf16 meets four times over
_WIDTH, _HEAD = 512, 64


def check_once(backend: Backend, gpu: Gpu) -> None:
    finding = Finding(gpu, "self-test")
    if finding.read() == _PASSED:
        return
    if faults := list(_faults(backend)):
        versions = f"torch {torch.__version__}, triton {triton.__version__}"
        raise DeviceError(
            f"the CUDA kernels fail their self-test, so use device torch:{gpu.device} and send "
            f"this line to Forerun's developers: {devices.model_of(gpu.device)}, {gpu.name}, "
            f"{versions}, CUDA {torch.version.cuda}, Python {platform.python_version()}; "
            + "; ".join(faults)
        )
    finding.write(_PASSED)


def _faults(backend: Backend) -> Iterator[str]:
    formats: tuple[Format, ...] = "bf16", "int8", "int4"
    checks: dict[str, Callable[[Backend], Iterator[str]]] = {
        **{f"linear in {it}": partial(_linear, format=it) for it in formats},
        "attention": _attention,
        "draws": _draws,
    }
    for name, check in checks.items():
        try:
            yield from (f"{name}: {fault}" for fault in check(backend))
        except InsufficientMemoryError:
            raise
        except Exception as error:  # it fails in the ways of a compiler
            yield f"{name}: {type_and_message(error)}"


def _linear(backend: Backend, format: Format) -> Iterator[str]:
    matrix, x = backend.matrix(format, 96, _WIDTH), _noise(40, _WIDTH)
    assert isinstance(matrix, DeviceMatrix)
    matrix.fill(0, 0, _noise(96, _WIDTH))
    gains = np.ones(_WIDTH, np.float32)
    run = _pass(backend, lambda ops, it: ops.linear(ops.rms_norm(it, gains, 0.0), matrix), _WIDTH)
    weights = matrix.floats(slice(None)).float().cpu().numpy()
    expected = x / np.sqrt(np.mean(x**2, 1, keepdims=True)) @ weights.T
    many = run(x).numpy().copy()
    yield from _compare(many, expected, run(x[-1:]).numpy())


def _attention(backend: Backend) -> Iterator[str]:
    """Enough keys for two lanes, which a prompt folds in one way and a lone row in the other."""
    rows, scale = 260, _HEAD**-0.5
    cache, x = (
        backend.cache(CacheShape(1, 1, _HEAD), "f16", pages_for(rows)),
        _noise(rows, 3 * _HEAD),
    )
    run = _pass(backend, lambda ops, it: ops.attention(it, cache, 0, scale), 3 * _HEAD)
    queries, keys, values = np.split(x, 3, 1)
    weights = np.tril(np.exp(queries @ keys.T * scale))
    many = run(x).numpy().copy()
    expected = weights / weights.sum(1, keepdims=True) @ values
    yield from _compare(many, expected, run(x[-1:], rows - 1).numpy())


def _draws(backend: Backend) -> Iterator[str]:
    [logits] = x = 3 * _noise(1, 3000)
    order = np.argsort(-logits)[:40]
    shares = np.cumsum(np.exp(logits[order].astype(np.float64)))
    kept = order[: 1 + np.searchsorted(shares, 0.9 * shares[-1])]
    expected = [kept[np.argmax((logits + gumbel(seed, 0, len(logits)))[kept])] for seed in range(4)]
    drawn = _pass(backend, lambda ops, it: it, len(logits))(x).draws(
        len(expected), lambda seed: Draw(0, None, Filters(1.0, 0.0, len(order), 0.9), seed, 0)
    )
    if (found := [drawn(it) for it in range(len(expected))]) != expected:
        yield f"tokens {found}, not {np.array(expected).tolist()}"


def _compare(many: Floats, expected: Floats, last_alone: Floats) -> Iterator[str]:
    error = np.sqrt(np.mean((many - expected) ** 2, 1) / np.mean(expected**2, 1)).max()
    if not error <= _TOLERANCE:
        yield f"an error of {error:.1e}"
    if not np.array_equal(many[-1:], last_alone):
        yield "a row has other bits alone than among many"


def _pass(
    backend: Backend, forward: Callable[[Ops, Tensor], Tensor], width: int
) -> Callable[..., Logits]:
    recorded = backend.record(lambda ops: forward(ops, ops.input(width)))

    def run(rows: Floats, cached: int = 0) -> Logits:
        slot = Slot([0] * len(rows), cached, range(pages_for(cached + len(rows))), 0)
        return recorded(backend.preprocess(SlotTable.of([slot])), rows)

    return run


def _noise(*shape: int) -> Floats:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
