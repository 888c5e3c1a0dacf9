"""ERNIE's -Paddle repositories against the same weights in the -PT layout."""

import io
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, ModelError, SamplingParams
from forerun.cli import serve
from forerun.models.loader import open_checkpoint
from forerun.models.source import ModelFiles
from forerun.text import Tokenizer
from harness import engine_of, essence, plain_llm, prompt
from test_source import NAME, hub  # noqa: F401
from tiny_heads import edit_config, write_with_mtp
from tiny_models import CORPUS, write_tiny

SCORED = SamplingParams(max_tokens=8, ignore_eos=True, seed=0, logprobs=3, prompt_logprobs=3)
INDEX, WEIGHTS = "model.safetensors.index.json", "model.safetensors"
BEGIN, END = "<|begin_of_sentence|>", "<|end_of_sentence|>"
AS_ERNIE = {
    "model_type": "bpe",
    "normalization_rule_name": "identity",
    "add_dummy_prefix": False,
    "remove_extra_whitespaces": False,
}
TEXTS = [
    *(CORPUS, " the  sky   is ", "a\n\tb\r\n", "12 +345<mask:1>x", "\u5929\u7a7a \U0001f600"),
    *("\ufb01 \uff21 e\u0301", " ", ""),
]


def write_sentencepiece(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.split(". ")),
        model_writer=model,
        **{"vocab_size": 318, "hard_vocab_limit": False, "byte_fallback": True} | options,
        control_symbols=[BEGIN, END],
        minloglevel=2,
        num_threads=1,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "Ernie4_5_Tokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    config |= {"cls_token": BEGIN, "sep_token": END, "pad_token": "<unk>"}
    config["chat_template"] = "{{ cls_token }}User: {{ messages[0].content }}\nAssistant: "
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def to_paddle(source, folder, as_uint16=False):
    """The reverse of what the conversion tool of PaddlePaddle/ERNIE does."""
    config, stored = json.loads((source / "config.json").read_text()), load_file(source / WEIGHTS)
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["architectures"] = [config["architectures"][0].replace("5For", "5_For")]
    del config["transformers_version"]
    tensors = {}
    for name, tensor in stored.items():
        if any(f".{it}_proj." in name for it in ("k", "v", "up")):
            continue
        for fused, parts in ("qkv", "qkv"), ("up_gate", ("gate", "up")):
            if (first := f".{parts[0]}_proj.") in name:
                tensor = torch.cat([stored[name.replace(first, f".{it}_proj.")] for it in parts])
                name = name.replace(first, f".{fused}_proj.")
        if tensor.ndim == 2 and name.endswith("weight") and "embed_tokens" not in name:
            tensor = tensor.T.contiguous()
        is_bits = as_uint16 and tensor.dtype == torch.bfloat16
        tensors[name.replace("model.", "ernie.")] = tensor.view(torch.uint16) if is_bits else tensor
    head = {name: tensors.pop(name) for name in [*tensors] if ".mtp_" in name}
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    (folder / "config.json").write_text(json.dumps(config))
    if head:
        (folder / "mtp").mkdir()
        (folder / "mtp/config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
        save_file(head, folder / "mtp" / WEIGHTS)
        (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, WEIGHTS)}))
    write_sentencepiece(folder, **AS_ERNIE)
    return folder


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ernie")
    source = write_with_mtp("ernie4_5_moe", folder / "pt", max_position_embeddings=131072)
    return source, to_paddle(source, folder / "paddle")


def scored(model, **options):
    return plain_llm(model, **options).generate(prompt(40), SCORED)[0]


def numbers(result):
    rows = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return [{id: it.logprob for id, it in row.items()} for row in rows]


@pytest.mark.parametrize(
    ("shape", "as_uint16"),
    [
        ({"tie_word_embeddings": True, "dtype": "bfloat16"}, True),
        ({"use_bias": True, "dtype": "bfloat16", "vocab_size": 320, "hidden_size": 320}, False),
    ],
    ids=["tied", "biases and a square output layer"],
)
def test_dense(tmp_path, shape, as_uint16, caplog):
    source = write_tiny("ernie4_5", tmp_path / "pt", **shape)
    paddle = to_paddle(source, tmp_path / "paddle", as_uint16)
    assert numbers(scored(paddle)) == numbers(scored(source))
    assert "not used" not in caplog.text


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_experts(moe, quantization, caplog):
    source, paddle = (numbers(scored(it, quantization=quantization)) for it in moe)
    assert paddle == source and "not used" not in caplog.text


def head_logits(model, monkeypatch, /, **drafting):
    drafting |= {"num_speculative_tokens": 2, "adaptive": False, "method": "mtp"}
    llm = LLM(model, speculative_config=drafting, threads=1, max_model_len=128)
    head, seen = engine_of(llm).runner.head, []
    run = head.run
    monkeypatch.setattr(
        head, "run", lambda *it: seen.append((out := run(*it)).numpy().copy()) or out
    )
    llm.generate(prompt(20), SCORED)
    return np.concatenate(seen)


