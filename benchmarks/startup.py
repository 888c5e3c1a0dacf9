"""Seconds from the command to a first token, and memory, beside llama-server.

Engines take turns, and a first round that brings their files into memory is not counted.
"""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import psutil

from rounds import ratios, spread
from servers import Server, forerun_server, peer_server

PROMPT = "Why is the sky blue? Because"
# Its quickest start: it fills its whole KV cache, and would otherwise run a pass first.
PEER_FLAGS = ("-fa", "on", "--no-warmup", "-np", 1, "-c", 768)
SETTLING_SECONDS = 4  # for what a server leaves until it is idle
DECODED = 48


class Run(NamedTuple):
    seconds: float
    peak_bytes: int


def command(*arguments: object) -> Run:
    """To its first byte of output."""
    words = [sys.executable, "-m", "forerun", *map(str, arguments)]
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdout
            answered = process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status or not answered:
            errors.seek(0)
            raise SystemExit(f"{' '.join(words)} failed:\n{errors.read().decode()}")
    return Run(seconds, usage.ru_maxrss * 1024)  # Linux counts in KiB


def complete(server: Server, tokens: int) -> None:
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    server.fetch("/v1/completions", body)


def served(start: Callable[[], contextlib.AbstractContextManager[Server]], settles: bool) -> Run:
    """Memory is resident, with mapped files and any child processes."""
    begun = time.perf_counter()
    with start() as server:
        complete(server, 1)
        seconds = time.perf_counter() - begun
        if settles:
            complete(server, 32)
            time.sleep(SETTLING_SECONDS)
        family = [server.pid, *(it.pid for it in psutil.Process(server.pid).children(True))]
        return Run(seconds, sum(_bytes_in(f"/proc/{pid}/status", "VmHWM") for pid in family))


def compare_decoding(model: str, flags: list[object], rounds: int) -> None:
    """Mapped weights against the process's own, which always get huge pages."""
    plain = [*flags, "--speculative-config", '{"method": "naive"}']
    with (
        forerun_server(model, *plain) as mapped,
        forerun_server(model, *plain, "--no-weight-cache") as own,
    ):
        rates: dict[Server, list[float]] = {mapped: [], own: []}
        for turn in range(rounds + 1):
            for server in [mapped, own][:: -1 if turn % 2 else 1]:
                start = time.perf_counter()
                complete(server, DECODED)
                rates[server] += [DECODED / (time.perf_counter() - start)] * bool(turn)
        huge = _bytes_in(f"/proc/{mapped.pid}/smaps_rollup", "FilePmdMapped")
    print(
        f"\nDecoding: {spread(rates[mapped], 1)} tokens/s from the cache, with {huge / 1e6:.0f} MB "
        f"in huge pages, and {spread(rates[own], 1)} without: {spread(ratios(*rates.values()))}"
    )


def _bytes_in(path: str, field: str) -> int:
    return int(Path(path).read_text().partition(f"{field}:")[2].split()[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="or a GGUF")
    parser.add_argument("--quantization", help="by default int8, unless the model is a GGUF")
    parser.add_argument("--peer", type=Path, help="a folder with bin/llama-server")
    parser.add_argument("--gguf", type=Path, help="the peer's file, unless the model is one")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--decoding", action="store_true", help="with the cache and without")
    args = parser.parse_args()
    is_gguf = args.model.endswith(".gguf")
    gguf = args.gguf or (Path(args.model) if is_gguf else None)
    quantization = args.quantization or (None if is_gguf else "int8")
    if args.peer and not gguf:
        parser.error("--peer needs --gguf")

    # Not in /tmp, which may be memory, with no huge pages.
    (home := Path.home() / ".cache").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as cache:
        flags = ["--threads", args.threads, "--weight-cache", "--weight-cache-dir", cache]
        flags += ["--quantization", quantization] if quantization else []
        serve = functools.partial(forerun_server, args.model, *flags)
        generate = ["generate", args.model, PROMPT, "--raw", "--max-tokens", 1, *flags]
        rows: dict[str, Callable[[bool], Run]] = {
            "`forerun serve`": functools.partial(served, serve),
            "`forerun generate`": lambda _: command(*generate),
        }
        if args.peer:
            files = SimpleNamespace(folder=args.peer, weights=gguf, threads=args.threads)
            peer = functools.partial(peer_server, files, *PEER_FLAGS)
            rows["llama-server"] = functools.partial(served, peer)
        uncached = functools.partial(serve, "--no-weight-cache")
        served(uncached, False)
        runs = {
            "`forerun serve`, with no cache": [served(uncached, True)],
            "`forerun serve`, filling the cache": [served(serve, True)],
        }
        os.sync()  # or writing it back would slow the next ones
        for turn in range(args.rounds + 1):
            for name, run in rows.items():
                runs.setdefault(name, []).extend([run(turn == 1)][: bool(turn)])

        print(f"## {args.model}, {quantization or 'as stored'}, {args.threads} threads\n")
        print("| Start | First token, s | Peak memory, MB | Over the GGUF |")
        print("| --- | --- | --- | --- |")
        for name, own in runs.items():
            peak = max(it.peak_bytes for it in own)
            over = f"{peak / gguf.stat().st_size:.2f}" if gguf else ""
            print(f"| {name} | {spread([it.seconds for it in own])} | {peak / 1e6:.0f} | {over} |")
        helps = [command("--help").seconds for _ in range(args.rounds)]
        print(f"\n`forerun --help`: {spread(helps)} s")
        if args.decoding:
            compare_decoding(args.model, flags, args.rounds)


if __name__ == "__main__":
    main()
