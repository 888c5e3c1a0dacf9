"""Ways to steer an engine into the case that a test is about."""

import random
from types import SimpleNamespace

from forerun import LLM
from forerun.conformance import exactness
from forerun.sampling.verify import Draft
from forerun.speculation.speculator import Speculator

VOCABULARY = 320
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# After the digits, its forced text has no end, and passes the parser's limits.
FAILS_MIDWAY = 'start: /[0-9]{5,9}/ "!" endless\nendless: "x" endless'


def plain_llm(model, **options):
    options = {"enable_prefix_caching": False, "threads": 1, **options}
    return LLM(model, speculative_config={"method": "naive"}, **options)


def engine_of(llm):
    return llm._driver.engine


def prompt(length, seed=0):
    chooser = random.Random(f"{length} {seed}")
    return {"prompt_token_ids": [chooser.randrange(VOCABULARY) for _ in range(length)]}


def essence(results):
    """All that must not depend on how a result was computed. Floats compare bit for bit."""
    return [
        (result.prompt_logprobs, result.outputs, result.metrics.generated_tokens)
        for result in results
    ]


def solo(llm, prompts, params):
    each = params if isinstance(params, list) else [params] * len(prompts)
    return [llm.generate(one, own)[0] for one, own in zip(prompts, each, strict=True)]


def simulate_time(llm, row=0.02, drafter=0.05):
    """Gives the planner a clock that only passes advance, so that its choices repeat.

    A target pass takes a second and `row` for each further row; a draft model's takes `drafter`
    times that. The prices may be changed on the object that is returned.
    """
    engine = engine_of(llm)
    clock = SimpleNamespace(now=0.0, row=row, drafter=drafter, passes=[])

    def charge(runner):
        run = runner.run

        def charged(slots, *more):
            rows = [len(slot.tokens) - slot.held for slot in slots]
            is_target = runner is engine.runner
            clock.now += (1 + clock.row * (sum(rows) - 1)) * (1 if is_target else clock.drafter)
            clock.passes.append(("target" if is_target else "drafter", rows))
            return run(slots, *more)

        runner.run = charged

    for runner in engine.runners:
        charge(runner)
    old = engine.speculator
    if old.model:
        old.model.relative_size = drafter
    engine.speculator = Speculator(old.config, old.drafters, lambda: clock.now, old.active_experts)
    return clock


def assert_idle(llm):
    engine = engine_of(llm)
    engine.audit()
    assert all(runner.kv.pool.available == runner.kv.pool.count for runner in engine.runners)
    assert not engine.scheduler.waiting and not engine.scheduler.running


def chain(right, wrong=0):
    """Drafts that are right for `right` tokens, and then wrong."""

    def shape(root, future, chooser):
        tokens = [root, *future[:right], *[(t + 1) % VOCABULARY for t in future[right:][:wrong]]]
        return Draft(tokens, range(-1, len(tokens) - 1), ["script"] * len(tokens))

    return shape


def tree(max_right=8, decoys=12):
    return exactness.tree(VOCABULARY, max_right, decoys)


def script(llm, results, shape):
    engine_of(llm).speculator = exactness.ScriptedSpeculator(results, shape)
    return llm
