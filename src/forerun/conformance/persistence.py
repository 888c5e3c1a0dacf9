"""What a `PersistentBackend` adds: a prefix hit from the disk must have the same bits."""

import contextlib
import tempfile
from pathlib import Path
from typing import cast

import numpy as np

from forerun.backends.contract import Backend, Links, Ops, Persistent, Tensor
from forerun.config import SamplingParams
from forerun.conformance import exactness
from forerun.conformance.checking import noise, rowwise, same
from forerun.conformance.random_model import write_random_model
from forerun.llm import LLM
from forerun.models.families.qwen_hybrid import QwenHybrid
from forerun.outputs import RequestOutput
from forerun.pages import PAGE_TOKENS

# Each with the optional operations that it needs.
MODELS = {
    "pages": (exactness.MODELS["Llama, bf16"], ()),
    "recurrent states": (exactness.HYBRID, QwenHybrid.optional_operations),
}


def check_states(backend: Backend) -> None:
    rows, first, second = noise(2, 48), backend.states(3, 48), backend.states(5, 48)
    links = Links(np.array([4, 1], np.int32), np.array([0, 2], np.int32))

    def remember(ops: Ops, x: Tensor) -> Tensor:
        ops.remember(x, first)
        return x

    rowwise(backend, remember, 48)(rows, links=links)
    for source, target in zip(links.remembered.tolist(), links.recalled.tolist(), strict=True):
        cast(Persistent, second).write(target, cast(Persistent, first).read(source))
    recalled = rowwise(backend, lambda ops, _: ops.recall(second), 48)(rows, links=links)
    same("states before and after a file", recalled, rows)


def check_restart(device: str, threads: int | None, model: exactness.Model) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = exactness.SHAPE | model.config
        folder = write_random_model(Path(scratch, "model"), config, model.dtype)

        def run(*lengths: int) -> RequestOutput:
            llm = LLM(
                folder,
                device=device,
                threads=threads,
                kv_cache_tokens=128,
                speculative_config={"method": "naive"},
                prefix_cache_dir=Path(scratch, "cache"),
            )
            with contextlib.closing(llm._driver.engine):
                prompts = [{"prompt_token_ids": list(range(it, 2 * it))} for it in lengths]
                params = SamplingParams(temperature=0, max_tokens=2, logprobs=4)
                return llm.generate(prompts, params)[-1]

        # The short prompt moves the long one to other pages and states.
        first, second = run(PAGE_TOKENS + 3), run(2, PAGE_TOKENS + 3)
    same("the tokens written and those read", second.metrics.cached_tokens, PAGE_TOKENS)
    same("replies before and after a restart", second.outputs, first.outputs)
