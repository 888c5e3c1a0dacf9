"""Requests written for vLLM, FastDeploy and llama.cpp."""

import json
import shutil

import pytest

from forerun.config.defaults import Defaults
from forerun.server import limits
from forerun.text.schemas import relaxed
from live_server import (
    CHAT,
    COMPLETIONS,
    HELLO,
    HERMES,
    MESSAGES,
    MODEL,
    RESPONSES,
    SHORT,
    XML,
    dictate,
    held,
    prompts_seen,
    serve,
)
from tiny_models import EOS_ID

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]


@pytest.fixture(scope="module")
def served(tiny):
    with serve(tiny, chat_template=HERMES, aliases=["other"]) as served:
        yield served


def choice(served, path=COMPLETIONS, **fields):
    answer = served.send(path, SHORT[path] | {"seed": 0, "return_token_ids": True} | fields)
    assert answer.status == 200, answer.text
    return answer.json["choices"][0]


def spelled(served, ids):
    return served.send("/detokenize", {"tokens": ids}).json["content"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 1.9}, {"repetition_penalty": 1.9}),
        ({"repeat_penalty": 1.9, "repeat_last_n": 0}, {}),
        ({"max_tokens": None, "n_predict": 7}, {"max_tokens": 7}),
        ({"max_tokens": -1, "ignore_eos": True}, {"max_tokens": 512, "ignore_eos": True}),
        ({"stop": [""], "grammar": "", "logit_bias": [], "n_keep": 4}, {}),
        ({"grammar": 'root ::= "a" [0-9]'}, {"guided_regex": "a[0-9]"}),
        ({"json_schema": {"const": 5}}, {"guided_choice": ["5"]}),
        ({"logit_bias": [[9, 50], [8, False]]}, {"logit_bias": {"9": 50, "8": -100}}),
        ({"model": "null"}, {}),
        ({"model": "other"}, {"model": MODEL}),
    ],
)
def test_another_spelling_gives_the_same_reply(served, theirs, ours):
    usual = {"max_tokens": 40, "temperature": 0}
    for path in (CHAT, COMPLETIONS):
        same = choice(served, path, **usual | ours)
        assert choice(served, path, **usual | theirs) == same
        is_neutral = not ours.keys() - {"model"}
        assert (same == choice(served, path, **usual)) == is_neutral


def test_every_name_is_listed(served):
    assert [model.id for model in served.client.models.list()] == [MODEL, "other"]


def test_prompt_logprobs_are_those_of_an_echo(served):
    ids = served.send("/tokenize", {"messages": HELLO}).json["tokens"]
    echoed = choice(served, prompt=ids, echo=True, logprobs=0, max_tokens=0)["logprobs"]
    own = choice(served, prompt=ids, prompt_logprobs=2, logprobs=0)
    chat = served.send(CHAT, SHORT[CHAT] | {"prompt_logprobs": 2}).json
    first = served.send(CHAT, SHORT[CHAT] | {"prompt_logprobs": 2, "stream": True}).events[0]
    assert own["prompt_logprobs"] == chat["prompt_logprobs"] == first["prompt_logprobs"]
    assert (own["prompt_logprobs"][0], len(own["logprobs"]["tokens"])) == (None, 2)
    scored = [
        scores[str(id)] for id, scores in zip(ids, own["prompt_logprobs"], strict=True) if scores
    ]
    assert [it["logprob"] for it in scored] == echoed["token_logprobs"][1:]
    assert [it["decoded_token"] for it in scored] == echoed["tokens"][1:]


def test_listed_tokens_are_scored_under_their_ids(served):
    fields = {"logprob_token_ids": [7, 8, 9], "return_tokens_as_token_ids": True}
    chat = choice(served, CHAT, logprobs=True, **fields)
    own, entry = f"token_id:{chat['token_ids'][0]}", chat["logprobs"]["content"][0]
    expected = {own, "token_id:7", "token_id:8", "token_id:9"}
    assert (entry["token"], {it["token"] for it in entry["top_logprobs"]}) == (own, expected)
    ids = served.send("/tokenize", {"messages": HELLO}).json["tokens"]
    columns = choice(served, prompt=ids, logprobs=1, **fields)["logprobs"]
    assert (columns["tokens"][0], columns["top_logprobs"][0].keys()) == (own, expected)


def test_options_that_shape_the_text(served):
    stuck = {"logit_bias": {"1": 100}, "max_tokens": 9}
    assert choice(served, **stuck)["text"] == ""
    assert choice(served, **stuck, skip_special_tokens=False)["text"] == "<|im_start|>" * 9
    ended = choice(served, **stuck, repetition_detection={"max_pattern_size": 1, "min_count": 3})
    assert (ended["finish_reason"], len(ended["token_ids"])) == ("repetition", 3)
    stopped = {"guided_choice": ["One. Two"], "stop": ".", "max_tokens": 9}
    assert choice(served, **stopped, include_stop_str_in_output=True)["text"] == "One."


