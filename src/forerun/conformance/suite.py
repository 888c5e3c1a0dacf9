"""The list of checks, and running one."""

import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

from forerun.backends import open_backend
from forerun.backends.contract import Backend, Glu
from forerun.backends.opening import missing_operations
from forerun.conformance import attention, draws, exactness, matmul, persistence, recurrent, rows
from forerun.conformance.checking import Mismatch
from forerun.conformance.matmul import KINDS
from forerun.models.families.deepseek import DeepseekV3
from forerun.models.families.gemma import Gemma3
from forerun.models.families.qwen_hybrid import QwenHybrid

Check = Callable[[], float | None]  # gives its error beside the reference, if it allows any


class Outcome(NamedTuple):
    passed: bool
    detail: str
    seconds: float


def checks_of(device: str, threads: int | None = None) -> dict[str, Check]:
    backend = open_backend(device, threads)
    checks: dict[str, Check] = {
        "pre-process": partial(rows.check_preprocess, backend),
        "norms": partial(rows.check_norms, backend),
        "rope": partial(rows.check_rope, backend, False),
        "rope, interleaved": partial(rows.check_rope, backend, True),
        "states, join, output rows": partial(rows.check_states, backend),
    }
    for name, kind in KINDS.items():
        checks[f"linear, {name}"] = partial(matmul.check_linear, backend, kind)
    for (name, routing), format in zip(matmul.ROUTINGS.items(), ("int4", "f16"), strict=True):
        checks[f"experts, {name}"] = partial(matmul.check_experts, backend, KINDS[format], routing)
    quantized = attention.INT8_CASES if getattr(backend, "quantizes_caches", False) else {}
    for name, case in (attention.CASES | quantized).items():
        checks[f"attention, {name}"] = partial(attention.check_attention, backend, case)
    checks["draws"] = partial(draws.check_draws, backend)
    checks["guesses"] = partial(draws.check_guesses, backend)
    checks["logprobs"] = partial(draws.check_logprobs, backend)
    for name, model in exactness.MODELS.items():
        checks[f"exactness, {name}"] = partial(exactness.check_exactness, device, threads, model)
    for operations, optional in _optional_checks(
        backend, partial(exactness.check_exactness, device, threads)
    ):
        if not missing_operations(backend, operations):
            checks |= optional
    if hasattr(backend, "arithmetic"):
        checks["persistence, states"] = partial(persistence.check_states, backend)
        for name, (model, needed) in persistence.MODELS.items():
            if not missing_operations(backend, needed):
                check = partial(persistence.check_restart, device, threads, model)
                checks[f"persistence, {name}"] = check
    return checks


def _optional_checks(
    backend: Backend, check_model: Callable[[exactness.Model], float]
) -> Iterator[tuple[Collection[str], dict[str, Check]]]:
    """Each group, with the optional operations that it needs."""
    yield Gemma3.optional_operations, {"add, scale, geglu": partial(rows.check_arithmetic, backend)}
    yield ["soft_cap"], {"soft cap": partial(rows.check_soft_cap, backend)}
    yield ["scale_by_position"], {"scale by position": partial(rows.check_position_scale, backend)}
    for name, case in attention.LAYER_CASES.items():
        needed = ["layer_attention", *["slice_heads"] * case.is_shared]
        yield needed, {f"attention, {name}": partial(attention.check_attention, backend, case)}
    yield (
        [*Gemma3.optional_operations, "layer_attention"],
        {"exactness, Gemma 3": partial(check_model, exactness.GEMMA)},
    )
    yield ["block_conv"], {"attention, two-way": partial(attention.check_two_way, backend)}
    yield ["block_conv", "slice_heads"], {"block conv": partial(rows.check_block_conv, backend)}
    softmax = matmul.ROUTINGS["softmax"]
    yield (
        ["mixture"],
        {
            "mixture, gelu": partial(
                matmul.check_experts, backend, KINDS["f16"], softmax, Glu("gelu")
            ),
            "mixture, clamped, MXFP4": partial(
                matmul.check_experts, backend, matmul.MXFP4, softmax, Glu("clamped", 1.7, 1.5)
            ),
            "linear, MXFP4": partial(matmul.check_linear, backend, matmul.MXFP4),
        },
    )
    yield (
        DeepseekV3.optional_operations,
        {
            "heads": partial(matmul.check_heads, backend),
            "attention, latent": partial(attention.check_attention, backend, attention.LATENT),
        },
    )
    yield (
        QwenHybrid.optional_operations,
        {
            "gates": partial(recurrent.check_gates, backend),
            **{
                f"recurrence, {name}": partial(recurrent.check_recurrence, backend, shape)
                for name, shape in recurrent.SHAPES.items()
            },
            "exactness, Qwen3.5": partial(check_model, exactness.HYBRID),
        },
    )


def run(check: Check) -> Outcome:
    start = time.perf_counter()
    try:
        error = check()
        passed, detail = True, "equal" if error is None else f"error {error:.1e}"
    except Mismatch as mismatch:
        passed, detail = False, str(mismatch)
    except Exception as failure:  # an unfinished backend can raise anything, and the rest may pass
        passed, detail = False, f"{type(failure).__name__}: {failure}"
    return Outcome(passed, " ".join(detail.split())[:300], time.perf_counter() - start)
