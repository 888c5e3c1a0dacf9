"""llama.cpp, the engine that Forerun is measured against."""

import argparse
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

FORMATS = {"int8": "Q8_0", "int4": "Q4_K_M"}  # ours, and the peer's match for it


def comparison_parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments that every comparison takes."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--peer",
        type=Path,
        required=True,
        help="a folder with bin/llama-{bench,perplexity,server} and SIZE-{Q8_0,Q4_K_M}.gguf",
    )
    parser.add_argument("--size", default="1.7B", choices=["135M", "360M", "1.7B"])
    parser.add_argument("--threads", type=int, required=True, help="for both engines")
    parser.add_argument("--quantization", nargs="+", default=list(FORMATS), choices=FORMATS)
    return parser


def model_name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


@dataclass(frozen=True)
class Peer:
    folder: Path
    size: str
    format: str
    threads: int

    @property
    def weights(self) -> Path:
        return self.folder / f"{self.size}-{self.format}.gguf"

    def rate(
        self, *, prompt: int = 0, generate: int = 0, depth: int = 0, flash: str, runs: int = 1
    ) -> float:
        """Tokens per second, after a warm-up, for a prefill or a decode on top of `depth`."""
        flags = f"-p {prompt} -n {generate} -d {depth} -fa {flash} -r {runs} -o json"
        [result] = json.loads(self._run("llama-bench", *flags.split()))
        return float(result["avg_ts"])

    def quality(self, reference: Path, window: int) -> tuple[float, float]:
        """Mean KL divergence and perplexity, on the tokens in a file of reference logprobs."""
        flags = f"-c {window} -b {window} --kl-divergence --kl-divergence-base"
        report = self._run("llama-perplexity", *flags.split(), str(reference))
        divergence = re.search(r"Mean\s+KLD:\s+(\S+)", report)
        perplexity = re.search(r"Mean PPL\(Q\)\s+:\s+(\S+)", report)
        if not divergence or not perplexity:
            raise SystemExit(f"llama-perplexity gave no result:\n{report}")
        return float(divergence[1]), float(perplexity[1])

    def perplexity(self, text: Path, window: int, windows: int) -> float:
        flags = f"-c {window} -b {window} --chunks {windows} --no-escape -f"
        report = self._run("llama-perplexity", *flags.split(), str(text))
        return float(re.findall(r"\[\d+\]([\d.]+),", report)[-1])

    def tokenize(self, text: Path) -> list[int]:
        return list(
            json.loads(self._run("llama-tokenize", "--ids", "--no-escape", "-f", str(text)))
        )

    def _run(self, program: str, *flags: str) -> str:
        threads = [] if program == "llama-tokenize" else ["-t", self.threads]
        command = [self.folder / "bin" / program, "-m", self.weights, *threads]
        done = subprocess.run([*map(str, command), *flags], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stderr}")
        return done.stdout
