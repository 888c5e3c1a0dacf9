"""Chat, completions and the small routes, through the openai package."""

import json
import math
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from forerun import SamplingParams
from forerun.engine import output as engine_output
from forerun.logprobs import PackedLogprobs
from harness import SMOLLM, plain_llm
from live_server import (
    CHAT,
    COMPLETIONS,
    HELLO,
    HERMES,
    MODEL,
    SHORT,
    WEATHER,
    dictate,
    prompts_seen,
    serve,
)

IDS = {"return_token_ids": True, "ignore_eos": True}
TOOLS = [{"type": "function", "function": WEATHER}]
NAMED = {"type": "function", "function": {"name": "weather"}}
TWO_CALLS = (
    '<think>Both.</think>Looking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}'
    '\n</tool_call>\n<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
)


class Verdict(pydantic.BaseModel):
    colour: Literal["blue", "red"]
    sure: bool


@pytest.fixture(scope="module")
def served(tiny):
    with serve(tiny, chat_template=HERMES) as served:
        yield served


@pytest.fixture(scope="module")
def llm(tiny):
    return plain_llm(tiny)


def test_replies_have_the_shapes_of_the_specification(served):
    asked = {"logprobs": True, "top_logprobs": 2, "tools": TOOLS, "tool_choice": NAMED}
    asked |= {"reasoning_effort": "none", "seed": 0}  # a random model would think for ever
    whole = ChatCompletion.model_validate(served.send(CHAT, {"messages": HELLO, **asked}).json)
    assert (whole.model, whole.choices[0].finish_reason) == (MODEL, "tool_calls")
    streamed = served.send(CHAT, {"messages": HELLO, "stream": True, **asked})
    assert len({ChatCompletionChunk.model_validate(each).id for each in streamed.events}) == 1
    assert streamed.headers["content-type"].startswith("text/event-stream")
    assert streamed.text.endswith("data: [DONE]\n\n")
    assert Completion.model_validate(served.send(COMPLETIONS, SHORT[COMPLETIONS]).json).usage


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 9, "min_p": 0.05, "n": 3},
        {"presence_penalty": 1.5, "frequency_penalty": -1, "repetition_penalty": 1.4},
        {"logit_bias": {"2": 12}, "min_tokens": 5, "speculate": False},
        {"stop": ["e", "a"], "stop_token_ids": [7, 8], "ignore_eos": True, "cache_salt": "x"},
    ],
)
def test_options_mean_what_they_mean_in_python(served, llm, options):
    options = {"seed": 3, "max_tokens": 30, **options}
    [expected] = llm.generate("The sky", SamplingParams(logprobs=0, **options))
    reply = served.complete(logprobs=0, extra_body={"return_token_ids": True, **options})
    for choice, output in zip(reply.choices, expected.outputs, strict=True):
        assert (choice.text, choice.token_ids) == (output.text, output.token_ids)
        assert choice.finish_reason == output.finish_reason
        scores = zip(output.token_ids, output.logprobs, strict=True)
        assert choice.logprobs.token_logprobs == [own[id].logprob for id, own in scores]
    assert reply.usage.completion_tokens == expected.metrics.generated_tokens
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)


def test_a_streamed_chat_adds_up_to_the_whole_one(served):
    options = {"n": 3, "seed": 1, "max_tokens": 40, "stop": "e ", "extra_body": IDS}
    options |= {"logprobs": True, "top_logprobs": 3}
    whole = served.chat(**options)
    *chunks, last = served.chat(**options, stream=True, stream_options={"include_usage": True})
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        role, *parts = (c.choices[0] for c in chunks if c.choices[0].index == choice.index)
        assert role.delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [id for part in parts for id in part.token_ids] == choice.token_ids
        assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_split_characters(served, monkeypatch):
    text = "🦜𠮷\u2028野"
    dictate(monkeypatch, text)
    for max_tokens in range(1, 17):
        [whole] = served.chat(max_tokens=max_tokens, logprobs=True).choices
        chunks = served.chat(max_tokens=max_tokens, stream=True)
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.message.content
    spelled = b"".join(bytes(entry.bytes) for entry in whole.logprobs.content)
    assert (whole.message.content, spelled) == (text, text.encode() + b"<|im_end|>")


