"""`forerun prime`, and the drafter that reads its table."""

import os
import shutil

import numpy as np
import pytest

from forerun import LLM, SamplingParams
from forerun.config import EngineConfig
from forerun.speculation.primed import PrimedProposer, Tally
from forerun.training import priming
from harness import engine_of, essence, plain_llm, prompt, simulate_time
from tiny_models import write_tiny


@pytest.fixture
def table(forerun, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_WEIGHT_CACHE", "1")
    monkeypatch.setenv("FORERUN_WEIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(priming, "MAX_TOKENS", 1500)
    ran = forerun("prime", tiny, "--threads", 1)
    [path] = (tmp_path / "cache").iterdir()
    assert (ran.status, ran.err) == (0, [f"saved the guesses from 1500 tokens as {path}"])
    return path


def is_primed(model, **options):
    return "primed" in {it.name for it in engine_of(LLM(model, **options)).speculator.drafters}


def test_the_longest_known_context_guesses_and_leans_on_shorter_ones():
    tally = Tally()
    tally.add([9, 1, 2, 0], {5: 1.0})
    tally.add([0], {6: 0.5, 5: 0.25})
    drafter = PrimedProposer(tally.table())

    def guesses(*tokens):
        cursor = drafter.cursor(type("Sequence", (), {"tokens": tokens[:1]}))
        for token in tokens[1:]:
            cursor = cursor.after(token)
        return pytest.approx(dict(cursor.guesses()))

    assert guesses(0, 7) == {5: 0.25, 6: 0.1}
    assert guesses(7, 0) == {5: 0.4, 6: 0.16}
    assert guesses(7, 2, 0) == {5: 0.55, 6: 0.12}
    assert guesses(8, 8, 1, 2, 0) == {5: 0.6625, 6: 0.09}


def test_a_fresh_engine_keeps_its_guesses_and_replies_alike(table, tiny):
    llm, params = LLM(tiny), SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    simulate_time(llm, row=0.002)
    results = llm.generate(prompt(9), params)
    assert results[0].metrics.by_drafter["primed"].accepted > 0
    assert essence(results) == essence(plain_llm(tiny).generate(prompt(9), params))


def test_it_serves_only_its_own_shape_and_obeys_the_options(table, tiny, tmp_path):
    assert is_primed(tiny, quantization="int8")
    assert not is_primed(write_tiny("llama", tmp_path / "other", num_hidden_layers=1))
    assert not is_primed(tiny, weight_cache=False)
    assert not is_primed(tiny, speculative_config={"method": "ngram"})


@pytest.mark.parametrize("damage", ["empty", "cut", "header", "token", "chance", "pickle"])
def test_a_damaged_table_is_passed_over(table, tiny, caplog, damage):
    data, entries = table.read_bytes(), np.load(table)
    entries["tokens" if damage == "token" else "chances"][3] = 10**6
    with table.open("wb") as file:
        if damage in ("empty", "cut", "header"):
            file.write(
                {"empty": b"", "cut": data[:-9], "header": data.replace(b"}", b"(", 1)}[damage]
            )
        else:
            np.save(file, np.array([{}]) if damage == "pickle" else entries)
    assert not is_primed(tiny)
    assert "run `forerun prime` again" in caplog.text


def test_the_cache_lists_and_clears_it(table, forerun):
    assert "and 1 primed table" in forerun("cache").err[-1]
    assert forerun("cache", "--clear").status == 0 and not table.exists()


def test_it_stops_on_time(table, forerun, tiny, monkeypatch):
    monkeypatch.setattr(priming, "MAX_TOKENS", 10**12)
    assert forerun("prime", tiny, "--minutes", 0.001).status == 0


def test_it_needs_the_cache(forerun, tiny):
    ran = forerun("prime", tiny)
    assert ran.status == 2 and "the weight cache, which is off" in ran.err[-1]


def test_a_folder_that_others_can_write_or_a_pipe_is_not_read(table, tiny, caplog):
    table.parent.chmod(0o777)
    assert not is_primed(tiny)
    table.parent.chmod(0o700)
    table.unlink()
    os.mkfifo(table)
    assert not is_primed(tiny) and not caplog.messages


def test_the_folder_may_be_deleted_while_it_runs(table, tiny):
    def delete(*_):
        shutil.rmtree(table.parent, ignore_errors=True)

    assert priming.prime(EngineConfig(model=tiny), table.parent, 1e9, delete) == (table, 1500)
    assert list(table.parent.iterdir()) == [table]
