"""A budget ends a thought in every format, at the same token with drafts and without."""

import dataclasses

import pytest

from forerun import LLM, SamplingParams
from forerun.config import StructuredOutputsParams
from forerun.outputs import Delta
from forerun.sampling.sampler import Biases, Sampler
from forerun.sampling.thinking import ThinkingBudget
from forerun.text.tools import plan_chat
from harness import assert_idle, chain, plain_llm, script, tree
from test_channel_tools import FINAL, NEXT
from test_channel_tools import TAGS as CHANNEL_TAGS
from test_channel_tools import TEMPLATES as CHANNELS
from test_controls import load, said
from test_tools import ASK, CLOCK, TAGS, TEMPLATES, gather
from tiny_models import EOS_ID, TOKENIZER_SIZE, write_tagged_tokenizer, write_tiny_llama

ALL_TAGS = list(dict.fromkeys(TAGS + CHANNEL_TAGS))
ANALYSIS = "<|channel|>analysis<|message|>"
# A template, what a reply has to write to be in a thought, and what closes that.
FORMATS = {
    "qwen3": (TEMPLATES["qwen3"], "<think>", "</think>"),
    "ernie": (TEMPLATES["ernie"], "", "</think>"),
    "glm": (TEMPLATES["glm"], "\n<think>", "</think>"),
    "xml": (TEMPLATES["xml_thinking"], "", "</think>"),
    "deepseek": (CHANNELS["deepseek_bare"], "<think>", "</think>"),
    "gemma": (CHANNELS["gemma"], "<|channel>thought", "<channel|>"),
    "mistral": (CHANNELS["mistral"], "[THINK]", "[/THINK]"),
    "harmony": (CHANNELS["harmony"], ANALYSIS, "<|end|>"),
}
SHAPES = {
    "free": {},
    "call": {"tools": [CLOCK], "tool_choice": CLOCK},
    "output": {"output": StructuredOutputsParams(choice=["yes"])},
}


@pytest.fixture(scope="module", params=["special", "ordinary", "spelled"])
def folder(request, tmp_path_factory):
    """The tags are special tokens, other added tokens, or several tokens of text each."""
    tags = [] if request.param == "spelled" else ALL_TAGS
    folder = tmp_path_factory.mktemp(request.param)
    write_tiny_llama(folder, vocab_size=TOKENIZER_SIZE + len(tags), max_position_embeddings=1024)
    return write_tagged_tokenizer(folder, tags, request.param)


def spelled(tokenizer, ids):
    return b"".join(map(tokenizer.spelling, ids)).decode()


def obeyed(folder, name, budget, wish, prompt=None):
    """The reply of a model that writes `wish`, but for the tokens that the budget puts in."""
    tokenizer = load(folder, FORMATS[name][0])
    tokens = tokenizer.encode(prompt or plan_chat(tokenizer, ASK).prompt)
    start, left = len(tokens), tokenizer.encode(wish)
    thinking = ThinkingBudget.of(tokenizer, tokenizer.size, tokens, budget)
    sampler = Sampler(SamplingParams(), start, Biases({}, ()), thinking)
    while left:
        if forced := sampler.draw_for(0, 0, tokens, ()).adjustments:
            tokens.append(int.from_bytes(forced.allowed.tobytes(), "little").bit_length() - 1)
        else:
            tokens.append(left.pop(0))
    return spelled(tokenizer, tokens[start:])


@pytest.mark.parametrize("name", FORMATS)
def test_the_thought_ends_at_the_budget(folder, name):
    _, opening, closing = FORMATS[name]
    used = len(load(folder).encode(opening))
    for budget in range(used + 5):
        kept = max(budget - used, 0)
        expected = opening + "X" * kept + closing + "X" * (5 - kept)
        assert obeyed(folder, name, budget, opening + "X" * 5) == expected


@pytest.mark.parametrize("name", FORMATS)
def test_a_thought_that_is_ending_is_left_alone(folder, name):
    _, opening, closing = FORMATS[name]
    wish = f"{opening}XX{closing}Y<think>{'Y' * 9}"
    for budget in range(len(load(folder).encode(opening)) + 3, 40):
        assert obeyed(folder, name, budget, wish) == wish


@pytest.mark.parametrize("wish", ["XXXX", "\n" * 40 + "X", "X<think>XXXX", "<thing>XXXX"])
def test_a_reply_with_no_thought_is_left_alone(folder, wish):
    for budget in 0, 3:
        assert obeyed(folder, "qwen3", budget, wish) == wish


