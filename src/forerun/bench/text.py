"""A report as tables."""

from collections.abc import Sequence
from typing import Any

from forerun.bench.report import Report, ratio

_MAX_DEPTHS = 12


def render(report: Report) -> str:
    total = report["total"]
    speed = [
        [
            name,
            row["prompts"],
            f"{row['plain']['tokens_per_second']:.1f}",
            f"{row['speculative']['tokens_per_second']:.1f}",
            f"{row['speedup']:.2f}x" if row["speedup"] else "-",
            f"{row['speculative']['tokens_per_step']:.2f}",
        ]
        for name, row in [*report["categories"].items(), ("all", total)]
    ]
    times = [
        [side]
        + [
            f"{ratio(total[side][part], total[side]['seconds']):.1%}"
            for part in ("target_seconds", "draft_model_seconds", "other_seconds")
        ]
        for side in ("plain", "speculative")
    ]
    depths: list[list[Any]] = [
        [str(depth), *counts.values()] for depth, counts in report["by_depth"].items()
    ]
    if deeper := depths[_MAX_DEPTHS:]:
        depths[_MAX_DEPTHS:] = [["deeper", *(sum(row[at] for row in deeper) for at in (1, 2))]]
    drafters = [[name, *counts.values()] for name, counts in report["by_drafter"].items()]
    verdict = (
        "The outputs are identical with and without drafts."
        if report["identical"]
        else f"The outputs DIFFER for {total['differing']} prompts. This is a fault in Forerun."
    )
    sections = [
        f"{report['model']}, {report['quantization'] or 'unquantized'}, {report['isa']}, "
        f"{report['concurrency']} at a time",
        _table(
            ["category", "prompts", "plain tokens/s", "speculative", "speed-up", "tokens/step"],
            speed,
        ),
        _table(["time", "target", "draft model", "the rest"], times),
        *(
            _table(
                [key, "drafted", "kept", "share"],
                [[*row, f"{row[2] / row[1]:.0%}"] for row in rows],
            )
            for key, rows in (("drafter", drafters), ("depth", depths))
            if rows
        ),
        verdict,
    ]
    return "\n\n".join(sections) + "\n"


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (heading, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells
    )
