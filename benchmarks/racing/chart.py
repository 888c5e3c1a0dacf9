"""The race as a picture. Each row has its own scale."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure as Picture

from racing.events import Figure
from racing.report import COSTS, ROWS, best_of_each, number

_COLOURS = ("#2166ac", "#4b5563", "#8c6d31", "#9ca3af", "#c9b37e", "#d1d5db")  # Forerun's first


def draw(races: Mapping[str, Sequence[Figure]], title: str, path: Path) -> None:
    picture = Picture(figsize=(10, 8), layout="constrained")
    picture.suptitle(title)
    panels = picture.subplots(1, len(races), sharey=True, squeeze=False)[0]
    engines = (it["engine"] for figures in races.values() for it in figures if "engine" in it)
    colours = dict(zip(dict.fromkeys(engines), _COLOURS, strict=False))
    for axes, (quantization, figures) in zip(panels, races.items(), strict=True):
        rows = [best_of_each(figures, row) for row in ROWS]
        height = 0.84 / len(rows[0])
        for place, engine in enumerate(it for it in colours if it in rows[0]):
            places = [row + (place - (len(rows[0]) - 1) / 2) * height for row in range(len(rows))]
            lengths = [best[engine] / max(best.values()) for best in rows]
            bars = axes.barh(places, lengths, 0.9 * height, color=colours[engine], label=engine)
            axes.bar_label(bars, [number(best[engine]) for best in rows], padding=3, fontsize=7.5)
        axes.set(title=f"{quantization[-1]} bits", xlim=(0, 1.12), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    units = {row: "less is better" if row in COSTS else "tokens/s" for row in ROWS}
    panels[0].set_yticks(range(len(ROWS)), [f"{ROWS[row]}\n({units[row]})" for row in ROWS])
    panels[0].invert_yaxis()
    handles, names = panels[0].get_legend_handles_labels()
    picture.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        picture.savefig(path)
