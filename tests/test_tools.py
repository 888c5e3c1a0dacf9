"""Prompts, grammars and parsers for tools, on small templates in the style of each family."""

import json
import random
import time
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import LLM, SamplingParams
from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError, PromptError
from forerun.models.source import locate
from forerun.sampling.constraint import Budget, Constraint
from forerun.sampling.grammar import Grammars
from forerun.text import Tokenizer
from forerun.text.tools import CallArguments, CallStart, Content, Reasoning, Tool, plan_chat
from tiny_models import CHATML, EOS_ID, write_tagged_tokenizer


def template(call, ending="", extra=""):
    return (
        "{% if tools %}offered {{ tools | tojson }}\n{% endif %}"
        "{% for turn in messages %}" + extra + "({{ turn.role }}){{ turn.content }}"
        "{% for call in turn.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}"
        "{% endfor %}{% if add_generation_prompt %}(assistant)" + ending + "{% endif %}"
    )


def glm_call(newline):
    return (
        "<tool_call>{{ f.name }}{% for key, value in f.arguments.items() %}"
        f"<arg_key>{{{{ key }}}}</arg_key>{newline}<arg_value>{{{{ value }}}}</arg_value>"
        "{% endfor %}</tool_call>"
    )


HERMES_CALL = "<tool_call>{{ f | tojson }}</tool_call>"
XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value | tojson if value is mapping or value is sequence"
    " and value is not string else value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
