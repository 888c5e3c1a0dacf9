"""The CUDA backend on random weights, with no network: conformance, exactness, and speed."""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from forerun import LLM, SamplingParams
from forerun.backends.cuda import logits
from forerun.conformance import suite
from forerun.conformance.exactness import ScriptedSpeculator, tree
from forerun.conformance.random_model import write_random_model
from forerun.sampling.verify import Draft
from shapes import SHAPES

_TREE = [-1, 0, 0, 0, 1, 1, 2, 4, 4, 5, 7, 7, 8, 10, 10, 13]


class Bench:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.folder, self.args, self.config = folder, args, SHAPES[args.shape]
        self.llm = LLM(
            folder,
            device="cuda",
            quantization=args.quantization,
            speculative_config={"method": "naive"},
            enable_prefix_caching=False,
            kv_cache_tokens=8192,
            max_num_batched_tokens=max(args.prefill),
        )
        self.engine = self.llm._driver.engine
        self.gpu = self.engine.runner.backend.gpu
        self.failures = 0

    def exactness(self) -> None:
        prompts = [self._prompt(self.args.context * share // 4 + 1) for share in (1, 3, 4)]
        params = [
            SamplingParams(
                temperature=heat, top_p=0.9, seed=1, max_tokens=self.args.tokens, logprobs=3
            )
            for heat in (0, 0.8, 1.2)
        ]
        alone = [self.llm.generate(*each)[0] for each in zip(prompts, params, strict=True)]
        drafter = ScriptedSpeculator(alone, tree(self.config["vocab_size"]))
        with patch.object(self.engine, "speculator", drafter):
            together = self.llm.generate(prompts, params)
        differing = sum(a.outputs != b.outputs for a, b in zip(alone, together, strict=True))
        kept = sum(each.metrics.accepted for each in together)
        self.failures += differing
        print(f"Replies that differ in a batch with trees ({kept} drafts kept): {differing} of 3")
        print(f"Tilings refused for other bits: {self.engine.runner.backend.tilings.refused}")

    def decode(self) -> None:
        step, bandwidth = self._step_seconds(), self._bandwidth()
        read = self.engine.runner.active_bytes / step
        print(
            f"Plain decode: {1 / step:.1f} tokens/s, {read / bandwidth:.0%} of "
            f"{bandwidth / 1e9:.0f} GB/s (target 75%)"
        )
        sampled = self._step_seconds(temperature=0.6, top_p=0.9)
        print(f"With top-p sampling: {1 / sampled:.1f} tokens/s")
        with patch.object(self.engine, "speculator", ScriptedSpeculator([], _tree_of_16)):
            print(f"A 16-row tree: {self._step_seconds() / step:.2f}x one row (target 1.15x)")
        print(f"The GPU waits on the host for {self._idle_seconds() / step:.1%} (target 10%)")
        print(f"Over transformers: {self._transformers_seconds() / step:.2f}x (target 3x)")

    def prefill(self) -> None:
        for tokens in self.args.prefill:
            run = partial(self.llm.generate, self._prompt(tokens), SamplingParams(max_tokens=1))
            ours, theirs = self._seconds(run), self._seconds(self._products(tokens))
            print(
                f"Prefill of {tokens}: {tokens / ours:.0f} tokens/s, "
                f"{theirs / ours:.0%} of the same products in cuBLAS (target 80%)"
            )

    def profile(self) -> None:
        with torch.profiler.profile() as profile:
            self._step_seconds()
        print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=14))

    def _prompt(self, tokens: int) -> dict[str, list[int]]:
        ids = random.Random(tokens).choices(range(self.config["vocab_size"]), k=tokens)
        return {"prompt_token_ids": ids}

    def _seconds(self, run: Callable[[], object]) -> float:
        times = []
        for _ in range(self.args.rounds + 1):
            self.gpu.wait()
            start = time.perf_counter()
            run()
            self.gpu.wait()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def _step_seconds(self, **options: Any) -> float:
        params = SamplingParams(**{"temperature": 0, "max_tokens": self.args.tokens, **options})
        times = [
            time.perf_counter() for _ in self.llm.stream(self._prompt(self.args.context), params)
        ]
        return statistics.median(after - before for before, after in itertools.pairwise(times))

    def _idle_seconds(self) -> float:
        """From the end of one step's copy until the next step's graph is launched."""
        copies, launches = [], []
        forward, copy_back = self.engine.runner.forward, logits._copy_back

        def noting(
            function: Callable[..., Any], times: list[float], *given: Any, **named: Any
        ) -> Any:
            result = function(*given, **named)
            times.append(time.perf_counter())
            return result

        with (
            patch.object(self.engine.runner, "forward", partial(noting, forward, launches)),
            patch.object(logits, "_copy_back", partial(noting, copy_back, copies)),
        ):
            self._step_seconds()
        pairs = zip(copies[:-1], launches[1 - len(copies) :], strict=True)
        return statistics.median(launched - copied for copied, launched in pairs)

    def _bandwidth(self) -> float:
        """The better of reading alone and of copying, which counts both directions."""
        count = min(self.engine.runner.active_bytes, 4 << 30) // 4
        source, target = torch.rand(2, count, device=self.gpu.device)
        copying = self._seconds(lambda: [target.copy_(source) for _ in range(8)]) / 2
        reading = self._seconds(lambda: [source.sum() for _ in range(8)])
        return 8 * source.nbytes / min(copying, reading)

    def _products(self, tokens: int) -> Callable[[], None]:
        hidden, width = self.config["hidden_size"], self.config["intermediate_size"]
        keys = hidden * self.config["num_key_value_heads"] // self.config["num_attention_heads"]
        shapes = (hidden + 2 * keys, hidden), (hidden, hidden), (2 * width, hidden), (hidden, width)
        noise = partial(torch.randn, device=self.gpu.device, dtype=torch.bfloat16)
        pairs = [(noise(tokens, inputs), noise(outputs, inputs)) for outputs, inputs in shapes]

        def run() -> None:
            for x, weights in pairs * self.config["num_hidden_layers"]:
                torch.nn.functional.linear(x, weights)

        return run

    def _transformers_seconds(self) -> float:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.bfloat16)
        ids = torch.tensor([*self._prompt(self.args.context).values()], device=self.gpu.device)
        generate = partial(model.to(self.gpu.device).generate, ids, do_sample=False, pad_token_id=0)
        one, more = (
            self._seconds(partial(generate, min_new_tokens=count, max_new_tokens=count))
            for count in (1, self.args.tokens)
        )
        return (more - one) / (self.args.tokens - 1)


