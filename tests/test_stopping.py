"""A reply ends where plain decoding would end it, even inside a run of kept drafts."""

import dataclasses

import pytest

from forerun import LLM, PromptError, SamplingParams
from forerun.errors import ContextError, OptionError
from harness import VOCABULARY, assert_idle, chain, engine_of, essence, plain_llm, prompt, script

RUN = 5


@pytest.fixture(scope="module")
def plain(tiny):
    return plain_llm(tiny)


@pytest.fixture(scope="module")
def letters(plain):
    """Options that make a reply of distinct letters, one for each token."""
    ids = plain._driver.processor.tokenizer.encode
    biases = {ids(letter)[0]: 100 for letter in "abcdefghijklmnopqrstuvwxyz0123456789"}
    return {
        "logit_bias": biases,
        "repetition_penalty": 100,
        "seed": 1,
        "logprobs": 1,
        "max_tokens": 20,
    }


@pytest.fixture(scope="module")
def whole(plain, letters):
    return plain.generate(prompt(2), SamplingParams(**letters))


@pytest.fixture
def stopped(tiny, plain, letters, whole):
    def stopped(**options):
        params = SamplingParams(**letters | options)
        llm = script(LLM(tiny), whole, chain(RUN))
        results = llm.generate(prompt(2), params)
        assert essence(results) == essence(plain.generate(prompt(2), params))
        assert_idle(llm)
        assert results[0].metrics.accepted <= results[0].metrics.generated_tokens - 1
        return results[0].outputs[0]

    return stopped


@pytest.mark.parametrize("place", range(2 * RUN + 4))
def test_each_stop_at_each_place(stopped, whole, place):
    full = whole[0].outputs[0]
    assert len(set(full.text)) == len(full.token_ids) == 20

    output = stopped(max_tokens=place + 1)
    assert (output.text, output.finish_reason) == (full.text[: place + 1], "length")

    output = stopped(stop_token_ids=[full.token_ids[place]])
    assert (output.text, output.token_ids) == (full.text[:place], full.token_ids[: place + 1])
    assert (output.finish_reason, output.stop_reason) == ("stop", full.token_ids[place])

    stop = full.text[place : place + 3]
    output = stopped(stop=stop)
    assert (output.text, output.logprobs) == (full.text[:place], full.logprobs[: place + 3])
    assert (output.finish_reason, output.stop_reason) == ("stop", stop)

    assert stopped(stop=stop, max_tokens=place + 2).text == full.text[: place + 2]


@pytest.mark.parametrize("least", range(1, 2 * RUN))
def test_min_tokens_holds_every_stop_back(stopped, whole, letters, least):
    full = whole[0].outputs[0]
    assert (
        len(stopped(stop_token_ids=[full.token_ids[least]], min_tokens=least).token_ids)
        == least + 1
    )
    assert (
        full.token_ids[least - 1]
        not in (
            stopped(stop_token_ids=[full.token_ids[least - 1]], min_tokens=least).token_ids[:least]
        )
    )
    assert stopped(stop=list(full.text), min_tokens=least).text == full.text[:least]


def test_the_end_of_turn(plain):
    [end] = plain._driver.processor.end_of_turn_ids

    def output(**options):
        params = SamplingParams(logit_bias={end: 100}, max_tokens=6, **options)
        return plain.generate(prompt(3), params)[0].outputs[0]

    assert (output().token_ids, output().text, output().finish_reason) == ([end], "", "stop")
    assert output(min_tokens=3).token_ids.index(end) == 3
    assert output(ignore_eos=True).token_ids == [end] * 6


@pytest.mark.parametrize("short_by", range(1, RUN + 4))
def test_the_context_limit(tiny, plain, short_by):
    options = {"seed": 1, "ignore_eos": True, "logprobs": 0}
    expected = plain.generate(prompt(64 - short_by), SamplingParams(max_tokens=short_by, **options))
    llm = script(LLM(tiny, max_model_len=64), expected, chain(RUN))
    for max_tokens in (None, 999):
        results = llm.generate(
            prompt(64 - short_by), SamplingParams(max_tokens=max_tokens, **options)
        )
        assert essence(results) == essence(expected)


@pytest.mark.parametrize("given", [prompt(64), prompt(65), "word " * 10**6], ids=range(3))
def test_a_prompt_that_leaves_no_room(tiny, given):
    llm = LLM(tiny, max_model_len=64)
    with pytest.raises(PromptError, match="context of 64"):
        llm.generate(given)
    assert not engine_of(llm).scheduler.waiting