NINE = "{{ raise_exception('bad id') if call.id | length != 9 else call.id }}"
RESULT_ID = "{{ turn.tool_call_id }}"
TEMPLATES = {
    "generic": CHATML,
    "hermes": template(HERMES_CALL),
    "qwen3": template(HERMES_CALL, SWITCH, "{{ turn.reasoning_content }}"),
    "ernie": template(HERMES_CALL, "<think>\n", "{# <response> #}{{ turn.thoughts }}"),
    "llama": template(
        "{{ raise_exception('one call') if loop.index0 }}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        extra="<|start_header_id|>",
    ),
    "glm": template(glm_call("\n"), SWITCH),
    "glm_compact": template(glm_call(""), "<think>"),
    "xml": template(XML_CALL),
    "xml_thinking": template(
        XML_CALL, "<think>\n{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
    ),
    "lfm": (
        "{% if tools %}List of tools: {{ tools | tojson }}{% endif %}"
        "{% for turn in messages %}({{ turn.role }}){{ turn.content }}{% endfor %}(assistant)"
    ),
    "mistral": template("[TOOL_CALLS][{{ f | tojson }}]" + NINE, extra=RESULT_ID),
    "mistral_named": template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]" + NINE + "[ARGS]{{ f.arguments | tojson }}",
        extra=RESULT_ID,
    ),
}
TAGS = ["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
TAGS += ["<|tool_call_start|>", "<|tool_call_end|>"] + [
    f"<{slash}{name}>"
    for name in ("tool_call", "think", "response", "arg_key", "arg_value")
    for slash in ("", "/")
]


def record(properties, **more):
    return {"type": "object", "properties": properties, "required": list(properties), **more}


WEATHER = Tool(
    "weather",
    "The forecast",
    record({"city": {"type": "string"}, "days": {"type": "integer"}}, required=["city"]),
)
STRICT = Tool(WEATHER.name, None, WEATHER.parameters, strict=True)
CLOCK = Tool("clock")
TOOLS = [WEATHER, CLOCK]
ASK = [{"role": "user", "content": "Is it warm?"}]
PARIS = ("weather", {"city": "Paris", "days": 2})
NOW = ("clock", {})


class Parsed(NamedTuple):
    content: str = ""
    calls: tuple = ()
    reasoning: str = ""


def gather(parser, pieces):
    events = [event for piece in pieces for event in parser.push(piece)] + parser.finish()
    names = [event.name for event in events if isinstance(event, CallStart)]
    arguments = []
    for event in events:
        if isinstance(event, CallStart):
            assert event.index == len(arguments)
            arguments.append([])
        elif isinstance(event, CallArguments):
            arguments[event.index].append(event.text)
    content, reasoning = (
        "".join(event.text for event in events if isinstance(event, kind))
        for kind in (Content, Reasoning)
    )
    return Parsed(content, tuple(zip(names, map("".join, arguments), strict=True)), reasoning)


def parse(plan, text):
    """The parse, which must be the same for every cut. Arguments that are JSON are decoded."""
    whole = gather(plan.parser(), [text])
    assert gather(plan.parser(), text) == whole
    for at in range(len(text)):
        assert gather(plan.parser(), [text[:at], text[at:]]) == whole

    def decoded(arguments):
        try:
            return json.loads(arguments)
        except ValueError:
            return arguments

    return whole._replace(calls=tuple((name, decoded(each)) for name, each in whole.calls))


def xml_call(name, arguments):
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in arguments.items():
        text = json.dumps(value) if isinstance(value, list | dict) else str(value)
        lines += [f"<parameter={key}>", text, "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])


def python_call(name, arguments):
    pairs = (f"{key}={json.dumps(value)}" for key, value in arguments.items())
    return f"{name}({', '.join(pairs)})"


class Family:
    def __init__(self, name, folder):
        self.name = name
        self.tokenizer = Tokenizer(locate(str(folder), None), TEMPLATES[name])
        self.grammars = Grammars(self.tokenizer, self.tokenizer.size, [EOS_ID])
        # What takes a reply out of a thought that the prompt has begun.
        gaps = {"ernie": "\n\n", "glm_compact": "", "xml_thinking": "\n\n"}
        self.start = "</think>" + gaps[name] if name in gaps else ""

    def plan(self, messages=ASK, tools=TOOLS, **options):
        return plan_chat(self.tokenizer, messages, tools=tools, **options)

    def write(self, *calls):
        """Calls as a model of the family writes them."""
        key = "parameters" if self.name == "llama" else "arguments"
        objects = [json.dumps({"name": name, key: each}) for name, each in calls]
        if self.name == "llama":
            return "; ".join(objects)
        if self.name == "mistral":
            return f"[TOOL_CALLS][{', '.join(objects)}]"
        if self.name == "mistral_named":
            return "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(each)}" for name, each in calls)
        if self.name == "lfm":
            written = ", ".join(python_call(name, each) for name, each in calls)
            return f"<|tool_call_start|>[{written}]<|tool_call_end|>"
        if self.name.startswith("xml"):
            return "\n".join(xml_call(name, each) for name, each in calls)
        if not self.name.startswith("glm"):
            return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
        newline = "\n" if self.name == "glm" else ""
        lines = []
        for name, arguments in calls:
            lines.append(f"<tool_call>{name}")
            for key, value in arguments.items():
                text = value if isinstance(value, str) else json.dumps(value)
                lines += [f"<arg_key>{key}</arg_key>", f"<arg_value>{text}</arg_value>"]
            lines.append("</tool_call>")
        return newline.join(lines)

    def after_text(self, text, *calls):
        return self.start + text + "<|python_tag|>" * (self.name == "llama") + self.write(*calls)

    def answer(self, text):
        return self.start + "<response>\n" * (self.name == "ernie") + text

    def allows(self, plan, text):
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return bool(self.constraint(plan).allowed([], ids)[0] >> EOS_ID & 1)

    def constraint(self, plan):
        return Constraint(self.grammars.compile(plan.constraint), Budget(), 0)

    def wander(self, plan, seed):
        """A random reply within the grammar, which favours the tokens that bring it to an end."""
        constraint = self.constraint(plan)
        rng = random.Random(seed)
        closers = self.tokenizer.encode("\"'}]" + "".join(TAGS), add_special_tokens=False)
        value_end = self.tokenizer.encode("\n</parameter>\n", add_special_tokens=False)
        ids = []
        while len(ids) < 2000 and EOS_ID not in ids[-1:]:
            mask = constraint.allowed(ids, []).view(np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            weights = [30 if each in (*closers, EOS_ID) else 1 for each in allowed]
            # No token ends a bare string in XML, and chance would never spell the tag.
            is_free = self.name.startswith("xml") and len(allowed) > 200
            if is_free and rng.random() < 0.2 and constraint.allowed(ids, value_end).any():
                ids += value_end
            else:
                ids += rng.choices(allowed, weights)
        assert ids[-1] == EOS_ID
        shown = {self.tokenizer.special_id(tag): tag.encode() for tag in TAGS}
        return b"".join(
            shown[each] if each in plan.markers else self.tokenizer.piece(each) for each in ids
        ).decode()


@pytest.fixture(scope="module", params=["special", "ordinary"])
def families(request, tmp_path_factory):
    """Each family, with a vocabulary whose tags are special tokens or ordinary ones."""
    folder = write_tagged_tokenizer(tmp_path_factory.mktemp("tags"), TAGS, request.param)
    return {name: Family(name, folder) for name in TEMPLATES}


@pytest.fixture(params=TEMPLATES)
def family(request, families):
    return families[request.param]


# Parsing


def test_calls_parse_however_the_text_is_cut(family):
    text = family.start + family.write(PARIS, NOW, PARIS) + "\n"
    assert parse(family.plan(), text) == Parsed(calls=(PARIS, NOW, PARIS))


def test_text_around_calls_is_content(family):
    text = family.after_text("A < b [sic].\n", PARIS) + " Done."
    assert parse(family.plan(), text) == Parsed("A < b [sic].\n Done.", (PARIS,))
    assert parse(family.plan(), family.after_text("So:\n\n", NOW)) == Parsed("So:", (NOW,))


def test_tags_and_escapes_inside_a_string(family):
    call = ("weather", {"city": '</tool_call> }] "é\\ <tool_call>[TOOL_CALLS]\n😀'})
    assert parse(family.plan(), family.start + family.write(call)) == Parsed(calls=(call,))


def test_arguments_are_released_as_they_arrive(family):
    text = family.start + family.write(PARIS)
    events = family.plan().parser().push(text[: text.index("Paris") + 3])
    so_far = '{"city": ' if family.name == "lfm" else '{"city": "Par'
    assert events == [CallStart(0, "weather"), CallArguments(0, so_far)]


def test_a_reply_cut_off_anywhere_loses_nothing_and_invents_nothing(family):
    plan, text = family.plan(), family.write(PARIS)
    for end in range(len(text)):
        parsed = gather(plan.parser(), [family.start + text[:end]])
        if parsed.calls:
            assert json.dumps(PARIS[1]).startswith(parsed.calls[0][1])
        else:
            assert parsed.content == text[:end]


def test_a_call_to_an_undeclared_tool_is_content(family):
    text = family.write(("other", {"a": 1}))
    assert parse(family.plan(), family.start + text) == Parsed(text)


def test_none_offers_and_parses_no_calls(family):
    plan, text = family.plan(tool_choice="none"), family.write(PARIS)
    assert "weather" not in plan.prompt
    assert plan.constraint is None
    assert parse(plan, family.start + text) == Parsed(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "<tool_call>\nweather(city='Paris')\n</tool_call>\n"),
        ("hermes", "<tool_call>{'name': 'clock'}</tool_call>"),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {city: 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": 7}</tool_call><tool_call>{}<tool_call>[]<tool_c'),
        ("hermes", '<tool_call>{"arguments": {"a": NaN}, "name": "clock"}</tool_call>'),
        ("llama", ' {"name": "Ada", "parameters": {}}'),
        ("llama", '{"name": "weather", "age": 3}'),
        ("llama", '{"answer": 1} or {"name": "clock", "parameters": {}}'),
        ("glm", "<tool_call>weather\n<arg_key>city</arg_key></tool_call>"),
        ("xml", "<tool_call>\n<function=weather>\nParis\n</function>\n</tool_call>"),
        ("xml", "#include <functional>, <function=other></function> and <function=clock>."),
        ("lfm", '<|tool_call_start|>[weather("Paris")]<|tool_call_end|>'),
        ("mistral", "[TOOL_CALLS] I cannot."),
        ("mistral_named", "[TOOL_CALLS]weather[ARGS]Paris"),
    ],
)
def test_malformed_calls_are_content(families, name, text):
    assert parse(families[name].plan(), text) == Parsed(text)


@pytest.mark.parametrize(
    ("name", "text", "call"),
    [
        ("hermes", '<tool_call>{"name": "clock"}</tool_call>', NOW),
        ("hermes", '<tool_call>{"name": "clock", "arguments": null}</tool_call>', NOW),
        ("hermes", '<tool_call>{"name": "clock", "arguments": ""}</tool_call>', NOW),
        ("hermes", '<tool_call>[{"name":"clock","arguments":{ }}]</tool_call>', NOW),
        ("hermes", '<tool_call>{"name": "clock", "arguments": {}}</tool_', NOW),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "clock"}', ("clock", {"a": 1})),
        ("hermes", r'<tool_call>{"name": "clock", "arguments": "{\"a\":1}"}', ("clock", {"a": 1})),
        ("hermes", '<tool_call>{"name": "clock", "arguments": {"a": "\n"}', ("clock", {"a": "\n"})),
        ("llama", '{"type": "function", "name": "clock", "parameters": {}}', NOW),
        ("mistral", '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "a1b2c3d4e"}]', NOW),
        ("xml", "<tool_call><function=clock></tool_call>", NOW),
        ("xml", "<function=clock>\n</function>\n</tool_call>", NOW),
        ("xml", "<function=clock><parameter=a>1</parameter></function>", ("clock", {"a": 1})),
        ("lfm", "<|tool_call_start|>[ weather(city='Paris',days = 2,) ]", PARIS),
        (
            "lfm",
            "<|tool_call_start|>[clock(a='I'm\n(\\')' )]",
            ("clock", {"a": "I'm\n(')"}),
        ),
        (
            "lfm",
            "<|tool_call_start|>[clock(a={'b': [None]})]",
            ("clock", {"a": {"b": [None]}}),
        ),
        ("mistral_named", "[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}", NOW),
    ],
)
def test_variations_that_models_write(families, name, text, call):
    assert parse(families[name].plan(), text) == Parsed(calls=(call,))


