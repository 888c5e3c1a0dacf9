"""How a worker talks to the race: its settings in argv, then a line of JSON each way for each job.

Workers run in their own engine's environment, so this needs the standard library alone.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Ids = list[int]


class Stopwatch:
    """When a reply's first tokens came, and how many: with drafts, a step can give several."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.first_seconds, self.first_tokens = 0.0, 0

    def tokens_came(self, count: int) -> None:
        if not self.first_tokens:
            self.first_seconds, self.first_tokens = time.perf_counter() - self.start, count


# From prompts, a limit on each reply, and whether replies must reach it, to the replies.
Generate = Callable[[list[Ids], int, bool, Stopwatch], list[Ids]]


def serve(load: Callable[..., Generate]) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    generate = load(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        job: dict[str, Any] = json.loads(line)
        watch = Stopwatch()
        replies = generate(job["prompts"], job["tokens"], job["endless"], watch)
        run = {
            "replies": replies,
            "tokens": sum(map(len, replies)),
            "seconds": time.perf_counter() - watch.start,
            "first_seconds": watch.first_seconds,
            "first_tokens": watch.first_tokens,
        }
        print(json.dumps(run), file=answers, flush=True)