def test_a_character_is_not_cut(folder):
    for budget in range(1, 5):
        assert obeyed(folder, "ernie", budget, "🦊X") == "🦊</think>X"


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("Assistant: <think>Let me", True),
        ("<|im_start|>assistant\n<think>\nLet me", True),
        ("<think>a</think>b\n<think>", True),
        ("<think>\n\n</think>\n\n", False),
        ("User: What is <think> for?\nAssistant:", False),
        ("<think></think>The tag <think> is", False),
        ("<|im_start|>user\n<think><|im_end|><|im_start|>assistant\n", False),
    ],
)
def test_a_prompt_may_open_the_thought(folder, prompt, is_open):
    assert obeyed(folder, "qwen3", 1, "XX", prompt) == ("X</think>X" if is_open else "XX")


def test_a_prefilled_thought_has_the_budget_too(folder):
    messages = [*ASK, said("[THINK]Let me", "assistant")]
    plan = plan_chat(load(folder, CHANNELS["mistral"]), messages, continue_final_message=True)
    prompt = plan.prompt.replace("(assistant)", "<|im_start|>")
    assert obeyed(folder, "mistral", 1, "XX", prompt) == "X[/THINK]X"


def test_a_call_that_ends_a_thought_is_not_broken(folder):
    wish = "X<tool_call>\n<function=clock>\n</function>\n</tool_call>"
    for budget in range(2, 40):
        assert obeyed(folder, "xml", budget, wish) == wish
    assert "</think>" in obeyed(folder, "xml", 20, "<tool_call>" + "X" * 30)


def test_harmony_cannot_think_again(folder):
    first, second = ANALYSIS + "XX", NEXT + ANALYSIS
    encode, answer = load(folder).encode, f"<|start|>assistant{FINAL}YY"
    used = len(encode(first + second))
    for budget in range(len(encode(first)) + 1, used + 3):
        kept = max(budget - used, 0)
        expected = f"{first}{second}{'X' * kept}<|end|>{'X' * (3 - kept)}{answer}"
        assert obeyed(folder, "harmony", budget, f"{first}{second}XXX{answer}") == expected


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", FORMATS)
def test_the_engine_with_drafts_and_grammars(folder, name, shape):
    source, opening, closing = FORMATS[name]
    (folder / "chat_template.jinja").write_text(source)
    plain = plain_llm(folder)
    tokenizer = plain._driver.processor.tokenizer
    plan = plan_chat(tokenizer, ASK, **SHAPES[shape])
    begun = tokenizer.encode(opening)  # which a random model would never write
    letters = tokenizer.encode("UVWXYZ")

    def run(llm, budget):
        params = SamplingParams(
            seed=1,
            logprobs=1,
            max_tokens=160 if plan.constraint else 50,
            logit_bias=dict.fromkeys(letters, 40) | {EOS_ID: 20, tokenizer.token_id("}"): 20},
            structured_outputs=plan.constraint,
            thinking_token_budget=budget,
        )
        prompt = {"prompt_token_ids": tokenizer.encode(plan.prompt)}
        request = llm._driver.processor.prepare(prompt, params, plan.markers)
        prior = Delta(0, 0, begun, "", None, None, None, [], [])
        deltas = list(llm._driver.run([dataclasses.replace(request, prior_output=[prior])]))
        assert_idle(llm)
        return deltas[-1].result, [dict(it) for delta in deltas for it in delta.logprobs]

    budget = len(begun) + 7
    (endless, _), (result, logprobs) = run(plain, None), run(plain, budget)
    [output] = result.outputs
    assert output.token_ids[:budget] == endless.outputs[0].token_ids[:budget]
    assert closing not in endless.outputs[0].text
    assert spelled(tokenizer, output.token_ids[budget:]).startswith(closing)
    parsed = gather(plan.parser(), [output.text])
    assert parsed.reasoning == spelled(tokenizer, output.token_ids[len(begun) : budget])
    if plan.constraint:
        assert output.finish_reason == "stop"
        assert [name for name, _ in parsed.calls] == ["clock"] * (shape == "call")
        assert parsed.content == "yes" * (shape == "output")
    for guessed, drafts in (result, tree()), (endless, chain(12)):  # the second runs past the end
        drafted, scores = run(script(LLM(folder, threads=1), [guessed], drafts), budget)
        assert (drafted.outputs, scores) == (result.outputs, logprobs)
        assert drafted.metrics.accepted


def test_the_budget_gives_way_to_a_grammar_with_no_thought(tiny):
    params = SamplingParams(thinking_token_budget=1, structured_outputs={"choice": ["XYZ"]})
    assert plain_llm(tiny).generate("<think>", params)[0].outputs[0].text == "XYZ"


def test_each_prompt_and_choice_has_its_own_thought(tiny):
    llm = LLM(tiny, threads=1)
    letters = dict.fromkeys(llm._driver.processor.tokenizer.encode("XYZ"), 100)
    params = SamplingParams(n=2, max_tokens=14, thinking_token_budget=2, logit_bias=letters)
    results = llm.generate(["<think>", "Hello", "A longer one\n<think>"], params)
    places = [[it.text.find("</think>") for it in result.outputs] for result in results]
    assert places == [[2, 2], [-1, -1], [2, 2]]