def test_broken_arguments_do_not_swallow_the_next_call(families):
    hermes = families["hermes"]
    text = '<tool_call>{"name": "weather", "arguments": {"days": [1</tool_call>' + hermes.write(NOW)
    assert parse(hermes.plan(), text) == Parsed(calls=(("weather", '{"days": [1'), NOW))


def test_glm_values_are_typed_by_the_schema(families):
    properties = {
        "code": {"type": "string"},
        "zip": {"$ref": "#/$defs/zip"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "nothing": {"type": ["string", "null"]},
        "count": {"type": "integer"},
        "wrong": {"type": "integer"},
        "list": {"type": "array"},
    }
    zip_code = {"type": "string", "pattern": "^[0-9]{5}$"}
    tool = Tool("f", None, record(properties, **{"$defs": {"zip": zip_code}}))
    values = ["1", "12345", "2", None, 3, "three", ["</arg_value>"]]
    call = ("f", dict(zip(properties, values, strict=True)) | {"extra": True})
    glm = families["glm"]
    assert parse(glm.plan(tools=[tool]), glm.write(call)) == Parsed(calls=(call,))


@pytest.mark.parametrize(
    ("schema", "values", "wrong"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, ["a b", "1", '"a', "", None], []),
        ({"type": ["string", "integer"]}, ["a", "1.5", "null", 1], []),
        ({"enum": ["rail", "", 3, None]}, ["rail", "", 3, None], ["air", 4]),
        ({"anyOf": [{"const": "a"}, {"const": "1"}]}, ["a", "1"], ["b", None]),
    ],
)
def test_glm_writes_a_string_bare_in_a_union_too(families, schema, values, wrong):
    glm, tool = families["glm"], Tool("f", None, record({"x": schema}), strict=True)
    plan = glm.plan(tools=[tool], tool_choice=tool)
    for call in [("f", {"x": value}) for value in values]:
        assert glm.allows(plan, glm.write(call))
        assert parse(plan, glm.write(call)) == Parsed(calls=(call,))
    assert not any(glm.allows(plan, glm.write(("f", {"x": value}))) for value in wrong)


