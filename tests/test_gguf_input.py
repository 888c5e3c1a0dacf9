"""A GGUF that is broken or unsupported gets one line that names the fault."""

import random
import re
import struct
import tracemalloc

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from forerun import ModelError, OptionError
from forerun.models.loader import build_model, open_checkpoint
from forerun.text import Tokenizer
from harness import plain_llm
from tiny_gguf import convert
from tiny_models import write_tiny

NORM = "output_norm.weight"
EMBEDDING = b"token_embd.weight"


def assert_refused(path, reason):
    with pytest.raises(ModelError, match=re.escape(reason)) as caught:
        plain_llm(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < len(str(path)) + 300


@pytest.fixture
def model(tiny):
    return convert(tiny)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


def patch(path, after, skip, format, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(format, data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("after", "skip", "format", "value", "reason"),
    [
        (b"", 0, "4s", b"lmgg", "not a GGUF file: it starts with b'lmgg'"),
        (b"GGUF", 0, "<I", 1, "GGUF version 1 is not supported"),
        (b"GGUF", 0, ">I", 3, "big-endian GGUF is not supported"),
        (b"GGUF", 4, "<Q", 2**60, f"claims {2**60} tensors"),
        (b"GGUF", 12, "<Q", 2**60, f"claims {2**60} keys"),
        (b"GGUF", 20, "<Q", 2**63, "runs past the end of the file"),
        (b"general.architecture", 0, "<I", 77, "unknown type 77"),
        (b"general.architecture", 12, "B", 255, "is not UTF-8"),
        (b"ggml.tokens", 4, "<I", 9, "unknown type 9"),
        (b"ggml.tokens", 8, "<Q", 2**40, "items in one list"),
        (b"ggml.token_type", 8, "<Q", 2**21, "runs past the end of the file"),
        (b"ggml.bos_token_id", -12, "B", ord("e"), "eos_token_id' twice"),
        (b"blk.1.ffn_up", -8, "B", ord("0"), "blk.0.ffn_up.weight twice"),
        (EMBEDDING, 0, "<I", 5, "5 dimensions for token_embd.weight"),
        (EMBEDDING, 4, "<Q", 0, "has shape (320, 0)"),
        (EMBEDDING, 12, "<Q", 2**62, "token_embd.weight ends at byte"),
        (EMBEDDING, 12, "<Q", 321, "overlaps tensor token_embd.weight"),
        (EMBEDDING, 20, "<I", Type.F16, "does not follow tensor token_embd.weight"),
        (EMBEDDING, 20, "<I", Type.Q4_K, "Q4_K tensor token_embd.weight has shape (320, 64)"),
        (EMBEDDING, 20, "<I", Type.Q8_1, "token_embd.weight is Q8_1, which is not supported"),
        (EMBEDDING, 20, "<I", Type.I32, "is I32, which is not supported"),
        (EMBEDDING, 20, "<I", 31, "is Q4_0_4_4, which is not supported"),
        (EMBEDDING, 20, "<I", 900, "is of type 900, which is not supported"),
        (EMBEDDING, 24, "<Q", 2**63, "does not follow"),
    ],
)
def test_a_corrupt_header(model, path, after, skip, format, value, reason):
    patch(model.write(path), after, skip, format, value)
    assert_refused(path, reason)


def test_a_file_cut_anywhere(model, path):
    data = model.write(path).read_bytes()
    for size in [*range(4, 12_000, 97), len(data) // 2, len(data) - 1]:
        path.write_bytes(data[:size])
        assert_refused(path, "is truncated or corrupt")
    path.write_bytes(b"")
    assert_refused(path, "is empty")


@pytest.mark.parametrize(
    ("after", "skip", "value"), [(b"GGUF", 20, 2**30), (b"ggml.tokens", 8, 2**22)]
)
def test_a_wrong_length_in_a_large_file_takes_little_memory(model, path, after, skip, value):
    patch(model.write(path), after, skip, "<Q", value)
    with path.open("r+b") as file:
        file.truncate(2**31)  # sparse
    tracemalloc.start()
    try:
        assert_refused(path, "is truncated or corrupt")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_random_damage_raises_no_other_error(model, path):
    data, chooser, refused = model.write(path).read_bytes(), random.Random(0), 0
    tokens = range(data.index(b"ggml.tokens") + 60, data.index(b"ggml.token_type") - 60)
    places = [at for at in range(data.rindex(b".weight") + 30) if at not in tokens]
    for _ in range(400):
        damaged = bytearray(data)
        damaged[chooser.choice(places)] = chooser.choice([0, 1, 2, 10, 32, 65, 127, 255])
        path.write_bytes(damaged)
        try:
            checkpoint = open_checkpoint(str(path))
            build_model(checkpoint)
            Tokenizer(checkpoint.files).encode("The sky")
        except ModelError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("general.type", "adapter", "general.type is 'adapter', which is not supported"),
        ("llama.block_count", None, "has no key llama.block_count"),
        ("llama.block_count", "2", "llama.block_count must be a positive integer, not '2'"),
        ("llama.block_count", 1, "has no place in a llama of 1 layers"),
        ("llama.block_count", 3, "has no tensor blk.2.attn_"),
        ("llama.attention.head_count", [4, 4], "must be a positive integer, not a list of 2"),
        ("llama.attention.head_count", 0, "head_count must be a positive integer"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon must be a finite"),
        ("llama.attention.value_length", 8, "value_length is 8, which is not supported"),
        ("llama.attention.causal", False, "causal is False, which is not supported"),
        ("llama.feed_forward_length", 96, "has shape (160, 64), but the metadata implies (96, 64)"),
        ("llama.expert_count", 8, "llama.expert_count is 8, which is not supported"),
        ("llama.rope.scaling.type", "longrope", "is 'longrope', which is not supported"),
        ("llama.rope.scaling.attn_factor", 0.0, "llama.rope.scaling.attn_factor must be above 0"),
        ("tokenizer.ggml.model", "bert", "model is 'bert', which is not supported"),
        ("tokenizer.ggml.pre", "viking", "pre is 'viking', which is not supported"),
        ("tokenizer.ggml.pre", None, "has no key tokenizer.ggml.pre"),
        ("tokenizer.ggml.tokens", ["a"] * 321, "has 321 entries, and the embedding 320"),
        ("tokenizer.ggml.tokens", [1, 2], "tokens must be a list of strings"),
        ("tokenizer.ggml.token_type", [1], "must be a list of 320 numbers, not a list of 1"),
        ("tokenizer.ggml.merges", ["z z"], "has 'z z', which joins no tokens"),
        ("tokenizer.ggml.eos_token_id", 320, "eos_token_id is 320, but there are 320 tokens"),
        ("tokenizer.chat_template", 1, "chat_template must be a string"),
    ],
)
def test_a_wrong_key(model, path, key, value, reason):
    model.keys[key] = value
    assert_refused(model.write(path), reason)


def test_a_merge_longer_than_any_token_prints_nothing(model, path, capfd):
    longest = max(model.keys["tokenizer.ggml.tokens"], key=len)
    model.keys["tokenizer.ggml.merges"] = [f"{longest} {longest}"]
    assert_refused(model.write(path), "which joins no tokens")
    assert capfd.readouterr().err == ""


def test_another_architecture_is_named_before_its_types(model, path):
    model.architecture = "mamba"
    model.tensors[NORM] = np.zeros(64, np.int8)
    assert_refused(model.write(path), "is 'mamba', which is not supported (supported: llama, ")


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        (NORM, None, f"has no tensor {NORM}"),
        ("token_embd.weight", None, "has no tensor token_embd.weight"),
        (NORM, np.full(64, np.nan, np.float32), "holds a NaN or an infinity"),
        (NORM, (Type.Q8_0, np.zeros(68, np.uint8)), f"Q8_0 tensor {NORM} has shape (64,)"),
        ("output.weight", (Type.Q8_0, np.full((320, 68), 255, np.uint8)), "holds a NaN"),
        ("output.weight", (Type.Q5_0, np.full((320, 44), 255, np.uint8)), "holds a NaN"),
        ("blk.0.attn_q_norm.weight", np.ones(16, np.float32), "attn_q_norm.weight has no place"),
        ("blk.1.attn_q.bias", np.ones(64, np.float32), "has no tensor blk.0.attn_q.bias"),
        ("rope_freqs.weight", np.ones(3, np.float32), "rope_freqs.weight has shape (3,)"),
        ("rope_freqs.weight", np.zeros(8, np.float32), "rope_freqs.weight must be positive"),
    ],
)
def test_a_wrong_tensor(model, path, name, tensor, reason):
    model.tensors[name] = tensor
    if tensor is None:
        del model.tensors[name]
    assert_refused(model.write(path), reason)


def test_parts_that_are_missing_renamed_or_swapped(model, path):
    model.write(path, split_max_tensors=8)
    first, second, third = sorted(path.parent.glob("*-of-*"))
    path.write_bytes(first.read_bytes())
    assert_refused(path, "split.count is 3, but the file's name implies 1")
    third.replace(second)
    assert_refused(first, "it holds part 3, not 2")
    second.unlink()
    assert_refused(first, f"the part {second.name} is missing")


def test_paths_that_are_no_gguf(model, path):
    assert_refused(path, "no such file")
    with pytest.raises(OptionError, match="revision is for hub models"):
        plain_llm(model.write(path), revision="main")
    path.with_suffix(".bin").write_bytes(b"weights")
    assert_refused(path.with_suffix(".bin"), "is a file, and not a GGUF")
    assert_refused(path.parent, f"as in {path.parent}:m.gguf")
    plain_llm(f"{path.parent}:m.gguf")


def test_quantized_biases_of_experts_are_refused(tmp_path, path):
    model = convert(write_tiny("gpt_oss", tmp_path)).quantize(Type.Q8_0, "down_exps.bias")
    assert_refused(model.write(path), "only matrices may be quantized")
