"""Harmony, Gemma 4, DeepSeek, Phi-4-mini and Mistral, on small templates like theirs."""

import json
import random

import jsonschema
import numpy as np
import pytest

from forerun import LLM, SamplingParams
from forerun.config import StructuredOutputsParams
from forerun.models.source import locate
from forerun.sampling.grammar import Grammars
from forerun.text import TextStream, Tokenizer
from forerun.text.tools import Tool, plan_chat
from live_server import WEATHER, dictate, prompts_seen, serve
from test_tools import (
    ASK,
    CLOCK,
    NOW,
    PARIS,
    STRICT,
    Family,
    Parsed,
    gather,
    parse,
    record,
    template,
)
from tiny_models import EOS_ID, write_tagged_tokenizer, write_tiny

Q = '<|"|>'
CALLS, CALL, SEP, CALL_END, CALLS_END = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
TAGS = [f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call")]
TAGS += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", Q]
TAGS += ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"]
TAGS += [CALLS, CALL, SEP, CALL_END, CALLS_END, "<|tool_call|>", "<|/tool_call|>"]
DEEPSEEK = "{% set content = '' %}{{ content + '" + CALLS + "' }}{{ f.name }}"
TEMPLATES = {
    "harmony": (
        "effort {{ reasoning_effort | default('medium') }}{% for message in messages %}"
        "<|start|>{{ message.role }}{% if message.thinking %}<|channel|>{{ message.thinking }}"
        "{% endif %}{% if message.tool_calls %} to={{ message.tool_calls[0].function.name }}"
        "{% endif %}<|message|>{{ message.content }}{% endfor %}<|start|>assistant"
    ),
    "gemma": template(
        "<|tool_call>{{ f.name }}",
        "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
        "{{ turn.reasoning_content }}",
    ),
    "mistral": template("[TOOL_CALLS]{{ f.name }}[ARGS]", extra="{# [THINK] #}"),
    "deepseek": template(DEEPSEEK + "{{ '```json' + f.arguments }}", extra="{# </think> #}"),
    "deepseek_bare": template(DEEPSEEK + "{{ f.arguments | tojson }}", extra="{# </think> #}"),
    "phi": template("", extra="{% if turn.tools %}{{ turn.tools }}<|/tool|>{% endif %}{#<think>#}"),
}
THOUGHTS = {
    "harmony": "<|channel|>analysis<|message|>{}" + NEXT,
    "gemma": "<|channel>thought\n{}\n<channel|>",
    "mistral": "[THINK]{}[/THINK]",
    "deepseek": "<think>{}</think>\n",
    "deepseek_bare": "<think>{}</think>",
    "phi": "<think>{}</think>\n\n",
}
HISTORY = [
    *ASK,
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [
            {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Ys"}'}},
            {"id": "b", "function": {"name": "clock"}},
        ],
    },
    {"role": "tool", "tool_call_id": "b", "content": "noon"},
    {"role": "tool", "tool_call_id": "a", "content": "wet"},
]
TRIP = Tool(
    "trip",
    parameters=record(
        {
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
            "Mode": {"enum": ["rail", "", 3]},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "a:b": {"type": "boolean"},
            "code": {"type": "string", "pattern": "^[a-c]{2}$"},
            "extra": {"type": "object"},
        },
        required=["stops", "note"],
        **{"$defs": {"stop": record({"nights": {"type": "integer", "minimum": 1}})}},
    ),
    strict=True,
)
JOURNEY = {"stops": [{"nights": 1}, {"nights": 20}], "Mode": "rail", "note": None}
JOURNEY["extra"] = {"k": [1.5, {"deep": "a,b:}"}, True]}


def gemma_value(value):
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return Q + value + Q if isinstance(value, str) else json.dumps(value)


class Model(Family):
    def __init__(self, name, folder, source=None):
        self.name = name
        self.tokenizer = Tokenizer(locate(str(folder), None), source or TEMPLATES[name])
        self.grammars = Grammars(self.tokenizer, self.tokenizer.size, [EOS_ID])

    def think(self, text):
        return THOUGHTS[self.name].format(text)

    def answer(self, text):
        return FINAL * (self.name == "harmony") + text

    def write(self, *calls):
        if self.name == "gemma":
            return "".join(f"<|tool_call>call:{n}{gemma_value(a)}<tool_call|>" for n, a in calls)
        if self.name == "phi":
            listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
            return f"<|tool_call|>{json.dumps(listed)}<|/tool_call|>"
        calls = [(name, json.dumps(arguments)) for name, arguments in calls]
        if self.name == "harmony":
            [(name, text)] = calls
            return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{text}"
        if self.name == "mistral":
            return "".join(f"[TOOL_CALLS]{name}[ARGS]{text}" for name, text in calls)
        if self.name == "deepseek_bare":
            return CALLS + "".join(f"{CALL}{n}{SEP}{a}{CALL_END}" for n, a in calls) + CALLS_END
        fenced = (f"{CALL}function{SEP}{n}\n```json\n{a}\n```{CALL_END}" for n, a in calls)
        return CALLS + "\n".join(fenced) + CALLS_END

    def shown(self, plan, ids):
        """The text as the engine gives it to the parser, without the special tokens it hides."""
        stream = TextStream(self.tokenizer, [], None, plan.markers)
        return "".join(map(stream.push, ids)) + stream.finish()

    def read(self, plan, text):
        return parse(plan, self.shown(plan, self.tokenizer.encode(text, False)))

    def wander(self, plan, seed):
        constraint, rng, ids = self.constraint(plan), random.Random(seed), []
        closers = {EOS_ID, *self.tokenizer.encode('"}]:' + "".join(TAGS), False)}
        while EOS_ID not in ids[-1:]:
            mask = constraint.allowed(ids, []).view(np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            ids += rng.choices(allowed, [30 if each in closers else 1 for each in allowed])
        return self.shown(plan, ids[:-1])


@pytest.fixture(scope="module", params=["special", "ordinary"])
def models(request, tmp_path_factory):
    """A GGUF file may mark as ordinary the tags that `tokenizer.json` marks as special."""
    folder = write_tagged_tokenizer(tmp_path_factory.mktemp("tags"), TAGS, request.param)
    return {name: Model(name, folder) for name in TEMPLATES}


@pytest.fixture(params=TEMPLATES)
def model(request, models):
    return models[request.param]


@pytest.mark.parametrize("tools", [[], [CLOCK]])
def test_a_thought_is_reasoning_and_the_rest_is_content(model, tools):
    plan, answer = model.plan(tools=tools), model.answer("1 < 2 [sic] <")
    assert model.read(plan, model.think("a < b") + answer) == Parsed("1 < 2 [sic] <", (), "a < b")
    assert model.read(plan, answer) == Parsed("1 < 2 [sic] <")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("thought", ["", "Hm."])
def test_calls_parse_and_the_grammar_allows_them(model, choice, thought):
    odd = ("weather", {"city": '}] "é\\ \n😀'})
    plan = model.plan(tools=[STRICT, CLOCK, TRIP], tool_choice=choice)
    several = [] if model.name == "harmony" else [(PARIS, NOW, PARIS)]
    for calls in [(PARIS,), (NOW,), (("trip", JOURNEY),), *several, (odd,)]:
        text = (model.think(thought) if thought else "") + model.write(*calls)
        assert model.read(plan, text) == Parsed("", calls, thought)
        assert calls == (odd,) or model.allows(plan, text), text
    for wrong in [("weather", {"days": 1}), ("weather", {"city": 1}), ("other", {})]:
        assert not model.allows(plan, model.write(wrong))
    assert not model.allows(plan, model.write(("trip", JOURNEY | {"stops": [{"nights": 0}]})))
    assert model.allows(plan, model.answer("No.")) == (choice == "auto")


def test_a_named_tool_allows_one_call(model):
    plan = model.plan(tool_choice=CLOCK)
    assert model.allows(plan, model.write(NOW))
    assert not model.allows(plan, model.write(PARIS))
    assert not model.allows(plan, model.write(NOW) * 2)


@pytest.mark.parametrize("tools", [[], [CLOCK]])
def test_a_structured_output_is_the_content(model, tools):
    plan = model.plan(tools=tools, output=StructuredOutputsParams(choice=[" yes ", "no"]))
    text = model.think("Hm.") + model.answer(" yes ")
    assert model.allows(plan, text)
    assert model.allows(plan, model.answer("no"))
    assert not model.allows(plan, model.answer("maybe"))
    assert model.read(plan, text) == Parsed(" yes ", (), "Hm.")
    assert model.allows(plan, model.write(NOW)) == bool(tools)
    if tools:
        assert model.read(plan, model.think("Hm.") + model.write(NOW)) == Parsed("", (NOW,), "Hm.")


def test_whatever_the_grammar_allows_is_a_valid_call(model):
    plan = model.plan(tools=[TRIP], tool_choice=TRIP)
    for seed in range(6):
        parsed = gather(plan.parser(), [model.wander(plan, seed)])
        [(name, arguments)] = parsed.calls
        assert (name, parsed.content) == ("trip", "")
        jsonschema.validate(json.loads(arguments), TRIP.schema)


def test_a_reply_cut_off_at_any_token_invents_nothing(model):
    plan = model.plan()
    ids = model.tokenizer.encode(model.think("Hm.") + model.write(PARIS), False)
    for end in range(len(ids)):
        parsed = gather(plan.parser(), [model.shown(plan, ids[:end])])
        assert "Hm.".startswith(parsed.reasoning)
        assert all(json.dumps(PARIS[1]).startswith(text) for _, text in parsed.calls)
        assert not parsed.content or (model.name != "harmony" and not parsed.calls)


def test_any_text_parses_the_same_whole_and_by_character(model):
    words = [*TAGS, *'{}[],:" \n<', "call:clock{", " to=functions.clock", "final", "analysis", "a"]
    plan, rng = model.plan(), random.Random(0)
    for _ in range(300):
        start = model.write(PARIS)[: rng.randrange(80)]
        text = start + "".join(rng.choices(words, k=8))
        assert gather(plan.parser(), text) == gather(plan.parser(), [text])


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        (" to=functions.clock<|channel|>commentary json<|message|>{}<|call|>", Parsed("", (NOW,))),
        ("<|channel|>analysis to=clock<|message|>{}", Parsed("", (NOW,))),
        (f"<|channel|>commentary<|message|>One.{NEXT}{FINAL}Two.<|end|>", Parsed("One.\n\nTwo.")),
        (THOUGHTS["harmony"].format("a") * 2 + FINAL + "b", Parsed("b", (), "a\n\na")),
        (f"<|channel|>analysis<|message|>a{FINAL}b<|message|>c", Parsed("bc", (), "a")),
        ("<|channel|>commentary to=functions.other<|message|>{}", Parsed("{}")),
        ("<|channel|>commentary to=functions.clock<|message|>now", Parsed("now")),
        ("<|channel|>analysis to=python code<|message|>1", Parsed("", (), "1")),
        ("<|channel|>final Hello", Parsed("Hello")),
        ("Hello", Parsed("Hello")),
        (" to", Parsed("")),
    ],
)
def test_harmony_leaves_no_markup(models, text, parsed):
    assert models["harmony"].read(models["harmony"].plan(), text) == parsed