FRAGMENTS = [*TAGS, *'{}[]",:;\\ \n<', '"name"', '"clock"', '"arguments"', "weather", "city", "1"]
FRAGMENTS += ['{"name": "weather", "parameters": {"', "<tool_call>weather<arg_key>days</arg_key>"]
FRAGMENTS += ["<function=", "<function=weather>", "</function>", "</parameter>", "<parameter="]
FRAGMENTS += [">", "<function=weather><parameter=city>", "<parameter=days>"]
FRAGMENTS += ["<|tool_call_start|>[weather(city=", *"()'="]


@given(pieces=st.lists(st.sampled_from(FRAGMENTS), max_size=25), exact=st.booleans())
def test_any_text_parses_the_same_whole_and_by_character(families, pieces, exact):
    output = StructuredOutputsParams(json_object=True) if exact else None
    for family in families.values():
        plan, text = family.plan(output=output), family.start + "".join(pieces)
        assert gather(plan.parser(), [text]) == gather(plan.parser(), text)


@pytest.mark.parametrize("filler", ["x", " ", "<", '<tool_call>{"a"'])
@pytest.mark.parametrize("start", ["", "<think>", '<tool_call>{"name": "clock", "arguments": {"'])
def test_time_is_linear_in_the_reply(families, start, filler):
    plan = families["qwen3"].plan()

    def seconds(length):
        began = time.process_time()
        gather(plan.parser(), [start, *[filler] * (length // len(filler))])
        return time.process_time() - began

    limit = 24 * seconds(2_000) + 0.05
    assert any(seconds(16_000) < limit for _ in range(3))  # a garbage collection can spoil one


# Thinking


def test_plain_text_passes_through_at_once(families):
    output = StructuredOutputsParams(regex="a+")
    for name, variables in [("hermes", {}), ("qwen3", {"enable_thinking": False})]:
        plan = families[name].plan(tools=[], output=output, template_kwargs=variables)
        assert plan.constraint is output
        assert not plan.markers
        assert plan.parser().push(" <think") == [Content(" <think")]


def test_a_thought_at_the_start_is_reasoning(families):
    qwen = families["qwen3"]
    thought = f"Maybe\n{qwen.write(NOW)}"
    text = f"<think>\n{thought}\n</think>\n\n{qwen.write(PARIS)}"
    assert parse(qwen.plan(), text) == Parsed("", (PARIS,), thought)
    plan = qwen.plan(tools=[])
    assert parse(plan, "\n<think>a</think>\n\nb\n") == Parsed("b\n", (), "a")
    assert parse(plan, " b <think>a</think>") == Parsed(" b <think>a</think>")
    assert parse(plan, "<think>cut o") == Parsed(reasoning="cut o")
    assert parse(plan, "<think>cut\n</thi") == Parsed(reasoning="cut")


def test_a_thought_that_the_prompt_began(families, tiny):
    ernie = families["ernie"].plan(tools=[])
    assert parse(ernie, "a\n</think>\n\n<response>\nb\n</response>\n") == Parsed("b", (), "a")
    prefilled = Tokenizer(locate(str(tiny), None), template("", "<think>Well,"))
    assert parse(plan_chat(prefilled, ASK), " a</think>b") == Parsed("b", (), "a")
    quoting = families["qwen3"].plan([{"role": "user", "content": "What is <think> for?"}])
    assert parse(quoting, "Thought.") == Parsed("Thought.")


@pytest.mark.parametrize(
    "options", [{"tool_choice": "required"}, {"parallel": False}, {"tools": [STRICT]}]
)
def test_a_grammar_allows_a_thought_unless_the_prompt_closed_it(families, options):
    qwen = families["qwen3"]
    text = f"<think>\nA <b>.\n</think>\n\n{qwen.write(PARIS)}"
    assert qwen.allows(qwen.plan(**options), text)
    assert not qwen.allows(qwen.plan(**options), "<think>unfinished")
    closed = qwen.plan(tool_choice="required", template_kwargs={"enable_thinking": False})
    assert not qwen.allows(closed, text)


# Grammars

WRONG = [("weather", {"days": 2}), ("weather", {"city": "a", "days": 0.5}), ("clock", {"a": 1})]


def test_required_allows_only_valid_calls(family):
    plan = family.plan(tool_choice="required")
    assert family.allows(plan, family.start + family.write(PARIS, NOW))
    assert not family.allows(plan, family.start)
    assert not family.allows(plan, family.after_text("Sure.", PARIS))
    for call in [*WRONG, ("other", {})]:
        assert not family.allows(plan, family.start + family.write(call))


def test_a_named_tool_or_no_parallel_calls_allow_one(family):
    named = family.plan(tool_choice=Tool("weather"))
    for plan in [named, family.plan(tool_choice="required", parallel=False)]:
        assert family.allows(plan, family.start + family.write(PARIS))
        assert not family.allows(plan, family.start + family.write(PARIS, PARIS))
    assert not family.allows(named, family.start + family.write(NOW))


def test_auto_is_free_until_a_call_begins(family):
    assert family.plan().constraint is None
    strict, single = family.plan(tools=[STRICT, CLOCK]), family.plan(parallel=False)
    for plan in [strict, single]:
        for text in ["", "No <tool, [TOOL or é.\n", '{"name": "weatherman"}']:
            assert family.allows(plan, family.start + text)
        assert family.allows(plan, family.start + family.write(PARIS))
        assert family.allows(plan, family.after_text("Let me see.\n", PARIS))
        for call in WRONG:
            assert not family.allows(plan, family.start + family.write(call))
            assert not family.allows(plan, family.after_text("Let me see.\n", call))
    assert family.allows(strict, family.start + family.write(PARIS, NOW))
    assert not family.allows(single, family.start + family.write(PARIS, NOW))


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ({"json_object": True}, '{"name": "weather", "x": [1]}'),
        ({"json": record({"name": {"type": "string"}})}, '{"name": "clock"}'),
        ({"json": record({"n": {"type": "integer"}})}, '{"n": 1}'),
        ({"regex": r"\s+[a-z]+\s+"}, "\n\n yes \n"),
        ({"choice": ["a", "b"]}, "b"),
        ({"grammar": 'start: "(" start ")" | "x"'}, "((x))"),
    ],
)
def test_output_with_tools_allows_either_and_is_kept_exactly(family, output, answer):
    output = StructuredOutputsParams(**output)
    for tools in [TOOLS, []]:
        plan = family.plan(tools=tools, output=output)
        assert family.allows(plan, family.answer(answer))
        assert not family.allows(plan, family.answer("?"))
        assert parse(plan, family.answer(answer)) == Parsed(answer)
    plan = family.plan(output=output)
    assert family.allows(plan, family.start + family.write(PARIS))
    assert not family.allows(plan, family.start + family.write(WRONG[0]))
    assert parse(plan, family.start + family.write(PARIS)) == Parsed(calls=(PARIS,))


def test_an_exact_answer_after_a_thought(families):
    qwen = families["qwen3"]
    plan = qwen.plan(output=StructuredOutputsParams(regex="(?s).*"))
    assert qwen.allows(plan, "<think>a</think>\n\n\n b ")
    text = f"<think>a</think>\n\n\n {qwen.write(NOW)} "
    assert parse(plan, text) == Parsed(f"\n {qwen.write(NOW)} ", (), "a")


def test_each_schema_keeps_its_own_definitions(family):
    def tool(name, kind):
        schema = record({"x": {"$ref": "#/$defs/X"}}, **{"$defs": {"X": {"type": kind}}})
        return Tool(name, None, schema, strict=True)

    plan = family.plan(tools=[tool("f", "integer"), tool("g", "boolean")], tool_choice="required")
    assert family.allows(plan, family.start + family.write(("f", {"x": 1}), ("g", {"x": True})))
    assert not family.allows(plan, family.start + family.write(("f", {"x": True})))


def test_optional_arguments_may_be_left_out_in_any_combination(family):
    properties = {key: {"type": "integer"} for key in "abc"}
    for required in ([], ["b"]):
        tool = Tool("f", None, record(properties, required=required))
        plan = family.plan(tools=[tool], tool_choice="required")
        for keys in ["", "a", "b", "c", "ab", "ac", "bc", "abc"]:
            text = family.start + family.write(("f", dict.fromkeys(keys, 1)))
            assert family.allows(plan, text) == set(keys).issuperset(required)


def test_lfm_may_spell_values_as_python_does(families):
    lfm, arguments = families["lfm"], {"a": "'\"\n", "b": True, "c": None}
    kinds = {"a": {"type": "string"}, "b": {"type": "boolean"}, "c": {"type": "null"}}
    plan = lfm.plan(tools=[Tool("f", None, record(kinds), strict=True)])
    text = f"<|tool_call_start|>[f(a={arguments['a']!r}, b=True, c=None)]<|tool_call_end|>"
    assert lfm.allows(plan, text)
    assert parse(plan, text) == Parsed(calls=(("f", arguments),))


def lfm_block(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


@pytest.mark.parametrize(
    "city",
    [
        *["print('hi')", "x = ['a', 'b']", "the dogs', cats", "[g(k='1', z='2')]", "p('\\n')"],
        *["C:\\Users\\new", "C:\\dir\\", r"\bx\b", "a\r\nb", "", "'", ":("],
    ],
)
def test_lfm_strings_as_the_template_writes_them(families, city):
    text = lfm_block(f"weather(city='{city}', days=2), weather(city='{city}')")
    calls = (("weather", {"city": city, "days": 2}), ("weather", {"city": city}))
    assert parse(families["lfm"].plan(), text) == Parsed(calls=calls)


@pytest.mark.parametrize("literal", ["'" * 3 + "😀" + "'" * 3, r'"\ud83d\ude00"', r"'\U0001f600'"])
def test_lfm_literals_and_a_trailing_comma(families, literal):
    text = lfm_block(f"weather(city={literal}, z='y'),")
    calls = (("weather", {"city": "😀", "z": "y"}),)
    assert parse(families["lfm"].plan(), text) == Parsed(calls=calls)


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"enum": ["x", "y\\"]}, "y\\", "z"),
        ({"type": "array", "items": {"type": "string"}}, ["x", "y"], ["x", None]),
        ({"type": ["array", "null"], "items": {"enum": ["x", 1, False]}}, [False, "x"], [True]),
        ({"type": "array", "items": {"type": "boolean"}}, [True], ["x"]),
    ],
)
def test_lfm_enums_and_lists_as_python_prints_them(families, schema, right, wrong):
    lfm = families["lfm"]
    plan = lfm.plan(tools=[Tool("f", None, record({"a": schema}), strict=True)])
    for text in [lfm_block(f"f(a={right!r})"), lfm.write(("f", {"a": right}))]:
        assert lfm.allows(plan, text)
        assert parse(plan, text) == Parsed(calls=(("f", {"a": right}),))
    assert not lfm.allows(plan, lfm_block(f"f(a={wrong!r})"))


