"""One GGUF of any family: its speed beside llama.cpp, its memory, and what a draft tree costs."""

import argparse
from pathlib import Path

from gguf_speed import DEPTH, PREFILL_TOKENS, race_file
from peer import Peer
from probe import Probe
from rounds import ratios, spread

TREE, KEPT = [-1, 0, 1, 2, 2, 1, 5, 0], [0, 1, 5, 6]


def time_tree(probe: Probe, rounds: int) -> None:
    one, tree = [], []
    for _ in range(5 * rounds):
        one.append(1e3 * probe.commit_seconds([-1], [0], DEPTH))
        tree.append(1e3 * probe.commit_seconds(TREE, KEPT, DEPTH))
    print(f"\nWith its commit, one row takes {spread(one, 1)} ms, and a tree of {len(TREE)}")
    print(f"takes {spread(tree, 1)} ms: {spread(ratios(tree, one))} times as long.\n")


def profile(probe: Probe) -> None:
    passes = {
        "One row": lambda: probe.commit_seconds([-1], [0], DEPTH),
        "Prefill": lambda: probe.prefill_seconds(PREFILL_TOKENS),
    }
    for label, run in passes.items():
        run(), probe.take_profile(), run()
        seconds = probe.take_profile()
        shares = (f"{kind} {it / sum(seconds.values()):.1%}" for kind, it in seconds.items())
        print(f"{label}: {', '.join(shares)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="NAME-FORMAT.gguf in the peer's folder, without the suffix")
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="leave llama.cpp out")
    args = parser.parse_args()
    peer = Peer(args.peer, *args.name.rsplit("-", 1), args.threads)
    probe = Probe(str(peer.weights), None, args.threads)
    print(f"## {args.name}, {probe.isa}, {probe.weight_bytes / 1e9:.2f} GB")
    time_tree(probe, args.rounds)
    profile(probe)
    if not args.alone:
        race_file(probe, peer, args.rounds, flash="auto")  # attention takes 2% of these passes


if __name__ == "__main__":
    main()
