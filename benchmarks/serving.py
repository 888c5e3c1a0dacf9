"""The server: one client, a crowd beside llama-server, a long prompt among streams, and a soak."""

import argparse
import asyncio
import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import psutil

from forerun import LLM, SamplingParams
from forerun.cli.prompts import Framing
from forerun.cli.rows import read_cases
from peer import FORMATS, Peer, comparison_parser, model_name
from servers import Server, Streamed, forerun_server, peer_server, stream

Body = dict[str, Any]
_PLAIN = ("--speculative-config", '{"method": "naive"}')


class Bench:
    def __init__(self, args: argparse.Namespace, quantization: str) -> None:
        self.args, self.quantization = args, quantization
        cases = read_cases(args.prompts, SamplingParams(), Framing(None))
        self.bodies = [
            {**case.prompt, "model": "m", "temperature": 0, "max_tokens": args.max_tokens}
            for case in cases
        ]

    def ours(self, *flags: str) -> AbstractContextManager[Server]:
        common = ("--quantization", self.quantization, "--threads", self.args.threads)
        return forerun_server(model_name(self.args.size), "--served-model-name=m", *common, *flags)

    def theirs(self, *flags: str) -> AbstractContextManager[Server]:
        args = self.args
        peer = Peer(args.peer, args.size, FORMATS[self.quantization], args.threads)
        return peer_server(peer, "-np", args.clients, "-c", 2048 * args.clients, *flags)

    def alone(self) -> None:
        """Without drafts, since short steps are the worst case and both sides then do the same."""
        llm = LLM(
            model_name(self.args.size),
            quantization=self.quantization,
            threads=self.args.threads,
            speculative_config={"method": "naive"},
        )
        params = SamplingParams(temperature=0, max_tokens=self.args.max_tokens)
        ratios = []
        with self.ours(*_PLAIN) as server:
            for number, body in enumerate(self.bodies[: 12 * self.args.rounds]):
                runs = [
                    lambda body=body: llm.chat(body["messages"], params),
                    lambda body=body: asyncio.run(stream(server, body)),
                ]
                seconds = {run: _seconds(run) for run in runs[:: -1 if number % 2 else 1]}
                ratios.append(seconds[runs[0]] / seconds[runs[1]])
        low, median, high = np.percentile(ratios, [25, 50, 75])
        print(f"One client over in-process, {llm.isa}: {median:.3f} ({low:.3f}-{high:.3f})")

    def crowd(self) -> None:
        """Every round has fresh servers, so that nothing is remembered of a prompt."""
        servers = {
            "Forerun": self.ours,
            "Forerun, no drafts": lambda: self.ours(*_PLAIN),
            "llama-server": lambda: self.theirs("-fa", "off"),
            "llama-server, flash attention": lambda: self.theirs("-fa", "on"),
        }
        rates, streams, count = defaultdict(list), defaultdict(list), 3 * self.args.clients
        for number in range(self.args.rounds):
            bodies = self.bodies[number * count :][:count]
            for name in list(servers)[:: -1 if number % 2 else 1]:
                with servers[name]() as server:
                    start = time.perf_counter()
                    done = asyncio.run(_crowd(server, iter(bodies), self.args.clients))
                    rates[name].append(sum(r.tokens for r in done) / (time.perf_counter() - start))
                    streams[name] += done
        print("| Server | Output tokens/s by round | First token p50, p99 | Between p50, p99 |")
        for name, done in streams.items():
            first = np.percentile([r.arrivals[0] - r.sent for r in done if r.arrivals], [50, 99])
            between = np.percentile([pause for r in done for pause in r.pauses], [50, 99])
            print(
                f"| {name} | {', '.join(f'{rate:.1f}' for rate in rates[name])} | "
                f"{first[0]:.2f}, {first[1]:.2f} s | {between[0]:.3f}, {between[1]:.3f} s |"
            )

    def pause(self) -> None:
        async def measure(server: Server, seed: int) -> tuple[float, float]:
            endless = {"max_tokens": 4000, "min_tokens": 4000}
            running = [stream(server, body | endless, 150) for body in self.bodies[:4]]
            tasks = list(map(asyncio.create_task, running))
            await asyncio.sleep(1.5)
            digits = "".join(random.Random(seed).choices("0123456789", k=2000))  # a token each
            long = {"messages": [{"role": "user", "content": digits}], "max_tokens": 1}
            read = await stream(server, self.bodies[0] | long)
            seconds = time.perf_counter() - read.sent
            if any(task.done() for task in tasks):
                raise SystemExit("a stream ended before the long prompt was read")
            return max(max(r.pauses) for r in await asyncio.gather(*tasks)), seconds

        with self.ours() as server:
            for seed in range(self.args.rounds):
                longest, seconds = asyncio.run(measure(server, seed))
                print(f"Longest pause {longest:.3f} s, while 2,000 tokens took {seconds:.1f} s")

    def soak(self) -> None:
        chooser = random.Random(0)
        statuses: Counter[int] = Counter()

        async def client(server: Server, count: int) -> None:
            for _ in range(count):
                text = chooser.choice(self.bodies)["messages"][0]["content"]
                start = chooser.randrange(len(text))
                body = self.bodies[0] | chooser.choice(_SOAK_OPTIONS)
                body["messages"] = [{"role": "user", "content": text[start : start + 100]}]
                body["max_tokens"] = chooser.randint(1, 16)
                leave_after = chooser.choice([None, None, None, None, 0, 1])
                statuses[(await stream(server, body, leave_after)).status] += 1

        async def wave(server: Server) -> None:
            await asyncio.gather(*(client(server, 25) for _ in range(16)))

        with self.ours() as server:
            for number in range(1, 6):
                asyncio.run(wave(server))
                time.sleep(1)
                pages = re.findall(
                    r"^forerun_pages_(\w+) (\d+)", server.fetch("/metrics").decode(), re.M
                )
                megabytes = psutil.Process(server.pid).memory_info().rss / 1e6
                print(f"After {400 * number} requests: {megabytes:.0f} MB, pages {dict(pages)}")
        print(f"Statuses, with 0 for a client that left at once: {dict(statuses)}")


_SOAK_OPTIONS: Sequence[Body] = [
    {},
    {"temperature": 0.8, "n": 2},
    {"logprobs": True, "top_logprobs": 5},
    {"response_format": {"type": "json_object"}},
    {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
    {"prediction": {"type": "content", "content": "I am sorry, but"}, "stop": ["."]},
    {"temperature": -1},
    {"model": "another"},
]


async def _crowd(server: Server, bodies: Iterator[Body], clients: int) -> list[Streamed]:
    async def client() -> list[Streamed]:
        return [await stream(server, body) for body in bodies]

    done = [one for own in await asyncio.gather(*(client() for _ in range(clients))) for one in own]
    if failed := [one.status for one in done if not one.tokens]:
        raise SystemExit(f"requests failed, with statuses {failed}")
    return done


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parts = ["alone", "crowd", "pause", "soak"]
    parser = comparison_parser(__doc__)
    parser.set_defaults(size="360M", quantization=["int8"])
    parser.add_argument("--prompts", required=True, help="a file as for `forerun bench`")
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for quantization in args.quantization:
        bench = Bench(args, quantization)
        for part in args.parts:
            print(f"\n## {part}: {model_name(args.size)}, {quantization}\n", flush=True)
            getattr(bench, part)()


if __name__ == "__main__":
    main()