@pytest.mark.parametrize("name", ["glm", "xml_thinking"])
@pytest.mark.parametrize("output", [None, StructuredOutputsParams(json_object=True)])
def test_a_line_break_may_precede_a_required_call(families, name, output):
    family, variables = families[name], {"enable_thinking": False}
    plan = family.plan(tool_choice="required", output=output, template_kwargs=variables)
    assert family.allows(plan, "\n" + family.write(PARIS))
    assert parse(plan, "\n" + family.write(PARIS)) == Parsed(calls=(PARIS,))


def test_ernie_may_space_its_tags_in_several_ways(families):
    ernie = families["ernie"]
    plan = ernie.plan(output=StructuredOutputsParams(regex=r"\na"))
    calls = f"\n{ernie.write(PARIS)}\n\n\n{ernie.write(NOW)}\n"
    for text, parsed in [("<response>\n\na", Parsed("\na")), (calls, Parsed("", (PARIS, NOW)))]:
        assert ernie.allows(plan, f"</think>\n{text}")
        assert parse(plan, f"</think>\n{text}") == parsed


def test_a_schema_that_cannot_be_compiled(family):
    unique = record({"x": {"type": "array", "uniqueItems": True}})
    dangling = record({"x": {"$ref": "#/nowhere"}})
    for schema in [unique, dangling]:
        plan = family.plan(tools=[Tool("f", None, schema)], tool_choice="required")
        assert family.allows(plan, family.start + family.write(("f", {"x": [1, 2]})))
        assert family.allows(plan, family.start + family.write(("f", {}))) == (schema is dangling)
        with pytest.raises(OptionError, match="'f' cannot be enforced") as caught:
            family.plan(tools=[Tool("f", None, schema, strict=True)])
        assert caught.value.option == "tools"


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_whatever_the_grammar_allows_parses_as_valid_calls(family, choice):
    properties = {
        "text": {"type": "string"},
        "unit": {"enum": ["c", "1", ""]},
        "maybe": {"type": ["string", "null"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    }
    plan = family.plan(tools=[Tool("f", None, record(properties), True)], tool_choice=choice)
    for seed in range(8):
        parsed = gather(plan.parser(), [family.wander(plan, seed)])
        assert choice == "auto" or (parsed.calls and not parsed.content)
        for _, text in parsed.calls:
            arguments = json.loads(text)
            assert list(arguments) == list(properties)
            assert isinstance(arguments["text"], str)
            assert arguments["unit"] in ("c", "1", "")
            assert isinstance(arguments["maybe"], str | None)
            assert arguments["code"].isdigit()


def test_a_random_model_makes_the_call_that_it_must(tiny):
    tool = Tool("f", None, record({"on": {"type": "boolean"}}))
    plan = plan_chat(Tokenizer(locate(str(tiny), None)), ASK, tools=[tool], tool_choice=tool)
    params = SamplingParams(max_tokens=100, seed=1, structured_outputs=plan.constraint)
    [result] = LLM(str(tiny)).generate(plan.prompt, params)
    assert parse(plan, result.outputs[0].text).calls in [
        (("f", {"on": on}),) for on in (True, False)
    ]


# Prompts


def past_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    *ASK,
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "I wonder.",
        "tool_calls": [
            past_call("call_long_and_first", "weather", '{"city": "Oslo"}'),
            past_call("b", "clock", ""),
        ],
    },
    {"role": "tool", "tool_call_id": "call_long_and_first", "content": "Frost."},
    {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "Noon."}]},
    {"role": "assistant", "content": "It is cold.", "tool_calls": []},
    {"role": "user", "content": "Thanks."},
]


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_the_whole_conversation_reaches_the_prompt(family, tools):
    before = json.dumps(HISTORY)
    prompt = family.plan(HISTORY, tools).prompt
    places = [prompt.index(text) for text in ["Be brief.", "Oslo", "Frost.", "Noon.", "Thanks."]]
    assert places == sorted(places)
    assert '\\"' not in prompt
    assert ("The forecast" in prompt) == bool(tools)
    assert json.dumps(HISTORY) == before


