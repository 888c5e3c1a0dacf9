"""Bad input gets a 4xx that names its field, and harms nobody else."""

import json
import logging
import shutil

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from forerun.config.structured import MAX_GRAMMAR_LENGTH
from forerun.server import limits
from live_server import CHAT, COMPLETIONS, HELLO, MODEL, RESPONSES, SHORT, WEATHER, serve

TOOL = {"type": "function", "function": WEATHER}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


BAD_EVERYWHERE = [
    ({"temperature": -1}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_p": 10**400}, "top_p"),
    ({"seed": 2**64}, "seed"),
    ({"stop": 5}, "stop"),
    ({"stop": ["a", "\ud800"]}, "stop[1]"),
    ({"stop": ["a"] * 1025}, "stop"),
    ({"stop": "a" * 4097}, "stop"),
    ({"stop": [None] * 100_000}, "stop[0]"),
    ({"logit_bias": {"320": 1}}, "logit_bias"),
    ({"logit_bias": {"\udc00": 1}}, "logit_bias.\\udc00"),
    ({"logit_bias": {"1": float("-inf")}}, "logit_bias.1"),
    ({"stop_token_ids": [320]}, "stop_token_ids"),
    ({"min_tokens": 3}, "min_tokens"),
    ({"metadata": nested(100)}, "metadata"),
    ({"prediction": {"type": "content"}}, "prediction.content"),
    ({"guided_regex": "("}, "guided_regex"),
    ({"guided_json": "[" * 5000}, "guided_json"),
    ({"guided_json": '{"const": "\\ud800"}'}, "guided_json"),
    ({"guided_choice": []}, "guided_choice"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    ({"structured_outputs": {"colour": "a"}}, "structured_outputs"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"typical_p": 0.5}, "typical_p"),
    ({"repeat_penalty": 0}, "repeat_penalty"),
    ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
    ({"reasoning_max_tokens": -2}, "reasoning_max_tokens"),
    ({"grammar": "root ::= ("}, "grammar"),
    ({"logit_bias": [[5, True]]}, "logit_bias[0][1]"),
    ({"repetition_detection": {"max_pattern_size": 2}}, "repetition_detection"),
    ({"logprob_token_ids": [320]}, "logprob_token_ids"),
    ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
    ({"prompt_token_ids": [5]}, "prompt_token_ids"),
]
BAD = {
    CHAT: [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * (limits.MAX_MESSAGES + 1)}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"n": 129}, "n"),
        ({"max_completion_tokens": 2**40}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 101}, "top_logprobs"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [WEATHER]}, "functions"),
        ({"reasoning_effort": "great"}, "reasoning_effort"),
        ({"reasoning": {"effort": "none"}}, "reasoning"),
        ({"max_output_tokens": 1}, "max_output_tokens"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        ({"tools": [TOOL] * 2}, "tools"),
        ({"tools": [TOOL] * 513}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema_format({"type": "colour"}), "response_format"),
        (schema_format({"const": "a" * MAX_GRAMMAR_LENGTH}), "response_format"),
    ],
    COMPLETIONS: [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [320]}, "prompt"),
        ({"prompt": [[1], [2, "a"]]}, "prompt[1][1]"),
        ({"prompt": "a" * 10**7}, "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"enable_thinking": False}, "enable_thinking"),
        ({"suffix": "a"}, "suffix"),
        ({"best_of": 2}, "best_of"),
    ],
    RESPONSES: [
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"reasoning_effort": "none"}, "reasoning_effort"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "functoin"}]}, "tools[0]"),
        ({"tools": [TOOL]}, "tools[0].name"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.name"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
    ],
}


@pytest.fixture(scope="module")
def served(tiny):
    with serve(tiny) as served:
        yield served


def error_of(answer, status=400):
    assert (answer.status, answer.headers["content-type"]) == (status, "application/json")
    assert answer.json["error"].keys() == {"message", "type", "param", "code"}
    assert len(answer.text) < 2000
    return answer.json["error"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        pytest.param(path, fields, param, id=f"{path}-{param}")
        for path, cases in BAD.items()
        for fields, param in BAD_EVERYWHERE + cases
    ],
)
def test_a_bad_field_is_named_before_any_event(served, path, fields, param):
    error = error_of(served.send(path, SHORT[path] | {"stream": True} | fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]
    assert served.send(path, SHORT[path]).status == 200


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt"),
        ("/tokenize", {"prompt": "a" * (limits.MAX_TOKENIZED_CHARACTERS + 1)}, "prompt"),
        ("/tokenize", {"messages": [{"role": "user"}]}, "messages"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**70]}, "tokens"),
    ],
)
def test_bad_tokens(served, path, body, param):
    assert error_of(served.send(path, body))["param"] == param


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000, b"9" * 10**6], ids=len
)
def test_a_body_that_is_no_json_object(served, body):
    assert "body" in error_of(served.send(COMPLETIONS, body))["message"]