def _tree_of_16(root: int, future: Sequence[int], chooser: random.Random) -> Draft:
    return Draft([root, *range(1, len(_TREE))], _TREE, ["script"] * len(_TREE))


def _check(name: str) -> suite.Outcome:
    return suite.run(suite.checks_of("cuda", 1)[name])


def main() -> None:
    parts = ["conformance", "exactness", "decode", "prefill", "profile"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--shape", default="Llama-3.1-8B", choices=["Llama-3.1-8B", "tiny"])
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--prefill", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--rounds", type=int, default=5)
    args, start = parser.parse_args(), time.perf_counter()
    sys.stdout.reconfigure(line_buffering=True)  # so that a run that is cut short loses nothing

    names = list(suite.checks_of("cuda", 1)) if "conformance" in args.parts else []
    measured = [part for part in args.parts if part != "conformance"]
    with tempfile.TemporaryDirectory() as scratch:
        # Most of a check's time goes to compiling, so they run side by side, the longest first.
        with ProcessPoolExecutor(min(os.cpu_count() or 1, 12), get_context("spawn")) as workers:
            outcomes = {name: workers.submit(_check, name) for name in reversed(names)}
            if measured:
                write_random_model(Path(scratch, "model"), SHAPES[args.shape])
        failures = 0
        for name in names:
            crash = outcomes[name].exception()  # a compiler that aborts takes its worker with it
            passed, detail, seconds = (False, repr(crash), 0) if crash else outcomes[name].result()
            failures += not passed
            print(f"{name:40} {'ok' if passed else 'FAILED':6} {seconds:5.0f} s  {detail}")
        if measured:
            bench = Bench(Path(scratch, "model"), args)
            for part in measured:
                print(f"\n## {part}, {bench.llm.isa}, {time.perf_counter() - start:.0f} s in")
                try:
                    getattr(bench, part)()
                except Exception:  # time on a GPU is scarce, and the other parts may still run
                    traceback.print_exc()
                    failures += 1
            failures += bench.failures
    print(f"\nDone in {time.perf_counter() - start:.0f} s, with {failures} failures")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
