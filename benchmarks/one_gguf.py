"""One GGUF in both engines: its token ids, its perplexity, and its speed."""

import argparse
import math
from pathlib import Path
from statistics import fmean

from forerun import SamplingParams
from gguf_speed import race_file
from peer import Peer
from probe import Probe

WINDOW, WINDOWS = 1024, 8


def perplexity(probe: Probe, ids: list[int]) -> float:
    """As llama-perplexity counts it: each window starts with bos, and its second half is scored."""
    scores = []
    for start in range(0, WINDOWS * WINDOW, WINDOW):
        window = [ids[0], *ids[start + 1 : start + WINDOW]]
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        [result] = probe.llm.generate({"prompt_token_ids": window}, params)
        half = range(WINDOW // 2 + 1, WINDOW)
        scores += [result.prompt_logprobs[at][window[at]].logprob for at in half]
    return math.exp(-fmean(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="NAME-FORMAT.gguf in the peer's folder, without the suffix")
    parser.add_argument("--peer", type=Path, required=True, help="with bin/llama-tokenize too")
    parser.add_argument("--text", type=Path, required=True, help="with no special token in it")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=5, help="0 leaves out speed")
    args = parser.parse_args()
    peer = Peer(args.peer, *args.name.rsplit("-", 1), args.threads)
    probe = Probe(str(peer.weights), None, args.threads)

    ids = probe.llm._driver.processor.tokenizer.encode(args.text.read_text())
    print(f"{len(ids)} token ids, {'the same' if ids == peer.tokenize(args.text) else 'DIFFERENT'}")
    ours, theirs = perplexity(probe, ids), peer.perplexity(args.text, WINDOW, WINDOWS)
    print(f"Perplexity {ours:.3f} on {probe.isa}, and llama.cpp's {theirs:.3f}", flush=True)
    if args.rounds:
        race_file(probe, peer, args.rounds)


if __name__ == "__main__":
    main()
