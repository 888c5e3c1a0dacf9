"""What the rounds of an A/B benchmark add up to, as plain data and as tables."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forerun.bench.ab import Round, Tally
from forerun.outputs import DraftCounts

Report = dict[str, Any]


_MAX_DEPTHS = 12


def summarize(rounds: Sequence[tuple[str, Round]]) -> Report:
    """`rounds` pairs each round with the category of its prompts."""
    by_category = defaultdict(list)
    for category, one in rounds:
        by_category[category].append(one)
    every = [one for _, one in rounds]
    metrics = [result.metrics for one in every for result in one.results]
    prefill = Tally.total(one.prefill for one in every)
    return {
        "prefill_tokens_per_second": ratio(prefill.tokens, prefill.seconds),
        "identical": not any(one.differing for one in every),
        "total": _compare(every),
        "categories": {category: _compare(own) for category, own in by_category.items()},
        "by_drafter": _merge(each.by_drafter for each in metrics),
        "by_depth": _merge(each.by_depth for each in metrics),
    }


def _compare(rounds: Sequence[Round]) -> Report:
    plain = _describe(Tally.total(one.plain for one in rounds))
    speculative = _describe(Tally.total(one.speculative for one in rounds))
    return {
        "prompts": sum(len(one.results) for one in rounds),
        "differing": sum(one.differing for one in rounds),
        "speedup": ratio(speculative["tokens_per_second"], plain["tokens_per_second"]),
        "plain": plain,
        "speculative": speculative,
    }


def _describe(tally: Tally) -> Report:
    return dataclasses.asdict(tally) | {
        "other_seconds": tally.seconds - tally.target_seconds - tally.draft_model_seconds,
        "tokens_per_second": ratio(tally.tokens, tally.seconds),
        "tokens_per_step": ratio(tally.tokens, tally.steps),
    }


def _merge(tables: Iterable[Mapping[Any, DraftCounts]]) -> dict[Any, dict[str, int]]:
    merged: dict[Any, dict[str, int]] = defaultdict(lambda: {"drafted": 0, "accepted": 0})
    for table in tables:
        for key, counts in table.items():
            merged[key]["drafted"] += counts.drafted
            merged[key]["accepted"] += counts.accepted
    return dict(sorted(merged.items()))


def ratio(above: float, below: float) -> float:
    """0 where nothing was measured, as when every reply is one token long."""
    return above / below if below else 0.0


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
    sections = [
        _title(report),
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
        _verdict(total["differing"]),
    ]
    return "\n\n".join(sections) + "\n"


def render_curve(reports: Sequence[Report]) -> str:
    """A row for each count of threads, with each rate over that of the first."""

    def rates(report: Report) -> list[float]:
        sides = (report["total"][it]["tokens_per_second"] for it in ("plain", "speculative"))
        return [report["prefill_tokens_per_second"], *sides]

    rows = [
        [report["threads"]]
        + [
            f"{it:.1f} ({ratio(it, first):.2f}x)"
            for it, first in zip(rates(report), rates(reports[0]), strict=True)
        ]
        for report in reports
    ]
    table = _table(["threads", "prefill tokens/s", "plain", "speculative"], rows)
    verdict = _verdict(max(it["total"]["differing"] for it in reports))
    return f"{_title(reports[0])}\n\n{table}\n\n{verdict}\n"


def _title(report: Report) -> str:
    return (
        f"{report['model']}, {report['quantization'] or 'unquantized'}, {report['isa']}, "
        f"{report['concurrency']} at a time"
    )


def _verdict(differing: int) -> str:
    if differing:
        return f"The outputs DIFFER for {differing} prompts. This is a fault in Forerun."
    return "The outputs are identical with and without drafts."


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (heading, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells
    )