def test_a_prompt_can_be_truncated(served):
    def kept(prompt, **fields):
        return choice(served, prompt=prompt, **fields)["prompt_token_ids"]

    assert kept([5, 6, 7, 8], truncate_prompt_tokens=3) == [6, 7, 8]
    assert kept([5, 6, 7, 8], truncate_prompt_tokens=3, truncation_side="right") == [5, 6, 7]
    assert kept([5, 6], truncate_prompt_tokens=3) == [5, 6]
    ids = kept("sky " * 50_000 + "end", truncate_prompt_tokens=-1)
    assert (len(ids), spelled(served, ids).endswith("sky end")) == (510, True)
    usage = served.send(CHAT, SHORT[CHAT] | {"truncate_prompt_tokens": 4}).json["usage"]
    assert usage["prompt_tokens"] == 4


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("prompt", ["Why is the sky blue?", [50, 60, 70, 80]])
def test_an_echo_is_of_what_truncating_kept(served, prompt, side):
    cut = {"truncate_prompt_tokens": 3, "truncation_side": side}
    echoed = choice(served, prompt=prompt, echo=True, max_tokens=0, logprobs=0, **cut)
    assert echoed["text"] == spelled(served, echoed["prompt_token_ids"])
    assert echoed["logprobs"]["text_offset"][0] == 0


def test_the_servers_default_length_holds_for_completions(tiny):
    with serve(tiny, defaults=Defaults(max_tokens=20)) as served:
        assert len(choice(served, max_tokens=None, ignore_eos=True)["token_ids"]) == 20
        assert len(choice(served, max_tokens=3, ignore_eos=True)["token_ids"]) == 3


def test_efforts_and_switches_reach_a_template_under_its_own_names(tiny, monkeypatch):
    seen = prompts_seen(monkeypatch)
    cases = [
        (RESPONSES, {"reasoning": {"effort": "disabled"}}, "<|>"),
        (CHAT, {"reasoning_effort": "default"}, "<|>"),
        (CHAT, {"reasoning_effort": "ultra"}, "<max|True>"),
        (CHAT, {"enable_thinking": True}, "<|True>"),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, "<|True>"),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "<none|False>"),
    ]
    with serve(tiny, chat_template="<{{ reasoning_effort }}|{{ thinking }}>") as served:
        for path, fields, _ in cases:
            assert served.send(path, SHORT.get(path, SHORT[CHAT]) | fields).status == 200
    assert seen == [prompt for *_, prompt in cases]


def test_thinking_under_its_other_names(served, monkeypatch):
    dictate(monkeypatch, "<think>Hm.</think>Air.")
    seen = prompts_seen(monkeypatch)
    past = {"role": "assistant", "content": "Light", "reasoning": "Easy."}
    said = choice(served, CHAT, max_tokens=99, messages=[*HELLO, past, *HELLO])["message"]
    assert said["reasoning"] == said["reasoning_content"] == "Hm."
    assert "<think>Easy.</think>Light" in seen[0]
    hidden = choice(served, CHAT, max_tokens=99, include_reasoning=False)["message"]
    assert hidden == {"role": "assistant", "content": "Air.", "refusal": None}
    choice(served, CHAT, enable_thinking=False)
    assert seen[-1].endswith("<think></think>")
    choice(served, CHAT, messages=[*HELLO, past], continue_final_message=True)
    assert seen[-1].endswith("Light")


def test_a_budget_ends_the_thought(tiny):
    with serve(tiny, chat_template=XML) as served:
        for field in ("thinking_token_budget", "reasoning_max_tokens", "thinking_budget_tokens"):
            said = choice(served, CHAT, max_tokens=40, guided_choice=["Air"], **{field: 4})
            assert (said["message"]["content"], said["finish_reason"]) == ("Air", "stop")


@pytest.mark.parametrize(
    "part",
    [
        {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True},
        {"type": "object", "propertyNames": {"pattern": "a"}, "additionalProperties": False},
        {"type": "string", "format": "colour", "maxLength": 2},
        {"type": "string", "pattern": "^(?=a)\\w+$", "maxLength": 2},
    ],
)
def test_a_format_that_is_not_strict_drops_what_cannot_be_enforced(served, part):
    properties = {"pattern": part, "digit": {"type": "string", "pattern": "^[0-9]$"}}
    schema = {"properties": properties, "required": list(properties), "type": "object"}
    named = {"schema": schema | {"additionalProperties": False}}
    format = {"type": "json_schema", "json_schema": named}
    reply = json.loads(choice(served, response_format=format, max_tokens=99)["text"])
    assert (list(reply), reply["digit"].isdigit()) == (["pattern", "digit"], True)
    named["strict"] = True
    assert served.send(CHAT, SHORT[CHAT] | {"response_format": format}).status == 400


def test_relaxing_keeps_constants_and_forbids_nothing_new():
    constant = {"const": {"pattern": "(?=a)"}}
    keyed = {"patternProperties": {"(?!a)": {}}, "additionalProperties": False}
    assert relaxed({"anyOf": [constant, keyed]})["anyOf"] == [constant, {}]