def test_the_head_in_its_folder(moe, monkeypatch, hub):  # noqa: F811
    source, paddle = moe
    files = (it for it in paddle.rglob("*") if it.is_file())
    hub.files = {it.relative_to(paddle).as_posix(): it.read_bytes() for it in files}
    assert essence([scored(NAME)]) == essence([scored(paddle)])
    assert not [it for it in hub.downloads if "mtp" in it]
    wanted = head_logits(source, monkeypatch)
    for model in paddle, NAME:
        assert np.array_equal(head_logits(model, monkeypatch), wanted)
        assert np.array_equal(head_logits(model, monkeypatch, model=f"{model}/mtp"), wanted)
    runner = engine_of(LLM(paddle, max_model_len=128)).runner
    assert [it.path for it in runner.origins[1].files] == [paddle / "mtp" / WEIGHTS]
    assert not [it for it in runner.read_from if "mtp" in it]  # so a job resumes without drafts


def test_the_command_in_the_guide_of_fastdeploy(moe, forerun, monkeypatch):
    replies = []

    def load_and_stop(config, *others):
        llm = LLM(**{key: getattr(config, key) for key in config.__dataclass_fields__})
        replies.append(llm.chat([{"role": "user", "content": "Why?"}], SCORED)[0])
        assert engine_of(llm).runner.head
        raise ModelError("loaded")

    monkeypatch.setattr(serve, "_one_engine", load_and_stop)
    drafting = {"method": "mtp", "num_speculative_tokens": 1, "model": f"{moe[1]}/mtp"}
    line = """--tensor-parallel-size 1 --quantization wint4 --max-model-len 32768 --max-num-seqs 128
        --load-choices default_v1 --port 0 --speculative-config"""
    ran = forerun("serve", "--model", moe[1], *line.split(), json.dumps(drafting))
    assert ran.err[-1] == "error: loaded"
    assert replies[0].prompt_token_ids[0] == 3 and len(replies[0].outputs[0].token_ids) == 8


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"quantization_config": {"quantization": "mix_quant", "moe_quant_type": "w4a8"}}, "w4a8"),
        ({"quantization_config": {"quantization": "wint2"}}, "wint2"),
        ({"is_quantized": True}, "is_quantized"),
        ({"compression_ratio": 4.0}, "compression_ratio"),
    ],
)
def test_refused_before_the_weights_are_downloaded(moe, hub, change, named):  # noqa: F811
    hub.files = {name: (moe[1] / name).read_bytes() for name in ("config.json", INDEX, WEIGHTS)}
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    with pytest.raises(ModelError, match=named):
        LLM(NAME)
    assert WEIGHTS not in hub.downloads


def test_a_wrong_shape_is_named(moe, tmp_path):
    folder = edit_config(shutil.copytree(moe[1], tmp_path / "m"), num_key_value_heads=4)
    with pytest.raises(ModelError, match=r"qkv_proj.weight has shape \(64, 128\)"):
        plain_llm(folder)


def test_a_slab_copies_only_its_own_columns(tmp_path):

    weights = torch.randn(2100, 2000)
    save_file({"ernie.layers.0.mlp.down_proj.weight": weights}, tmp_path / WEIGHTS)
    (tmp_path / "config.json").write_text('{"model_type": "ernie4_5"}')
    name = "model.layers.0.mlp.down_proj.weight"
    tensor = open_checkpoint(str(tmp_path)).tensor(name, (2000, 2100))
    tracemalloc.start()
    slab, (_, peak) = tensor.read(1990, 2022), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(slab, weights.T[1990:]) and peak < 2 * slab.nbytes


@pytest.mark.parametrize(
    "options",
    [
        AS_ERNIE | {"user_defined_symbols": [*"0123456789", "<mask:1>", "\u2581\u2581"]},
        AS_ERNIE | {"add_dummy_prefix": True},
        {"model_type": "bpe", "byte_fallback": False},
        {"model_type": "unigram"},
    ],
    ids=["ernie", "llama", "normalizing", "unigram"],
)
def test_a_tokenizer_model_gives_the_ids_of_sentencepiece(tmp_path, options):
    oracle = write_sentencepiece(tmp_path, **options | {"vocab_size": 380})
    tokenizer = Tokenizer(ModelFiles("m", tmp_path))
    for text in TEXTS:
        assert (ids := tokenizer.encode(text)) == oracle.encode(text), text
        assert 0 in ids or tokenizer.decode(ids) == oracle.decode(ids)
    assert tokenizer.encode(f"{BEGIN}a{END}") == [3, *oracle.encode("a"), 4]
    assert tokenizer.eos_id == 2 and tokenizer.decode([3, 4]) == ""


def test_the_files_beside_a_tokenizer_model(tmp_path):
    size = write_sentencepiece(tmp_path, **AS_ERNIE).vocab_size()
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|LOC_0|>": size}))
    assert Tokenizer(ModelFiles("m", tmp_path)).encode("<|LOC_0|>") == [size]
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    assert Tokenizer(ModelFiles("m", tmp_path)).encode("") == [1]  # as Llama's has it


def test_a_damaged_tokenizer_model_is_refused(tmp_path):
    write_sentencepiece(tmp_path, **AS_ERNIE)
    whole = (path := tmp_path / "tokenizer.model").read_bytes()
    for data in b"", whole[:-3], whole[:101], b"IQ== 0\nIg== 1\n", b"\xff" * 99, b"\x08\x01":
        path.write_bytes(data)
        with pytest.raises(ModelError, match=r"cannot read tokenizer\.model: it is damaged"):
            Tokenizer(ModelFiles("m", tmp_path))
