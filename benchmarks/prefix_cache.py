"""What the prefix cache on disk saves after a restart, and what it costs other work."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from forerun import SamplingParams
from forerun.config import EngineConfig
from forerun.engine.loading import load_engine

REPLY_TOKENS = 64
NEIGHBOUR, MAIN = 0, 1


class Run(NamedTuple):
    start: float  # seconds, as are the next three
    first_token: float
    per_token: float  # of the reply, while any writes end
    longest_gap: float  # between steps, up to the first token
    cached_tokens: int
    reply: list


def run(args: argparse.Namespace, folder: str | None, has_neighbour: bool) -> Run:
    config = EngineConfig(
        model=args.model,
        quantization=args.quantization,
        threads=args.threads,
        speculative_config={"method": "naive"},
        prefix_cache_dir=folder,
    )
    began = time.perf_counter()
    engine, processor = load_engine(config)
    start, chooser = time.perf_counter() - began, random.Random(0)
    ids = [chooser.randrange(processor.vocab_size) for _ in range(args.tokens)]
    params = SamplingParams(seed=0, max_tokens=REPLY_TOKENS, logprobs=5, ignore_eos=True)
    with contextlib.closing(engine):
        engine.scheduler.pace_prefill()  # as a server does
        endless = SamplingParams(seed=0, ignore_eos=True)
        engine.add(NEIGHBOUR, processor.prepare({"prompt_token_ids": ids[-8:]}, endless))
        engine.step()
        if not has_neighbour:
            engine.abort(NEIGHBOUR)
        steps, tokens, deltas = [time.perf_counter()], [], []
        engine.add(MAIN, processor.prepare({"prompt_token_ids": ids}, params))
        while not (deltas and deltas[-1].result):
            own = [event.delta for event in engine.step() if event.request_id == MAIN]
            steps += [time.perf_counter()] * (not tokens)
            tokens += [time.perf_counter()] * len(own)
            deltas += own
    return Run(
        start,
        steps[-1] - steps[0],
        (tokens[-1] - tokens[0]) / (len(tokens) - 1),
        max(later - earlier for earlier, later in itertools.pairwise(steps)),
        deltas[-1].result.metrics.cached_tokens,
        [(it.token_ids, [dict(each) for each in it.logprobs]) for it in deltas],
    )


def in_new_process(*arguments: object) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *arguments).result()


def drop_from_memory(folder: str) -> None:
    """So that the next read is the disk's, and not the operating system's copy."""
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--under", help="a folder on the disk to measure [default: the temporary]")
    args = parser.parse_args()

    runs: dict[str, list[Run]] = {}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.under) as folder:
            for name, own, is_cold, has_neighbour in (
                ("No folder", None, False, False),
                ("A miss, written", folder, False, False),
                ("A hit, from the system's file cache", folder, False, False),
                ("A hit, from the disk", folder, True, False),
                ("The same, beside a running reply", folder, True, True),
            ):
                if is_cold:
                    drop_from_memory(folder)
                runs.setdefault(name, []).append(in_new_process(args, own, has_neighbour))
            size = sum(path.stat().st_size for path in Path(folder).glob("*/*"))

    base = runs["No folder"]
    if any(it.reply != base[0].reply for own in runs.values() for it in own):
        raise SystemExit("the replies differ")
    print(f"## {args.model}, {args.quantization}, {args.threads} threads, {args.tokens} tokens\n")
    print(f"Medians of {args.rounds}. The files take {size / 1e6:.0f} MB. All replies are equal.\n")
    print("| | Start | Cached tokens | First token | Sooner | Longest step | Each later token |")
    print("| --- " * 7 + "|")
    slowest = statistics.median(it.first_token for it in base)
    for name, own in runs.items():
        start, first, later, gap, cached = map(
            statistics.median, zip(*(it[:5] for it in own), strict=True)
        )
        print(
            f"| {name} | {start:.2f} s | {cached:.0f} | {first:.2f} s | {slowest / first:.1f}x "
            f"| {gap * 1000:.0f} ms | {later * 1000:.1f} ms |"
        )


if __name__ == "__main__":
    main()
