"""How soon the command line answers, and the most memory it takes, for a downloaded model."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

PROMPT = "Why is the sky blue?"
MAX_TOKENS = 32
OVERHEAD_BYTES = 400e6  # allowed beyond the packed weights and the KV cache in use


@dataclass(frozen=True)
class Run:
    first_byte: float  # seconds from the command
    total: float
    peak_bytes: int


def run(*arguments: str) -> Run:
    command = [sys.executable, "-m", "forerun", *arguments]
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdout
            answered = process.stdout.read(1)
            first_byte = time.perf_counter() - start
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            total = time.perf_counter() - start
        if status or not answered:
            errors.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{errors.read().decode()}")
    return Run(first_byte, total, usage.ru_maxrss * 1024)  # Linux counts in KiB


def seconds(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} s ({min(values):.2f}-{max(values):.2f})"


def weight_and_kv_bytes(model: str, quantization: str, threads: int) -> tuple[int, int]:
    """Call this after the runs: a child's peak memory starts from that of its parent."""
    from forerun import SamplingParams
    from probe import Probe

    probe = Probe(model, quantization, threads)
    [reply] = probe.llm.chat([{"role": "user", "content": PROMPT}], SamplingParams(max_tokens=1))
    return probe.weight_bytes, (len(reply.prompt_token_ids) + MAX_TOKENS) * probe.kv_bytes_per_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    helps = [run("--help") for _ in range(args.rounds)]
    flags = f"--quantization {args.quantization} --threads {args.threads} --max-tokens {MAX_TOKENS}"
    replies = [run("generate", args.model, PROMPT, *flags.split()) for _ in range(args.rounds)]
    weights, kv = weight_and_kv_bytes(args.model, args.quantization, args.threads)

    print(f"## {args.model}, {args.quantization}, {args.threads} threads\n")
    print("| Measure | Result |\n| --- | --- |")
    print(f"| `forerun --help` | {seconds([each.total for each in helps])} |")
    print(f"| First text of a reply | {seconds([each.first_byte for each in replies])} |")
    print(f"| Peak resident memory | {max(each.peak_bytes for each in replies) / 1e6:.0f} MB |")
    print(
        f"| Allowed: weights {weights / 1e6:.0f} + KV {kv / 1e6:.0f} + {OVERHEAD_BYTES / 1e6:.0f} "
        f"| {(weights + kv + OVERHEAD_BYTES) / 1e6:.0f} MB |"
    )


if __name__ == "__main__":
    main()
