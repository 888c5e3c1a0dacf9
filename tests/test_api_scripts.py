"""Scripts that were written for vLLM."""

import dataclasses
import math
import pickle
import shutil
import weakref

import numpy as np
import pytest
import yaml
from transformers import AutoTokenizer

from forerun import LLM, ForerunError, ModelError, OptionError, PromptError, SamplingParams
from forerun.config.foreign.translation import entries, log_once
from forerun.engine.engine import Engine
from harness import engine_of, essence, plain_llm, prompt
from live_server import HELLO, HERMES, WEATHER, dictate
from test_channel_tools import FINAL, write_thinker
from test_source import hub  # noqa: F401
from tiny_gguf import convert
from tiny_models import write_tagged_tokenizer, write_tiny, write_tiny_llama

SHORT = SamplingParams(max_tokens=6, ignore_eos=True)
SCORED = dataclasses.replace(SHORT, seed=0, logprobs=2, prompt_logprobs=0)
TOOLS = [{"type": "function", "function": WEATHER}]
BEGUN = [*HELLO, {"role": "assistant", "content": "Because"}]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, threads=1, chat_template=HERMES)


@pytest.fixture
def notices(caplog):
    log_once.cache_clear()
    return lambda: caplog.messages


def ids(results):
    return [it.outputs[0].token_ids for it in results]


def test_the_quick_start(tiny, notices):
    llm = LLM(
        model=str(tiny),
        dtype="auto",
        seed=0,
        trust_remote_code=True,
        tensor_parallel_size=1,
        gpu_memory_utilization=0.9,
        enforce_eager=True,
        enable_lora=False,
        disable_log_stats=True,
        max_model_len="0.1k",
        quantization="WINT8",
        tokenizer=tiny,
        hf_token=None,
    )
    prompts = ["Hello, my name is", {"prompt": "The sky"}, {"prompt_token_ids": [5]}]
    outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95, ignore_eos=True))
    assert [it.prompt for it in outputs] == ["Hello, my name is", "The sky", None]
    assert [it.request_id for it in outputs] == ["0", "1", "2"]
    assert all(it.finished and it.outputs[0].cumulative_logprob is None for it in outputs)
    assert len(outputs[2].outputs[0].token_ids) == 99
    assert any("gpu_memory_utilization" in it and "kv_cache_tokens" in it for it in notices())


def test_a_checkpoints_code_never_runs(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    with pytest.raises(ModelError, match="'Own' is not supported"):
        LLM(tmp_path, trust_remote_code=True, hf_overrides=own)
    assert not (tmp_path / "ran").exists()


def test_every_refusal_comes_at_once_and_before_the_model():
    options = {"tensor_parallel_size": 2, "enable_lora": True, "quantization": "hqq", "jinja": True}
    options |= {"data_parallel_size": 2, "download_dir": "d", "seed": 0.5}
    with pytest.raises(OptionError) as caught:
        LLM("/absent", speculative_config={"draft_tensor_parallel_size": 4}, **options)
    message = str(caught.value)
    assert all(it in message for it in [*options, "draft_tensor_parallel_size", "HF_HUB_CACHE"])
    assert caught.value.option == "tensor_parallel_size" and "--" not in message


@pytest.mark.parametrize("value", [object(), np.eye(2), [], {1: 2}, "x", -1.5, True])
def test_any_value_is_read_or_refused(value):
    for flag in entries("own", "vLLM and FastDeploy"):
        name = flag.lstrip("-").replace("-", "_")
        with pytest.raises((OptionError, ModelError)):
            LLM(**{"model": "/absent", name: value} if name != "model" else {name: [value]})


def test_sampling_params_of_vllm(notices):
    for _ in range(3):
        given = SamplingParams(n=2, spaces_between_special_tokens=False, bad_words=None)
        assert given == SamplingParams(n=2)
    assert len(notices()) == 1
    with pytest.raises(OptionError, match=r"bad_words: use logit_bias.*best_of: use n"):
        SamplingParams(bad_words=["a"], best_of=4)


def test_keywords_of_generate(llm, notices):
    assert llm.generate("a", SHORT, lora_request=None, priority=[1])
    assert "priority" in notices()[0]
    for name in "lora_request", "use_tqmd":
        with pytest.raises(OptionError, match=name):
            llm.chat(HELLO, SHORT, **{name: object()})


def test_the_engines_seed_repeats_a_run_whose_replies_differ(tiny):
    first, again, other = (ids(LLM(tiny, seed=it).generate(["a"] * 3, SHORT)) for it in (0, 0, 1))
    assert first == again != other and first[0] != first[1]


def test_default_sampling_gives_way_to_a_request(tiny, llm):
    chosen = {"temperature": 0, "presence_penalty": -2}
    tuned = LLM(tiny, override_generation_config=chosen | {"max_new_tokens": 30})

    def reply(llm, max_tokens=30, **options):
        return ids(
            llm.generate(
                "a", SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=1, **options)
            )
        )

    assert reply(tuned, 99) == reply(tuned, None) == reply(llm, **chosen)
    assert reply(tuned, presence_penalty=0) == reply(llm, temperature=0) != reply(tuned)
    assert reply(tuned, temperature=1) == reply(llm, temperature=1, presence_penalty=-2)
    sent = pickle.loads(pickle.dumps(SamplingParams(ignore_eos=True, seed=1)))
    assert ids(tuned.generate("a", sent)) == reply(tuned)


