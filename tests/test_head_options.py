"""Which head runs, what is refused, and heads under the commands and the server."""

import json
import re
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

from forerun import LLM, ModelError, OptionError
from harness import engine_of, prompt, simulate_time
from head_harness import chains, params
from live_server import serve
from tiny_heads import TAPS, edit_config, edit_tensors, split_mtp, write_every_head

MTP = ["ernie", "glm"]


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return write_every_head(tmp_path_factory.mktemp("heads"))


@pytest.fixture
def eagle3(heads, tmp_path):
    """A target, and a copy of its head to spoil."""
    folder, speculation = heads["eagle3"]
    return folder, shutil.copytree(speculation["model"], tmp_path / "head")


def drafters(folder, **speculation):
    speculator = engine_of(LLM(folder, speculative_config=speculation)).speculator
    names = {each.name for each in speculator.drafters}
    return names - {"prediction", "grammar"}


def refusal(folder, error=ModelError, **speculation):
    with pytest.raises(error) as caught:
        LLM(folder, speculative_config=speculation)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("head", MTP)
def test_a_checkpoints_own_head_runs_by_default(heads, tiny, head):
    folder, _ = heads[head]
    assert drafters(folder) == {"mtp", "ngram", "suffix", "recycle"}
    assert drafters(folder, method="mtp") == {"mtp"}
    assert drafters(folder, num_model_steps=2, quantization="int4") == drafters(folder)
    assert drafters(folder, model=tiny) == {"draft_model", "ngram", "suffix", "recycle"}
    assert "draft_model" in drafters(folder, model=folder)
    for method in ("naive", "ngram"):
        assert engine_of(LLM(folder, speculative_config={"method": method})).runner.head is None


@pytest.mark.parametrize("head", MTP)
def test_a_declared_head_that_the_weights_lack(heads, tmp_path, caplog, head):
    folder, own = split_mtp(heads[head][0], tmp_path / "model", tmp_path / "head")
    assert "mtp" not in drafters(folder)
    assert "declares an MTP head that the weights lack" in "".join(caplog.messages)
    assert "hold no MTP head" in refusal(folder, method="mtp")
    caplog.clear()
    assert "mtp" in drafters(folder, model=own) and "ngram" in drafters(folder, model=own)
    assert drafters(folder, model=own, method="mtp") == {"mtp"}
    assert drafters(folder, model=heads[head][0], method="mtp") == {"mtp"}
    assert "mtp" not in drafters(edit_config(folder, num_nextn_predict_layers=0, num_mtp_layers=0))
    assert not caplog.messages


@pytest.mark.parametrize("head", ["eagle3", "windowed"])
def test_an_eagle3_head_is_known_by_its_config(heads, head):
    folder, speculation = heads[head]
    assert drafters(folder, model=speculation["model"]) == {"eagle3", "ngram", "suffix", "recycle"}
    assert drafters(folder, **speculation) == {"eagle3"}


def test_an_eagle3_head_takes_the_place_of_a_checkpoints_own(heads, eagle3):
    head = edit_config(eagle3[1], eagle_config={TAPS: [0, 1, 2]})
    llm = LLM(heads["ernie"][0], speculative_config={"model": head, **chains()})
    assert llm.generate(prompt(9), params())[0].metrics.by_drafter["eagle3"].accepted


def test_a_heads_format_follows_its_targets(heads):
    def size(target=None, **speculation):
        llm = LLM(heads["ernie"][0], quantization=target, speculative_config=speculation)
        return engine_of(llm).runner.head_bytes

    assert size("int4") < size() == size("int8") < size(quantization="none")
    assert size(quantization="int4") == size("int4")


@pytest.mark.parametrize(
    "keys", [{"num_model_steps": 2}, {"quantization": "int4"}, {"mtp_strategy": "with_ngram"}]
)
def test_a_heads_keys_need_a_head(tiny, keys):
    assert f"{next(iter(keys))} applies to a draft model or a head" in refusal(
        tiny, OptionError, **keys
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_size": 128}, "hidden_size is 128, and the model's is 64"),
        ({"target_hidden_size": 128}, "target_hidden_size is 128, and the model's is 64"),
        ({"vocab_size": 384}, "vocab_size is 384, and the model's is 320"),
        ({"draft_vocab_size": 321}, "draft_vocab_size is 321"),
        ({"num_hidden_layers": 2}, "num_hidden_layers 2 is not supported"),
        ({"model_type": "gemma"}, "model_type 'gemma' is not supported"),
        ({"speculators_model_type": "medusa"}, "'medusa' is not supported"),
        ({"eagle_config": {TAPS: [1, 2, 9]}}, "reads layers [1, 2, 9], and the model has 8"),
        ({"eagle_config": {TAPS: [1, 2]}}, "fc.weight has shape (64, 192)"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state False"),
        ({"eagle_config": 3}, "eagle_config in config.json must be an object"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
    ],
    ids=str,
)
def test_an_eagle3_config_that_does_not_fit(eagle3, changes, reason):
    folder, head = eagle3
    line = refusal(folder, model=edit_config(head, **changes))
    assert line.startswith(str(head)) and reason in line


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"d2t": None}, "no tensor d2t"),
        ({"d2t": torch.full([300], 21)}, "d2t points outside"),
        ({"d2t": torch.full([300], -1)}, "d2t points outside"),
        ({"lm_head.weight": None}, "no tensor lm_head.weight"),
        ({"midlayer.hidden_norm.weight": None}, "no tensor midlayer.hidden_norm.weight"),
        ({"fc.weight": torch.full([64, 192], torch.nan)}, "fc.weight holds a NaN"),
    ],
    ids=range(6),
)
def test_eagle3_tensors_that_do_not_fit(eagle3, changes, reason):
    folder, head = eagle3
    assert reason in refusal(folder, model=edit_tensors(head, changes))


