"""Anthropic's Messages API, through the anthropic package."""

import json
import logging

import anthropic
import pytest
from anthropic.types import Message

from forerun.config.defaults import Defaults
from live_server import (
    CALL,
    HELLO,
    HERMES,
    MESSAGES,
    MODEL,
    PATIENCE,
    WEATHER,
    dictate,
    prompts_seen,
    serve,
)

KEY = "secret"
TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
OSLO, LIMA = (CALL % ("weather", json.dumps({"city": city})) for city in ("Oslo", "Lima"))
EVERYTHING = f"<think>Both.</think>Looking.\n{OSLO}\n{LIMA}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBE"}}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
OFF = {"type": "disabled"}


@pytest.fixture(scope="module")
def served(tiny):
    with serve(tiny, chat_template=HERMES, api_key=KEY) as served:
        yield served


def client_of(served, **options):
    return anthropic.Anthropic(
        **{"base_url": served.url, "api_key": KEY, **options},
        max_retries=0,
        timeout=PATIENCE,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


@pytest.fixture
def ask(served):
    """Asks twice, and checks that the stream adds up to the whole reply."""

    def asked(messages=HELLO, max_tokens=300, extra=None, **options):
        body = {"model": MODEL, "messages": messages, "max_tokens": max_tokens, **options}
        body["extra_body"] = {"seed": 0, **(extra or {})}
        whole = client.messages.create(**body)
        with client.messages.stream(**body) as stream:
            streamed = stream.get_final_message()
        Message.model_validate(whole.to_dict())
        assert essence(streamed) == essence(whole)
        return streamed

    with client_of(served) as client:
        yield asked


def essence(message):
    return blocks(message), message.stop_reason, message.stop_sequence, message.usage.output_tokens


def blocks(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


def text(words):
    return {"type": "text", "text": words}


def said(role, *content):
    return {"role": role, "content": list(content)}


def test_text_and_usage_are_those_of_chat(served, ask):
    messages = [{"role": "user", "content": "Why is the sky blue? " * 8}]
    chat = served.chat(messages, max_tokens=12, seed=0, reasoning_effort="none")
    reply = ask(messages, max_tokens=12, thinking=OFF)
    assert blocks(reply) == [("text", chat.choices[0].message.content)]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 12)
    assert reply.usage.cache_read_input_tokens >= 32
    total = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    with client_of(served) as client:
        counted = client.messages.count_tokens(model=MODEL, messages=messages, thinking=OFF)
    assert total == counted.input_tokens == chat.usage.prompt_tokens


def test_a_turn_with_thinking_and_calls_goes_back_in_as_it_came(ask, monkeypatch):
    dictate(monkeypatch, EVERYTHING)
    reply = ask(tools=TOOLS)
    calls = [("tool_use", {"city": "Oslo"}), ("tool_use", {"city": "Lima"})]
    assert blocks(reply) == [("thinking", "Both."), ("text", "Looking."), *calls]
    assert reply.stop_reason == "tool_use"
    assert reply.content[0].signature

    seen = prompts_seen(monkeypatch)
    first, second = ({"type": "tool_result", "tool_use_id": it.id} for it in reply.content[2:])
    results = (
        first | {"content": [text("Snow"), IMAGE]},
        second | {"content": "?", "is_error": True},
    )
    ask([*HELLO, said("assistant", *reply.content), said("user", text("So?"), *results)], 1)
    turns = seen[0].split("<|im_start|>")[2:]
    assert turns[0].startswith("assistant\n<think>Both.</think>Looking.<tool_call>")
    assert turns[0].count('"arguments": {"city": ') == 2
    assert turns[1].startswith("tool\nSnow\n[an image")
    assert turns[2:] == ["tool\nError: ?<|im_end|>\n", "user\nSo?<|im_end|>\n", "assistant\n"]


def test_system_blocks_documents_and_runs_of_one_role(ask, monkeypatch):
    seen = prompts_seen(monkeypatch)
    billing = text("x-anthropic-billing-header: cch=1f3a;")
    system = [billing, text("Be brief.") | {"cache_control": {"type": "ephemeral"}}]
    source = {"type": "text", "media_type": "text/plain", "data": "Rayleigh"}
    document = {"type": "document", "title": "Notes", "source": source}
    later = said("assistant", text("Air.")), said("system", text("In French.")), *HELLO
    ask([said("user", document), *HELLO, *later], 1, system=system)
    assert [turn.removesuffix("<|im_end|>\n") for turn in seen[0].split("<|im_start|>")[1:]] == [
        "system\nBe brief.",
        "user\nNotes\nRayleigh\n\nWhy is the sky blue?",
        "assistant\nAir.",
        "system\nIn French.",
        "user\nWhy is the sky blue?",
        "assistant\n",
    ]


@pytest.mark.parametrize("prefill", ["It is", ""])
def test_a_prefilled_reply_is_continued(ask, monkeypatch, prefill):
    dictate(monkeypatch, " the air.")
    seen = prompts_seen(monkeypatch)
    reply = ask([*HELLO, {"role": "assistant", "content": prefill}])
    assert seen[0].endswith(f"blue?<|im_end|>\n<|im_start|>assistant\n{prefill}")
    assert (blocks(reply), reply.stop_reason) == ([("text", " the air.")], "end_turn")


def test_the_assistants_messages_in_a_row_are_one_turn(ask, monkeypatch):
    seen = prompts_seen(monkeypatch)
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "a"}
    parts = [said("assistant", block) for block in (thought, text("Looking."), USE)]
    result = said("user", {"type": "tool_result", "tool_use_id": "a", "content": "Snow"})
    ask([*HELLO, *parts, result], 1)
    assert seen[0].split("<|im_start|>")[2].startswith("assistant\n<think>Hm.</think>Looking.<tool")
    ask([*HELLO, said("assistant", text("It is")), said("assistant", text(""))], 1)
    assert seen[-1].endswith("blue?<|im_end|>\n<|im_start|>assistant\nIt is")