def test_llama_cpps_own_routes(served, monkeypatch):
    dictate(monkeypatch, "One. Two")
    body = {"prompt": "The sky", "stop": ["."], "seed": 0}
    whole = served.send("/completion", body | {"return_tokens": True}).json
    *chunks, last = served.send("/completion", body | {"stream": True}).events
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"] == "One"
    assert [id for chunk in chunks for id in chunk["tokens"]] == whole["tokens"]
    for ending in (whole, last):
        assert (ending["stop"], ending["stop_type"], ending["stopping_word"]) == (True, "word", ".")
        assert ending["timings"]["predicted_n"] == len(whole["tokens"])
    ids = served.send("/tokenize", {"content": "The sky"}).json["tokens"]
    assert (len(ids), spelled(served, ids)) == (whole["tokens_evaluated"], "The sky")
    assert served.send("/completion", {"prompt": ids, "n_predict": 0}).json["stop_type"] == "limit"


def test_filling_in(tiny, tmp_path, monkeypatch):
    model = shutil.copytree(tiny, tmp_path / "coder")
    definition = json.loads((model / "tokenizer.json").read_text())
    merges, vocabulary = definition["model"]["merges"], definition["model"]["vocab"]
    for name in FIM:  # in the places of the last merges
        id = vocabulary[name] = vocabulary.pop("".join(merges.pop()))
        definition["added_tokens"].append(
            definition["added_tokens"][0] | {"id": id, "content": name}
        )
    (model / "tokenizer.json").write_text(json.dumps(definition))
    prefix, suffix, middle, repository, next_file = FIM

    with serve(model) as served:
        requests, add = [], served.service.add
        monkeypatch.setattr(served.service, "add", lambda *it: (requests.append(it[1]), add(*it)))

        def filled(**body):
            answer = served.send("/infill", {"n_predict": 2} | body).json
            return spelled(served, requests[-1].prompt_ids), answer

        ids = choice(served, prompt=f"a{middle}", suffix="b")["prompt_token_ids"]
        assert spelled(served, ids) == f"{prefix}a{middle}{suffix}b{middle}"
        assert ids.count(vocabulary[middle]) == 1

        extra = [{"filename": "x.py", "text": "x\n"}]
        text, answer = filled(
            input_prefix="a\n",
            prompt="b",
            input_suffix="c",
            input_extra=extra,
            logit_bias=[[vocabulary[next_file], 100]],
        )
        files = f"{repository}project\n{next_file}x.py\nx\n{next_file}filename\n"
        assert text == f"{files}{prefix}a\nb{suffix}c{middle}"
        assert (answer["stop_type"], answer["tokens_predicted"]) == ("eos", 1)

        text, answer = filled(
            input_prefix="#" * 999 + "a", input_suffix="b" + "%" * 999, input_extra=extra
        )
        assert answer["tokens_evaluated"] == 510
        assert text == f"{prefix}{'#' * 380}a{suffix}b{'%' * 125}{middle}"


def test_the_tokenizer_is_described(served):
    described = served.send("/tokenizer_info").json
    assert (described["eos_token"], described["chat_template"]) == (
        spelled(served, [EOS_ID]),
        HERMES,
    )


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/chat/completions", SHORT[CHAT], "end the base URL with /v1"),
        ("/v1/embeddings", {"input": "a"}, "only generates text"),
        ("/api/chat", SHORT[CHAT], "Ollama"),
        (CHAT, SHORT[CHAT] | {"model": "llama3.2:3b"}, "--served-model-name"),
        (MESSAGES, SHORT[CHAT] | {"model": "claude"}, "--served-model-name"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "only text",
        ),
        (CHAT, SHORT[CHAT] | {"bad_words": ["a"]}, "use logit_bias"),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 600}]}, "prompt is too long"),
        ("/infill", {"input_prefix": "a"}, "no fill-in tokens"),
    ],
)
def test_an_error_says_what_to_do(served, path, body, words):
    assert words in served.send(path, body).json["error"]["message"]


def test_a_refused_preflight_names_the_flag(served, caplog):
    asking = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
    answer = served.send(CHAT, headers=asking, method="OPTIONS")
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (400, None)
    assert "--allowed-origins" in answer.json["error"]["message"]
    assert "'http://app.test'" in caplog.text


@pytest.mark.parametrize(
    ("path", "sign", "ending"),
    [
        (CHAT, b": keep-alive\n\n", b"[DONE]"),
        (COMPLETIONS, b": keep-alive\n\n", b"[DONE]"),
        (RESPONSES, b"event: response.in_progress", b"event: response.incomplete"),
        (MESSAGES, b"event: ping", b"event: message_stop"),
    ],
)
def test_a_waiting_stream_is_kept_alive(served, monkeypatch, path, sign, ending):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    body, heard = SHORT.get(path, SHORT[CHAT]) | {"stream": True, "ignore_eos": True}, b""

    def listen(words, times):
        nonlocal heard
        while heard.count(words) < times:
            more = connection.recv(4096)
            assert more
            heard += more

    with held(served):
        connection = served.start(path, body)
        listen(sign, 3)
    with connection:
        listen(ending, 1)
