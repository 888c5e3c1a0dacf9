"""What an int8 KV cache costs: the KL divergence of the same weights from their float32 cache."""

import argparse
from pathlib import Path

import numpy as np

from probe import Probe


def logprobs(logits: np.ndarray) -> np.ndarray:
    rows = logits[len(logits) // 2 :]
    rows = rows - rows.max(axis=1, keepdims=True)
    return rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--quantization", help="quantized inputs add their own noise to any change")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--tokens", type=int, default=1024, help="of which the last half count")
    parser.add_argument("--windows", type=int, default=2)
    args = parser.parse_args()

    found = {}
    for dtype in ("float32", "float16", "int8"):
        probe = Probe(args.model, args.quantization, args.threads, kv_cache_dtype=dtype)
        ids = probe.llm._driver.processor.tokenizer.encode(args.text.read_text("utf-8"))
        windows = np.reshape(ids[: args.windows * args.tokens], (args.windows, args.tokens))
        found[dtype] = own = np.vstack([logprobs(probe.logits(it.tolist())) for it in windows])
        divergence = (np.exp(found["float32"]) * (found["float32"] - own)).sum(axis=1).mean()
        print(f"{dtype}: KL {divergence:.5f}, {probe.kv_bytes_per_token} bytes a token", flush=True)
        del probe  # before the next one loads


if __name__ == "__main__":
    main()
