"""The race's figures as tables."""

from collections.abc import Iterator, Sequence

from racing.course import CLIENTS, LONG_CONTEXT, PREFILL_TOKENS
from racing.entries import SPECULATIVE
from racing.events import Figure

ROWS = {
    "prefill": f"Prefill of {PREFILL_TOKENS}",
    "decode": "Plain decoding",
    "general": "General prompts",
    "edit": "Edit prompts",
    "crowd": f"{CLIENTS} clients",
    "long prefill": f"Prefill of {LONG_CONTEXT:,}",
    "long": f"Decoding after {LONG_CONTEXT:,}",
    "memory": "Peak memory, MB",
    "start": "Start-up, s",
}
COSTS = ("memory", "start")  # in which less is better


def best_of_each(figures: Sequence[Figure], row: str) -> dict[str, float]:
    own = [figure for figure in figures if figure["row"] == row]
    choose = min if row in COSTS else max
    return {
        engine: choose(figure["value"] for figure in own if figure["engine"] == engine)
        for engine in dict.fromkeys(figure["engine"] for figure in own)
    }


def lead(best: dict[str, float], row: str) -> float:
    """Over the best peer. Below 1, Forerun loses the row."""
    peers = [value for engine, value in best.items() if engine != "Forerun"]
    return min(peers) / best["Forerun"] if row in COSTS else best["Forerun"] / max(peers)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 5 else f"{value:.2f}"


def lines(figures: Sequence[Figure], bytes_read: int, products: int) -> Iterator[str]:
    """Forerun reads `bytes_read` to decode a token, and does `products` to prefill one."""
    best = {row: own for row in ROWS if (own := best_of_each(figures, row))}
    engines = list(best["start"])
    yield from _head("Tokens/s", *engines, "Lead over the best peer")
    for row in best:
        ratio = f"{lead(best[row], row):.2f}" if len(best[row]) > 1 else ""
        cells = (number(best[row][it]) if it in best[row] else "" for it in engines)
        yield _line(ROWS[row], *cells, ratio)

    limit = {figure["row"]: figure["value"] for figure in figures if "engine" not in figure}
    bandwidth, peak = limit["decode limit"], limit["prefill limit"]
    yield (
        f"\nForerun's decoding uses {best['decode']['Forerun'] * bytes_read / bandwidth:.0%} of "
        f"the read bandwidth, {bandwidth / 1e9:.1f} GB/s. Its prefill uses "
        f"{best['prefill']['Forerun'] * products / peak:.0%} of the int8 peak, "
        f"{peak / 1e9:.0f} G multiply-adds/s.\n"
    )
    if drafted := [figure for figure in figures if figure["row"] in SPECULATIVE]:
        yield from _speculation(drafted)
    yield ""
    for figure in figures:
        if figure["row"] == "start":
            yield f"- {figure['engine']}, {figure['setting']}, starts in {figure['value']:.2f} s"


def _speculation(figures: Sequence[Figure]) -> Iterator[str]:
    yield from _head("Tokens/s, and over plain", "General", "Edit", "Replies changed")
    plain = {(one["engine"], one["row"]): one["value"] for one in figures if not one["drafts"]}
    for name in dict.fromkeys((one["engine"], one["setting"]) for one in figures if one["drafts"]):
        own = [one for one in figures if (one["engine"], one["setting"]) == name]
        gains = [_gain(one["value"], plain[name[0], one["row"]]) for one in own]
        changed, count = (sum(one[key] for one in own) for key in ("changed", "of"))
        yield _line(", ".join(name), *gains, f"{changed} of {count}")


def _gain(rate: float, plain: float) -> str:
    return f"{number(rate)}, {rate / plain:.2f}x" if plain else "no reply"


def _head(*cells: str) -> Iterator[str]:
    yield _line(*cells)
    yield _line(*["---"] * len(cells))


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
