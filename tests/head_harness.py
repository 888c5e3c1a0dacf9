"""Ways to look at a head's logits, since verification hides its faults."""

import numpy as np

from forerun import LLM, SamplingParams
from harness import engine_of, prompt
from tiny_blocks import KINDS

STEPPING_HEADS = ["ernie", "glm", "qwen3.5", "latent", "eagle3", "windowed", "assistant"]
HEADS = [*STEPPING_HEADS, *KINDS]
# So hot that the shared noise often makes a random head agree with its target.
HOT = {"temperature": 6, "seed": 3}
PATH = (17, 250, 3, 99)


def params(kind=HOT, **more):
    return SamplingParams(**{"max_tokens": 40, "ignore_eos": True, **kind, **more})


def chains(length=3):
    return {"adaptive": False, "num_speculative_tokens": length}


def record_logits(llm):
    """The head's logits, by the reply's tokens and then by the drafted path."""
    drafter, seen, passes = engine_of(llm).speculator.model, {}, []
    guess, run = drafter.guess, drafter._run

    def note(reply, path, row):
        earlier = seen.setdefault(tuple(reply.tokens), {}).setdefault(path, row.copy())
        assert earlier.tobytes() == row.tobytes()

    if drafter.block_rows:
        score = drafter._score

        def recorded_score(block, path):
            score(block, path)
            note(block.seq, path, drafter._logits.numpy()[0])

        drafter._score = recorded_score
        return seen

    def recorded_run(slots, paths):
        passes.append(drafter._vocabulary.in_target_ids(logits := run(slots, paths)))
        return logits

    def recorded_guess(wanted):
        found = guess(wanted)
        rows = iter(passes.pop().numpy() if found else ())
        for reply in found:
            for path in wanted[reply]:
                note(reply, path, next(rows))
        return found

    drafter.guess, drafter._run = recorded_guess, recorded_run
    return seen


def ask_head(llm, tokens, path):
    """Has an idle engine read `tokens`, and its head follow `path` as a chain."""
    engine, prompt = engine_of(llm), {"prompt_token_ids": list(tokens[:-1])}
    engine.add(0, llm._driver.prepare(prompt, params(max_tokens=2)))
    engine.step()
    [choice] = engine.scheduler.running
    choice.tokens[-1] = tokens[-1]  # not yet cached, so free to change
    reply = engine.speculator.view_of(choice)
    engine.speculator.model.allocate([reply])
    for depth in range(len(path) + 1):
        assert engine.speculator.model.guess({reply: [tuple(path[:depth])]})
    engine.abort(0)


def assert_matches(folder, speculation, expected, path=PATH, device="cpu"):
    """`expected` gives the rows for some tokens and a path."""
    speculation = {**speculation, **chains(), "quantization": "none"}
    options = {"kv_cache_dtype": "float32", "kv_cache_tokens": 512, "threads": 1, "device": device}
    seen = record_logits(llm := LLM(folder, speculative_config=speculation, **options))
    for length in (2, 31, 33, 70):
        tokens = prompt(length)["prompt_token_ids"]
        ask_head(llm, tokens, path)
        rows = list(seen[tuple(tokens)].values())
        np.testing.assert_allclose(rows, expected(tokens, path), rtol=0, atol=2e-4)
