import json
import re

import pytest

from forerun import LLM, OptionError, SamplingParams, StructuredOutputsParams
from forerun.models.source import locate
from forerun.sampling.constraint import Budget, Constraint, Lookahead
from forerun.sampling.grammar import Grammars
from forerun.speculation.prediction import count_foreseen, index_prediction
from forerun.text import Tokenizer
from harness import SMOLLM, assert_idle, chain, engine_of, essence, plain_llm, prompt, script, tree
from tiny_models import write_tiny_llama

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "years_since_birth": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 3},
    },
    "required": ["name", "years_since_birth", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "猫", "the <|im_end|>"]}},
}


def is_person(text):
    person = json.loads(text)
    return (
        list(person) == PERSON["required"]
        and 0 <= person["years_since_birth"] <= 120
        and set(person["pets"]) <= set(PERSON["$defs"]["pet"]["enum"])
    )


CHOICES = ["yes", 'no "way"\n', "🙂/\\", "yes, sir"]
SHAPES = [
    ({"json": PERSON}, is_person),
    ({"json": json.dumps(PERSON)}, is_person),
    (
        {"regex": r"\d{2}/[a-f]{3,9} the (sky|air)"},
        re.compile(r"\d\d/[a-f]{3,9} the .{3}").fullmatch,
    ),
    ({"choice": CHOICES}, CHOICES.__contains__),
    ({"grammar": 'root ::= "(" root ")" | "x"'}, re.compile(r"\(*x\)*").fullmatch),
    ({"grammar": 'start: "a" /[0-9]{4}/'}, re.compile(r"a\d{4}").fullmatch),
]


def shaped(shape, **options):
    return SamplingParams(structured_outputs=shape, **{"seed": 1, "max_tokens": 200, **options})


@pytest.fixture(scope="module")
def plain(tiny):
    return plain_llm(tiny)


@pytest.mark.parametrize(("shape", "fits"), SHAPES)
def test_every_reply_has_the_shape(plain, shape, fits):
    [result] = plain.generate(prompt(9), shaped(shape, n=8, temperature=3))
    assert all(fits(one.text) and one.finish_reason == "stop" for one in result.outputs)
    assert len({one.text for one in result.outputs}) > 1


@pytest.mark.parametrize("shape", [shape for shape, _ in SHAPES] + [{"json_object": True}])
def test_drafts_change_nothing(tiny, plain, shape):
    params = [shaped(shape, seed=seed, logprobs=2, n=2, presence_penalty=0.5) for seed in range(4)]
    prompts = [prompt(30 + seed) for seed in range(4)]
    expected = plain.generate(prompts, params)
    engines = [
        LLM(tiny),
        LLM(tiny, kv_cache_tokens=288, speculative_config={"model": tiny}),
        LLM(
            tiny, speculative_config={"model": tiny, "adaptive": False, "num_speculative_tokens": 5}
        ),
        script(LLM(tiny), expected, chain(3, wrong=2)),
        script(LLM(tiny), expected, tree()),
    ]
    for llm in engines:
        assert essence(llm.generate(prompts, params)) == essence(expected)
        assert_idle(llm)


@pytest.mark.parametrize("paused", [False, True])
def test_forced_tokens_are_drafts_that_are_all_kept(tiny, paused):
    llm = LLM(tiny)
    if paused:
        engine_of(llm).speculator._auto_disable._credit = -100
    [result] = llm.generate(prompt(5), shaped({"regex": "[ab]" + "0123456789" * 8}))
    counts = result.metrics.by_drafter["grammar"]
    assert counts.accepted == counts.drafted > 0
    if paused:  # and so not up to the planner's timings
        assert result.metrics.steps <= 5


def test_a_long_forced_text_is_not_tokenized_whole_at_each_step(tiny, monkeypatch):
    text, lengths, encode = "the sky is blue, 野. " * 2000, [], Tokenizer.encode

    def watched(self, text, *arguments, **options):
        lengths.append(len(text))
        return encode(self, text, *arguments, **options)

    monkeypatch.setattr(Tokenizer, "encode", watched)
    [result] = LLM(tiny).generate(prompt(5), shaped({"choice": [text]}, max_tokens=60))
    assert 0 < max(lengths) < 2000
    [reply] = result.outputs
    assert reply.token_ids == Tokenizer(locate(tiny, None)).encode(text[:500], False)[:60]


