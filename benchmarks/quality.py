"""What quantization costs Forerun and llama.cpp: KL divergence from float32, and perplexity.

The float32 transformers model writes its logprobs, with the tokens, in the format that
llama-perplexity reads. Both engines are scored against that one file by that program's rules, so
its 16-bit rounding is the same for both. The rules: only the second half of each window counts,
and the divergence leaves out tokens whose reference logprob is -16 or less. The float32 row shows
what the rounding alone gives.
"""

import hashlib
import json
import math
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from forerun.models.checkpoint import Checkpoint
from forerun.models.source import locate
from forerun.text import Tokenizer
from peer import FORMATS, Peer, comparison_parser, model_name
from probe import Probe

WINDOW = 512
FIRST = WINDOW // 2  # rows FIRST to WINDOW - 2 are scored
SCORED = WINDOW - 1 - FIRST
FLOOR = -16.0
STEP = -FLOOR / 0xFFFF

Logits = Callable[[list[int]], np.ndarray]  # a window's ids to [WINDOW, vocabulary]


@dataclass(frozen=True)
class Score:
    divergence: float
    perplexity: float


class Reference:
    """A --kl-divergence-base file: a header, every window's ids, then a record per scored row."""

    def __init__(self, work: Path, model: str, windows: np.ndarray, vocabulary: int) -> None:
        self.windows = windows
        self.vocabulary = vocabulary
        key = hashlib.sha256(model.encode() + windows.tobytes()).hexdigest()[:16]
        self.path = work / f"{key}.logits"
        self._header = struct.pack("<8s3i", b"_logits_", WINDOW, vocabulary, len(windows))
        self._header += windows.tobytes()
        padded = vocabulary + vocabulary % 2
        self._record = np.dtype([("step", "<f4"), ("floor", "<f4"), ("levels", "<u2", padded)])

    def write(self, logits: Logits) -> Score:
        """Store a model's logprobs, and score that model against them."""
        results = []
        with self.path.open("wb") as file:
            file.write(self._header)
            for window, logprobs in self._run(logits):
                records = np.zeros(SCORED, self._record)
                records["step"], records["floor"] = STEP, FLOOR
                levels = np.rint((np.maximum(logprobs, FLOOR) - FLOOR) / STEP)
                records["levels"][:, : self.vocabulary] = levels
                file.write(records.tobytes())
                results.append(self._compare(records, window, logprobs))
        return self._mean(results)

    def score(self, logits: Logits) -> Score:
        with self.path.open("rb") as file:
            file.seek(len(self._header))
            results = [
                self._compare(np.fromfile(file, self._record, SCORED), window, logprobs)
                for window, logprobs in self._run(logits)
            ]
        return self._mean(results)

    def _run(self, logits: Logits) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for number, window in enumerate(self.windows, 1):
            print(f"  window {number} of {len(self.windows)}", end="\r", file=sys.stderr)
            rows = logits(window.tolist())[FIRST:-1].astype(np.float64)
            rows -= rows.max(axis=1, keepdims=True)
            yield window, rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))

    def _compare(
        self, records: np.ndarray, window: np.ndarray, logprobs: np.ndarray
    ) -> tuple[float, float]:
        """One window's mean divergence and mean negative log-likelihood."""
        levels = records["levels"][:, : self.vocabulary]
        base = levels * np.float32(STEP) + np.float32(FLOOR)  # in float32, as the peer has it
        divergence = np.sum(np.exp(base) * (base - logprobs), where=levels > 0) / SCORED
        return divergence, -logprobs[np.arange(SCORED), window[FIRST + 1 :]].mean()

    @staticmethod
    def _mean(results: list[tuple[float, float]]) -> Score:
        divergence, surprise = np.mean(results, axis=0)
        return Score(float(divergence), math.exp(surprise))


def cut_windows(tokenizer: Tokenizer, text: str, limit: int) -> np.ndarray:
    ids = tokenizer.encode(text)
    count = min(limit, len(ids) // WINDOW)
    if count < 1:
        raise SystemExit(f"at least one window of {WINDOW} tokens is needed")
    windows = np.array(ids[: count * WINDOW], "<i4").reshape(count, WINDOW)
    if bos := tokenizer.encode(""):
        windows[:, 0] = bos[0]  # the peer does this to each window, if the model has a BOS
    return windows


def write_float32(reference: Reference, model: str, threads: int) -> Score:
    import torch  # only when the reference is not cached
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        return reference.write(
            lambda ids: oracle(torch.tensor([ids]), use_cache=False).logits[0].numpy()
        )


def score_peer(reference: Reference, peer: Peer) -> Score:
    return Score(*peer.quality(reference.path, WINDOW))


def cached(path: Path, compute: Callable[[], Score]) -> Score:
    """The score is written last, so an interrupted run is never taken for a finished one."""
    if not path.exists():
        path.write_text(json.dumps(asdict(compute())))
    return Score(**json.loads(path.read_text()))


def main() -> None:
    parser = comparison_parser(__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="a cache; 25 MB for each window")
    parser.add_argument("--windows", type=int, default=16, help="at most this many")
    args = parser.parse_args()

    model = model_name(args.size)
    files = locate(model, None)
    windows = cut_windows(Tokenizer(files), args.text.read_text("utf-8"), args.windows)
    args.work.mkdir(parents=True, exist_ok=True)
    reference = Reference(args.work, model, windows, Checkpoint(files).integer("vocab_size"))
    summary = reference.path.with_suffix(".json")
    if not reference.path.exists():
        summary.unlink(missing_ok=True)
    base = cached(summary, partial(write_float32, reference, model, args.threads))

    def report(label: str, score: Score) -> None:
        rise = score.perplexity / base.perplexity - 1
        row = f"| {label} | {score.divergence:.6f} | {score.perplexity:.3f} | {rise:+.2%} |"
        print(row, flush=True)

    print(f"## {model}, {len(windows)} windows, {len(windows) * SCORED} scored tokens\n")
    print("| Weights | Mean KL divergence | Perplexity | Rise |\n| --- | --- | --- | --- |")
    report("transformers float32", base)
    for quantization in args.quantization:
        ours = reference.score(Probe(model, quantization, args.threads).logits)
        report(f"Forerun {quantization}", ours)
        peer = Peer(args.peer, args.size, FORMATS[quantization], args.threads)
        saved = reference.path.with_suffix(f".{peer.format}.{peer.weights.stat().st_mtime_ns}.json")
        report(f"llama.cpp {peer.format}", cached(saved, partial(score_peer, reference, peer)))


if __name__ == "__main__":
    main()