def test_a_stop_sequence_is_named(ask, monkeypatch):
    dictate(monkeypatch, "One. Two! Three.")
    reply = ask(stop_sequences=["?", "!"])
    assert essence(reply)[:3] == ([("text", "One. Two")], "stop_sequence", "!")


def test_a_call_that_is_cut_short_is_still_an_object(ask, monkeypatch):
    dictate(monkeypatch, OSLO)
    whole = ask(tools=TOOLS).usage.output_tokens
    cut = ask(tools=TOOLS, max_tokens=whole - 17)
    assert (cut.stop_reason, list(cut.content[0].input)) == ("max_tokens", ["invalid_arguments"])


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_required(ask, choice):
    reply = ask(tools=TOOLS, tool_choice=choice | {"disable_parallel_tool_use": True}, thinking=OFF)
    [call] = reply.content
    assert (call.name, call.input["city"] in ("Oslo", "Lima")) == ("weather", True)


def test_a_budget_ends_the_thought_ahead_of_a_format(ask):
    format = {"type": "json_schema", "schema": WEATHER["parameters"]}
    opened = [*HELLO, {"role": "assistant", "content": "<think>"}]
    thinking = {"type": "enabled", "budget_tokens": 6}
    reply = ask(opened, 60, thinking=thinking, output_config={"format": format})
    assert [kind for kind, _ in blocks(reply)] == ["thinking", "text"]
    assert json.loads(reply.content[1].text).keys() == {"city"}


def test_built_in_tools_are_skipped_and_changes_are_followed(ask, monkeypatch, caplog):
    seen = prompts_seen(monkeypatch)
    clock = {"type": "tool_definition", "definition": {"name": "clock", "input_schema": {}}}
    changes = said(
        "system",
        {"type": "tool_addition", "tool": clock},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    )
    ask([*HELLO, changes], 1, tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}])
    assert seen[0].startswith("clock\n<|im_start|>user")
    [warning] = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert "skipping 'web_search_20250305'" in warning


def test_a_limit_that_the_cache_cannot_hold_is_cut_to_fit(tiny):
    with serve(tiny, kv_cache_tokens=64) as served:
        body = {"messages": HELLO, "max_tokens": 32000, "ignore_eos": True}
        reply = served.send(MESSAGES, body).json
    assert reply["stop_reason"] == "model_context_window_exceeded"
    assert reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"] == 64


@pytest.mark.parametrize(
    ("cap", "reason"), [(5, "max_tokens"), (None, "model_context_window_exceeded")]
)
def test_the_servers_cap_is_no_full_context(tiny, cap, reason):
    with serve(tiny, max_model_len=64, defaults=Defaults(max_new_tokens=cap)) as served:
        body = {"messages": HELLO, "max_tokens": 32000, "ignore_eos": True}
        assert served.send(MESSAGES, body).json["stop_reason"] == reason


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [said("user", IMAGE)]}, "messages[0].content[0]: only text"),
        ({"messages": [said("user", PDF)]}, "messages[0].content[0]: only text"),
        ({"messages": [said("user", USE)]}, "with the role assistant"),
        ({"messages": [said("user", {"type": "text"})]}, "content[0].text: field required"),
        ({"messages": [*HELLO, said("assistant", USE)]}, "needs its tool_result"),
        ({"messages": [said("user", text("a " * 600))]}, "prompt is too long"),
        ({"stop_sequences": ["a" * 5000]}, "stop_sequences"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"tools": [{"name": "weather"}]}, "tools[0].input_schema"),
    ],
)
def test_a_bad_request_is_refused_in_anthropics_form(ask, fields, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(**fields)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert words in body["error"]["message"]


def test_keys_models_and_base_urls(served):
    def failure(model=MODEL, **options):
        with client_of(served, **options) as client, pytest.raises(anthropic.APIStatusError) as it:
            client.messages.create(model=model, messages=HELLO, max_tokens=1)
        return it.value.body["error"]

    assert failure(api_key="wrong")["type"] == "authentication_error"
    assert failure("claude")["type"] == "not_found_error"
    assert "leave /v1 out" in failure(base_url=f"{served.url}/v1")["message"]
    with client_of(served, api_key=None, auth_token=KEY) as client:
        assert [model.id for model in client.models.list()] == [MODEL]


def test_a_failure_in_mid_reply_is_an_error_event(served, monkeypatch):
    monkeypatch.setattr(served.engine, "add", lambda *_, **__: 1 / 0)
    body = {"messages": HELLO, "max_tokens": 2, "stream": True}
    last = served.send(MESSAGES, body, {"x-api-key": KEY}).events[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")
