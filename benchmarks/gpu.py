"""The CUDA backend on random weights, with no network: conformance, exactness, and speed.

Each part is meant to take under five minutes on an H100. `--folder` keeps the weights between runs.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from forerun import LLM, SamplingParams
from forerun.conformance import suite
from forerun.conformance.exactness import ScriptedSpeculator, tree
from forerun.conformance.random_model import write_random_model
from forerun.sampling.verify import Draft
from shapes import SHAPES

PARTS = (
    "conformance",
    "logprobs",
    "exactness",
    "decode",
    "batches",
    "contexts",
    "prefill",
    "profile",
)
_TREE = [-1, 0, 0, 0, 1, 1, 2, 4, 4, 5, 7, 7, 8, 10, 10, 13]
_BATCH_CONTEXT = 128
_SCORED_LAYERS = 4  # so that both engines fit, and a hybrid has each kind of layer
_MAX_LOGPROB_ERROR = 0.05  # on average, which quantized weights are not held to
# For Llama-3.1-8B's shape on an H100: tokens/s for one request, and prefill's share of cuBLAS.
_TARGETS = {None: (165, 0.8), "int8": (260, 0.6), "int4": (350, 0.6)}


class Pace(NamedTuple):
    seconds: float  # of a step
    idle: float  # the share of it outside the model's pass, which counts the draws as idle


class Bench:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.args, self.failures = args, 0
        self.config = SHAPES[args.shape] | (
            {"num_hidden_layers": args.layers} if args.layers else {}
        )
        self._folder = folder

    @cached_property
    def llm(self) -> LLM:
        args, folder, start = self.args, self._weights(self.config), time.perf_counter()
        reply = self._reply_tokens(max(args.batches))
        longest = max(args.context, *args.contexts, *args.prefill) + reply
        llm = self._load(
            folder,
            max_model_len=longest,
            max_num_seqs=max(3, *args.batches),
            max_num_batched_tokens=max(args.prefill),
            kv_cache_tokens=max(3 * longest, max(args.batches) * (_BATCH_CONTEXT + reply + 32)),
        )
        print(f"{llm.isa} started in {time.perf_counter() - start:.0f} s")
        return llm

    @property
    def engine(self) -> Any:
        return self.llm._driver.engine

    def logprobs(self) -> None:
        from transformers import AutoModelForCausalLM

        layers = min(self.config["num_hidden_layers"], _SCORED_LAYERS)
        folder = self._weights(self.config | {"num_hidden_layers": layers})
        prompt, params = (
            self._prompt(self.args.context),
            SamplingParams(max_tokens=1, prompt_logprobs=0),
        )
        llm = self._load(folder, kv_cache_tokens=2 * self.args.context)
        [ids], [result] = prompt.values(), llm.generate(prompt, params)
        scored = zip(ids[1:], result.prompt_logprobs[1:], strict=True)
        ours = torch.tensor([own[id].logprob for id, own in scored])
        device = llm._driver.engine.runner.backend.device
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
        with torch.no_grad():
            logits = model(torch.tensor([ids], device=device)).logits[0, :-1]
        errors = (logits.log_softmax(-1).cpu()[range(len(ours)), ids[1:]] - ours).abs()
        self.failures += not (self.args.quantization or errors.mean() < _MAX_LOGPROB_ERROR)
        print(
            f"Logprobs beside transformers' in float32, with {layers} layers: "
            f"{errors.mean():.4f} off on average, and {errors.max():.4f} at most"
        )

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
        print(f"Tilings refused for other bits: {self.engine.runner.backend.tuner.refused}")

    def decode(self) -> None:
        pace = partial(self._pace, 1, self.args.context)
        (step, idle), bandwidth = pace(), self._bandwidth()
        read, (target, _) = self.engine.runner.active_bytes / step, _TARGETS[self.args.quantization]
        print(
            f"Plain decode: {1 / step:.1f} tokens/s (target {target}), "
            f"{read / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
        )
        print(f"The GPU waits for the host for {idle:.1%} (target 5%)")
        print(f"With top-p sampling: {1 / pace(temperature=0.6, top_p=0.9).seconds:.1f} tokens/s")
        with patch.object(self.engine, "speculator", ScriptedSpeculator([], _tree_of_16)):
            seconds, waits = pace()
        print(
            f"A 16-row tree's pass: {seconds * (1 - waits) / (step * (1 - idle)):.2f}x one row's "
            f"(target 1.15x). Its step is {seconds / step:.2f}x, and {waits:.1%} of that waits"
        )

    def batches(self) -> None:
        for count in self.args.batches:
            seconds, idle = self._pace(count, min(_BATCH_CONTEXT, self.args.context))
            target = " (target 12,000)" * (count == 128 and not self.args.quantization)
            print(f"{count} at once: {count / seconds:,.0f} tokens/s{target}, waiting {idle:.1%}")

    def contexts(self) -> None:
        for tokens in self.args.contexts:
            reading = tokens / self._prefill_seconds(tokens, rounds=1)
            decoding = 1 / self._pace(1, tokens).seconds
            print(f"Context of {tokens}: read at {reading:,.0f} tokens/s, then {decoding:.1f}")

    def prefill(self) -> None:
        for tokens in self.args.prefill:
            ours = self._prefill_seconds(tokens, self.args.rounds)
            share = self._seconds(self._products(tokens), self.args.rounds) / ours
            print(
                f"Prefill of {tokens}: {tokens / ours:,.0f} tokens/s, {share:.0%} of the same "
                f"products in cuBLAS (target {_TARGETS[self.args.quantization][1]:.0%})"
            )

    def profile(self) -> None:
        self._pace(1, self.args.context)
        with torch.profiler.profile() as profile:
            self._pace(1, self.args.context)
        print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=14))

    def _weights(self, config: dict[str, Any]) -> Path:
        folder = self._folder / f"{self.args.shape}-{config['num_hidden_layers']}"
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                write_random_model(Path(scratch, "model"), config).rename(folder)
        return folder

    def _load(self, folder: Path, **limits: int) -> LLM:
        plain = {"speculative_config": {"method": "naive"}, "enable_prefix_caching": False}
        return LLM(folder, device="cuda", quantization=self.args.quantization, **plain, **limits)

    def _prompt(self, tokens: int, seed: int = 0) -> dict[str, list[int]]:
        chooser = random.Random(f"{tokens} {seed}")
        return {"prompt_token_ids": chooser.choices(range(self.config["vocab_size"]), k=tokens)}

    def _reply_tokens(self, count: int) -> int:
        """The first reply must last until every prompt is read and the steps are timed."""
        return 2 * (self.args.tokens + count * _BATCH_CONTEXT // max(self.args.prefill)) + 8

    def _seconds(self, run: Callable[[], object], rounds: int) -> float:
        times, wait = [], self.engine.runner.backend.gpu.wait
        for _ in range(rounds + 1):
            wait()
            start = time.perf_counter()
            run()
            wait()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def _prefill_seconds(self, tokens: int, rounds: int) -> float:
        run = partial(self.llm.generate, self._prompt(tokens), SamplingParams(max_tokens=1))
        return self._seconds(run, rounds)

    def _pace(self, count: int, context: int, temperature: float = 0, **options: Any) -> Pace:
        """While that many requests all decode."""
        engine, tokens = self.engine, self._reply_tokens(count)
        params = SamplingParams(
            temperature=temperature, max_tokens=tokens, ignore_eos=True, **options
        )
        try:
            for id in range(count):
                engine.add(id, self.llm._driver.prepare(self._prompt(context, id), params))
            while engine.scheduler.waiting or not all(
                it.decoding for it in engine.scheduler.running
            ):
                engine.step()
            engine.step()
            before, start = engine.runner.seconds, time.perf_counter()
            for _ in range(self.args.tokens):
                engine.step()
            busy, seconds = engine.runner.seconds - before, time.perf_counter() - start
            assert len(engine.scheduler.running) == count, "a request ended early"
        finally:
            for id in range(count):
                engine.abort(id)
        return Pace(seconds / self.args.tokens, 1 - busy / seconds)

    def _bandwidth(self) -> float:
        """The better of reading alone and of copying, which counts both directions."""
        runner, seconds = self.engine.runner, partial(self._seconds, rounds=self.args.rounds)
        count = min(runner.active_bytes, 2 << 30) // 4
        source, target = torch.rand(2, count, device=runner.backend.device)
        copying = seconds(lambda: [target.copy_(source) for _ in range(8)]) / 2
        reading = seconds(lambda: [source.sum() for _ in range(8)])
        return 8 * source.nbytes / min(copying, reading)

    def _products(self, tokens: int) -> Callable[[], None]:
        """Those that every token takes. Experts are one matrix with a row for each pick."""
        runner, shapes = self.engine.runner, []
        for name, arguments in runner.forward._tape.steps:
            if name == "output_rows":
                break
            if name == "linear":
                shapes.append((tokens, arguments[1].rows, arguments[1].inputs))
            if name in ("experts", "mixture"):
                shapes += [
                    (tokens * arguments[2].chosen, it.rows, it.inputs) for it in arguments[4:6]
                ]
        noise = partial(torch.randn, device=runner.backend.device, dtype=torch.bfloat16)
        pairs = {it: (noise(it[0], it[2]), noise(*it[1:])) for it in set(shapes)}

        def run() -> None:
            for shape in shapes:
                torch.nn.functional.linear(*pairs[shape])

        return run


def _tree_of_16(root: int, future: Sequence[int], chooser: random.Random) -> Draft:
    return Draft([root, *range(1, len(_TREE))], _TREE, ["script"] * len(_TREE))


def _check(name: str) -> suite.Outcome:
    return suite.run(suite.checks_of("cuda", 1)[name])


def _conformance() -> int:
    """Most of a check's time goes to compiling, so they run side by side, the longest first."""
    names, failures = list(suite.checks_of("cuda", 1)), 0
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 12), get_context("spawn")) as workers:
        outcomes = {name: workers.submit(_check, name) for name in reversed(names)}
        for name in names:
            crash = outcomes[name].exception()  # a compiler that aborts takes its worker with it
            passed, detail, seconds = (False, repr(crash), 0) if crash else outcomes[name].result()
            failures += not passed
            print(f"{name:40} {'ok' if passed else 'FAILED':6} {seconds:5.0f} s  {detail}")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--shape", default="Llama-3.1-8B", choices=SHAPES)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--folder", type=Path, help="an existing one, for the weights")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64, help="steps to time")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16, 64, 128, 256])
    parser.add_argument("--contexts", type=int, nargs="+", default=[2000, 8000, 32000])
    parser.add_argument("--prefill", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--rounds", type=int, default=5)
    args, start = parser.parse_args(), time.perf_counter()
    sys.stdout.reconfigure(line_buffering=True)  # so that a run that is cut short loses nothing

    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.folder or Path(scratch), args)
        for part in args.parts:
            print(f"\n## {part}, {time.perf_counter() - start:.0f} s in")
            try:
                if part == "conformance":
                    bench.failures += _conformance()
                else:
                    getattr(bench, part)()
            except Exception:  # time on a GPU is scarce, and the other parts may still run
                traceback.print_exc()
                bench.failures += 1
    print(f"\nDone in {time.perf_counter() - start:.0f} s, with {bench.failures} failures")
    raise SystemExit(bool(bench.failures))


if __name__ == "__main__":
    main()
