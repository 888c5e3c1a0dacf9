"""A running engine, behind one call whether it is a worker or a server."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peer import Peer
from servers import peer_server

Ids = list[int]


@dataclass(frozen=True)
class Run:
    replies: list[Ids] | list[str]  # text from the servers, since ik_llama.cpp's gives no ids
    tokens: int
    seconds: float
    first_seconds: float  # these two mean nothing for a batch
    first_tokens: int

    @property
    def decoded(self) -> tuple[int, float]:
        """The tokens after the first step's, and the time that they took."""
        return self.tokens - self.first_tokens, self.seconds - self.first_seconds


@dataclass(frozen=True)
class Engine:
    pid: int
    # From prompts, a limit on each reply, and whether replies must reach it.
    run: Callable[[Sequence[Ids], int, bool], Run]

    def peak_bytes(self) -> int:
        """Resident memory, mapped files included."""
        [kibibytes] = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return int(kibibytes) * 1024


@contextlib.contextmanager
def worker(
    python: Path | str, name: str, environment: Mapping[str, str] = {}, **settings: Any
) -> Iterator[Engine]:
    script = Path(__file__).with_name("workers") / f"with_{name}.py"
    quiet = ("OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS")
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [python, script, json.dumps(settings, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, **dict.fromkeys(quiet, "1"), **environment},
        ) as process,
    ):

        def run(prompts: Sequence[Ids], tokens: int, endless: bool) -> Run:
            job = {"prompts": prompts, "tokens": tokens, "endless": endless}
            print(json.dumps(job), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"{script.name} failed:\n{log.read()[-2000:]}")
            return Run(**json.loads(answer))

        try:
            yield Engine(process.pid, run)
        finally:
            process.kill()


@contextlib.contextmanager
def llama_server(peer: Peer, *flags: object) -> Iterator[Engine]:
    """One reply is timed by the server itself, so that HTTP costs it nothing."""

    def run(prompts: Sequence[Ids], tokens: int, endless: bool) -> Run:
        options = {"n_predict": tokens, "ignore_eos": endless, "temperature": 0}
        options |= {"cache_prompt": False}
        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as clients:
            bodies = [options | {"prompt": ids} for ids in prompts]
            results = list(
                clients.map(lambda b: json.loads(server.fetch("/completion", b)), bodies)
            )
        seconds, timings = time.perf_counter() - start, results[0]["timings"]
        if len(prompts) == 1:
            seconds = (timings["prompt_ms"] + timings["predicted_ms"]) / 1e3
        replies = [one["content"] for one in results]
        count = sum(one["timings"]["predicted_n"] for one in results)
        return Run(replies, count, seconds, timings["prompt_ms"] / 1e3, 1)

    with peer_server(peer, *flags) as server:
        yield Engine(server.pid, run)