@pytest.mark.parametrize(
    ("own", "layout"),
    [
        ({}, '{"a": [1, 2]}'),
        ({"lenient": True}, '{"a": [1, 2]}'),
        ({"key_separator": ":"}, '{"a":[1, 2]}'),
        ({"whitespace_flexible": False}, '{"a":[1,2]}'),
    ],
)
def test_a_schema_may_adjust_the_layout(plain, own, layout):
    schema = {"const": {"a": [1, 2]}, "x-guidance": own}
    [result] = plain.generate(prompt(5), shaped({"json": schema}, n=8, temperature=50))
    assert {one.text for one in result.outputs} == {layout}


@pytest.mark.parametrize("regex", ["7", "77?"], ids=["must end", "may end"])
def test_a_draft_may_hold_what_the_mask_allows(tiny, regex):
    tokenizer, size, end = Tokenizer(locate(tiny, None)), 320, 2
    grammar = Grammars(tokenizer, size, [end]).compile(StructuredOutputsParams(regex=regex))
    path = tokenizer.encode("7", False)
    mask, lookahead = (
        Constraint(grammar, Budget(), 1).allowed([5], path),
        Lookahead(grammar, Budget(), 1),
    )
    allowed = {id for id in range(size) if mask[id // 32] >> id % 32 & 1}
    assert end in allowed
    assert {id for id in range(size) if lookahead.allows([5], path, id)} == allowed
    assert not lookahead.allows([5], [], end)


def test_thousands_of_choices(plain):
    choices = [f"item {number * 7919}" for number in range(5000)]
    [result] = plain.generate(prompt(5), shaped({"choice": choices}))
    assert result.outputs[0].text in choices


def test_min_tokens_gives_way_only_where_the_grammar_ends(plain):
    [long] = plain.generate(prompt(5), shaped({"regex": "7{1,40}"}, min_tokens=30))
    assert len(long.outputs[0].text) >= 30
    [short] = plain.generate(prompt(5), shaped({"regex": "7{1,4}"}, min_tokens=30))
    assert short.outputs[0].text == "7777"


def test_a_grammar_does_not_outlive_its_request(tiny, plain):
    llm, free = LLM(tiny, max_num_seqs=1), SamplingParams(seed=2, max_tokens=20)
    _, after = llm.generate([prompt(5)] * 2, [shaped({"json": PERSON}), free])
    assert essence([after]) == essence(plain.generate(prompt(5), free))


def test_a_padded_vocabulary_and_a_second_end_id(tmp_path):
    llm = LLM(write_tiny_llama(tmp_path, vocab_size=333, eos_token_id=[0, 2]))
    [result] = llm.generate(prompt(5), shaped({"regex": "[a-z]{3}"}, n=32, temperature=50))
    assert all(re.fullmatch("[a-z]{3}", one.text) for one in result.outputs)
    assert {one.token_ids[-1] for one in result.outputs} == {0, 2}


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "choice"),
        ({"json": "{"}, "JSON schema"),
        ({"json": [1]}, "JSON schema"),
        ({"json": {"const": float("nan")}}, "JSON schema"),
        ({"json": {"const": "\ud800"}}, "UTF-8"),
        ({"json": {"description": "x" * 2**20}}, "characters"),
        ({"json": {"type": "nothing"}}, "nothing"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'start: a "x"\na[max_tokens=2]: /.*/'}, "max_tokens"),
    ],
)
def test_a_bad_shape_is_refused_with_its_cause(plain, shape, cause):
    with pytest.raises(OptionError, match=cause) as refusal:
        plain.generate(prompt(5), shaped(shape))
    assert refusal.value.option == "structured_outputs"
    assert "\n" not in str(refusal.value)


def test_a_real_model_fills_a_schema():
    llm = LLM(SMOLLM, quantization="int8")
    params = shaped(StructuredOutputsParams(json=PERSON), temperature=0)
    [result] = llm.chat([{"role": "user", "content": "Describe Ann, 31, in JSON."}], params)
    assert is_person(result.outputs[0].text)


def test_foreseen_tokens_are_counted_across_an_edit():
    text = list(range(100, 160))
    table = index_prediction(text)
    assert count_foreseen(table, [1], text) == (60, 0)
    assert count_foreseen(table, [1], [7, 8, 9]) == (0, 60)
    foreseen, unused = count_foreseen(table, [1], [*text[:20], 7, 8, *text[25:]])
    assert 53 <= foreseen <= 55 and foreseen + unused == 60