@pytest.mark.parametrize("max_tokens", range(1, 21))
def test_joined_deltas_are_the_reply_when_characters_split(tiny, plain, max_tokens):
    tokenizer = plain._driver.processor.tokenizer
    biases = dict.fromkeys(tokenizer.encode("🦊𠀋é"), 100)
    params = SamplingParams(
        seed=max_tokens, max_tokens=max_tokens, logit_bias=biases, temperature=5
    )
    expected = plain.generate(prompt(3), params)
    deltas = list(script(LLM(tiny), expected, chain(2)).stream(prompt(3), params))
    output = expected[0].outputs[0]
    assert (
        "".join(delta.text for delta in deltas) == output.text == tokenizer.decode(output.token_ids)
    )
    assert [id for delta in deltas for id in delta.token_ids] == output.token_ids


@pytest.mark.parametrize("place", range(RUN + 2))
def test_a_stop_can_be_kept(stopped, whole, place):
    full, kept = whole[0].outputs[0], {"include_stop_str_in_output": True}
    assert stopped(stop=full.text[place : place + 3], **kept).text == full.text[: place + 3]
    assert stopped(stop_token_ids=[full.token_ids[place]], **kept).text == full.text[: place + 1]


def test_a_kept_stop_ends_within_its_token(plain):
    [word] = plain._driver.processor.tokenizer.encode(" the")
    params = SamplingParams(logit_bias={word: 100}, stop="e t", include_stop_str_in_output=True)
    assert plain.generate(prompt(3), params)[0].outputs[0].text == " the t"


def test_special_tokens_can_be_shown(plain):
    def output(token, markers=frozenset(), **options):
        driver, params = plain._driver, SamplingParams(logit_bias={token: 100}, **options)
        request = driver.processor.prepare(prompt(3), params, markers)
        return "".join(delta.text for delta in driver.run([request]))

    assert output(1, max_tokens=2) == ""
    assert output(1, max_tokens=2, skip_special_tokens=False) == "<|im_start|>" * 2
    assert output(1, max_tokens=2, skip_special_tokens=False, stop="start") == "<|im_"
    assert output(2, skip_special_tokens=False) == ""
    assert output(2, skip_special_tokens=False, include_stop_str_in_output=True) == "<|im_end|>"
    assert output(2, frozenset({2}), include_stop_str_in_output=True) == ""


@pytest.mark.parametrize(
    ("reply", "rule", "least", "kept"),
    [
        ("XABABABABY", (1, 2, 3), 0, "XABABAB"),
        ("XABABABABY", (1, 2, 3), 7, "XABABABA"),
        ("XABABABABY", (1, 1, 2), 0, None),
        ("XABABABABY", (3, 3, 2), 0, None),
        ("XABABABABY", (3, 4, 2), 0, "XABABABAB"),
        ("XAAB", (0, 0, 0), 0, None),
        ("QQY", (0, 2, 3), 0, None),  # the prompt's tokens do not count
        ("QQQY", (0, 2, 3), 0, "QQQ"),
    ],
)
def test_a_loop_ends_the_reply(tiny, plain, reply, rule, least, kept):
    options = {"structured_outputs": {"choice": [reply]}, "min_tokens": least, "logprobs": 0}
    names = ("min_pattern_size", "max_pattern_size", "min_count")
    params = SamplingParams(repetition_detection=dict(zip(names, rule, strict=True)), **options)
    unchecked = plain.generate("QQQQ", SamplingParams(**options))
    results = script(LLM(tiny), unchecked, chain(RUN)).generate("QQQQ", params)
    assert essence(results) == essence(plain.generate("QQQQ", params))
    [output] = results[0].outputs
    expected = (kept, "repetition", "repetition_detected") if kept else (reply, "stop", None)
    assert (output.text, output.finish_reason, output.stop_reason) == expected


def test_listed_tokens_take_the_place_of_the_likeliest(stopped):
    everything = stopped(logprobs=VOCABULARY)
    listed = [7, everything.token_ids[3], 300, 7]
    for logprobs in None, 2:
        output = stopped(logprobs=logprobs, logprob_token_ids=listed)
        assert output.logprobs == [
            {id: scores[id] for id in (token, *listed)}
            for token, scores in zip(everything.token_ids, everything.logprobs, strict=True)
        ]
    with pytest.raises(OptionError, match="logprob_token_ids: token id 320 is outside"):
        stopped(logprob_token_ids=[VOCABULARY])


@pytest.mark.parametrize("given", [prompt(60), prompt(128), prompt(129), "a" * 10**5], ids=range(4))
def test_every_overflow_says_what_clients_look_for(tiny, given):
    processor = LLM(tiny, max_model_len=128)._driver.processor
    with pytest.raises(ContextError, match="prompt is too long"):
        dataclasses.replace(processor, cache_tokens=64).prepare(given, SamplingParams(max_tokens=9))