def test_options_and_results_are_of_plain_types(llm):
    params = SamplingParams(max_tokens=1)
    [result] = llm.chat([{"role": "user", "content": "a < b"}], params)
    saved = yaml.safe_load(yaml.safe_dump([dataclasses.asdict(it) for it in (params, result)]))
    assert (SamplingParams(**saved[0]), saved[1]["prompt"]) == (params, result.prompt)


def test_the_models_own_sampling_can_be_dropped(tiny, llm, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "top_k": 1}')
    own, neutral = (
        ids(LLM(tmp_path, generation_config=it).generate("a", SCORED)) for it in ("auto", "vllm")
    )
    assert own != neutral == ids(llm.generate("a", SCORED))


def test_logprobs_have_their_text_and_their_sum(llm):
    [result] = llm.generate("The sky<|im_end|>", SCORED)
    [output] = result.outputs
    own = [scores[id] for id, scores in zip(output.token_ids, output.logprobs, strict=True)]
    assert math.isclose(output.cumulative_logprob, sum(it.logprob for it in own))
    decode = llm.get_tokenizer().decode
    for scores in [*output.logprobs, *result.prompt_logprobs[1:]]:
        assert [it.decoded_token for it in scores.values()] == list(map(decode, scores))
    assert result.prompt_logprobs[-1][result.prompt_token_ids[-1]].decoded_token == "<|im_end|>"


def test_the_bar(llm, capfd):
    for use_tqdm, shown in (True, True), (False, False):
        llm.chat([HELLO] * 3, SHORT, use_tqdm)
        assert ("3/3" in capfd.readouterr().err) == shown


def test_the_tokenizer_answers_as_that_of_transformers(tiny):
    ours, theirs = LLM(tiny).get_tokenizer(), AutoTokenizer.from_pretrained(tiny)
    text = "The sky é<|im_end|>"
    tokens = theirs.encode(text)
    for use in [
        lambda it: (it.eos_token, it.eos_token_id, it.bos_token_id, it.pad_token_id),
        lambda it: (len(it), it.vocab_size, it.chat_template, it.get_vocab()),
        lambda it: (it.encode(text), it.tokenize(text), it(text).input_ids),
        lambda it: it([text, "a"], add_special_tokens=False)["input_ids"],
        lambda it: (it.decode(tokens), it.decode(np.array(tokens), skip_special_tokens=True)),
        lambda it: (it.decode(7), it.batch_decode([tokens, [9]])),
        lambda it: (it.convert_tokens_to_ids("<|im_end|>"), it.convert_ids_to_tokens(tokens)),
        lambda it: it.apply_chat_template(HELLO, tokenize=False),
        lambda it: it.apply_chat_template(
            [HELLO, BEGUN], tokenize=False, add_generation_prompt=True
        ),
        lambda it: it.apply_chat_template(BEGUN, continue_final_message=True, return_dict=False),
        lambda it: dict(it.apply_chat_template(HELLO, return_dict=True)),
        lambda it: it.apply_chat_template(
            HELLO,
            TOOLS,
            chat_template=HERMES,
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=False,
        ),
    ]:
        assert use(ours) == use(theirs)


def test_the_tokenizer_refuses_bad_input(llm):
    tokenizer = llm.get_tokenizer()
    with pytest.raises(PromptError, match="-1"):
        tokenizer.decode([-1])
    with pytest.raises(OptionError, match="return_tensors"):
        tokenizer.apply_chat_template(HELLO, return_tensors="pt")


ASKED = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n"
TURN = "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        (HELLO, {}, ASKED + TURN),
        (HELLO, {"add_generation_prompt": False}, ASKED),
        (HELLO, {"tools": TOOLS}, f"weather\n{ASKED}{TURN}"),
        (
            HELLO,
            {"chat_template_kwargs": {"enable_thinking": False}},
            f"{ASKED}{TURN}<think></think>",
        ),
        (BEGUN, {"continue_final_message": True}, f"{ASKED}{TURN}Because"),
        (HELLO, {"chat_template": "{{ messages[0].content }}!"}, "Why is the sky blue?!"),
    ],
)
def test_keywords_of_chat(llm, messages, options, expected):
    [result] = llm.chat(messages, SCORED, **options)
    assert result.prompt == expected
    assert essence([result]) == essence(llm.generate(expected, SCORED))
    assert llm.chat(HELLO, SHORT)[0].prompt == ASKED + TURN


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [len]},
        {"tools": TOOLS[0]},
        {"tools": [{"name": "a", "parameters": 1}]},
        {"chat_template_kwargs": "a"},
        {"chat_template_kwargs": {"messages": []}},
        {"continue_final_message": "yes"},
        {"chat_template": "{% for %}"},
    ],
)
def test_bad_keywords_of_chat(llm, options):
    with pytest.raises(OptionError) as caught:
        llm.chat(HELLO, SHORT, **options)
    assert [caught.value.option] == list(options)


