"""The public API's shapes, and its answers to bad input."""

import json
import shutil

import numpy as np
import pytest

import forerun
from forerun import (
    LLM,
    InsufficientMemoryError,
    ModelError,
    OptionError,
    PromptError,
    SamplingParams,
)
from harness import VOCABULARY, assert_idle, essence

PARAMS = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def test_every_public_name_exists():
    assert [getattr(forerun, name).__name__ for name in forerun.__all__] == forerun.__all__


def test_a_prompt_may_be_text_or_ids(llm):
    [result] = llm.generate("Hello", PARAMS)
    ids = result.prompt_token_ids
    forms = [{"prompt": "Hello"}, {"prompt_token_ids": ids}, {"prompt_token_ids": np.array(ids)}]
    assert essence(llm.generate(forms, PARAMS)) == essence([result]) * 3
    assert llm.generate([]) == []


def test_results_come_in_input_order(llm):
    lengths = [1 + index * 7 % 11 for index in range(300)]
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths]
    results = llm.generate(["Hi"] * 300, params)
    assert [len(result.outputs[0].token_ids) for result in results] == lengths


def test_chat_and_stream_take_one_conversation_or_several(llm):
    expected = essence(llm.chat(CHAT, PARAMS))
    assert essence(llm.chat([CHAT, CHAT], PARAMS)) == expected * 2
    for given, count in ((CHAT, 1), ({"messages": CHAT}, 1), ([CHAT, CHAT], 2)):
        assert (
            essence([d.result for d in llm.stream(given, PARAMS) if d.result]) == expected * count
        )


def test_metrics_add_up(tiny):
    llm = LLM(
        tiny, speculative_config={"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
    )
    [result] = llm.generate(
        {"prompt_token_ids": [7, 7, 7]}, SamplingParams(max_tokens=13, logit_bias={7: 100})
    )
    metrics = result.metrics
    assert (metrics.drafted, metrics.accepted, metrics.steps) == (9, 9, 4)
    assert metrics.tokens_per_step == 13 / 4
    assert 0 <= metrics.queue_time < metrics.time_to_first_token < metrics.total_time


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [VOCABULARY]}, "outside the vocabulary"),
        ({"prompt_token_ids": [-1]}, "outside the vocabulary"),
        ({"prompt_token_ids": [2**70]}, "outside the vocabulary"),
        ({"prompt_token_ids": [1.0]}, "integer"),
        ({"prompt_token_ids": [True]}, "integer"),
        ({"prompt_token_ids": "12"}, "a prompt is"),
        ({"prompt": "Hi", "image": 1}, "a prompt is"),
        (b"Hi", "a prompt is"),
        (None, "expected a prompt"),
        ("\ud800", "surrogate"),
        (["Hi", ""], "prompt 1: .*empty"),
    ],
)
def test_bad_prompts(llm, given, cause):
    with pytest.raises(PromptError, match=cause):
        llm.stream(given, PARAMS)
    assert_idle(llm)


@pytest.mark.parametrize("params", [[PARAMS, PARAMS], {"temperature": 0}])
def test_bad_params(llm, params):
    with pytest.raises(OptionError, match="SamplingParams"):
        llm.generate("Hi", params)


@pytest.mark.parametrize(
    ("config", "options", "error", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, {}, ModelError, "GPT2LMHeadModel"),
        ({"architectures": None, "model_type": "mamba"}, {}, ModelError, "mamba"),
        ({"quantization_config": {"bits": 4}}, {}, ModelError, "quantization_config"),
        ({"hidden_act": "gelu"}, {}, ModelError, "gelu"),
        ({"num_key_value_heads": 3}, {}, ModelError, "must divide"),
        ({"num_hidden_layers": 10**9}, {}, ModelError, "num_hidden_layers"),
        ({"intermediate_size": 161}, {}, ModelError, "gate_proj.weight has shape"),
        ({"hidden_size": 2**20, "vocab_size": 2**24}, {}, InsufficientMemoryError, "GB"),
        (
            {"num_hidden_layers": 4096},
            {"kv_cache_tokens": 2**30},
            InsufficientMemoryError,
            "kv_cache",
        ),
        ({}, {"max_model_len": 513}, OptionError, "max_model_len"),
        ({}, {"thread": 2}, OptionError, "threads"),
    ],
)
def test_models_that_cannot_run(tiny, tmp_path, config, options, error, cause):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    settings = json.loads((tiny / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | config))
    with pytest.raises(error, match=cause) as caught:
        LLM(tmp_path, **options)
    assert "\n" not in str(caught.value)