def test_unseeded_choices_vary(served):
    texts = [served.complete(extra_body=IDS).choices[0].text for _ in range(20)]
    texts += [choice.text for choice in served.complete(n=4, extra_body=IDS).choices]
    assert len(set(texts)) == 24


@pytest.mark.parametrize("extreme", [{"temperature": 1e-30}, {"top_p": 0}])
def test_extremes_are_greedy(served, extreme):
    assert served.complete(**extreme).choices == served.complete(temperature=0).choices


def test_prompts_as_text_ids_and_lists(served):
    texts = ["The sky", "One asks"]
    ids = [served.send("/tokenize", {"prompt": text}).json["tokens"] for text in texts]
    options = {"n": 2, "seed": 5, "extra_body": IDS}
    alone = [c.text for text in texts for c in served.complete(text, **options).choices]
    assert [c.text for c in served.complete(ids[0], **options).choices] == alone[:2]
    for prompts in (texts, ids):
        reply = served.complete(prompts, **options)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(alone))
        assert reply.usage.prompt_tokens == len(ids[0] + ids[1])
        assert reply.usage.completion_tokens == 4 * 16
    streamed = [""] * 4
    for chunk in served.complete(texts, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == alone


def test_echo_scores_a_prompt_the_same_each_time(served, llm):
    text = "<|im_start|>The sky is blue, 野. " * 9
    [expected] = llm.generate(text, SamplingParams(max_tokens=0, prompt_logprobs=1))
    scores = zip(expected.prompt_token_ids, expected.prompt_logprobs, strict=True)
    wanted = [own and own[id].logprob for id, own in scores]
    for prompt in (text, text, expected.prompt_token_ids):
        reply = served.complete(
            prompt, echo=True, logprobs=1, max_tokens=0, extra_body={"top_k": 1}
        )
        [choice] = reply.choices
        assert (choice.text, choice.logprobs.token_logprobs) == (text, wanted)
        assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 0)
        assert choice.logprobs.top_logprobs[0] is None


def test_echo_streams_with_offsets_into_the_text(served, monkeypatch):
    dictate(monkeypatch, " is 野 blue")
    options = {"prompt": "<|im_start|>The sky", "echo": True, "logprobs": 2, "stop": "is 野 red"}
    [whole] = served.complete(**options).choices
    assert whole.text == "<|im_start|>The sky is 野 blue"
    placed = list(zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True))[:-1]
    for token, offset in placed:
        assert whole.text[offset:].startswith("野" if token.startswith("bytes:") else token)
    options |= {"temperature": 0}
    [whole] = served.complete(**options).choices
    parts = [chunk.choices[0] for chunk in served.complete(**options, stream=True)]
    assert "".join(part.text for part in parts) == whole.text
    for column, values in whole.logprobs:
        assert [each for part in parts for each in getattr(part.logprobs, column)] == values


def test_an_impossible_token_is_still_json(served, monkeypatch):
    monkeypatch.setattr(
        engine_output, "PackedLogprobs", lambda found: PackedLogprobs([(found[0][0], -math.inf, 9)])
    )
    chat = served.send(CHAT, SHORT[CHAT] | {"logprobs": True, "stream": True}).events[-1]
    assert chat["choices"][0]["logprobs"]["content"][0]["logprob"] == -9999
    completion = served.send(COMPLETIONS, SHORT[COMPLETIONS] | {"logprobs": 0}).json
    assert completion["choices"][0]["logprobs"]["token_logprobs"][0] == -9999


def test_usage_counts_cached_and_predicted_tokens(served, monkeypatch):
    text = "the air scatters short waves of light more than long ones"
    dictate(monkeypatch, text)
    options = {"temperature": 0, "extra_body": {"cache_salt": "usage"}}
    first = served.chat(HELLO * 3, **options).usage
    prediction = {"type": "content", "content": [{"type": "text", "text": text + " 0123"}]}
    second = served.chat(HELLO * 3, prediction=prediction, **options).usage
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens / 2 < second.prompt_tokens_details.cached_tokens
    assert first.completion_tokens_details.accepted_prediction_tokens == 0
    details = second.completion_tokens_details
    assert second.completion_tokens / 2 < details.accepted_prediction_tokens
    assert details.rejected_prediction_tokens > 0


