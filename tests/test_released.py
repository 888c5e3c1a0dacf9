"""Whatever a program could use in a release, it can still use.

At a release, `python tests/test_released.py` adds the new names to the fixture.
"""

import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path

import pytest
import typer.main

from forerun import LLM, SamplingParams
from forerun.backends.noise import gumbel
from forerun.cli.app import app
from harness import prompt
from live_server import COMPLETIONS, SHORT, serve

FIXTURE = Path(__file__).parent / "fixtures" / "released.json"
EXPORTING = "forerun", "forerun.models", "forerun.backends"
DEFINING = "forerun.ops", "forerun.backends.contract", "forerun.backends.noise", "forerun.batch"


def public_objects():
    for module in map(importlib.import_module, EXPORTING + DEFINING):
        own = (
            name
            for name, it in vars(module).items()
            if name[0] != "_" and getattr(it, "__module__", None) == module.__name__
        )
        for name in module.__all__ if module.__name__ in EXPORTING else own:
            yield f"{module.__name__}.{name}", (found := getattr(module, name))
            if inspect.isclass(found):
                for base in found.__mro__:
                    members = [*vars(base), *vars(base).get("__annotations__", ())]
                    for member in members * base.__module__.startswith("forerun"):
                        if member[0] != "_":
                            yield f"{module.__name__}.{name}.{member}", getattr(found, member, None)


def arguments_of(thing):
    """As they would be written, with `=` after one that may be left out."""
    has_own = inspect.isclass(thing) and not issubclass(thing, Exception) and not is_protocol(thing)
    if not (inspect.isroutine(thing) or has_own):
        return []
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "*=", "VAR_KEYWORD": "*="}
    return [
        it.name + marks.get(it.kind.name, "") + "=" * (it.default is not it.empty)
        for it in inspect.signature(thing).parameters.values()
    ]


def is_protocol(kind):
    return getattr(kind, "_is_protocol", False)


def surface(model):
    with serve(model) as served:
        served.send(COMPLETIONS, SHORT[COMPLETIONS])
        api, metrics = served.send("/openapi.json").json, served.send("/metrics").text
    commands = typer.main.get_command(app).commands
    return {
        "python": {name: " ".join(arguments_of(it)) for name, it in public_objects()},
        "names": {
            **{
                f"forerun {name}": " ".join(
                    flag for it in command.params for flag in it.opts + it.secondary_opts
                )
                for name, command in commands.items()
            },
            **{path: " ".join(methods) for path, methods in api["paths"].items()},
            **{
                name: " ".join(api["components"]["schemas"][name]["properties"])
                for name in api["components"]["schemas"]
                if name.endswith("Request")
            },
            "metrics": " ".join(re.findall(r"# TYPE (forerun_\w+)(?<!_created) ", metrics)),
        },
        "noise": gumbel(2**63 + 5, 70_000, 6).tolist(),
    }


@pytest.fixture(scope="module")
def both(tiny):
    return json.loads(FIXTURE.read_text()), surface(tiny)


def test_every_call_still_fits(both):
    released, now = (it["python"] for it in both)
    assert released.keys() - now.keys() == set()
    for name in released:
        old, new = released[name].split(), now[name].split()
        by_position = [[it.rstrip("=") for it in each if "*" not in it] for each in (old, new)]
        assert by_position[0] == by_position[1][: len(by_position[0])], name
        assert {it.strip("*=") for it in old} <= {it.strip("*=") for it in new}, name
        assert {it for it in new if "=" not in it} <= set(old), name


def test_a_backend_need_provide_nothing_more(both):
    released, now = (it["python"] for it in both)
    added = {name.rpartition(".")[0] for name in now.keys() - released.keys()}
    assert {owner for owner in added & released.keys() if ".contract." in owner} == set()


def test_every_flag_route_field_and_metric_remains(both):
    released, now = (it["names"] for it in both)
    for place, names in released.items():
        assert set(names.split()) <= set(now[place].split()), place


def test_a_seeds_noise_remains(both):
    assert both[1]["noise"] == pytest.approx(both[0]["noise"], rel=1e-6)


def test_a_rollouts_logprobs_equal_those_from_scoring_it_again(tiny):
    llm = LLM(tiny)
    [result] = llm.generate(prompt(9), SamplingParams(max_tokens=80, ignore_eos=True, logprobs=0))
    [rollout] = result.outputs
    whole = {"prompt_token_ids": result.prompt_token_ids + rollout.token_ids}
    [scored] = llm.generate(whole, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert scored.prompt_logprobs[9:] == rollout.logprobs


if __name__ == "__main__":
    from tiny_models import write_tiny_llama

    with tempfile.TemporaryDirectory() as folder:
        FIXTURE.write_text(json.dumps(surface(write_tiny_llama(folder)), indent=1) + "\n")