def test_a_call_keeps_its_special_tags(tmp_path):
    write_tiny_llama(tmp_path, vocab_size=330)
    write_tagged_tokenizer(tmp_path, ["<tool_call>", "</tool_call>"], "special")
    llm = LLM(tmp_path, chat_template=HERMES)
    opening = llm.get_tokenizer().convert_tokens_to_ids("<tool_call>")
    params = SamplingParams(max_tokens=1, logit_bias={opening: 100})
    texts = [llm.chat(HELLO, params, tools=it)[0].outputs[0].text for it in (TOOLS, None)]
    assert texts == ["<tool_call>", ""]


def test_with_tools_a_reply_in_channels_is_left_as_written(tmp_path, monkeypatch):
    llm = LLM(write_thinker(tmp_path, "gpt_oss", "harmony"), threads=1)
    dictate(monkeypatch, f"{FINAL}Yes.")
    texts = [llm.chat(HELLO, tools=it)[0].outputs[0].text for it in (TOOLS, None)]
    assert texts == [f"{FINAL}Yes.", "Yes."]


def test_close_frees_the_engine(tiny, monkeypatch):
    closed = []
    monkeypatch.setattr(Engine, "close", lambda _: closed.append(True))
    with LLM(tiny) as llm:
        engine, tokenizer = weakref.ref(engine_of(llm)), llm.get_tokenizer()
        [result] = llm.generate("a", SCORED)
    llm.close()
    assert (engine(), closed) == (None, [True])
    assert tokenizer.decode(result.prompt_token_ids) == "a"
    with pytest.raises(ForerunError, match="closed"):
        llm.generate("a")


def test_close_ends_the_streams_that_are_open(tiny):
    llm = LLM(tiny)
    begun, waiting = (llm.stream("a", SamplingParams(ignore_eos=True)) for _ in range(2))
    next(begun)
    llm.close()
    for stream in begun, waiting:
        with pytest.raises(ForerunError, match="closed"):
            next(stream)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("llama3.2:3b", "ollama show --modelfile llama3.2:3b"),
        ("gemma3", "no such folder.*ollama show --modelfile gemma3"),
        ("hf.co/owner/repo:Q8_0", "as in owner/repo:Q8_0"),
    ],
)
def test_names_of_ollamas(hub, name, advice):  # noqa: F811
    with pytest.raises(ModelError, match=advice):
        LLM(name)


def test_a_folder_with_a_tag_is_no_name_of_ollamas(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").mkdir()
    convert(tiny).write(tmp_path / "llama" / "m-f32.gguf")
    assert LLM("llama:f32").generate("a", SHORT)


THETA = {"rope_type": "default", "rope_theta": 777.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def scores(model, length=200, **options):
    return essence(plain_llm(model, **options).generate(prompt(length), SCORED))


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": YARN},
        {"rope_parameters": YARN},
        {"text_config": {"rope_scaling": {"type": "yarn", "factor": 4}}},
    ],
)
def test_yarn_by_override_equals_yarn_in_the_checkpoint(tmp_path, kind, overrides):
    short = write_tiny_llama(tmp_path / "a", rope_parameters=THETA, max_position_embeddings=64)
    long = write_tiny_llama(
        tmp_path / "b", rope_parameters=THETA | YARN, max_position_embeddings=256
    )
    if kind == "gguf":
        short, long = (convert(it).write(it.with_suffix(".gguf")) for it in (short, long))
    assert scores(short, max_model_len=256, hf_overrides=overrides) == scores(long)


def test_scaling_can_be_turned_off_and_the_base_changed(tmp_path):
    scaled = write_tiny_llama(tmp_path / "a", rope_parameters=THETA | YARN)
    plain = write_tiny_llama(tmp_path / "b", rope_parameters=THETA | {"rope_theta": 99.0})
    assert scores(scaled, hf_overrides={"rope_scaling": None}, rope_theta=99) == scores(plain)


def test_only_the_full_layers_of_gemma_are_scaled(tmp_path):
    ropes = {"full_attention": THETA, "sliding_attention": THETA | {"rope_theta": 50.0}}
    linear = {"rope_type": "linear", "factor": 2.0}
    plain = write_tiny("gemma3_text", tmp_path / "a", rope_parameters=ropes)
    ropes["full_attention"] = THETA | linear
    scaled = write_tiny("gemma3_text", tmp_path / "b", rope_parameters=ropes)
    assert scores(plain, rope_scaling=linear) == scores(scaled) != scores(plain)


def test_bad_overrides(tiny, caplog):
    for overrides in lambda config: config, {"a": math.nan}, {"rope_scaling": "yarn"}:
        with pytest.raises(OptionError, match="hf_overrides"):
            LLM(tiny, hf_overrides=overrides)
    LLM(tiny, hf_overrides={"rms_norm_esp": 1e-5})
    assert "did you mean 'rms_norm_eps'" in caplog.text