def test_request_shapes(served, monkeypatch):
    seen = prompts_seen(monkeypatch)
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": t} for t in ("Be", "brief")]},
        {"role": "assistant", "content": None, "tool_calls": [call], "audio": None},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ]
    chunks = served.chat(
        messages, max_completion_tokens=3, stream=True, stream_options={}, extra_body=IDS
    )
    assert sum(len(getattr(chunk.choices[0], "token_ids", ())) for chunk in chunks) == 3
    assert re.search(r"system\nBe\nbrief.*<tool_call>.*weather.*tool\nRain", seen[0], re.DOTALL)


@pytest.mark.parametrize(
    "options",
    [
        {"reasoning_effort": "none"},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
    ],
)
def test_thinking_can_be_turned_off(served, monkeypatch, options):
    seen = prompts_seen(monkeypatch)
    served.chat(max_tokens=1, **options)
    assert seen[0].endswith("<think></think>")


def test_a_schema_through_the_parse_helper(served):
    reply = served.client.chat.completions.parse(
        model=MODEL, messages=HELLO, response_format=Verdict, reasoning_effort="none", n=3, seed=0
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Verdict] * 3


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"response_format": {"type": "json_object"}}, r"\{.*"),
        ({"response_format": {"type": "json_object", "schema": {"enum": [17]}}}, "17"),
        ({"guided_json": {"enum": [17]}}, "17"),
        ({"guided_json": '{"enum": [17]}'}, "17"),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
        ({"structured_outputs": {"regex": "x+y"}, "response_format": {"type": "text"}}, "x+y?"),
    ],
)
def test_every_spelling_of_a_constraint(served, constraint, pattern):
    options = {"seed": 0, "max_tokens": 12, "extra_body": constraint}
    assert re.fullmatch(pattern, served.complete(**options).choices[0].text, re.DOTALL)
    [choice] = served.chat(**options, reasoning_effort="none").choices
    assert re.fullmatch(pattern, choice.message.content, re.DOTALL)


def test_calls_and_thinking_streamed_or_not(served, monkeypatch):
    dictate(monkeypatch, TWO_CALLS)
    whole = served.chat(tools=TOOLS, n=2)
    asked = {"model": MODEL, "messages": HELLO, "tools": TOOLS, "n": 2}
    with served.client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    for choice in whole.choices + streamed.choices:
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Both.", "Looking.")
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
        assert calls == [("weather", {"city": "Oslo"}), ("weather", {})]
        assert len({call.id for call in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < 2 * 21


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        NAMED,
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}},
    ],
)
def test_a_call_can_be_required(served, choice):
    others = [] if choice == "required" else [{"type": "function", "function": {"name": "time"}}]
    reply = served.chat(
        tools=TOOLS + others,
        tool_choice=choice,
        parallel_tool_calls=False,
        reasoning_effort="none",
        n=4,
        seed=0,
    )
    for each in reply.choices:
        [call] = each.message.tool_calls
        assert each.message.content is None
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")


def test_models(served):
    [card] = served.client.models.list()
    assert (card.id, card.max_model_len) == (MODEL, 512)
    assert served.client.models.retrieve(MODEL) == card
    with pytest.raises(openai.NotFoundError):
        served.client.models.retrieve("other/model")


def test_tokenize_and_back(served):
    text = "<|im_start|>The 🦜 sky" * 99  # longer than the context
    counted = served.send("/tokenize", {"prompt": text, "return_token_strs": True}).json
    assert counted["count"] == len(counted["tokens"]) > counted["max_model_len"]
    assert counted["token_strs"][0] == "<|im_start|>"
    assert served.send("/detokenize", {"tokens": counted["tokens"]}).json["prompt"] == text


@pytest.mark.parametrize("options", [{}, {"tool_choice": "none"}, {"reasoning_effort": "none"}])
def test_tokenize_gives_the_prompt_of_a_chat(served, options):
    body = {"messages": HELLO, "tools": TOOLS, **options}
    asked = served.send(CHAT, body | IDS | {"max_tokens": 1}).json["prompt_token_ids"]
    assert served.send("/tokenize", body).json["tokens"] == asked


def test_a_real_model_answers_and_calls_a_tool():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(SMOLLM, quantization="int8", threads=2, kv_cache_tokens=1024) as served:
        [answer] = served.chat(question, temperature=0, max_tokens=12).choices
        [called] = served.chat(tools=TOOLS, tool_choice=NAMED, temperature=0).choices
    assert "Paris" in answer.message.content
    assert "city" in json.loads(called.message.tool_calls[0].function.arguments)
