import dataclasses
import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest

from forerun.config import EngineConfig, SamplingParams, SpeculativeConfig
from forerun.errors import ModelError, OptionError

NAN, INF = float("nan"), float("inf")


def engine(**options):
    return EngineConfig(**{"model": "m"} | options)


def refused(make, /, **options) -> OptionError:
    with pytest.raises(OptionError) as caught:
        make(**options)
    assert len(str(caught.value).splitlines()) == 1
    assert len(str(caught.value)) < 320
    return caught.value


def cases(make, **values):
    return [
        pytest.param(make, name, value, id=f"{name}-{i}")
        for name, listed in values.items()
        for i, value in enumerate(listed)
    ]


@pytest.mark.parametrize(
    ("make", "name", "value"),
    cases(
        SamplingParams,
        n=[0, 129, True, 2.0, "2", 10**5000, np.eye(3)],
        temperature=[-0.1, NAN, INF, np.float16(INF), True, "1", 10**400, 1e39, 1j],
        top_p=[0, 1.01, NAN],
        top_k=[-2, 1.5, False],
        min_p=[-0.1, 1.1],
        repetition_penalty=[0, -1, 1e-46, 1e39],
        seed=[2**64, -(2**63) - 1, 1.0],
        max_tokens=[-1, 2**31],
        min_tokens=[-1],
        stop=["", ["a", ""], [1], 5, b"a", {"a": 1}, "x" * 4097, ["a"] * 1025, "\udcff"],
        stop_token_ids=[5, [-1], [True], "12", [1.0], [2**31], np.array(3)],
        ignore_eos=[1, "false"],
        presence_penalty=[2.1, NAN],
        frequency_penalty=[-2.1],
        logit_bias=[[1], {"a": 1}, {-1: 1}, {"1_0": 1}, {1: 101}, {1: NAN}, {1: 1, "1": 2}],
        logprobs=[-1, 1025, True],
        prompt_logprobs=[-1, 1025],
        cache_salt=["", 1, "\ud800"],
        include_stop_str_in_output=[1],
        skip_special_tokens=["no"],
        thinking_token_budget=[-2, 1.5],
        repetition_detection=[3, {"max_pattern_size": 4}, {"size": 1}],
        logprob_token_ids=[range(257), [-1], 5],
    )
    + cases(
        engine,
        model=["", None, 3, b"m", "a\0b"],
        quantization=["int2", 8, ["int8"]],
        speculative_config=["ngram", {1: 2}],
        device=["", 0],
        threads=[0, 1025],
        max_model_len=[0, 2**31],
        max_num_seqs=[0, 2**31],
        max_num_batched_tokens=[0, 2**31],
        kv_cache_tokens=[0, 2**31],
        kv_cache_dtype=["fp8"],
        enable_prefix_caching=[0],
        revision=["", 1],
        hf_overrides=["{}", {"a": NAN}, {"a": {1, 2}}, len],
    )
    + cases(
        SpeculativeConfig,
        method=["lookup", np.eye(2)],
        num_speculative_tokens=[0, 64],
        adaptive=["no", False],
        max_ngram_size=[0, 33],
        prompt_lookup_min=[0],
        verify_strategy=["other"],
    ),
)
def test_a_bad_value_is_refused_by_name(make, name, value):
    error = refused(make, **{name: value})
    assert error.option == name
    assert name in str(error)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"n": np.int8(3)}, 3),
        ({"temperature": np.float32(0.5)}, 0.5),
        ({"temperature": 0}, 0.0),
        ({"temperature": 1e-30}, 1e-30),
        ({"top_k": -1}, 0),
        ({"top_k": 10**30}, 2**31 - 1),
        ({"seed": np.uint64(2**64 - 1)}, 2**64 - 1),
        ({"seed": -(2**63)}, -(2**63)),
        ({"max_tokens": 0}, 0),
        ({"stop": "end"}, ("end",)),
        ({"stop": ["a", "b"]}, ("a", "b")),
        ({"stop_token_ids": np.array([4, 0])}, (4, 0)),
        ({"logit_bias": {"7": -100, np.int64(8): 1}}, {7: -100.0, 8: 1.0}),
        ({"logit_bias": {}}, None),
    ],
)
def test_values_are_stored_as_builtin_types(given, stored):
    [name] = given
    assert repr(getattr(SamplingParams(**given), name)) == repr(stored)


