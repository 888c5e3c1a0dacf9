"""How near a step comes to the machine's limits, and how its time grows with rows and context."""

import argparse
import statistics

from peer import FORMATS, model_name
from probe import Probe, Reader, int8_peak
from rounds import ratios, spread

STEP_ROWS = (1, 4, 8, 16)
STEPS_PER_ROUND = 8
LONG_CONTEXT = 8000
PREFILL_TOKENS = 512


def measure_shares(probe: Probe, threads: int, depth: int, rounds: int) -> None:
    """Each pass is set against the limit as it was a moment later."""
    reader = Reader(threads)
    way, reads, products = reader.best_way(), [], []
    for _ in range(rounds * STEPS_PER_ROUND):
        reads.append((probe.weight_bytes / probe.step_seconds(1, depth), reader.rate(way)))
    for _ in range(rounds):
        done = PREFILL_TOKENS * probe.prefill_products
        products.append((done / probe.prefill_seconds(PREFILL_TOKENS), int8_peak(threads)))
    print("\n| Pass | Its rate | The limit | Share |\n| --- | --- | --- | --- |")
    for label, pairs in (("One row, GB/s", reads), ("Prefill, G multiply-adds/s", products)):
        own, limit = zip(*pairs, strict=True)
        rates = " | ".join(f"{statistics.median(each) / 1e9:.1f}" for each in (own, limit))
        print(f"| {label} | {rates} | {spread(ratios(own, limit))} |")


def time_steps(probe: Probe, depth: int, rounds: int) -> None:
    times: dict[int, list[float]] = {rows: [] for rows in STEP_ROWS}
    for _ in range(rounds):
        sweeps = [
            {rows: probe.step_seconds(rows, depth) for rows in STEP_ROWS}
            for _ in range(STEPS_PER_ROUND)
        ]
        for rows in STEP_ROWS:
            times[rows].append(1e3 * statistics.median(sweep[rows] for sweep in sweeps))
    print(f"\n| Rows in a step at depth {depth} | ms | Over one row |\n| --- | --- | --- |")
    for rows in STEP_ROWS:
        print(f"| {rows} | {spread(times[rows], 1)} | {spread(ratios(times[rows], times[1]))} |")


def time_long_context(probes: dict[str, Probe], rounds: int) -> None:
    """With each type of cache in turn."""
    print(f"\n| Rows at depth {LONG_CONTEXT} | Cache | Attention, ms | GB/s | Step, ms | Speed |")
    print("| --- " * 6 + "|")
    for rows in (1, 8):
        steps, attention = ({name: [] for name in probes} for _ in range(2))
        for _ in range(rounds * 3):
            for name, probe in probes.items():
                probe.take_profile()
                steps[name].append(1e3 * probe.step_seconds(rows, LONG_CONTEXT))
                attention[name].append(1e3 * probe.take_profile()["attention"])
        for name, probe in probes.items():
            own = attention[name]
            rate = LONG_CONTEXT * probe.kv_bytes_per_token / statistics.median(own) / 1e6
            speed = spread(ratios(steps["float16"], steps[name]))
            cells = spread(own, 1), f"{rate:.1f}", spread(steps[name], 1), speed
            print(f"| {rows} | {name} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=model_name("1.7B"))
    parser.add_argument("--quantization", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--depth", type=int, default=128, help="context before a step")
    args = parser.parse_args()

    for quantization in args.quantization:
        probe = Probe(args.model, quantization, args.threads)
        print(f"\n## {args.model}, {quantization}, {probe.isa}, {args.threads} threads")
        measure_shares(probe, args.threads, args.depth, args.rounds)
        time_steps(probe, args.depth, args.rounds)
        small = Probe(args.model, quantization, args.threads, kv_cache_dtype="int8")
        time_long_context({"float16": probe, "int8": small}, args.rounds)
        del probe, small  # before the next one loads


if __name__ == "__main__":
    main()