def test_levels_of_effort_reach_a_template_that_has_them(models):
    for effort, level in [(None, "medium"), ("high", "high"), ("low", "low"), ("none", "low")]:
        assert models["harmony"].plan(effort=effort).prompt.startswith(f"effort {level}<")
    thinking = models["gemma"].plan(template_kwargs={"enable_thinking": True})
    assert models["gemma"].plan(effort="high").prompt == thinking.prompt


def test_gemma_without_thinking_is_constrained_at_once(models):
    gemma = models["gemma"]
    plan = gemma.plan(tool_choice="required", effort="none")
    assert gemma.allows(plan, gemma.write(NOW))
    assert not gemma.allows(plan, gemma.think("Hm.") + gemma.write(NOW))


def test_gemma_may_repeat_the_empty_thought_of_its_prompt(models):
    plan = models["gemma"].plan(tools=[], effort="none")
    assert models["gemma"].read(plan, "<|channel>thought\n<channel|>Hi") == Parsed("Hi")


@pytest.mark.parametrize(
    "schema",
    [
        record({"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}),
        record({"a": True, "b": False, "c": {}}, required=["a"]),
        record({"a": {"type": "array", "items": {"const": "x"}, "minItems": 2, "maxItems": 3}}),
        record({"a": {"type": "array", "maxItems": 0}, "b": {"enum": [[1], "x"]}}),
        record({"a": {"type": ["integer", "string", "null"]}, "": {"type": "boolean"}}),
        record({"a": {"type": "object", "additionalProperties": {"type": "boolean"}}}),
        {"anyOf": [record({"a": {"const": 1}}), record({"b": {"const": "x"}})]},
    ],
)
def test_gemma_keeps_to_any_schema(models, schema):
    tool = Tool("f", parameters=schema, strict=True)
    plan = models["gemma"].plan(tools=[tool], tool_choice=tool, effort="none")
    for seed in range(4):
        [(_, arguments)] = gather(plan.parser(), [models["gemma"].wander(plan, seed)]).calls
        jsonschema.validate(json.loads(arguments), schema)


def test_a_broken_call_of_gemma_does_not_swallow_the_next(models):
    gemma = models["gemma"]
    text = "<|tool_call>call:weather{days:1 2}<tool_call|>" + gemma.write(NOW)
    assert gemma.read(gemma.plan(), text) == Parsed("", (("weather", '{"days": 1'), NOW))


def test_past_turns_take_the_shape_that_each_template_needs(models):
    prompts = {name: model.plan(HISTORY).prompt for name, model in models.items()}
    assert prompts["harmony"].endswith(
        "<|start|>assistant<|channel|>Hm.\n\nWait. to=clock<|message|><|start|>tool<|message|>noon"
        "<|start|>assistant to=weather<|message|><|start|>tool<|message|>wet<|start|>assistant"
    )
    assert "Hm.\n\nWait.(assistant)<|tool_call>weather" in prompts["gemma"]
    assert "(assistant)[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]weather" in prompts["mistral"]
    for name in ("deepseek", "deepseek_bare"):
        assert prompts[name].startswith("(system)## Tools\n\n### weather")
    for name in ("deepseek", "deepseek_bare", "phi"):
        calls = models[name].write(("weather", {"city": "Ys"}), NOW)
        assert f"(assistant)Wait.{calls}(tool)noon" in prompts[name]
    declared, _, rest = prompts["phi"].partition("<|/tool|>")
    assert [tool["name"] for tool in json.loads(declared)] == ["weather", "clock"]
    assert rest.startswith("(system)You are")


def test_a_past_call_of_deepseek_survives_the_cut_at_a_thoughts_end(models):
    call = {"function": {"name": "weather", "arguments": {"city": "</think>"}}}
    prompt = models["deepseek"].plan([*ASK, {"role": "assistant", "tool_calls": [call]}]).prompt
    assert r'{"city": "<\/think>"}' in prompt


@pytest.mark.parametrize(("name", "opener"), [("DeepseekV3", CALLS), ("Qwen2", "<tool_call>")])
def test_the_architecture_tells_r1_from_its_distillations(tmp_path, name, opener):
    folder = write_tagged_tokenizer(tmp_path, TAGS, "special")
    (folder / "config.json").write_text(json.dumps({"architectures": [f"{name}ForCausalLM"]}))
    early = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
    tokenizer = Tokenizer(locate(str(folder), None), early + "{# " + CALLS + "```json #}")
    assert f"(assistant)Wait.{opener}" in plan_chat(tokenizer, HISTORY).prompt.replace("\n", "")


def test_harmony_declares_the_default_of_a_choice_as_text(tiny):
    source = TEMPLATES["harmony"] + (
        "{% for part in tools[0].function.parameters.properties.values() %}"
        "{{ ' ' + part.default if part.enum or part.oneOf else part.default + 1 }}{% endfor %}"
    )
    parts = {
        "a": {"type": "integer", "default": 1},
        "b": {"enum": [3, 4], "default": 3},
        "c": {"oneOf": [{"type": "null"}], "default": None},
        "d": {"enum": ["x"], "default": "x"},
    }
    tokenizer = Tokenizer(locate(str(tiny), None), source)
    plan = plan_chat(tokenizer, ASK, tools=[Tool("f", parameters=record(parts))])
    assert plan.prompt.endswith("2 3 null x")


def test_harmony_keeps_later_instructions(models):
    messages = [{"role": "system", "content": "A."}, *ASK, {"role": "developer", "content": "B."}]
    assert "system<|message|>A.\n\nB.<|start|>user" in models["harmony"].plan(messages).prompt


def test_the_server_speaks_harmony(tiny, monkeypatch):
    tools = [{"type": "function", "function": WEATHER}]
    call = ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}'
    with serve(tiny, chat_template=TEMPLATES["harmony"]) as served:
        prompts = prompts_seen(monkeypatch)
        dictate(monkeypatch, THOUGHTS["harmony"].format("Hm.") + call)
        [choice] = served.chat(tools=tools, reasoning_effort="high").choices
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert choice.message.reasoning_content == "Hm."
        assert choice.message.tool_calls[0].function.arguments == '{"city": "Oslo"}'
        served.respond(reasoning={"effort": "low"}, max_output_tokens=1)
    assert [prompt.partition("<")[0] for prompt in prompts] == ["effort high", "effort low"]


SHOWN = "<think>\nHm.\n</think>\n\nYes."


def write_thinker(folder, family, name):
    write_tiny(family, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    return folder


@pytest.fixture(scope="module", params=["harmony", "gemma", "mistral"])
def thinker(request, tmp_path_factory):
    family = {"harmony": "gpt_oss", "gemma": "gemma4_text", "mistral": "ministral3"}[request.param]
    folder = write_thinker(tmp_path_factory.mktemp(family), family, request.param)
    return folder, THOUGHTS[request.param].format("Hm.") + FINAL * (family == "gpt_oss") + "Yes."


def test_a_chat_shows_the_thought_and_remembers_the_answer(forerun, thinker, monkeypatch):
    folder, reply = thinker
    prompts = prompts_seen(monkeypatch)
    dictate(monkeypatch, reply)
    ran = forerun("chat", folder, stdin=b"a\nb\n")
    assert (ran.status, ran.out) == (0, f"{SHOWN}\n" * 2)
    remembered = ("assistant<|message|>Yes.<|start|>user", "(assistant)Yes.(user)")
    assert remembered[FINAL not in reply] in prompts[-1]


def test_generate_shows_the_thought_of_every_choice_and_row(
    forerun, thinker, tmp_path, monkeypatch
):
    folder, reply = thinker
    dictate(monkeypatch, reply)
    assert forerun("generate", folder, "a", "--n", "2").out.count(f"---\n{SHOWN}\n") == 2
    (rows := tmp_path / "rows.jsonl").write_text('"a"')
    for arguments in (["a", "--json"], ["--input", rows]):
        row = json.loads(forerun("generate", folder, *arguments).out)
        assert row["outputs"][0]["text"] == SHOWN
    assert forerun("generate", folder, "a", "--raw").out == f"{reply}\n"


def test_the_api_shows_the_thought_unless_the_output_is_structured(thinker, monkeypatch):
    folder, reply = thinker
    llm, params = LLM(folder, threads=1), SamplingParams(n=2, logprobs=0)
    dictate(monkeypatch, reply)
    results = llm.generate([{"messages": ASK}, "a", {"messages": ASK}], params)
    assert [[it.text for it in result.outputs] for result in results] == [
        [text] * 2 for text in (SHOWN, reply, SHOWN)
    ]
    assert all(len(it.logprobs) == len(it.token_ids) for it in results[2].outputs)
    assert "".join(text for delta in llm.stream(ASK) for text in delta.token_texts) == SHOWN
    [result] = llm.chat(ASK, SamplingParams(structured_outputs={"choice": ["Yes."]}))
    assert result.outputs[0].text == "Yes."


def test_a_chat_and_a_plain_prompt_with_one_structured_output_get_their_own_grammars(tmp_path):
    llm = LLM(write_thinker(tmp_path, "gpt_oss", "harmony"), threads=1)
    params = SamplingParams(structured_outputs={"choice": ["Yes."]}, max_tokens=6)
    chat, plain = llm.generate([{"messages": ASK}, "a"], params)
    assert (chat.outputs[0].text, plain.outputs[0].text) == ("", "Yes.")  # still in a header


def test_an_older_architecture_keeps_its_text(tmp_path, monkeypatch):
    llm = LLM(write_thinker(tmp_path, "mistral", "mistral"), threads=1)
    dictate(monkeypatch, "[THINK]Hm.[/THINK]Yes.")
    assert llm.chat(ASK)[0].outputs[0].text == "[THINK]Hm.[/THINK]Yes."
