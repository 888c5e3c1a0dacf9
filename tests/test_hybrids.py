"""What only models with recurrent layers have: their layouts, snapshots and memory."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from forerun import LLM, DeviceError, InsufficientMemoryError, ModelError, SamplingParams
from forerun.backends.cpu import _native
from forerun.backends.cpu.backend import CpuBackend
from forerun.batch import MAX_DRAFT_ROWS
from forerun.models import cache_layout
from forerun.models.model import RecurrentMixer
from forerun.recurrent import StatePool
from harness import assert_idle, chain, engine_of, essence, plain_llm, prompt, script, tree
from test_families import config_of, with_config
from test_gemma import MULTIMODAL, TEXT
from test_oracle import SCORED, altered, tiny_errors
from tiny_models import _OWN, random_weight, write_tiny, write_tiny_tokenizer

PARAMS = SamplingParams(seed=1, max_tokens=150, ignore_eos=True, logprobs=1)
SHORT = SamplingParams(seed=1, max_tokens=3, ignore_eos=True, logprobs=1)
VARIANTS = {
    "qwen3_5_text three to one": {"num_hidden_layers": 4, "layer_types": None},
    "qwen3_5_text no attention": {"layer_types": ["linear_attention"] * 3},
    "qwen3_5_text no recurrence": {"layer_types": ["full_attention"] * 3},
    "qwen3_5_text equal heads": {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2},
    "qwen3_5_text biases": {"attention_bias": True},
    "qwen3_next three values a key": {"linear_num_value_heads": 6, "linear_value_head_dim": 8},
    "lfm2 biases": {"conv_bias": True, "conv_L_cache": 5},
    "lfm2 one tap": {"conv_L_cache": 1},
    "lfm2 own width": {"block_auto_adjust_ff_dim": False},
    "lfm2 scaled width": {"block_ffn_dim_multiplier": 1.4},
    "lfm2_moe no router bias": {"use_expert_bias": False, "norm_topk_prob": False},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny("qwen3_5_text", tmp_path_factory.mktemp("qwen"), max_position_embeddings=4096)


@pytest.fixture
def llm(model, monkeypatch):
    """Its states are dear, as in a large model, so it keeps only the snapshots that it must."""
    monkeypatch.setattr(
        cache_layout, "StatePool", lambda _, rows, *rest, **named: StatePool(24, rows, 0, False)
    )
    return LLM(model)


def ids(length, seed=0):
    return prompt(length, seed)["prompt_token_ids"]


def hits(llm, model, prompts, params=SHORT):
    """Of requests whose replies are also checked."""
    prompts = [{"prompt_token_ids": tokens} for tokens in prompts]
    results = llm.generate(prompts, params)
    assert essence(results) == essence(plain_llm(model).generate(prompts, params))
    assert_idle(llm)
    return [result.metrics.cached_tokens for result in results]


def turn(llm, tokens, reply):
    """Its prefix hit, and its tokens with the reply's."""
    params = SamplingParams(seed=0, max_tokens=reply, ignore_eos=True)
    [result] = llm.generate({"prompt_token_ids": tokens}, params)
    assert_idle(llm)
    return result.metrics.cached_tokens, tokens + result.outputs[0].token_ids


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tmp_path, name):
    assert tiny_errors(write_tiny(name.split()[0], tmp_path, **VARIANTS[name])).max() < 1e-3


def test_an_old_token_matters_through_the_state_alone(tmp_path):
    llm = LLM(write_tiny("qwen3_5_text", tmp_path, layer_types=["linear_attention"] * 3))
    prompts = [{"prompt_token_ids": [first, *ids(100)]} for first in (5, 6)]
    one, other = (it.prompt_logprobs[-1] for it in llm.generate(prompts, SCORED))
    assert max(abs(one[id].logprob - other[id].logprob) for id in one.keys() & other) > 0.02