def test_what_each_family_demands_of_a_conversation(families):
    for name in ("qwen3", "ernie"):
        assert families[name].plan(HISTORY).prompt.count("I wonder.") == 1
    llama = families["llama"].plan(HISTORY, []).prompt
    assert llama.index("Oslo") < llama.index("Frost.") < llama.index("clock")
    mistral = families["mistral"].plan(HISTORY).prompt
    assert [mistral.count(f"c0000000{number}") for number in (0, 1)] == [2, 2]
    lfm = families["lfm"]
    assert lfm.write(("weather", {"city": "Oslo"}), NOW) in lfm.plan(HISTORY).prompt
    generic = families["generic"].plan(HISTORY).prompt
    assert "user\nThe result of weather is: Frost.\nThe result of clock is: Noon.\n" in generic
    interrupted = families["generic"].plan([*HISTORY[:5], HISTORY[6]]).prompt
    assert interrupted.count("<|im_start|>user") == 2


@pytest.mark.parametrize("system", ["{{ raise_exception('no system') }}", ""])
def test_a_template_without_a_system_role_still_gets_the_tools(tiny, system):
    source = (
        "{% for turn in messages %}{% if turn.role == 'system' %}" + system + "{% else %}"
        "({{ turn.role }}){{ turn.content }}{% endif %}{% endfor %}"
    )
    prompt = plan_chat(Tokenizer(locate(str(tiny), None), source), HISTORY[:2], tools=TOOLS).prompt
    assert prompt.count("(user)") == 1
    assert prompt.index("Be brief.") < prompt.index("The forecast") < prompt.index("Is it warm?")


