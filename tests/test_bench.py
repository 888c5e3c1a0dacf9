"""`forerun bench`, `--draft` and `--show-drafts`."""

import json
import re

import pytest

from forerun.engine import engine
from forerun.sampling.verify import Draft

FIXED = '{"num_speculative_tokens": 3, "adaptive": false, "quantization": "none"}'


@pytest.fixture
def prompts(tmp_path):
    rows = [
        {"question_id": 1, "category": "sky", "turns": ["Why is it blue?", "And at night?"]},
        {"category": "sky", "prompt": "The light"},
        {"category": "$air$", "messages": [{"role": "user", "content": "Hello"}]},
        "The light",
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def bench(forerun, tiny, prompts):
    common = ["--draft", tiny, "--speculative-config", FIXED, "--max-tokens", 13, "--ignore-eos"]
    return lambda *more: forerun("bench", tiny, "--prompts", prompts, *common, *more)


@pytest.mark.parametrize(
    ("concurrency", "categories"), [(1, ["sky", "$air$", "prompts"]), (3, ["mixed"])]
)
def test_the_report_counts_decode_steps_alone(bench, concurrency, categories):
    ran = bench("--json", "--concurrency", concurrency, "--temperature", 1)
    [report] = ran.rows
    assert ran.status == 0 and report["identical"] and "1 repeated prompt" in ran.err[0]
    assert list(report["categories"]) == categories
    plain, speculative = report["total"]["plain"], report["total"]["speculative"]
    assert (plain["tokens"], plain["steps"], plain["draft_model_seconds"]) == (36, 36, 0)
    assert (speculative["tokens"], speculative["tokens_per_step"]) == (36, 4)
    assert (
        0
        < speculative["draft_model_seconds"]
        < speculative["seconds"] - speculative["target_seconds"]
    )
    assert report["by_drafter"] == {"draft_model": {"drafted": 27, "accepted": 27}}
    assert report["by_depth"] == {depth: {"drafted": 9, "accepted": 9} for depth in "123"}


def test_tables_and_a_chart(bench, tmp_path):
    ran = bench("--limit", 2, "--plot", tmp_path / "speed.png")
    assert re.search(r"^all +2 .*x +4\.00$", ran.out, re.M) and "identical" in ran.out
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_its_own_prompts_in_a_cache_for_one_side(forerun, tiny):
    ran = forerun(
        "bench", tiny, "--limit", 2, "--max-tokens", 60, "--kv-cache-tokens", 160, "--json"
    )
    assert ran.status == 0 and ran.rows[0]["total"]["prompts"] == 2


def test_a_difference_is_reported(bench, monkeypatch):
    add = engine.Step.add

    def faulty(step, chunk, draft):
        add(step, chunk, Draft([draft.tokens[0], *[7] * (len(draft.tokens) - 1)], *draft[1:]))
        step.scheduled[-1].draft = draft

    monkeypatch.setattr(engine.Step, "add", faulty)
    ran = bench()
    assert ran.status == 1 and "DIFFER" in ran.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--concurrency", 0], "--concurrency"),
        (["--limit", 0], "--limit"),
        (["--plot", "chart.txt"], ".png"),
        (["--plot", "absent/chart.png"], "no folder"),
        (["--speculative-config", '{"model": "other"}'], "different models"),
    ],
)
def test_bad_flags(bench, flags, cause):
    ran = bench(*flags)
    assert ran.status == 2 and len(ran.err) == 1 and cause in ran.err[0]


@pytest.mark.parametrize(
    ("text", "cause"), [("", "no prompts"), ('"a"\n{"turns": []}', "line 2: turns")]
)
def test_bad_prompts(bench, prompts, text, cause):
    prompts.write_text(text)
    ran = bench()
    assert ran.status == 1 and len(ran.err) == 1 and cause in ran.err[0]


def test_show_drafts_colours_the_kept_drafts(forerun, tiny):
    letters = json.dumps(dict.fromkeys(range(67, 90), 100))
    command = ["generate", tiny, "Hi", "--seed", 1, "--max-tokens", 9, "--logit-bias", letters]
    ran = forerun(*command, "--draft", tiny, "--speculative-config", FIXED, "--show-drafts")
    assert re.fullmatch(r"\w((\x1b\[35m\w\x1b\[0m){3}\w){2}\n", ran.out)
    assert re.sub(r"\x1b\[\d+m", "", ran.out) == forerun(*command).out
    assert ran.err[0] == "drafts kept: draft_model 6 of 6"


def test_several_counts_of_threads_give_a_curve(bench):
    reports = bench("--json", "--threads", "1,3").rows
    assert [it["threads"] for it in reports] == [1, 3]
    assert all(it["prefill_tokens_per_second"] > 0 and it["identical"] for it in reports)
    ran = bench("--threads", "2, 1")
    first, second = ran.out.splitlines()[3:5]
    assert ran.status == 0 and first.count("(1.00x)") == 3 and second.startswith("1 ")


@pytest.mark.parametrize(
    "flags", [["1,0"], ["1,,2"], ["many"], ["1,2", "--plot=a.png"], ["1,2", "--prefix-cache-dir=a"]]
)
def test_bad_counts_of_threads_are_refused(bench, flags):
    ran = bench("--threads", *flags)
    assert ran.status == 2 and "--threads" in ran.err[-1]
