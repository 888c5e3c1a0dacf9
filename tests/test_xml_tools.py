"""What is particular to calls in the XML form. `test_tools.py` has what all formats must do."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError
from forerun.models.source import locate
from forerun.text import Tokenizer
from forerun.text.tools import Tool, plan_chat
from live_server import WEATHER, XML, dictate, prompts_seen, serve
from test_tools import (
    ASK,
    CLOCK,
    HISTORY,
    NOW,
    PARIS,
    STRICT,
    WRONG,
    XML_CALL,
    Parsed,
    families,  # noqa: F401
    gather,
    parse,
    past_call,
    record,
    template,
    xml_call,
)

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DEFINITIONS = {
    "text": STRING,
    "alias": {"$ref": "#/$defs/text"},
    "tree": {"anyOf": [INTEGER, {"type": "array", "items": {"$ref": "#/$defs/tree"}}]},
}
CALL = xml_call(*PARIS)


@pytest.fixture
def xml(families):  # noqa: F811
    return families["xml"]


@pytest.fixture
def thinker(families):  # noqa: F811
    return families["xml_thinking"]


def plan_for(xml, schema, strict):
    tool = Tool("f", None, record({"x": schema}, **{"$defs": DEFINITIONS}), strict)
    return xml.plan(tools=[tool])


def call_with(text):
    return xml_call("f", {"x": text})


def value_in(plan, text):
    [(_, arguments)] = parse(plan, call_with(text)).calls
    return json.dumps(arguments["x"])  # which tells 1 from True


# Values


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "texts", "values"),
    [
        (STRING, ["1", "null", '"a"', '{"a": 1}', "", " a ", "\n\na\n", "<b>a > b</b>"], None),
        (STRING, ["<parameter>a</parameter><b/>", "a</parameter> ", "\n</function>"], None),
        ({"$ref": "#/$defs/alias"}, ["1", "True"], None),
        ({"allOf": [{"$ref": "#/$defs/text"}]}, ["1"], None),
        (INTEGER, ["-12"], [-12]),
        ({"type": "number"}, ["1", "1.5"], [1, 1.5]),
        ({"type": "boolean"}, ["true", "True", "false", "False"], [True, True, False, False]),
        ({"type": ["integer", "null"]}, ["null", "None", "1"], [None, None, 1]),
        ({"anyOf": [STRING, NULL]}, ["None", "null", "1", '"a"'], [None, None, "1", '"a"']),
        ({"type": ["string", "integer"]}, ["1", "1.5", "True"], [1, "1.5", "True"]),
        ({"enum": ["1", 2, "", "a\nb"]}, ["1", "2", "", "a\nb"], ["1", 2, "", "a\nb"]),
        ({"anyOf": [{"enum": ["None"]}, NULL]}, ["None", "null"], ["None", None]),
        ({"$ref": "#/$defs/tree"}, ["[1, [2]]"], [[1, [2]]]),
        (record({"a": STRING}), [r'{"a": "\n</parameter>\n"}'], [{"a": "\n</parameter>\n"}]),
        ({}, ["1", "one", "[true]", "[1"], [1, "one", [True], "[1"]),
    ],
)
def test_values_are_typed_by_the_schema(xml, schema, texts, values, strict):
    plan = plan_for(xml, schema, strict)
    for text, value in zip(texts, values or texts, strict=True):
        assert value_in(plan, text) == json.dumps(value)
        assert not strict or xml.allows(plan, call_with(text))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (INTEGER, "three", "three"),
        (INTEGER, " 3 ", 3),
        ({"type": "number"}, "NaN", "NaN"),
        ({"const": True}, "False", False),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
        ({"type": "object"}, "{1, 2}", "{1, 2}"),
        ({"type": "array"}, "[" * 300, "[" * 300),
        ({"type": "string", "pattern": "^[0-9]+$"}, "12", "12"),
        ({"enum": ["a", "b"]}, "c", "c"),
    ],
)
def test_what_the_grammar_forbids_is_read_as_well_as_it_can_be(xml, schema, text, value):
    assert value_in(plan_for(xml, schema, False), text) == json.dumps(value)
    assert not xml.allows(plan_for(xml, schema, True), call_with(text))


def test_a_string_with_limits_is_quoted_under_a_grammar(xml):
    plan = plan_for(xml, {"anyOf": [{"type": "string", "maxLength": 4}, NULL]}, True)
    for text, value in [('"null"', "null"), ("None", None)]:
        assert xml.allows(plan, call_with(text))
        assert value_in(plan, text) == json.dumps(value)
    assert not xml.allows(plan, call_with('"longer"'))


def test_keys_that_the_schema_does_not_list(xml):
    texts = Tool("f", None, {"additionalProperties": STRING})
    assert parse(xml.plan(tools=[texts]), call_with("1")).calls == (("f", {"x": "1"}),)
    plan = xml.plan(tools=[Tool("f", None, {"type": "object"})], tool_choice="required")
    call = ("f", {"a b": 1, "c": "d"})
    assert xml.allows(plan, xml_call(*call))
    assert parse(plan, xml_call(*call)) == Parsed(calls=(call,))
    with pytest.raises(OptionError, match="plain list of properties"):
        xml.plan(tools=[Tool("f", None, record({"a>b": STRING}), strict=True)])


PIECES = ["\n", "</parameter>", "</function>", "<parameter=x>", "1", ".5", "None", '"', "[", "]"]


@pytest.mark.parametrize(
    ("schema", "kinds"),
    [
        (STRING, str),
        ({"type": ["string", "integer"]}, str | int),
        ({"anyOf": [STRING, {"$ref": "#/$defs/tree"}]}, str | int | list),
    ],
)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=6))
def test_the_parser_ends_a_value_where_the_grammar_does(families, schema, kinds, pieces):  # noqa: F811
    xml, text = families["xml"], call_with("".join(pieces))
    plan = plan_for(xml, schema, True)
    if xml.allows(plan, text):
        [(_, arguments)] = gather(plan.parser(), text).calls
        [value] = json.loads(arguments).values()
        assert isinstance(value, kinds)
        assert kinds is not str or value == "".join(pieces)


def test_a_missing_closing_tag_swallows_nothing(xml):
    for text in [CALL.replace("</parameter>\n", "", 1), CALL.replace("</parameter>\n", "")]:
        assert parse(xml.plan(), f"{text}\n{CALL}") == Parsed(calls=(PARIS, PARIS))
    call = ("weather", {"city": "a</parameter>\n<parameter\n<parameter=city>\n<parameter=z>"})
    assert parse(xml.plan(), xml_call(*call)) == Parsed(calls=(call,))


def test_a_closing_tag_may_share_the_last_line_of_a_string(xml):
    plan, text = xml.plan(tools=[STRICT]), CALL.replace("Paris\n", "Paris")
    assert xml.allows(plan, text)
    assert parse(plan, text) == Parsed(calls=(PARIS,))


def test_a_thought_may_go_on_after_a_call(thinker):
    plan, text = thinker.plan(), f"Hm.\n{CALL}\nMore."
    assert parse(plan, f"{text}\n</think>\n\nSo.") == Parsed("So.", (PARIS,), "Hm.\n\nMore.")
    for ending in ["", "</thi", "<think>"]:
        assert parse(plan, text + ending) == Parsed("More.", (PARIS,), "Hm.")


def test_markup_that_is_cut_off_is_not_content(xml):
    for ending in ["</param", "</parameter>\n<para", "</parameter>\n</func"]:
        parsed = parse(xml.plan(), f"<function=weather>\n<parameter=city>\nParis\n{ending}")
        assert (parsed.content, parsed.calls[0][1].rstrip('"')) == ("", '{"city": "Paris')


# Blocks and thoughts


def test_a_call_without_its_outer_tag_is_enforced_too(xml):
    plan = xml.plan(tools=[STRICT])
    right, wrong = (f"So:\n{xml_call(*it)}".replace("<tool_call>", "") for it in (PARIS, WRONG[0]))
    assert xml.allows(plan, right)
    assert not xml.allows(plan, wrong)
    assert parse(plan, right) == Parsed("So:", (PARIS,))


@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
def test_calls_may_be_spaced_as_any_template_does(xml, gap):
    plan = xml.plan(tool_choice="required")
    assert xml.allows(plan, f"{CALL}{gap}{CALL}{gap}")
    assert parse(plan, f"{CALL}{gap}{CALL}{gap}") == Parsed(calls=(PARIS, PARIS))


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required"},
        {"tool_choice": STRICT},
        {"parallel": False},
        {"tools": [STRICT, CLOCK]},
        {"output": StructuredOutputsParams(json_object=True)},
    ],
)
def test_a_call_ends_the_thought(thinker, options):
    plan = thinker.plan(**options)
    for thought in ["I <must> ask.\n", "I <must> ask.\n</think>\n\n"]:
        assert thinker.allows(plan, thought + CALL)
        assert parse(plan, thought + CALL) == Parsed("", (PARIS,), "I <must> ask.")
        assert thinker.allows(plan, f"{thought}{CALL}\n{CALL}") == plan.layout.many_calls
    assert not thinker.allows(plan, f"Hm.{xml_call(*WRONG[0])}</think>\n\n{CALL}")
    assert not thinker.allows(plan, "Hm.")


def test_a_thought_without_a_grammar(thinker):
    plan = thinker.plan()
    text = f"Hm.\n{CALL}\n{xml_call(*NOW)}\n</think>\n\nWait."
    assert parse(plan, text) == Parsed("Wait.", (PARIS, NOW), "Hm.")
    spoken = "Use <tool_call> and <function=clock></function>?"
    assert parse(plan, f"{spoken}</think>No.") == Parsed("No.", (), spoken)
    no_tools = thinker.plan(tool_choice="none")
    assert parse(no_tools, f"{CALL}</think>No.") == Parsed("No.", (), CALL)


def test_thinking_can_be_switched_off(thinker):
    plan = thinker.plan(tool_choice="required", template_kwargs={"enable_thinking": False})
    assert thinker.allows(plan, CALL)
    assert not thinker.allows(plan, f"Hm.{CALL}")
    free = thinker.plan(template_kwargs={"enable_thinking": False})
    assert parse(free, f"So:\n\n{CALL}") == Parsed("So:", (PARIS,))


# Prompts


@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
def test_an_answer_follows_a_thought_as_in_the_template(tiny, gap):
    source = template(XML_CALL, "<think>", "{{ " + json.dumps(f"</think>{gap}") + " }}")
    output = StructuredOutputsParams(regex=r"\na")
    plan = plan_chat(Tokenizer(locate(str(tiny), None), source), ASK, output=output)
    assert parse(plan, f"Hm.</think>{gap}\na") == Parsed("\na", (), "Hm.")


def test_a_past_call_reads_back_as_it_was(xml):
    arguments = {"a": "1\n", "b": True, "c": None, "d": {"e": ["é", False]}, "f": 0.5}
    tool = Tool("f", None, record({"a": STRING}))
    turn = {"role": "assistant", "tool_calls": [past_call("a", "f", json.dumps(arguments))]}
    plan = xml.plan([*ASK, turn], [tool])
    assert parse(plan, plan.prompt.split("(assistant)")[1]).calls == (("f", arguments),)


def test_system_messages_are_joined_for_a_template_that_takes_one(tiny, xml):
    check = "{{ raise_exception('only first') if turn.role == 'system' and loop.index0 }}"
    tokenizer = Tokenizer(locate(str(tiny), None), template(XML_CALL, extra=check))
    system = {"role": "system", "content": "Be kind."}
    assert "(system)Be kind.\n\nBe brief.(user)" in plan_chat(tokenizer, [system, *HISTORY]).prompt
    assert xml.plan([system, *HISTORY]).prompt.count("(system)") == 2
    assert plan_chat(tokenizer, [*ASK, system]).prompt.endswith("\n\nBe kind.(assistant)")


# The server

OSLO = ("weather", {"city": "Oslo"})
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def served(tiny):
    with serve(tiny, chat_template=XML) as served:
        yield served


def test_chat_streams_calls_that_end_a_thought(served, monkeypatch):
    dictate(monkeypatch, f"Hm.\n{xml_call(*OSLO)}\n{xml_call(*OSLO)}")
    [whole] = served.chat(tools=CHAT_TOOLS).choices
    assert (whole.finish_reason, whole.message.reasoning_content) == ("tool_calls", "Hm.")
    streamed = ["", ""]
    for chunk in served.chat(tools=CHAT_TOOLS, stream=True):
        for call in chunk.choices[0].delta.tool_calls or ():
            streamed[call.index] += call.function.arguments or ""
    assert streamed == [call.function.arguments for call in whole.message.tool_calls]
    assert streamed == [json.dumps(OSLO[1])] * 2


def test_a_random_model_makes_a_required_call_and_sees_it_again(served, monkeypatch):
    options = {"tools": [{"type": "function", **WEATHER}], "reasoning": {"effort": "none"}}
    [call] = served.respond(tool_choice="required", parallel_tool_calls=False, **options).output
    arguments = json.loads(call.arguments)
    assert arguments in [{"city": "Oslo"}, {"city": "Lima"}]
    prompts = prompts_seen(monkeypatch)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Frost."}
    served.respond([*ASK, call, result], max_output_tokens=1, **options)
    assert xml_call("weather", arguments) in prompts[0]
