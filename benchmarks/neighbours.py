"""What one extreme request costs the others: a stream's pauses, `/health`, and memory."""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import time
from collections.abc import Iterator
from typing import Any

import psutil

from peer import model_name
from servers import Server, forerun_server

Body = dict[str, Any]
_chooser = random.Random(0)
_CLIENTS, _WAVE = 16, 4000
_HELLO = [{"role": "user", "content": "Tell me a story."}]
_STEADY = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True, "seed": 0}


def _chat(**fields: object) -> tuple[str, Body]:
    return "/v1/chat/completions", {"messages": _HELLO, "max_tokens": 60, "seed": 1, **fields}


def _words(count: int) -> list[str]:
    return ["".join(_chooser.choices("etaoinshr", k=7)) for _ in range(count)]


def _requests() -> Iterator[tuple[str, tuple[str, Body]]]:
    def holding(properties: Body) -> Body:
        return {"type": "object", "properties": properties}

    yield "An ordinary schema", _chat(guided_json=holding({"name": {"type": "string"}}))
    ambiguous = "root ::= e\ne ::= e e | e e e | [a-z ]"
    yield "An ambiguous grammar", _chat(guided_grammar=ambiguous, max_tokens=300, min_tokens=300)
    optional = holding({f"p{at}": {"type": "integer"} for at in range(550)})
    yield (
        "550 optional properties",
        _chat(guided_json=holding({"a": optional}) | {"required": ["a"]}),
    )
    links = {f"d{at}": holding({"a": {"$ref": f"#/$defs/d{at + 1}"}}) for at in range(1000)}
    chained = {"$defs": links | {"d1000": {}}, "$ref": "#/$defs/d0"}
    yield "1,000 chained `$defs`", _chat(guided_json=chained)
    rules = "".join(f'r{at}: "a" r{at + 1}\n' for at in range(20_000))
    yield "20,000 chained rules", _chat(guided_grammar=f'start: r0\n{rules}r20000: "b"')
    yield "`a?` 50,000 times", _chat(guided_regex="a?" * 50_000)
    prediction = {"type": "content", "content": " ".join(_words(37_500))}
    yield "A 300 KB prediction, `n` 16", _chat(n=16, prediction=prediction)
    yield "`n` 128 and nothing else", _chat(n=128)
    yield "`n` 128, `top_logprobs` 100", _chat(n=128, logprobs=True, top_logprobs=100)
    yield "`n` 128, 1,024 stop strings", _chat(n=128, stop=[it * 500 for it in _words(1024)])
    yield "600 prompts", ("/v1/completions", {"prompt": _words(600), "max_tokens": 4})
    yield "16 MiB of text", _chat(user="\xe9" * 2_700_000)
    yield "16 MiB of numbers", _chat(metadata=[round(_chooser.random(), 12) for _ in range(10**6)])
    turns = [{"role": "user", "content": " ".join(_words(120))} for _ in range(16_000)]
    yield "16 MiB of messages", _chat(messages=turns)
    parts = [{"type": "text", "text": ""}] * 80_000
    yield "80,000 parts of a message", _chat(messages=[{"role": "user", "content": parts}])


async def _exchange(server: Server, path: str, data: bytes, reads: list[float]) -> int:
    """Gives the status, and adds the time of each read to `reads`."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    with contextlib.closing(writer):
        head = f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        status = int((await reader.readline()).split()[1])
        while await reader.read(1 << 20):
            reads.append(time.perf_counter())
    return status


def _megabytes(server: Server) -> float:
    """With its sandboxes."""
    process, total = psutil.Process(server.pid), 0
    for each in (process, *process.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += each.memory_info().rss
    return total / 1e6


async def _measure(server: Server, path: str, data: bytes) -> str:
    reads: list[float] = []
    steady = _exchange(server, "/v1/completions", json.dumps(_STEADY).encode(), reads)
    neighbour = asyncio.create_task(steady)
    while len(reads) < 10:
        await asyncio.sleep(0.01)
    memory, health, start = [_megabytes(server)], [], time.perf_counter()
    del reads[:-1]
    extreme = asyncio.create_task(_exchange(server, path, data, []))
    while not extreme.done():
        asked = time.perf_counter()
        await _exchange(server, "/health", b"", [])
        health.append(time.perf_counter() - asked)
        memory.append(_megabytes(server))
        await asyncio.wait([extreme], timeout=0.05)
    reads.append(time.perf_counter())
    if not neighbour.cancel():
        raise SystemExit("the stream ended first")
    pause = max(later - at for at, later in itertools.pairwise(reads))
    return (
        f"{extreme.result()} after {reads[-1] - start:.1f} s | {pause:.2f} s | "
        f"{max(health):.2f} s | {max(memory) - memory[0]:.0f} MB"
    )


async def _send_unique(server: Server, count: int) -> None:
    async def client() -> None:
        for _ in range(count // _CLIENTS):
            body = json.dumps({"prompt": " ".join(_words(3)), "max_tokens": 1})
            await _exchange(server, "/v1/completions", body.encode(), [])

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="135M")
    parser.add_argument("--max-num-seqs", type=int, default=64)
    parser.add_argument("--only", default="", help="a part of the names of the requests to send")
    parser.add_argument(
        "--unique", type=int, default=0, help="ordinary requests to send afterwards"
    )
    args = parser.parse_args()
    flags = "--quantization", "int8", "--max-num-seqs", args.max_num_seqs
    print("| Request | Answer | The stream's longest pause | Slowest `/health` | More memory |")
    with forerun_server(model_name(args.size), *flags) as server:
        for name, (path, body) in _requests():
            if args.only in name:
                found = asyncio.run(_measure(server, path, json.dumps(body).encode()))
                print(f"| {name} | {found} |", flush=True)
        for sent in range(_WAVE, args.unique + 1, _WAVE):
            asyncio.run(_send_unique(server, _WAVE))
            print(f"After {sent} unique requests: {_megabytes(server):.1f} MB", flush=True)


if __name__ == "__main__":
    main()
