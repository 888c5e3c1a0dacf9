"""`owner/repo:QUANT`, against a mock hub."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants, hf_hub_download

from forerun import ModelError, SamplingParams
from forerun.models.gguf.choice import choices, choose
from harness import essence, plain_llm, prompt
from test_source import NAME, hub  # noqa: F401
from tiny_gguf import convert

PUBLISHED = [
    "Llama-3.2-1B-Q4_0.gguf",
    "Llama-3.2-1B-Q4_0_4_4.gguf",
    "Llama-3.2-1B-IQ4_XS.gguf",
    "Llama-3.2-1B-UD-Q4_K_XL.gguf",
    "llama-3.2-1b.q4_k_m.gguf",
    "llama-3.2-1b.q4_k_m-00001-of-00002.gguf",
    "llama-3.2-1b.q4_k_m-00002-of-00002.gguf",
    "BF16/Llama-3.2-1B-BF16-00002-of-00002.gguf",
    "BF16/Llama-3.2-1B-BF16-00001-of-00002.gguf",
    "Llama-3.2-1B-f16.gguf",
    "mmproj-Llama-3.2-1B-f16.gguf",
    "base-Q8_0.gguf",
    "chat-Q8_0.gguf",
]


def scored(model):
    params = SamplingParams(max_tokens=4, seed=0, prompt_logprobs=0)
    return essence(plain_llm(model).generate(prompt(20), params))


def refusal(model, **options):
    with pytest.raises(ModelError) as caught:
        plain_llm(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def repository(hub, tiny, tmp_path):  # noqa: F811
    """It also has a tensor that must be read before the download."""
    model = convert(tiny)
    model.tensors["rope_freqs.weight"] = np.linspace(1, 8, 8, dtype=np.float32)
    model.write(tmp_path / "m-F32.gguf", split_max_tensors=12)
    model.quantize(Type.Q8_0).write(tmp_path / "m-Q8_0.gguf")
    hub.files = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.files["mmproj-Q8_0.gguf"] = b"a vision encoder"
    return hub


@pytest.mark.parametrize(
    ("quant", "index"),
    [
        ("q4_0", 0),
        ("UD-Q4_K_XL", 3),
        ("Q4_K_XL", 3),
        ("Q4_K_M", 4),
        ("bf16", 8),
        ("F16", 9),
        ("chat-q8_0", 12),
        ("base-Q8_0.gguf", 11),
    ],
)
def test_a_quant_picks_one_model(quant, index):
    assert choose(NAME, quant, PUBLISHED) == PUBLISHED[index]


def test_an_unknown_or_ambiguous_quant_lists_the_choices():
    with pytest.raises(ModelError, match=r"no GGUF for 'Q4_K'; it has BF16, F16, IQ4_XS, Q4_0, "):
        choose(NAME, "Q4_K", PUBLISHED)
    with pytest.raises(ModelError, match=r"one of base-Q8_0\.gguf, chat-Q8_0\.gguf$"):
        choose(NAME, "Q8_0", PUBLISHED)
    assert len({choose(NAME, each, PUBLISHED) for each in choices(PUBLISHED)}) == 9


SIDE_FILES = [
    "dflash-m-Q8_0.gguf",
    "dspark-m-Q8_0.gguf",
    "eagle3-m-Q8_0.gguf",
    "m-eagle3-Q8_0.gguf",
    "m-DFlash-Q8_0.gguf",
    "m-mtp-Q8_0.gguf",
    "MTP/MTP-m-Q8_0.gguf",
    "m-Q8_0.imatrix.gguf",
    "m-imatrix-Q8_0-00001-of-00002.gguf",
    "m.mmproj-Q8_0.gguf",
]


@pytest.mark.parametrize("side", SIDE_FILES)
def test_a_side_file_is_taken_only_by_its_full_name(side):
    assert choose(NAME, "Q8_0", [side, "m-Q8_0.gguf"]) == "m-Q8_0.gguf"
    assert choices([side, "m-Q8_0.gguf"]) == ["Q8_0"]
    assert choose(NAME, side, [side, "m-Q8_0.gguf"]) == side
    for others, start in (([], "no GGUF model, only"), (["m-F16.gguf"], "it has F16, and")):
        with pytest.raises(ModelError, match=f"{start} side files, .* in full .*: {side}$"):
            choose(NAME, "Q8_0", [side, *others])


@pytest.mark.parametrize("name", ["m-MTP-Q8_0.gguf", "imatrix/m-Q8_0.gguf", "eagle-7b-Q8_0.gguf"])
def test_a_model_is_not_mistaken_for_a_side_file(name):
    assert choose(NAME, "Q8_0", [name]) == name


def test_side_files_are_never_offered_or_downloaded(repository, tmp_path):
    repository.files |= dict.fromkeys(["dflash-m-Q8_0.gguf", "eagle3-m-BF16.gguf"], b"a head")
    assert refusal(NAME).endswith(f"choose one of F32, Q8_0, as in {NAME}:Q8_0")
    assert scored(f"{NAME}:Q8_0") == scored(tmp_path / "m-Q8_0.gguf")
    assert repository.downloads == ["m-Q8_0.gguf"]

    (folder := tmp_path / "heads").mkdir()
    (tmp_path / "m-Q8_0.gguf").rename(folder / "m-Q8_0-imatrix.gguf")
    assert refusal(folder) == refusal(f"{folder}:Q8_0")
    assert refusal(folder).endswith("named in full after a colon: m-Q8_0-imatrix.gguf")
    assert scored(f"{folder}:m-Q8_0-imatrix.gguf") == scored(f"{NAME}:Q8_0")


@pytest.mark.parametrize("obeys_ranges", [True, False])
def test_only_the_chosen_file_is_downloaded(repository, tmp_path, caplog, obeys_ranges):
    repository.obeys_ranges = obeys_ranges
    assert scored(f"{NAME}:q8_0") == scored(tmp_path / "m-Q8_0.gguf")
    assert repository.downloads == ["m-Q8_0.gguf"]
    assert not caplog.messages


def test_parts_are_downloaded_once_and_then_need_no_request(repository, tmp_path):
    expected = scored(tmp_path / "m-F32-00001-of-00002.gguf")
    assert scored(f"{NAME}:F32") == expected
    assert sorted(repository.downloads) == [f"m-F32-0000{part}-of-00002.gguf" for part in (1, 2)]
    repository.requests = 0
    assert scored(f"{NAME}:F32") == expected
    assert repository.requests == 0


def test_a_quant_that_was_published_later_is_found(repository):
    expected = scored(f"{NAME}:Q8_0")
    repository.commit, repository.files["m-Q8_1.gguf"] = "b" * 40, repository.files["m-Q8_0.gguf"]
    assert scored(f"{NAME}:Q8_1") == expected


def test_a_download_by_another_program_works_offline(repository, tmp_path, monkeypatch):
    hf_hub_download(NAME, "m-Q8_0.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert scored(f"{NAME}:Q8_0") == scored(tmp_path / "m-Q8_0.gguf")
    assert "the hub is out of reach" in refusal(f"{NAME}:F32")


def test_offline_a_listed_file_is_not_called_absent(repository, monkeypatch):
    scored(f"{NAME}:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "cannot download m-F32-00001-of-00002.gguf" in refusal(f"{NAME}:F32")


def test_refusals_come_before_the_download(repository, tiny, tmp_path):
    other, unknown, partial = convert(tiny), convert(tiny), convert(tiny)
    other.architecture = "mamba"
    unknown.keys["tokenizer.ggml.pre"] = "viking"
    partial.keys["llama.rope.dimension_count"] = 8
    for name, model in {"a": other, "b": unknown, "c": partial}.items():
        repository.files[f"{name}.gguf"] = model.write(tmp_path / "x").read_bytes()
    repository.files["d.gguf"] = repository.files["m-Q8_0.gguf"][:-1]
    del repository.files["m-F32-00002-of-00002.gguf"]
    assert "'mamba', which is not supported" in refusal(f"{NAME}:a")
    assert "'viking', which is not supported" in refusal(f"{NAME}:b")
    assert "partial_rotary_factor of 0.5 is not" in refusal(f"{NAME}:c")
    assert "truncated" in refusal(f"{NAME}:d")
    assert "m-F32-00002-of-00002.gguf is missing" in refusal(f"{NAME}:F32")
    assert not repository.downloads


@pytest.mark.parametrize("others", [{}, {"config.json": b'{"model_type": "llama"}'}])
def test_a_repository_of_ggufs_says_what_to_type(repository, caplog, others):
    repository.files |= others
    assert refusal(NAME).endswith(f"choose one of F32, Q8_0, as in {NAME}:Q8_0")
    assert not caplog.messages


def test_the_hub_s_own_refusals(repository):
    assert "no such folder or hub model" in refusal("owner/typo:Q8_0")
    assert "no such revision" in refusal(f"{NAME}:Q8_0", revision="v9")
    repository.gated = True
    assert "is gated" in refusal(f"{NAME}:Q8_0")


def test_a_quant_for_a_repository_with_no_gguf(hub):  # noqa: F811
    assert "has no GGUF model; leave out :Q8_0" in refusal(f"{NAME}:Q8_0")
