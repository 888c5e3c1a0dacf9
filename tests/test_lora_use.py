"""Adapters with the rest of the engine, and those that are refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, ModelError, OptionError, SamplingParams
from forerun.config import EngineConfig
from forerun.models.heads.trained import fingerprint
from forerun.models.loader import build_model, open_checkpoint
from forerun.replicas import identity
from forerun.training.target import Target
from harness import engine_of, essence, plain_llm, prompt
from simulation.engines import TRAINED
from test_cli_pasted import read  # noqa: F401
from test_source import NAME, hub  # noqa: F401
from tiny_adapters import edit_adapter, write_adapter
from tiny_heads import edit_config

SCORED = SamplingParams(max_tokens=8, ignore_eos=True, seed=0, logprobs=3)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return write_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def reply(llm):
    return essence(llm.generate(prompt(70), SCORED))


def test_every_way_to_name_it(tiny, adapter, hub, caplog):  # noqa: F811
    wanted = reply(plain_llm(tiny, lora=adapter))
    assert wanted != reply(plain_llm(tiny))
    hub.files = {it.name: it.read_bytes() for it in adapter.iterdir()}
    hub.files["training_args.bin"] = b"pickle"
    for model, lora in (adapter, None), (adapter, adapter), (NAME, None), (tiny, NAME):
        assert reply(plain_llm(model, lora=lora, threads=2)) == wanted
    assert sorted(hub.downloads) == [CONFIG, WEIGHTS] and "on top" not in caplog.text
    before = hub.requests
    assert reply(plain_llm(NAME)) == wanted and hub.requests == before


def test_one_adapter_on_top_of_another(tiny, original, adapter, caplog):
    twice = open_checkpoint(str(original), lora=str(adapter))
    assert "on top" in caplog.text
    doubled = open_checkpoint(str(edit_adapter(adapter, lora_alpha=12)))
    name = "model.layers.0.mlp.up_proj.weight"
    one, other = (it.tensor(name, (160, 64)).floats(0, 160) for it in (twice, doubled))
    assert abs(one - other).max() < 1e-6
    assert [it.path.name for it in twice.weight_files()].count(WEIGHTS) == 2


def test_a_draft_model_does_not_get_it(tiny, adapter):
    llm = LLM(tiny, lora=adapter, speculative_config={"model": tiny}, threads=1)
    target, draft = ([it.path for it in each.origins[0].files] for each in engine_of(llm).runners)
    assert target == [adapter / WEIGHTS, *draft, adapter / CONFIG]
    assert reply(llm) == reply(plain_llm(adapter))


def test_it_is_part_of_what_identifies_a_model(tiny, adapter, tmp_path):
    def seen(**options):
        llm = LLM(tiny, prefix_cache_dir=tmp_path / "cache", threads=1, **options)
        assert reply(llm) == reply(plain_llm(tiny, **options))
        digests = identity.digests_of_files(engine_of(llm))
        llm.close()
        return json.dumps(digests)

    found = [seen(), seen(lora=adapter), seen(lora=edit_adapter(adapter, lora_alpha=1))]
    save_file(
        {key: -it.abs() for key, it in load_file(adapter / WEIGHTS).items()}, tmp_path / "new"
    )
    (tmp_path / "new").replace(adapter / WEIGHTS)
    assert len({*found, seen(lora=adapter)}) == 4


def test_a_job_does_not_resume_with_another_adapter(
    tiny, adapter, forerun, jsonl, interrupt_after, tmp_path
):
    rows = jsonl(*({"prompt": f"a {at}"} for at in range(6)))
    line = [
        "generate",
        tiny,
        "--input",
        rows,
        "--output",
        tmp_path / "out.jsonl",
        "--max-tokens",
        4,
    ]
    line += ["--max-num-seqs", 1, "--lora", adapter]
    interrupt_after(lambda delta: delta.result and delta.prompt_index == 2)
    with pytest.raises(KeyboardInterrupt):
        forerun(*line)
    saved = (adapter / CONFIG).read_bytes()
    edit_adapter(adapter, lora_alpha=1)
    assert CONFIG in forerun(*line).err[-1]
    (adapter / CONFIG).write_bytes(saved)
    assert any("resuming" in it for it in forerun(*line).err)


def test_trained_heads(tmp_path):
    base, head = TRAINED / "target", shutil.copytree(TRAINED / "head", tmp_path / "head")
    adapter, drafting = write_adapter(base, tmp_path / "adapter"), {"model": head}
    assert engine_of(LLM(base, lora=adapter, speculative_config=drafting)).runner.head
    own = Target(EngineConfig(model=base, lora=adapter)).identity()["fingerprint"]
    plain = open_checkpoint(str(base))
    assert own != fingerprint(plain, build_model(plain))
    edit_config(head, fingerprint=own)
    assert engine_of(LLM(adapter, speculative_config=drafting)).runner.head
    with pytest.raises(ModelError, match="made for another model"):
        LLM(base, speculative_config=drafting)


@pytest.mark.parametrize(
    "flags",
    [
        "--lora a/b",
        "--lora-scaled a/b:1.0",
        "--enable-lora --lora a/b",
        "--enable-lora --max-lora-rank 64 --lora-modules sql=a/b --served-model-name base",
        """--lora-modules '{"name": "sql", "path": "a/b"}'""",
    ],
)
def test_flags(read, flags):  # noqa: F811
    found = read(f"o/m {flags}")
    assert found.config == EngineConfig(model="o/m", lora="a/b")
    names = [it for it in found.arguments if it.startswith("--served")]
    assert names == ["--served-model-name=sql"] * ("modules" in flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--lora a --lora b",
        "--lora-scaled a:0.5",
        "--lora a --lora-init-without-apply",
        "--enable-lora",
    ],
)
def test_flags_that_one_merged_adapter_cannot_honour(forerun, flags):
    assert "merge" in forerun("generate", "/absent", "a", *flags.split()).err[-1]


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa_niter_4"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 2]]},
        {"use_something_new": True},
        {"r": 0},
        {"lora_alpha": "8"},
        {"rank_pattern": {"(": 1}},
        {"alpha_pattern": [1]},
        {"base_model_name_or_path": 3},
    ],
    ids=str,
)
def test_refused_before_any_weights_are_downloaded(adapter, hub, change):  # noqa: F811
    hub.files = {it.name: it.read_bytes() for it in edit_adapter(adapter, **change).iterdir()}
    with pytest.raises(ModelError, match=next(iter(change))):
        LLM(NAME)
    assert hub.downloads == [CONFIG]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({QUERY.replace(".0.", ".9.") + ".lora_A.weight": torch.ones(4, 64)}, "layers.9.* nothing"),
        ({f"{QUERY}.lora_B.bias": torch.ones(64)}, "lora_B.bias fits nothing"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "vector fits nothing"),
        ({"base_model.model.score.weight": torch.ones(2, 64)}, "score.weight fits nothing"),
        ({f"{QUERY}.lora_A.weight": None}, "lora_B.weight fits nothing"),
        ({f"{QUERY}.lora_B.weight": None}, "no lora_B.weight"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 65)}, r"\(4, 65\).*another model"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 64).int()}, "I32"),
        ({f"{QUERY}.lora_A.weight": torch.full((4, 64), torch.inf)}, "NaN or an infinity"),
        ({"base_model.model.model.embed_tokens.weight": torch.ones(())}, "embed_tokens"),
    ],
)
def test_bad_tensors(adapter, change, message):
    tensors = load_file(adapter / WEIGHTS) | change
    save_file({key: it.clone() for key, it in tensors.items() if it is not None}, adapter / WEIGHTS)
    with pytest.raises(ModelError, match=message):
        plain_llm(adapter)


def test_bad_files(tiny, adapter):
    def refusal(model, lora=None):
        with pytest.raises((ModelError, OptionError)) as caught:
            plain_llm(model, lora=lora)
        return str(caught.value)

    assert "not an adapter" in refusal(tiny, tiny)
    assert "GGUF adapters" in refusal(tiny, "a.gguf")
    assert "is a file" in refusal(tiny, adapter / WEIGHTS)
    assert "lora" in refusal(tiny, 3)
    for base, said in ("/absent", "no such folder"), (str(adapter), "too"), (None, "no base"):
        assert said in refusal(edit_adapter(adapter, base_model_name_or_path=base))
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    assert "truncated" in refusal(tiny, adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    assert "pickle" in refusal(tiny, adapter)
