"""A report as a chart. Needs the `plot` extra."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from forerun.bench.report import Report

FORMATS = ("png", "svg", "pdf")
_GREY, _BLUE = "#b4b9c0", "#2166ac"


def save(report: Report, path: str) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    # Names come from the user, and a "$" in one is not mathematics.
    figure.suptitle(f"{report['model']} on {report['isa']}", parse_math=False)
    speed, depth = figure.subplots(1, 2, width_ratios=[3, 2])

    names, rows = zip(*report["categories"].items(), ("all", report["total"]), strict=True)
    places = np.arange(len(rows))
    for side, offset, colour in (("plain", -0.2, _GREY), ("speculative", 0.2, _BLUE)):
        rates = [row[side]["tokens_per_second"] for row in rows]
        bars = speed.barh(places + offset, rates, 0.4, color=colour, label=side)
    speed.bar_label(bars, [f"{row['speedup']:.2f}x" for row in rows], padding=3)
    speed.set_yticks(places, names, parse_math=False)
    speed.invert_yaxis()
    speed.margins(x=0.12)
    speed.set_xlabel("tokens a second")

    for count, label, colour in (("drafted", "drafted", _GREY), ("accepted", "kept", _BLUE)):
        heights = [counts[count] for counts in report["by_depth"].values()]
        depth.bar(list(report["by_depth"]), heights, color=colour, label=label)
    depth.set(xlabel="depth in the draft", ylabel="nodes")
    depth.xaxis.set_major_locator(MaxNLocator(integer=True))

    for axes in (speed, depth):
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)