def test_other_spellings_are_normalized():
    config = EngineConfig(
        model=Path("a/b"),
        quantization="wint4",
        kv_cache_dtype="auto",
        speculative_config={"prompt_lookup_max": 5, "verify_strategy": "greedy"},
    )
    assert config == EngineConfig(
        model="a/b",
        quantization="int4",
        kv_cache_dtype="float16",
        speculative_config=SpeculativeConfig(max_ngram_size=5),
    )


@pytest.mark.parametrize("make", [SamplingParams, SpeculativeConfig, engine])
def test_none_means_the_default(make):
    names = {field.name for field in dataclasses.fields(make())} - {"model"}
    assert make(**dict.fromkeys(names)) == make()


def test_unknown_names_get_a_suggestion_or_the_list():
    error = refused(SamplingParams, temprature=1)
    assert error.option == "temprature"
    assert "did you mean 'temperature'" in str(error)
    assert "did you mean 'int8'" in str(refused(engine, quantization="INT8"))
    assert "max_num_seqs" in str(refused(engine, **{"z\n" * 500: None}))
    assert refused(engine, speculative_config={"self": 1}).option == "self"


def test_options_that_conflict():
    assert refused(SamplingParams, min_tokens=5, max_tokens=4).option == "min_tokens"
    assert SamplingParams(min_tokens=4, max_tokens=4).min_tokens == 4
    refused(SpeculativeConfig, prompt_lookup_min=4, max_ngram_size=3)
    refused(SpeculativeConfig, prompt_lookup_max=4, max_ngram_size=3)
    assert SpeculativeConfig(prompt_lookup_max=3, max_ngram_size=3).max_ngram_size == 3
    refused(SpeculativeConfig, adaptive=False, method="ngram")
    refused(SpeculativeConfig, adaptive=False, num_speculative_tokens=3)
    assert not SpeculativeConfig(adaptive=False, method="ngram", num_speculative_tokens=3).adaptive


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "ngram", "mtp_strategy": "with_ngram"}, "mtp_strategy applies to"),
        ({"suffix_decoding_min_token_prob": 1.1}, "from 0 to 1"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "ngram", "model": "small"}, "takes no model"),
        ({"method": "suffix", "quantization": "int4"}, "none is used"),
        (
            {"model": "m", "adaptive": False, "num_speculative_tokens": 3, "num_model_steps": 2},
            "at least",
        ),
        ({"verify_strategy": "topp"}, "would change the output"),
    ],
)
def test_other_engines_settings_are_refused_with_the_reason(config, reason):
    message = str(refused(engine, speculative_config=config))
    assert message.startswith("speculative_config: ")
    assert reason in message


def test_options_are_frozen_copies():
    bias = {1: 2.0}
    params = SamplingParams(logit_bias=bias)
    bias[1] = 500
    assert params in {SamplingParams(logit_bias={1: 2.0})}
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.n = 0


def test_pickle_replace_and_signature():
    params = SamplingParams(stop="a", logit_bias={"1": 2}, seed=3)
    config = engine(speculative_config={"prompt_lookup_min": 2})
    assert pickle.loads(pickle.dumps((params, config))) == (params, config)
    assert dataclasses.replace(params, n=2).stop == ("a",)
    assert dataclasses.replace(config, threads=2).speculative_config.min_ngram_size == 2
    refused(lambda: dataclasses.replace(params, n=0))
    assert "top_p" in inspect.signature(SamplingParams).parameters


def test_unset_values_come_from_the_model_then_are_neutral():
    model = {"temperature": 0.6, "top_p": 0.9, "top_k": None, "max_new_tokens": 5}
    assert SamplingParams(top_p=0.5).with_defaults(model) == SamplingParams(
        temperature=0.6, top_p=0.5, top_k=0, min_p=0, repetition_penalty=1
    )
    assert SamplingParams().with_defaults({}).temperature == 1
    assert SamplingParams(temperature=0).with_defaults(model).temperature == 0


def test_a_model_that_does_not_sample_is_greedy_unless_asked():
    model = {"do_sample": False, "temperature": 0.6}
    assert SamplingParams().with_defaults(model).temperature == 0
    assert SamplingParams(temperature=0.8).with_defaults(model).temperature == 0.8


@pytest.mark.parametrize("model", [{"top_p": 7}, {"do_sample": "no"}])
def test_a_bad_model_default_names_the_file_and_can_be_overridden(model):
    with pytest.raises(ModelError, match=rf"generation_config\.json, {next(iter(model))} must"):
        SamplingParams().with_defaults(model)
    assert SamplingParams(top_p=1, temperature=1).with_defaults(model).top_p == 1
