"""Forerun and its peers in turn, each at its best settings.

docs/race.md says how to fill the peers' folder, and what each row measures.
"""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from forerun import LLM, SamplingParams
from peer import comparison_parser, model_name
from probe import Probe, int8_peak, read_bandwidth
from racing import events, report
from racing.course import Course, lay_out, read_prompts
from racing.entries import DRAFT_SIZE, PEERS, Entry, Field, gguf_entries
from racing.events import Figure


class Results:
    """Finished parts are saved and not run again, since a whole race takes hours."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._parts = json.loads(file.read_text()) if file and file.exists() else {}

    def get(self, name: str, measure: Callable[[], Iterable[Figure]]) -> list[Figure]:
        if name not in self._parts:
            self._parts[name] = list(measure())
            if self._file:
                self._file.write_text(json.dumps(self._parts, indent=1))
        return self._parts[name]


def course_for(args: argparse.Namespace) -> Course:
    """The SmolLM2 models share their tokenizer, and its ids are ids of any larger vocabulary."""
    llm = LLM(model_name(DRAFT_SIZE), threads=args.threads)

    def encode(prompt: object) -> list[int]:
        return list(llm._driver.prepare(prompt, SamplingParams()).prompt_ids)

    general, edits = (read_prompts(file, encode) for file in (args.general, args.edit))
    return lay_out(general, edits, args.prompts, args.rounds)


def race(
    args: argparse.Namespace, model: str, quantization: str | None, entries: Sequence[Entry]
) -> tuple[str, list[Figure]]:
    probe = Probe(model, quantization, args.threads)
    title = f"{Path(model).name}, {args.threads} threads, {probe.isa}"
    work = probe.weight_bytes, probe.prefill_products
    del probe

    course, results = course_for(args), Results(args.results)
    name = ", ".join([title, quantization or "as stored", *args.against])
    starts = results.get(f"{name}: start", partial(events.starts, entries, course, args.rounds))
    megabytes = report.best_of_each(starts, "memory")
    limits = {
        "decode": partial(read_bandwidth, args.threads),
        "prefill": partial(int8_peak, args.threads),
    }
    figures = list(starts)
    for kind, meet in events.MEETS.items():
        hold = partial(events.hold, meet, entries, course, megabytes, limits)
        figures += results.get(f"{name}: {kind}", hold)
    print(f"\n## {name}\n", *report.lines(figures, *work), sep="\n", flush=True)
    return title, figures


def main() -> None:
    parser = comparison_parser(__doc__)
    parser.add_argument("--general", required=True, help="prompts, as for `forerun bench`")
    parser.add_argument("--edit", required=True, help="prompts that ask for an edit")
    parser.add_argument(
        "--prompts", type=int, nargs=2, default=[6, 3], metavar="N", help="to take from each"
    )
    parser.add_argument("--rounds", type=int, default=5, help="of prefill, decoding and start-up")
    parser.add_argument("--against", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--gguf", help="race the peer's NAME-FORMAT.gguf instead, with no drafts")
    parser.add_argument("--results", type=Path, help="a JSON file to save to, and resume from")
    parser.add_argument("--chart", type=Path, help="a picture to write; needs matplotlib")
    args = parser.parse_args()
    if args.chart:
        from racing import chart

    if args.gguf:
        entries = gguf_entries(args.peer, args.gguf, args.threads, args.against)
        race(args, str(args.peer / f"{args.gguf}.gguf"), None, entries)
        return
    races = {}
    for quantization in args.quantization:
        entries = Field(args.peer, args.size, quantization, args.threads).entries(args.against)
        title, races[quantization] = race(args, model_name(args.size), quantization, entries)
    if args.chart:
        chart.draw(races, title, args.chart)


if __name__ == "__main__":
    main()
