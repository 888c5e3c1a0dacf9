"""Makes the table of the `primed` drafter, from conversations that the model has with itself."""

import dataclasses
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from forerun.config import EngineConfig, SpeculativeConfig
from forerun.engine.engine import Engine
from forerun.engine.loading import load_engine
from forerun.engine.request import InputProcessor
from forerun.logprobs import packed
from forerun.models.disk.private import make_private
from forerun.speculation.primed import GUESSES, Tally, table_path
from forerun.training.author import Author
from forerun.training.replies import Conversation, Turn

MAX_TOKENS = 100_000  # which keeps the table under 10 MB
_AT_ONCE = 48


def prime(
    config: EngineConfig, folder: Path, seconds: float, on_progress: Callable[[int, int], None]
) -> tuple[Path, int]:
    """Gives the table's path, and the tokens that it was made from."""
    plain = SpeculativeConfig(method="naive")  # a full batch gains nothing
    engine, processor = load_engine(dataclasses.replace(config, speculative_config=plain))
    tally, start, count = Tally(), time.monotonic(), 0
    for count, (before, chances) in enumerate(_distributions(engine, processor), 1):
        tally.add(before, chances)
        done = max((time.monotonic() - start) / seconds, count / MAX_TOKENS)
        if done >= 1:
            break
        on_progress(int(1000 * done), 1000)
    path = table_path(folder, engine.runner.model)
    make_private(folder)  # the user may have deleted it meanwhile
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        with open(partial := Path(aside, "table"), "wb") as file:
            np.save(file, tally.table())
        return partial.replace(path), count


def _distributions(
    engine: Engine, processor: InputProcessor
) -> Iterator[tuple[list[int], dict[int, float]]]:
    """Without end: the tokens so far, and the chances of the likeliest to come next."""
    author, ids = Author(processor, "primed"), itertools.count()
    running: dict[int, tuple[Conversation, Turn, list[int]]] = {}

    def begin(conversation: Conversation, turn: Turn) -> None:
        params = dataclasses.replace(turn.params, logprobs=GUESSES)
        engine.add(
            id := next(ids), processor.prepare({"prompt_token_ids": list(turn.prompt)}, params)
        )
        running[id] = conversation, turn, list(turn.prompt)

    while True:
        while len(running) < _AT_ONCE:
            begin(conversation := author.invent(), next(conversation))
        for event in engine.step():
            (conversation, turn, tokens), delta = running[event.request_id], event.delta
            for token, scores in zip(delta.token_ids, delta.logprobs or (), strict=True):
                yield tokens, {it: math.exp(logprob) for it, logprob, _ in packed(scores).entries()}
                tokens.append(token)
            if delta.result:
                del running[event.request_id]
                if not turn.is_last:
                    begin(conversation, conversation.send(tokens[len(turn.prompt) :]))
