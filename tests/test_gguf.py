"""Whole GGUF models against the checkpoints that they were converted from."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import hf_hub_download

from forerun import LLM, ModelError, SamplingParams
from forerun.backends.cpu import _native
from forerun.backends.cpu.backend import CpuBackend
from forerun.models import stack
from forerun.models.loader import open_checkpoint
from forerun.models.rope import read_rope
from forerun.text import Tokenizer
from harness import SMOLLM, engine_of, essence, plain_llm, prompt
from tiny_gguf import ARCHITECTURES, convert, mixed
from tiny_heads import write_with_mtp
from tiny_models import write_tiny

SCORED = SamplingParams(max_tokens=8, ignore_eos=True, seed=0, logprobs=2, prompt_logprobs=2)
SHORT = {"original_max_position_embeddings": 64}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}


def scored(model, **options):
    return essence(plain_llm(model, **options).generate(prompt(70), SCORED))


def logprobs(model, text=None, **options):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = plain_llm(model, **options).generate(text or prompt(70), params)
    rows = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
    return np.array([row[id].logprob for row, id in rows])


# A GGUF can hold neither another pattern of layers nor another scale.
GEMMA = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 32}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


def rope_of(path):
    checkpoint = open_checkpoint(str(path))
    return read_rope(checkpoint.config, checkpoint.integer("head_dim"))


def fixed(**options):
    return {"num_speculative_tokens": 3, "adaptive": False, "quantization": "none", **options}


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *((family, {}) for family in ARCHITECTURES if family != "gemma3_text"),
        ("gemma3_text", GEMMA),
        ("gemma3_text", GEMMA | {"rope_parameters": GEMMA_ROPES}),
        ("gemma3_text", GEMMA | {"num_hidden_layers": 62, "query_pre_attn_scalar": 16}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "vocab_size": 333}),
        ("llama", {"tie_word_embeddings": True, **rope("linear", factor=4.0)}),
        ("qwen3", rope("yarn", factor=8.0, **SHORT)),
        ("ernie4_5", {"use_bias": True}),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0, "moe_layer_interval": 2}),
        ("glm4_moe", {"use_qk_norm": False, "n_group": 4, "topk_group": 2}),
    ],
)
def test_a_float_gguf_gives_the_bits_of_its_source(tmp_path, family, shape):
    folder = write_tiny(family, tmp_path, **shape)
    assert scored(convert(folder).write(tmp_path / "m.gguf")) == scored(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [("yarn_attn_factor", 0.878), ("yarn_ext_factor", 0.5), ("yarn_log_multiplier", 0.1)],
)
def test_yarn_keys_that_llama_cpp_does_not_read_change_nothing(tmp_path, caplog, key, value):
    folder = write_tiny("qwen3", tmp_path, **rope("yarn", factor=4.0, **SHORT))
    model = convert(folder)
    model.keys[f"qwen3.rope.scaling.{key}"] = value
    path = model.write(tmp_path / "m.gguf")
    caplog.clear()
    assert scored(path) == scored(folder)
    assert caplog.messages == [f"{path}: ignoring its {key}, as llama.cpp does"]
    assert rope_of(path).scale == pytest.approx(1.1386, abs=1e-4)


@pytest.mark.parametrize(
    ("key", "value"), [("beta_fast", 2.0), ("beta_slow", 0.1), ("truncate", False)]
)
def test_yarns_range_is_that_of_the_source(tmp_path, key, value):
    usual = write_tiny("qwen3", tmp_path / "usual", **rope("yarn", factor=4.0, **SHORT))
    own = write_tiny("qwen3", tmp_path / "own", **rope("yarn", factor=4.0, **SHORT, **{key: value}))
    model = convert(usual)
    model.keys[f"qwen3.rope.scaling.yarn_{key}"] = value
    assert scored(model.write(tmp_path / "m.gguf")) == scored(own) != scored(usual)


@pytest.mark.parametrize(
    ("kind", "scale"), [(None, 0.5), ("none", 0.5), ("linear", 0.5), ("yarn", 0.5693)]
)
def test_attn_factor_multiplies_any_scaling(tiny, tmp_path, kind, scale):
    model = convert(tiny)
    model.keys |= {"llama.rope.scaling.type": kind, "llama.rope.scaling.factor": kind and 4.0}
    plain = model.write(tmp_path / "plain.gguf")
    model.keys["llama.rope.scaling.attn_factor"] = 0.5
    path = model.write(tmp_path / "m.gguf")
    assert rope_of(path).scale == pytest.approx(scale, abs=1e-4)

    del model.keys["llama.rope.scaling.attn_factor"]
    for name in model.tensors:
        if "attn_q" in name or "attn_k" in name:
            model.tensors[name] = model.tensors[name] / 2
    assert scored(path) == scored(model.write(tmp_path / "halved.gguf")) != scored(plain)


def test_llama3_scaling_comes_from_its_tensor(tmp_path):
    scaling = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
    folder = write_tiny("llama", tmp_path, **scaling)
    path = convert(folder).write(tmp_path / "m.gguf")
    ours, theirs = (logprobs(each, kv_cache_dtype="float32") for each in (path, folder))
    assert np.abs(ours - theirs).max() < 1e-4


@pytest.mark.parametrize(("dtype", "kind"), [("float16", Type.F16), ("bfloat16", Type.BF16)])
def test_half_floats_keep_their_precision_and_size(tmp_path, dtype, kind):
    folder = write_tiny("llama", tmp_path, dtype=dtype)
    path = convert(folder).quantize(kind).write(tmp_path / "m.gguf")
    assert scored(path) == scored(folder)
    assert len({engine_of(plain_llm(each)).runner.weight_bytes for each in (path, folder)}) == 1


@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0, Type.Q5_0])
def test_slabs_may_cut_through_heads(tmp_path, monkeypatch, kind):
    folder = write_tiny("llama", tmp_path, head_dim=40)
    path = convert(folder).quantize(kind).write(tmp_path / "m.gguf")
    whole = scored(path)
    monkeypatch.setattr(stack, "_SLAB_WEIGHTS", 1)
    assert scored(path) == whole


def test_parts_alignment_and_a_name_with_no_suffix(tiny, tmp_path):
    model, expected = convert(tiny), scored(tiny)
    first = model.write(tmp_path / "m.gguf", split_max_tensors=8, small_first_shard=True)
    assert first.name == "m-00001-of-00004.gguf"
    assert scored(first) == scored(tmp_path / "m-00003-of-00004.gguf") == expected
    model.keys["general.alignment"] = 4096
    assert scored(model.write(tmp_path / "sha256:0a1b")) == expected


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("kind", "max_bits"),
    [
        (Type.Q8_0, 8.5),
        (Type.Q4_0, 4.5),
        (Type.Q4_K, 4.625),
        (Type.Q6_K, 6.6),
        (Type.IQ4_XS, 4.32),
        (Type.Q3_K, 5.125),
    ],
)
def test_block_types_stay_small_and_close(tmp_path, caplog, monkeypatch, family, kind, max_bits):
    experts = {"moe_intermediate_size": 256, "num_experts_per_tok": 8} if "moe" in family else {}
    model = convert(write_tiny(family, tmp_path, **WIDE, **experts)).quantize(kind)
    path, twin = model.write(tmp_path / "m.gguf"), model.dequantized().write(tmp_path / "f.gguf")
    for kernels in _native.supported_kernels():
        monkeypatch.setenv("FORERUN_ISA", kernels.name)
        # Sets that sum bytes in 16 bits have to round their inputs more coarsely.
        bound = {"portable": 0.04, "avx2": 0.08, "avx512bw": 0.08}.get(kernels.name, 0.06)
        assert np.abs(logprobs(path) - logprobs(twin)).mean() < bound, kernels.name
    small, full = (engine_of(plain_llm(each)).runner.weight_bytes for each in (path, twin))
    assert small < 1.05 * full * max_bits / 32
    assert open_checkpoint(str(path)).least_bits <= 1.01 * 32 * small / full
    assert not caplog.messages


def test_types_that_a_backend_lacks_become_int8_with_one_notice(tmp_path, caplog, monkeypatch):
    monkeypatch.delattr(CpuBackend, "layouts")
    model = convert(write_tiny("llama", tmp_path, **WIDE))
    model.quantize(Type.Q6_K, "attn_v|^output").quantize(Type.Q5_1, "down").quantize(Type.Q4_K)
    path, twin = model.write(tmp_path / "m.gguf"), model.dequantized().write(tmp_path / "f.gguf")
    assert np.abs(logprobs(path) - logprobs(twin)).mean() < 0.06
    assert caplog.messages == [f"{path}: its Q5_1 and Q6_K tensors load as int8"]


def test_a_tensor_in_each_layout_is_as_close_as_in_int8(tmp_path, caplog, monkeypatch):
    model = mixed(tmp_path)
    path, true = (
        model.write(tmp_path / "m.gguf"),
        logprobs(model.dequantized().write(tmp_path / "f.gguf")),
    )
    kept = logprobs(path)
    assert not caplog.messages
    monkeypatch.delattr(CpuBackend, "layouts")
    assert np.abs(kept - true).mean() < 1.2 * np.abs(logprobs(path) - true).mean()


def test_a_float_gguf_is_quantized_as_its_source_is(tiny, tmp_path):
    path = convert(tiny).write(tmp_path / "m.gguf")
    assert scored(path, quantization="int4") == scored(tiny, quantization="int4")


def test_a_gguf_drafts_for_its_source_and_the_reverse(tmp_path):
    folder = write_tiny("llama", tmp_path, vocab_size=352)
    path = convert(folder).quantize(Type.Q8_0).write(tmp_path / "m.gguf")
    params = SamplingParams(max_tokens=40, ignore_eos=True, seed=1, logprobs=0)
    for target, drafter in ((folder, path), (path, folder)):
        llm = LLM(target, speculative_config=fixed(model=drafter), threads=1)
        results = llm.generate(prompt(20), params)
        assert essence(results) == essence(plain_llm(target).generate(prompt(20), params))
        assert results[0].metrics.accepted > 20


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return write_with_mtp("glm4_moe", tmp_path_factory.mktemp("glm"))


def head_guesses(target, **options):
    llm = LLM(target, speculative_config=fixed(method="mtp", **options), threads=1)
    drafter, seen = engine_of(llm).speculator.model, []
    guess = drafter.guess

    def recorded(wanted):
        found = guess(wanted)
        seen.extend(found.values())
        return found

    drafter.guess = recorded
    llm.generate(prompt(20), SamplingParams(max_tokens=8, ignore_eos=True, seed=0))
    assert seen
    return seen


def test_glm_keeps_its_head_in_the_model_or_beside_it(glm, tmp_path):
    model, head, expected = convert(glm), convert(glm), head_guesses(glm)
    assert head_guesses(model.write(tmp_path / "m.gguf")) == expected
    for name in list(model.tensors):
        if name.startswith("blk."):
            del (model if name.startswith("blk.3.") else head).tensors[name]
    trunk, beside = model.write(tmp_path / "m.gguf"), head.write(tmp_path / "mtp-m.gguf")
    assert head_guesses(trunk, model=beside) == expected


def test_a_head_adds_no_second_notice(glm, tmp_path, caplog, monkeypatch):
    monkeypatch.delattr(CpuBackend, "layouts")
    assert engine_of(LLM(convert(glm).quantize(Type.Q5_0).write(tmp_path / "m.gguf"))).runner.head
    assert len(caplog.messages) == 1


def test_a_declared_head_that_is_absent_is_skipped(glm, tmp_path, caplog):
    model = convert(glm)
    model.tensors = {name: each for name, each in model.tensors.items() if "blk.3." not in name}
    path = model.write(tmp_path / "m.gguf")
    assert engine_of(LLM(path)).runner.head is None
    assert "declares an MTP head that the weights lack" in caplog.text
    with pytest.raises(ModelError, match="hold no MTP head"):
        LLM(path, speculative_config={"method": "mtp"})


def test_sampling_defaults_come_from_the_metadata(tiny, tmp_path):
    model = convert(tiny)
    model.keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 3}
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')  # of some other model
    llm = plain_llm(model.write(tmp_path / "m.gguf"))

    def reply(**options):
        params = SamplingParams(max_tokens=30, ignore_eos=True, seed=0, **options)
        return llm.generate(prompt(5), params)[0].outputs[0].token_ids

    assert reply() == reply(temperature=0.6, top_k=3) != reply(temperature=1, top_k=0)


def test_smollm2(tmp_path):
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    [folder] = {Path(hf_hub_download(SMOLLM, name)).parent for name in names}
    model = convert(folder, "smollm").quantize(Type.Q4_0, "ffn").quantize(Type.Q8_0)
    path = model.write(tmp_path / "m.gguf")

    ours, theirs = (Tokenizer(open_checkpoint(str(each)).files) for each in (path, folder))
    text = "It's 12345 km\n\n  to Zürich, 東京 🙂<|im_end|><repo_name>x  = [1,20];\t\r\n"
    chat = [{"role": "user", "content": text}]
    assert ours.encode(text) == theirs.encode(text)
    prompt = theirs.render_chat(chat)
    assert ours.render_chat(chat) == prompt
    assert ours.encode(prompt, False) == theirs.encode(prompt, False)
    assert ours.decode(range(ours.size)) == theirs.decode(range(theirs.size))
    assert ours.differing_token(theirs) is None

    story = (
        "The sky is blue because the air scatters short waves of light more than long ones. In the "
        "evening the light crosses more air, and the reds and oranges are what is left."
    )
    twin = model.dequantized().write(tmp_path / "f.gguf")
    errors = np.abs(logprobs(path, story) - logprobs(twin, story))
    twin.unlink()  # half a gigabyte
    assert errors.mean() < 0.08 and errors.max() < 0.4


def test_other_checkpoints_do_not_import_gguf(tiny):
    code = (
        f"import sys, forerun; forerun.LLM({str(tiny)!r}); print({gguf.__name__!r} in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
