"""Ways to look at a head's logits, since verification hides its faults."""

from forerun import SamplingParams
from harness import engine_of

HEADS = ["ernie", "glm", "qwen3.5", "latent", "eagle3", "windowed", "assistant"]
# So hot that the shared noise often makes a random head agree with its target.
HOT = {"temperature": 6, "seed": 3}


def params(kind=HOT, **more):
    return SamplingParams(**{"max_tokens": 40, "ignore_eos": True, **kind, **more})


def chains(length=3):
    return {"adaptive": False, "num_speculative_tokens": length}


def record_logits(llm):
    """The head's logits, by the reply's tokens and then by the drafted path."""
    drafter, seen, passes = engine_of(llm).speculator.model, {}, []
    guess, run = drafter.guess, drafter._run

    def recorded_run(slots, paths):
        passes.append(drafter._vocabulary.in_target_ids(logits := run(slots, paths)))
        return logits

    def recorded_guess(wanted):
        found = guess(wanted)
        rows = iter(passes.pop().numpy() if found else ())
        for reply in found:
            for path in wanted[reply]:
                row = next(rows).copy()
                earlier = seen.setdefault(tuple(reply.tokens), {}).setdefault(path, row)
                assert earlier.tobytes() == row.tobytes()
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