def test_unknown_models_paths_and_methods(served):
    for path, body in SHORT.items():
        error = error_of(served.send(path, body | {"model": "other"}), 404)
        assert (error["param"], error["code"]) == ("model", "model_not_found")
    error_of(served.send("/docs"), 404)
    error_of(served.send(CHAT), 405)


def test_the_context_limit(served):
    [choice] = served.complete([5] * 510, extra_body={"ignore_eos": True}).choices
    assert choice.finish_reason == "length"
    for length in (512, 513):
        error = error_of(served.send(COMPLETIONS, {"prompt": [5] * length}))
        assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")


def test_a_body_past_the_limit(served):
    with served.start(COMPLETIONS, {}, length=limits.MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"  # though the body has not come
    error_of(served.send(COMPLETIONS, iter([b" " * 2**20] * 17)), 413)
    error_of(served.send(COMPLETIONS, {"prompt": [[]] * limits.MAX_BODY_OPENINGS}), 413)
    error_of(served.send(COMPLETIONS, {"prompt": [1] * (limits.MAX_BODY_COMMAS + 2)}), 413)


@pytest.mark.parametrize(
    ("path", "name"),
    [(CHAT, "ChatRequest"), (COMPLETIONS, "CompletionRequest"), (RESPONSES, "ResponseRequest")],
)
def test_null_is_accepted_for_every_optional_field(served, path, name):
    schema = served.send("/openapi.json").json["components"]["schemas"][name]
    nulls = dict.fromkeys([*schema["properties"], "suffix", "audio", "previous_response_id"])
    assert len(nulls) > 30
    assert served.send(path, nulls | SHORT[path]).status == 200


def test_hints_and_neutral_values_pass_quietly(served, caplog):
    hints = {"user": "u", "store": True, "metadata": {"a": "b"}, "prompt_cache_key": "k"}
    hints |= {"include": ["reasoning.encrypted_content"], "service_tier": "auto", "seed": -1}
    neutral = {
        CHAT: {"modalities": ["text"], "functions": [], "tools": [], "top_logprobs": 0},
        COMPLETIONS: {"suffix": "", "best_of": 1, "length_penalty": 1.0, "stop": []},
        RESPONSES: {"background": False, "truncation": "disabled", "logit_bias": {}},
    }
    for path, body in SHORT.items():
        assert served.send(path, body | hints | neutral[path]).status == 200
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_an_unknown_field_is_logged_once(tiny, caplog):
    def warnings():
        return [each.message for each in caplog.records if each.levelno == logging.WARNING]

    with serve(tiny) as served:
        for path in (CHAT, CHAT, COMPLETIONS):
            assert served.send(path, SHORT[path] | {"odd\n\x1b[0m": 1}).status == 200
        assert warnings() == [r"ignoring the unknown field 'odd\n\x1b[0m'"]
        for batch in range(3):
            served.send(CHAT, SHORT[CHAT] | {f"odd{batch}-{at}": 1 for at in range(200)})
        assert len(warnings()) == 256


def test_a_template_cannot_leave_its_sandbox(tiny):
    with serve(tiny, chat_template="{{ messages.__class__.__mro__ }}") as served:
        assert "unsafe" in error_of(served.send(CHAT, SHORT[CHAT]))["message"]


def test_without_a_template_only_chat_fails(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "base")
    (model / "chat_template.jinja").unlink()
    with serve(model) as served:
        assert "no chat template" in error_of(served.send(CHAT, SHORT[CHAT]))["message"]
        assert served.send(COMPLETIONS, SHORT[COMPLETIONS]).status == 200


def test_schemathesis_finds_no_server_error(served):
    schema = schemathesis.openapi.from_dict(served.send("/openapi.json").json)
    statuses = []
    for operation in (result.ok() for result in schema.get_all_operations()):
        for mode in schemathesis.GenerationMode:

            @hypothesis.settings(
                max_examples=12, suppress_health_check=list(hypothesis.HealthCheck)
            )
            @hypothesis.given(case=operation.as_strategy(generation_mode=mode))
            def fuzz(case):
                if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                    case.body["model"] = MODEL  # or most would end as a 404
                response = case.call_and_validate(served.url, checks=[not_a_server_error])
                statuses.append(response.status_code)

            if operation.body or mode is schemathesis.GenerationMode.POSITIVE:
                fuzz()
    assert {200, 400} <= set(statuses)
    assert served.send("/health").status == 200