def test_the_wrong_kind_of_head(heads, tiny, eagle3, tmp_path):
    (llama, head), ernie = eagle3, heads["ernie"][0]
    _, mtp = split_mtp(ernie, tmp_path / "model", tmp_path / "mtp")
    assert "reads layers [-1, 1, 2], and the model has 2" in refusal(tiny, model=head)
    assert "its method is 'eagle3'" in refusal(llama, model=head, method="draft_model")
    assert "not an EAGLE-3 head" in refusal(llama, model=tiny, method="eagle3")
    assert "hold no MTP head" in refusal(ernie, model=head, method="mtp")
    assert "hold no MTP head" in refusal(heads["glm"][0], model=mtp)
    assert "a family that has such heads" in refusal(llama, method="mtp")
    assert "a family that has such heads" in refusal(llama, model=mtp)
    assert "hidden_size is 128" in refusal(ernie, model=edit_config(mtp, hidden_size=128))


def test_a_pickled_head_is_refused_with_a_command_that_converts_it(eagle3, monkeypatch):
    folder, head = eagle3
    torch.save(load_file(head / "model.safetensors"), head / "pytorch_model.bin")
    (head / "model.safetensors").unlink()
    line = refusal(folder, model=head)
    assert "pickles are never loaded" in line
    python, flag, program = shlex.split(line[line.index("python -c") :])
    assert (python, flag) == ("python", "-c")
    monkeypatch.chdir(head)
    exec(program, {})
    assert "eagle3" in drafters(folder, model=head)


def test_a_head_delays_no_first_token(heads):
    llm = LLM(heads["ernie"][0])
    clock = simulate_time(llm)
    next(llm.stream(prompt(100), params()))
    assert clock.passes == [("target", [100])]


HOT_FLAGS = ["--temperature", 6, "--seed", 1, "--max-tokens", 20, "--ignore-eos"]


def test_the_draft_flag(forerun, eagle3):
    folder, head = eagle3
    drafts = ["--draft", head, "--speculative-config", json.dumps(chains()), "--show-drafts"]
    ran = forerun("generate", folder, "Why?", *drafts, *HOT_FLAGS)
    assert ran.status == 0 and re.search(r"eagle3 [1-9]\d* of", "\n".join(ran.err))
    ran = forerun("generate", folder, "Why?", "--draft", edit_config(head, hidden_size=32))
    assert ran.status and len(ran.err) == 1 and "hidden_size is 32" in ran.err[0]


@pytest.mark.parametrize("head", ["ernie", "eagle3"])
def test_bench(forerun, heads, head):
    folder, speculation = heads[head]
    config = json.dumps(speculation | chains(), default=str)
    ran = forerun(
        "bench", folder, "--speculative-config", config, "--json", "--limit", 2, *HOT_FLAGS
    )
    [report] = ran.rows
    assert ran.status == 0 and report["identical"]
    assert report["by_drafter"][speculation["method"]]["accepted"] > 5
    plain, speculative = report["total"]["plain"], report["total"]["speculative"]
    assert plain["draft_model_seconds"] == 0 < speculative["draft_model_seconds"]


@pytest.mark.parametrize("head", ["ernie", "eagle3"])
def test_the_servers_acceptance_by_drafter(heads, head):
    folder, speculation = heads[head]
    with serve(folder, speculative_config=speculation | chains()) as served:
        few = dict.fromkeys(["40", "41"], 100)
        served.complete(max_tokens=40, temperature=2, seed=1, logit_bias=few)
        metrics = served.send("/metrics").text
    drafted, accepted = (
        float(
            re.search(rf'{count}_tokens_total{{drafter="{speculation["method"]}"}} (.*)', metrics)[
                1
            ]
        )
        for count in ("drafted", "accepted")
    )
    assert drafted > accepted > 5


def test_an_assistant_drafts_only_for_its_gemma(heads, tiny):
    folder, speculation = heads["assistant"]
    own = speculation["model"]
    assert drafters(folder, model=own) == {"mtp", "ngram", "suffix", "recycle"}
    assert "only for Gemma 4" in refusal(tiny, model=own)
    assert "its method is 'mtp'" in refusal(folder, model=own, method="draft_model")
    assert "give it as the drafter" in refusal(own)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"backbone_hidden_size": 96}, "backbone_hidden_size is 96"),
        ({"vocab_size": 300}, "vocab_size is 300"),
        ({"sliding_window": 9}, "sliding_attention layers do not fit"),
        ({"per_layer_config": {"2": {"head_dim": 64}}}, "full_attention layers do not fit"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
    ],
)
def test_an_assistant_of_another_gemma(heads, tmp_path, change, named):
    folder, speculation = heads["assistant"]
    own = edit_config(shutil.copytree(speculation["model"], tmp_path / "own"), **change)
    assert named in refusal(folder, model=own)
