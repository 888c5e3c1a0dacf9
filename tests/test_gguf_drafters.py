"""Drafters in llama.cpp's GGUFs, and `--draft auto`."""

import pytest
from gguf import GGMLQuantizationType as Type

from forerun import LLM, ModelError
from forerun.models.cache_layout import CacheLayout
from forerun.models.gguf.choice import choose_drafter, drafters
from harness import engine_of, essence, plain_llm, prompt
from head_harness import assert_matches, chains, params
from test_source import NAME, hub  # noqa: F401
from tiny_blocks import BlockReference, sliding
from tiny_gguf import convert
from tiny_gguf_drafters import block_gguf, eagle3_gguf
from tiny_heads import TAPS, Eagle3Reference, load_target, reference_logits, write_with_mtp
from tiny_models import write_tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny("llama", tmp_path_factory.mktemp("target"), num_hidden_layers=8)


@pytest.fixture(scope="module")
def target(folder):
    return load_target(folder)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dflash", {}),
        ("dflash", {"layer": sliding(attention_bias=True), "taps": [6, 2, 7]}),
        ("dflash", {"layer": sliding(is_causal=False)}),
        ("dflash", {"input_embedding_scale": 3.0, "output_multiplier": 0.5}),
        ("dflash2", {"final_logit_softcapping": 2.0}),
        ("dspark", {}),
        ("dspark", {"draft_vocab_size": 200, "sample_from_anchor": False}),
    ],
    ids=str,
)
def test_a_block_drafter(folder, target, tmp_path, kind, options):
    head = BlockReference(target, kind, **options)
    path = block_gguf(folder, head).write(tmp_path / "d.gguf")
    assert_matches(folder, {"model": path}, head.logits)


@pytest.mark.parametrize(
    "options",
    [{}, {"draft_vocab_size": 320}, {"norm_before_residual": True, "norm_before_fc": True}],
    ids=str,
)
def test_eagle3(folder, target, tmp_path, options):
    head = Eagle3Reference(target, **options)
    path = eagle3_gguf(folder, head).write(tmp_path / "d.gguf")
    assert_matches(folder, {"model": path}, lambda *it: reference_logits(target, head, *it))


@pytest.mark.parametrize("kind", ["dflash2", "dspark"])
def test_a_quantized_drafter_of_a_gguf(folder, target, tmp_path, kind):
    model = convert(folder).quantize(Type.Q8_0).write(tmp_path / "m.gguf")
    rank = {"markov_rank" if kind == "dspark" else "selector_rank": 32}
    head = block_gguf(folder, BlockReference(target, kind, **rank))
    head = head.quantize(Type.Q8_0, r"\.weight").write(tmp_path / "d.gguf")
    results = LLM(model, speculative_config={"model": head, **chains()}).generate(
        prompt(9), params()
    )
    assert results[0].metrics.accepted > 5
    assert essence(results) == essence(plain_llm(model).generate(prompt(9), params()))


def test_a_drafter_is_not_a_model(folder, target, tmp_path):
    block = block_gguf(folder, BlockReference(target, "dflash"))
    for model in (block, eagle3_gguf(folder, Eagle3Reference(target))):
        with pytest.raises(ModelError, match="give it as the drafter of its model"):
            LLM(model.write(tmp_path / f"{model.architecture}.gguf"))


def test_the_order_of_drafters():
    best_first = [
        "Q4/dspark-m-BF16.gguf",
        "dspark-m-Q4_0.gguf",
        "m-DFlash-Q5_K_M.gguf",
        "dflash-m-Q8_0-00001-of-00002.gguf",
        "dflash-m-F16.gguf",
        "dflash-another-Q4_K_M.gguf",
        "mtp-m-Q4_0.gguf",
        "eagle3-m-Q4_0.gguf",
    ]
    others = ["m-MTP-Q4_0.gguf", "Q8/dspark-m-Q4_0.gguf", "dflash-m-Q8_0-00002-of-00002.gguf"]
    listing = sorted([model := "Q4/m-Q4_K_M.gguf", *best_first, *others])
    assert drafters(model, listing, None) == best_first
    assert drafters(model, listing, "dflash") == best_first[2:6]


