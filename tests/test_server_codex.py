"""What Codex asks of the Responses API, and Codex itself if it is installed."""

import json
import os
import shutil
import subprocess

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from live_server import CALL, HERMES, RESPONSES, WEATHER, dictate, prompts_seen, serve
from tiny_models import write_tiny_llama

FUNCTION = {"type": "function", **WEATHER}
PATCH = {"type": "custom", "name": "patch"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
USER = {"role": "user", "content": "Go."}
ALTERNATING = (
    "{% for turn in messages %}{% if turn.role == 'system' and not loop.first or "
    "turn.role == 'user' and not loop.first and loop.previtem.role == 'user' %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "[{{ turn.role }}]{{ turn.content }}{% endfor %}{{ verbosity }}"
)
SETTINGS = """
model_provider = "forerun"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", trace_exporter = "none", metrics_exporter = "none" }
features = { plugins = false, apps = false }
model_providers.forerun = { name = "Forerun", base_url = "%s/v1", wire_api = "responses" }
"""


@pytest.fixture(scope="module")
def served(tiny):
    with serve(tiny, chat_template=HERMES) as served:
        yield served


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def output_of(served, **body):
    events = served.send(RESPONSES, {"input": [USER], "stream": True} | body).events
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    return [event["item"] for event in events if event["type"] == "response.output_item.done"]


def test_each_kind_of_call_comes_out_and_goes_back_in(served, monkeypatch):
    patch = '*** Add\n+"é"'
    calls = [("sky__weather", {"city": "Oslo"}), ("patch", {"input": patch}), ("tool_search", {})]
    dictate(monkeypatch, "\n".join(CALL % (name, json.dumps(given)) for name, given in calls))
    tools = [namespace("sky", FUNCTION), namespace("functions", PATCH), SEARCH]
    function, custom, search = output = output_of(served, tools=tools)
    assert (function["namespace"], function["name"]) == ("sky", "weather")
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", patch)
    assert (search["type"], search["arguments"]) == ("tool_search_call", {})

    seen = prompts_seen(monkeypatch)
    results = [
        {"type": "function_call_output", "output": [{"type": "input_image", "image_url": ""}]},
        {"type": "custom_tool_call_output", "output": "Done."},
        {"type": "tool_search_output", "tools": [namespace("mcp__sea__", FUNCTION)]},
    ]
    results = [it | {"call_id": call["call_id"]} for it, call in zip(results, output, strict=True)]
    output_of(served, input=[USER, *output, *results], tools=tools, max_output_tokens=1)
    declared, _, past, *answers, _ = seen[0].split("<|im_start|>")
    assert declared.split() == ["sky__weather", "patch", "tool_search", "mcp__sea__weather"]
    for name, given in calls:
        assert json.dumps({"name": name, "arguments": given}, ensure_ascii=False) in past
    for answer, words in zip(answers, ["cannot read", "Done.", "mcp__sea__weather"], strict=True):
        assert words in answer


def test_a_tool_from_an_item_can_be_required(served):
    added = {"type": "additional_tools", "role": "developer", "tools": [namespace("sky", FUNCTION)]}
    choice = {"type": "function", "namespace": "sky", "name": "weather"}
    [call] = output_of(served, input=[added, USER], tool_choice=choice, enable_thinking=False)
    assert (call["namespace"], list(json.loads(call["arguments"]))) == ("sky", ["city"])


def test_hosted_tools_and_their_past_calls_are_skipped_with_a_notice(served, monkeypatch, caplog):
    seen = prompts_seen(monkeypatch)
    past = {"type": "web_search_call", "id": "a"}
    tools = [{"type": "web_search"}, FUNCTION]
    output_of(served, input=[USER, past], tools=tools, max_output_tokens=1)
    assert seen == ["weather\n<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"]
    assert "skipping 'web_search'" in caplog.text


def test_what_other_agents_and_codex_itself_say_is_the_users(served, monkeypatch):
    seen = prompts_seen(monkeypatch)
    parts = [{"type": "input_text", "text": "Task:"}]
    parts.append({"type": "encrypted_content", "encrypted_content": "Count."})
    told = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    goal = {"type": "function_call_output", "name": "goal", "output": "Ten."}
    output_of(served, input=[told, goal], max_output_tokens=1)
    assert "user\nTask:\nCount.<|im_end|>\n<|im_start|>user\ngoal:\nTen." in seen[0]


def test_runs_of_one_role_fit_a_strict_template(tiny, monkeypatch):
    seen = prompts_seen(monkeypatch)
    body = {"instructions": "A", "input": [{"role": "developer", "content": "B"}, USER, USER]}
    with serve(tiny, chat_template=ALTERNATING) as served:
        output_of(served, **body, text={"verbosity": "low"}, max_output_tokens=1)
    assert seen == ["[system]A\n\nB[user]Go.\n\nGo.low"]


# Codex chooses its tools by the model's name.
@pytest.mark.skipif(not shutil.which("codex"), reason="needs npm's @openai/codex")
@pytest.mark.parametrize(
    ("name", "tool", "arguments"),
    [
        ("local", "exec_command", {"cmd": "echo $((6 * 7))nd"}),
        ("local", "goals__create_goal", {"objective": "42nd"}),
        (
            "gpt-5.5",
            "apply_patch",
            {"input": "*** Begin Patch\n*** Add File: 42nd\n+\n*** End Patch"},
        ),
        ("gpt-6-sol", "exec", {"input": "text(6 * 7 + 'nd')"}),
    ],
)
def test_codex_takes_a_turn_with_a_call(tmp_path, monkeypatch, name, tool, arguments):
    model = write_tiny_llama(tmp_path / "model", max_position_embeddings=2**16)
    dictate(monkeypatch, f"<think>Hm.</think>{CALL % (tool, json.dumps(arguments))}", "All done.")
    seen = prompts_seen(monkeypatch)
    with serve(model, chat_template=HERMES, aliases=[name], kv_cache_tokens=2**16) as served:
        (tmp_path / "config.toml").write_text(SETTINGS % served.url)
        run = subprocess.run(
            ["codex", "exec", "--skip-git-repo-check", "-s", "workspace-write", "-m", name, "Go."],
            env={"PATH": os.environ["PATH"], "HOME": tmp_path, "CODEX_HOME": tmp_path},
            cwd=model,
            input="",
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert (run.returncode, run.stdout.strip()) == (0, "All done."), run.stderr
    turn, result = seen[1].rsplit("<|im_start|>tool\n")
    assert f'<think>Hm.</think><tool_call>{{"name": "{tool}"' in turn
    assert "42nd" in result