def test_a_broken_past_call_is_shown_and_not_refused(families):
    turn = {"role": "assistant", "tool_calls": [past_call("a", "weather", '{"city": "Os')]}
    assert "Os" in families["glm"].plan([*ASK, turn]).prompt


def test_past_reasoning_goes_by_the_name_that_the_template_uses(tiny):
    source = "{% for message in messages %}{{ message.thinking }}{% endfor %}"
    assert plan_chat(Tokenizer(locate(str(tiny), None), source), HISTORY).prompt == "I wonder."


def test_template_variables_may_have_the_names_of_python_parameters(tiny):
    tokenizer = Tokenizer(locate(str(tiny), None), "{{ tokenizer }}{{ variables }}")
    variables = {"self": 0, "tokenizer": 1, "variables": 2}
    assert plan_chat(tokenizer, ASK, template_kwargs=variables).prompt == "12"


@pytest.mark.parametrize(
    ("options", "option"),
    [
        ({"tools": [CLOCK, CLOCK]}, "tools"),
        ({"tools": [Tool('a"b')]}, "tools"),
        ({"tools": [Tool("f", "\ud800")]}, "tools"),
        ({"tools": [Tool("f", None, {"type": "string"})]}, "tools"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": Tool("other")}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"template_kwargs": {"tools": []}}, "chat_template_kwargs"),
    ],
)
def test_bad_options_are_named(families, options, option):
    with pytest.raises(OptionError) as caught:
        families["hermes"].plan(**options)
    assert caught.value.option == option


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "tool_calls": "weather"},
        {"role": "assistant", "tool_calls": [{"function": {}}]},
        {"role": "assistant", "tool_calls": [past_call("a", "f", 3)]},
        {"role": "tool", "tool_call_id": [], "content": ""},
    ],
)
def test_bad_messages_are_named(families, turn):
    with pytest.raises(PromptError, match=r"messages\[1\]"):
        families["hermes"].plan([*ASK, turn])


KEYWORDS = st.sampled_from(
    ["a", "type", "properties", "required", "$ref", "enum", "anyOf", "additionalProperties"]
)
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, False, 1, "", "string", "object", "#", "#/properties/a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=8,
)


@given(schema=st.dictionaries(KEYWORDS, JSON_VALUES, max_size=3), nested=st.booleans())
@pytest.mark.parametrize("name", ["glm", "xml", "lfm"])
def test_any_schema_works_or_is_refused(families, name, schema, nested):
    family = families[name]
    tool = Tool("f", None, {"properties": {"a": schema}} if nested else schema)
    try:
        plan = family.plan(tools=[tool], tool_choice="required")
    except OptionError as error:
        assert error.option == "tools"
        return
    assert family.constraint(plan).allowed([], []).any()
    [(_, arguments)] = gather(plan.parser(), [family.write(("f", {"a": 1}))]).calls
    assert json.loads(arguments) in [{"a": 1}, {"a": "1"}]


def test_free_text_does_not_take_the_line_break_ahead_of_a_thought(families):
    glm = families["glm"]
    assert glm.allows(glm.plan(tools=[STRICT]), "\n<think>Hm.</think>\n" + glm.write(PARIS))