@pytest.fixture
def published(hub, folder, target, tmp_path):  # noqa: F811
    files = {
        "m-F32.gguf": convert(folder),
        "dflash-m-F32.gguf": block_gguf(folder, BlockReference(target, "dflash")),
        "eagle3-m-F32.gguf": eagle3_gguf(folder, Eagle3Reference(target)),
    }
    hub.files = {name: it.write(tmp_path / name).read_bytes() for name, it in files.items()}
    return hub


def drafter_of(target, **speculation):
    llm = LLM(target, speculative_config={"model": "auto", **speculation})
    assert len(llm.generate(prompt(9), params(max_tokens=4))[0].outputs[0].token_ids) == 4
    return getattr(engine_of(llm).speculator.model, "name", None)


def test_auto_takes_the_best_and_downloads_no_other(published, caplog):
    assert drafter_of(f"{NAME}:F32") == "dflash"
    assert caplog.messages == ["drafting with dflash-m-F32.gguf"]
    assert sorted(published.downloads) == ["dflash-m-F32.gguf", "m-F32.gguf"]
    assert drafter_of(f"{NAME}:F32", method="eagle3") == "eagle3"


def test_auto_finds_its_drafter_again_with_the_hub_down(published):
    drafter_of(f"{NAME}:F32")
    published.down = True
    assert drafter_of(f"{NAME}:F32") == "dflash"


def test_auto_passes_over_a_drafter_that_does_not_run(published, folder, target, tmp_path, caplog):
    wrong = block_gguf(folder, BlockReference(target, "dspark", taps=[3, 20]))
    published.files["dspark-m-F32.gguf"] = wrong.write(tmp_path / "wrong.gguf").read_bytes()
    published.files["dspark-m-F16.gguf"] = b"an error page"
    assert drafter_of(f"{NAME}:F32") == "dflash"
    assert [it.split()[0] for it in caplog.messages] == ["passing", "passing", "drafting"]
    assert not [it for it in published.downloads if it == "dspark-m-F32.gguf"]


def test_auto_looks_in_a_local_models_folder(published, tmp_path):
    assert drafter_of(tmp_path / "m-F32.gguf") == "dflash" and not published.requests


def test_auto_with_nothing_published(folder, caplog):
    assert drafter_of(folder) is None
    assert "going on with the default drafters" in caplog.messages[0]
    with pytest.raises(ModelError, match="no dspark drafter that runs is published beside it"):
        drafter_of(folder, method="dspark")


def test_auto_takes_no_whole_model_and_keeps_its_cache(folder, tmp_path, caplog, monkeypatch):
    model = convert(folder).write(tmp_path / "m-F32.gguf")
    convert(folder).write(tmp_path / "m-mtp-F16.gguf")
    shares, fit = [], CacheLayout.fit_pools
    monkeypatch.setattr(CacheLayout, "fit_pools", lambda *it: shares.extend(it[3:]) or fit(*it))
    assert drafter_of(model) is None and "it is a whole model" in caplog.messages[0]
    assert shares == [False]


def test_auto_puts_a_models_own_head_between_blocks_and_eagle3(tmp_path):
    folder = write_with_mtp("glm4_moe", tmp_path / "glm")
    model, target = convert(folder).write(tmp_path / "m-F32.gguf"), load_target(folder)
    eagle3_gguf(folder, Eagle3Reference(target, **{TAPS: [0, 1, 2]})).write(
        tmp_path / "eagle3-m.gguf"
    )
    assert (drafter_of(model), drafter_of(model, method="eagle3")) == ("mtp", "eagle3")
    block_gguf(folder, BlockReference(target, "dflash")).write(tmp_path / "dflash-m.gguf")
    assert drafter_of(model) == "dflash"


def test_llama_cpps_ways_to_name_a_drafter(published):
    model = f"{NAME}:F32"
    assert drafter_of(model, model=None, method="dflash") == "dflash"
    assert drafter_of(model, model=model, method="eagle3") == "eagle3"
    assert drafter_of(model, model=model) == "draft_model"
    assert choose_drafter(NAME, "F32", ["m-DFlash-F32.gguf"], None) == "m-DFlash-F32.gguf"
