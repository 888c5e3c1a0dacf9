"""GGUF files beside Forerun's own formats, and Q4_K_M and IQ4_XS beside llama.cpp."""

import random
import sys
from collections.abc import Callable
from functools import partial

from forerun import SamplingParams
from forerun.outputs import Metrics
from peer import FORMATS, Peer, comparison_parser, model_name
from probe import Probe
from rounds import ratios, spread

DEPTH, TOKENS, PREFILL_TOKENS = 128, 32, 512


def generate(probe: Probe, prompt_tokens: int, max_tokens: int) -> Metrics:
    ids = random.Random(0).choices(range(100, 10_000), k=prompt_tokens)
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    [result] = probe.llm.generate({"prompt_token_ids": ids}, params)
    metrics: Metrics = result.metrics
    assert (metrics.generated_tokens, metrics.drafted, metrics.cached_tokens) == (max_tokens, 0, 0)
    return metrics


def decode_rate(probe: Probe, depth: int, tokens: int) -> float:
    return tokens / generate(probe, depth, tokens + 1).decode_time  # the prefill gives the first


def prefill_rate(probe: Probe) -> float:
    return PREFILL_TOKENS / generate(probe, PREFILL_TOKENS, 1).time_to_first_token


def race(
    label: str,
    ours: Callable[[], float],
    theirs: Callable[..., float],
    rounds: int,
    flash: str | None = None,
) -> None:
    """Print one row of the comparison. With no `flash`, the peer gets its better setting."""
    flash = flash or max(("on", "off"), key=lambda setting: theirs(flash=setting, runs=2))
    ours()  # a warm-up, as the peer gives itself
    our_rates: list[float] = []
    their_rates: list[float] = []
    tuned: Callable[[], float] = partial(theirs, flash=flash)
    sides = [(ours, our_rates), (tuned, their_rates)]
    for number in range(rounds):
        for measure, rates in sides:
            rates.append(measure())
        sides.reverse()
        print(f"  round {number + 1}: {our_rates[-1]:.1f}, {their_rates[-1]:.1f}", file=sys.stderr)
    print(
        f"| {label} | {spread(our_rates, 1)} | {spread(their_rates, 1)} | {flash} "
        f"| {spread(ratios(our_rates, their_rates))} |",
        flush=True,
    )


MEASURES = {
    "Decode": partial(decode_rate, depth=DEPTH, tokens=TOKENS),
    "8 rows": lambda probe: 40 / sum(probe.step_seconds(8, DEPTH) for _ in range(5)),
    "Prefill": prefill_rate,
}


def race_file(probe: Probe, peer: Peer, rounds: int, flash: str | None = None) -> None:
    print(f"\n| {peer.format}, tokens/s | Forerun | llama.cpp | Its flash attention | Ratio |")
    theirs = partial(peer.rate, generate=TOKENS, depth=DEPTH)
    race("Decode", partial(MEASURES["Decode"], probe), theirs, rounds, flash)
    theirs = partial(peer.rate, prompt=PREFILL_TOKENS)
    race("Prefill", partial(prefill_rate, probe), theirs, rounds, flash)


def main() -> None:
    parser = comparison_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print(f"| Speed over | {' | '.join(MEASURES)} |")
    for quantization in args.quantization:
        file = Peer(args.peer, args.size, FORMATS[quantization], args.threads).weights
        stored = Probe(str(file), None, args.threads)
        own = Probe(model_name(args.size), quantization, args.threads)
        cells = []
        for measure in MEASURES.values():
            rates: dict[Probe, list[float]] = {stored: [], own: []}
            for number in range(args.rounds):
                for probe in list(rates)[:: -1 if number % 2 else 1]:
                    rates[probe].append(measure(probe))
            cells.append(spread(ratios(*rates.values())))
        print(f"| {FORMATS[quantization]} over {quantization}, {own.isa} | {' | '.join(cells)} |")

    for format in "Q4_K_M", "IQ4_XS":
        peer = Peer(args.peer, args.size, format, args.threads)
        race_file(Probe(str(peer.weights), None, args.threads), peer, args.rounds)


if __name__ == "__main__":
    main()