def test_lfm2s_config_as_first_published(tmp_path):
    config = config_of(folder := write_tiny("lfm2", tmp_path / "a", tie_word_embeddings=True))
    del config["layer_types"], config["tie_word_embeddings"]
    config |= {"full_attn_idxs": [1], "block_ff_dim": config.pop("intermediate_size")}
    assert tiny_errors(with_config(folder, tmp_path / "b", config)).max() < 1e-3


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("is_fused", [False, True])
@torch.no_grad()
def test_the_text_of_a_multimodal_model(tmp_path, caplog, kind, is_fused):
    vision = MULTIMODAL["qwen3_vl"]["vision_config"]
    config = AutoConfig.for_model(
        kind, text_config=TEXT | _OWN[f"{kind}_text"], vision_config=vision
    )
    oracle, generator = AutoModelForImageTextToText.from_config(config), torch.Generator()
    for name, tensor in oracle.named_parameters():
        tensor.data = random_weight(name, tensor.shape, generator)
    oracle.save_pretrained(tmp_path, save_original_format=not is_fused)
    llm = LLM(write_tiny_tokenizer(tmp_path), kv_cache_dtype="float32")
    [result] = llm.generate(prompt(100), SCORED)
    expected = oracle(torch.tensor([result.prompt_token_ids])).logits[0].log_softmax(-1)
    rows = zip(expected[:-1], result.prompt_logprobs[1:], strict=True)
    assert np.max([abs(row[id] - it.logprob) for row, own in rows for id, it in own.items()]) < 1e-3
    assert not [it for it in caplog.records if it.name == "forerun"]


def test_fused_experts_of_another_shape_are_named(tmp_path):
    def fuse(tensors):
        del tensors["model.layers.0.mlp.experts.0.gate_proj.weight"]
        tensors["model.layers.0.mlp.experts.gate_up_proj"] = torch.zeros(8, 64, 32)

    with pytest.raises(ModelError, match=r"gate_up_proj has shape \(8, 64, 32\)"):
        LLM(altered(write_tiny("qwen3_5_moe_text", tmp_path / "a"), tmp_path / "b", fuse))


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"layer_types": ["conv"] * 3},
        {"linear_num_key_heads": 3},
        {"linear_conv_kernel_dim": 17},
        {"linear_key_head_dim": 0},
    ],
    ids=str,
)
def test_refused_by_name(model, tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(config_of(model) | change))
    with pytest.raises(ModelError, match=next(iter(change))):
        LLM(tmp_path)


def test_the_limits_are_the_kernels():
    assert (MAX_DRAFT_ROWS, RecurrentMixer.MAX_TAPS) == (_native.MAX_DRAFT_ROWS, _native.MAX_TAPS)


def test_a_backend_without_the_delta_rule_still_runs_lfm2(model, tmp_path, monkeypatch):
    monkeypatch.delattr(_native.Program, "gated_delta")
    with pytest.raises(DeviceError, match=r"lacks the operation gated_delta$"):
        LLM(model)
    assert tiny_errors(write_tiny("lfm2", tmp_path)).max() < 1e-3


@pytest.mark.parametrize("length", [577, 590, 608, 609])
def test_a_second_turn_reads_at_most_64_shared_tokens(llm, model, length):
    """It may drop the end of the prompt with the thought, or trim the end of the reply."""
    for seed, (end, offset) in enumerate([(0, -24), (0, -4), (0, 0), (0, 8), (1, -24), (1, 0)]):
        whole = turn(llm, ids(length, seed), 150)[1]
        shared = (length, len(whole))[end] + offset
        [hit] = hits(llm, model, [whole[:shared] + ids(9)])
        assert shared - 64 <= hit <= shared


def test_small_states_resume_anywhere(model):
    llm = LLM(model)
    llm.generate({"prompt_token_ids": ids(600)}, SHORT)
    assert hits(llm, model, [ids(600)[:300] + ids(9)]) == [288]


def test_a_system_prompt_is_read_twice_by_requests_in_turn(llm, model):
    found = [hits(llm, model, [ids(1000) + ids(200, seed)]) for seed in range(12)]
    assert found == [[0], [0], *[[992]] * 10]


def test_a_system_prompt_is_read_at_most_twice_by_a_crowd(llm, model):
    found = hits(
        llm, model, [ids(length) + ids(200, seed) for seed, length in enumerate([1500] * 12)]
    )
    assert sum(hit != 1472 for hit in found) <= 2


def test_a_crowd_larger_than_the_pool_keeps_its_system_prompt(llm):
    prompts = [{"prompt_token_ids": ids(1000) + ids(80, seed)} for seed in range(100)]
    results = llm.generate(prompts, SamplingParams(max_tokens=70, ignore_eos=True))
    assert sum(result.metrics.cached_tokens < 960 for result in results) <= 2


@pytest.mark.parametrize("keeps_thought", [True, False])
def test_a_user_turn_after_many_tool_calls(llm, keeps_thought):
    """The template then drops all their thinking. A client may have dropped each thought at once,
    which changes the prompt's last token."""
    tokens = asked = ids(700)
    for call in range(25):
        hit, whole = turn(llm, tokens, 70)
        assert hit > len(tokens) - 64 - 40 - 70 * (not keeps_thought) or not call
        tokens = (whole if keeps_thought else tokens[:-1]) + ids(40, call)
    assert turn(llm, asked[:-2] + ids(300), 1)[0] > 700 - 64
    assert engine_of(llm).runner.kv.states.used <= 10


