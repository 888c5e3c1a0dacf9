"""Instructions, effort, past thoughts and prefilled replies, on their way to a template."""

from typing import get_args

import pytest
from transformers import AutoTokenizer

from forerun.config import StructuredOutputsParams
from forerun.errors import OptionError, PromptError
from forerun.text.tools import Effort, plan_chat
from test_channel_tools import FINAL, Model
from test_channel_tools import TEMPLATES as CHANNELS
from test_controls import load, said
from test_tools import ASK, CLOCK, HERMES_CALL, NOW, TEMPLATES, Parsed, parse, template
from tiny_models import CHATML, write_tiny_tokenizer

EACH = "{% for turn in messages %}"
TURN = "({{ turn.role }}){{ turn.content }}"
LATER = "turn.role in ('system', 'developer') and not loop.first"
INSTRUCTED = {
    "takes any": EACH + TURN + "{% endfor %}{# developer #}",
    "raises": EACH + "{{ raise_exception('') if " + LATER + " }}" + TURN + "{% endfor %}",
    "drops": EACH + "{% if not (" + LATER + ") %}" + TURN + "{% endif %}{% endfor %}",
    "keeps the last": (
        "{% set all = messages | selectattr('role', 'eq', 'system') | list %}"
        "{% for turn in all[-1:] + messages | rejectattr('role', 'eq', 'system') | list %}"
        + TURN
        + "{% endfor %}"
    ),
    "only speaks of developers": (
        EACH + "{% if turn.role[0] != 'd' and not (" + LATER + ") %}" + TURN + "{% endif %}"
        "{% endfor %}"
    ),
}
YES = StructuredOutputsParams(choice=[" yes"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def plan(folder):
    return lambda source, *rest, **options: plan_chat(load(folder, source), *rest, **options)


@pytest.fixture
def continued(plan):
    def continued(source, text, **options):
        messages = [*ASK, said(text, "assistant")]
        return plan(source, messages, continue_final_message=True, **options)

    return continued


@pytest.mark.parametrize("kind", INSTRUCTED)
def test_no_instruction_is_lost(plan, kind):
    start = [said("S", "system"), said("D", "developer"), said("a"), said("b")]
    later = [said("c", "assistant"), said("E", "developer"), said("d")]
    first, second = (plan(INSTRUCTED[kind], it).prompt for it in (start, start + later))
    if kind == "takes any":
        assert second == "(system)S(developer)D(user)a(user)b(assistant)c(developer)E(user)d"
    else:
        assert second == "(system)S\n\nD(user)a(user)b(assistant)c(user)E\n\nd"
        assert plan(INSTRUCTED[kind], start[1:]).prompt.endswith(")D(user)a(user)b")
    assert second.startswith(first)


@pytest.mark.parametrize("name", ["reasoning_effort", "thinking_effort", "reasoning_strength"])
def test_every_effort_reaches_the_template(plan, name):
    source = "{{ " + name + " }} {{ enable_thinking }} {{ thinking }}"
    switches = {"none": "False False", "medium": " "}
    for effort in get_args(Effort):
        expected = f"{effort} {switches.get(effort, 'True True')}"
        assert plan(source, ASK, effort=effort).prompt == expected
    assert plan(source, ASK).prompt == "  "
    own = {"reasoning_effort": "mine", "thinking": False}
    assert plan(source, ASK, effort="high", template_kwargs=own).prompt == "mine False False"


def test_a_template_gets_the_nearest_effort_that_it_takes(plan):
    source = (
        "{% set level = reasoning_effort | default('low') %}"
        "{{ level if level in ('low', 'high') and messages[0].content else raise_exception('no') }}"
    )
    levels = [plan(source, ASK, effort=effort).prompt for effort in get_args(Effort)]
    assert levels == ["low"] * 4 + ["high"] * 3
    with pytest.raises(PromptError, match="rejected the conversation: no"):
        plan(source, [said("")], effort="max")
    levels = [plan(CHANNELS["harmony"], ASK, effort=it).prompt for it in get_args(Effort)]
    assert [it[7] for it in levels] == list("lllmhhh")


def test_a_request_overrides_the_default_variables(folder):
    tokenizer = load(folder, "{{ reasoning_effort }} {{ enable_thinking }}")
    tokenizer.template.default_kwargs = {"reasoning_effort": "low", "enable_thinking": False}
    assert tokenizer.render_chat(ASK) == plan_chat(tokenizer, ASK).prompt == "low False"
    assert plan_chat(tokenizer, ASK, effort="high").prompt == "high True"


def test_a_switch_overrides_the_default_under_its_other_name(folder):
    tokenizer = load(folder, "{{ thinking }}")
    tokenizer.template.default_kwargs = {"enable_thinking": False, "thinking": False}
    assert plan_chat(tokenizer, ASK, template_kwargs={"enable_thinking": True}).prompt == "True"


@pytest.mark.parametrize(
    "source",
    [
        *(TEMPLATES[name] for name in ("qwen3", "ernie")),
        *(CHANNELS[name] for name in ("harmony", "gemma")),
        CHANNELS["mistral"].replace(TURN, "{{ turn.reasoning_content }}" + TURN),
        EACH + "{{ turn.reasoning }}{% endfor %}",
    ],
    ids=len,
)
def test_a_past_thought_has_either_name_and_is_written_once(plan, source):
    def prompt(**fields):
        return plan(source, [*ASK, said(None, "assistant", **fields), *ASK]).prompt

    expected = prompt(reasoning_content="Hm.")
    assert expected.count("Hm.") == 1
    assert prompt(reasoning="Hm.") == prompt(reasoning="Hm.", reasoning_content="") == expected
    assert prompt(reasoning="Other.", reasoning_content="Hm.") == expected


@pytest.mark.parametrize("source", [CHATML, CHATML.replace("content", "content | trim")], ids=len)
@pytest.mark.parametrize("text", ["It is", " It is \n", "Is it warm?", "assistant"])
def test_a_prefill_is_that_of_transformers(folder, continued, source, text):
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [*ASK, said(text, "assistant")],
        chat_template=source,
        continue_final_message=True,
        tokenize=False,
    )
    assert continued(source, text).prompt == expected


def test_an_empty_prefill_keeps_the_templates_own_space(plan, continued):
    source = CHATML.replace("content", "content | trim") + "{# </think> #}"
    for text in "", "\n":
        assert continued(source, text).prompt == plan(source, ASK).prompt
        assert parse(continued(source, text), "<think>Hm.</think>Yes") == Parsed("Yes", (), "Hm.")


@pytest.mark.parametrize("text", ["It is", "<think>Hm.</think>It is", "The tag <think> is"])
@pytest.mark.parametrize("name", ["qwen3", "ernie", "glm_compact", "xml_thinking"])
def test_a_begun_answer_goes_on_as_content(continued, name, text):
    plan = continued(TEMPLATES[name], text, tools=[CLOCK])
    assert plan.prompt.endswith(f"(assistant){text}")
    assert parse(plan, " warm") == Parsed(" warm")


@pytest.mark.parametrize(
    "ending", ["", "<think>\n", "<think>\n\n</think>\n\n", "</think>"], ids=repr
)
def test_a_begun_thought_goes_on_as_reasoning(folder, continued, ending):
    source = template(HERMES_CALL, ending, "{{ '<think></think>' if loop.index0 }}")
    plan = continued(source, "<think>Let me", tools=[CLOCK], tool_choice="required")
    assert plan.prompt.endswith("Is it warm?(assistant)<think>Let me")
    reply = ' see</think>\n\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    assert parse(plan, reply) == Parsed("", (NOW,), " see")
    assert Model("hermes", folder, source).allows(plan, reply)


@pytest.mark.parametrize(
    ("name", "begun", "closing"),
    [("gemma", "<|channel>thought\nLet", "<channel|>"), ("mistral", "[THINK]Let", "[/THINK]")],
)
def test_a_thought_in_other_tags_goes_on(continued, name, begun, closing):
    plan = continued(CHANNELS[name], begun, effort="none")
    assert plan.prompt.endswith(f"(assistant){begun}")
    assert parse(plan, f" me{closing}Yes") == Parsed("Yes", (), " me")


def test_a_template_may_put_the_prefill_in_a_thought(continued):
    source = EACH + "{{ '<think>' if loop.index0 }}{{ turn.content }}{% endfor %}"
    assert parse(continued(source, "Let"), " me</think>Yes") == Parsed("Yes", (), " me")


def test_a_framed_answer_goes_on_without_its_opening(folder, continued):
    harmony = CHANNELS["harmony"].replace("<|message|>{{", FINAL + "{{")
    for source, text in (harmony, "<think>It is"), (TEMPLATES["ernie"], "It is"):
        plan = continued(source, text, tools=[CLOCK], output=YES)
        assert plan.prompt.endswith(text)
        assert Model("framed", folder, source).allows(plan, " yes")
        assert parse(plan, " yes") == Parsed(" yes")


def test_what_cannot_be_continued(plan, continued):
    with pytest.raises(OptionError, match="already begun"):
        continued(CHATML, "It is", tools=[CLOCK], tool_choice="required")
    with pytest.raises(PromptError, match="leaves out"):
        continued("{{ messages[0].content }}", "It is")
    call = said("", "assistant", tool_calls=[{"function": {"name": "clock"}}])
    for last, reason in (call, "has tool_calls"), (said("S", "system"), "only an assistant's"):
        with pytest.raises(PromptError, match=reason):
            plan(CHATML, [*ASK, last], continue_final_message=True)
    assert plan(CHATML, ASK, continue_final_message=True).prompt.endswith("user\nIs it warm?")