def test_conversations_that_take_turns(llm):
    chats = [ids(300, seed) for seed in range(7)]
    for number in range(4):
        for index, tokens in enumerate(chats):
            hit, whole = turn(llm, tokens, 100)
            assert hit >= len(tokens) - 50 - 64 or not number
            chats[index] = (whole if index % 2 else tokens[:-2]) + ids(50, number)


def test_a_request_that_waits_for_a_snapshot_lets_others_pass(llm):
    engine, scored = engine_of(llm), SamplingParams(max_tokens=1, prompt_logprobs=0)
    for id, (tokens, params) in enumerate(
        [(ids(2000), scored), (ids(2000), SHORT), (ids(5), SHORT)]
    ):
        engine.add(id, llm._driver.prepare({"prompt_token_ids": tokens}, params))
    assert [event.request_id for event in engine.step()] == [2]


def test_a_fork_and_a_prefix_hit_copy_no_state(llm):
    engine, states = engine_of(llm), engine_of(llm).runner.kv.states
    engine.add(0, llm._driver.prepare(prompt(90), SamplingParams(n=8, ignore_eos=True)))
    engine.step()
    engine.add(1, llm._driver.prepare(prompt(90), SHORT))
    assert engine.scheduler._admit().table.cached == 64
    assert (len(engine.scheduler.running), states.used) == (9, 2)


@pytest.mark.parametrize("shape", [chain(40, 23), tree(20, 43)])
def test_a_draft_takes_no_state(model, shape):
    expected = plain_llm(model).generate(prompt(9), PARAMS)
    llm = script(plain_llm(model), expected, shape)
    results = llm.generate(prompt(9), PARAMS)
    assert essence(results) == essence(expected)
    assert results[0].metrics.tokens_per_step > 4 and engine_of(llm).runner.kv.states.used == 1


def test_states_count_in_the_memory_plan(model, monkeypatch):
    runner = engine_of(plain_llm(model)).runner
    layout, prompts = runner.kv.layout, [prompt(length) for length in (70, 5, 40)]
    assert layout.state_bytes == 2 * 4 * (4 * 16 * 16 + 3 * 128)
    expected = plain_llm(model).generate(prompts, PARAMS)
    needed = cache_layout._WORKING_BYTES + runner.weight_bytes + 8 * layout.page_bytes
    needed += 2 * layout.state_bytes + (63 + 6) * layout.log_row_bytes
    monkeypatch.setattr(CpuBackend, "free_memory", lambda _: needed)
    llm = LLM(model, kv_cache_tokens=256)
    assert essence(llm.generate(prompts, PARAMS)) == essence(expected)
    assert engine_of(llm).runner.kv.states.count == 2
    monkeypatch.setattr(CpuBackend, "free_memory", lambda _: needed - 1)
    with pytest.raises(InsufficientMemoryError):
        LLM(model, kv_cache_tokens=256)


def test_the_audit_finds_a_lost_state(llm):
    llm.generate(prompt(100), SHORT)
    engine_of(llm).runner.kv.states._take_to_advance()
    with pytest.raises(AssertionError, match="recurrent states"):
        engine_of(llm).audit()


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_one_drafts_for_another(model, tmp_path, family):
    drafter = (
        shutil.copytree(model, tmp_path / "a") if "qwen" in family else write_tiny(family, tmp_path)
    )
    speculation = {
        "model": drafter,
        "quantization": "none",
        "adaptive": False,
        "num_speculative_tokens": 5,
    }
    llm, prompts = LLM(model, speculative_config=speculation), [prompt(70), prompt(3)]
    results = llm.generate(prompts, PARAMS)
    assert essence(results) == essence(plain_llm(model).generate(prompts, PARAMS))
    for metrics in (result.metrics for result in results):
        assert metrics.drafted and (metrics.accepted == metrics.drafted) == ("qwen" in family)
    assert_idle(llm)


@pytest.mark.parametrize("device", ["torch:cpu", "cuda"])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "lfm2"])
def test_other_backends(tmp_path, family, device):
    llm = LLM(
        write_tiny(family, tmp_path), device=device, kv_cache_dtype="float32", kv_cache_tokens=64
    )
    [found], [expected] = (
        it.generate(prompt(8), SCORED) for it in (llm, LLM(tmp_path, kv_cache_dtype="float32"))
    )
    pairs = zip(found.prompt_logprobs[1:], expected.prompt_logprobs[1:], strict=True)
    assert (
        max(abs(one[id].logprob - other[id].logprob) for one, other in pairs for id in one) < 1e-3
    )
