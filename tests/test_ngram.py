import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import LLM, SamplingParams
from forerun.speculation import index
from forerun.speculation.index import NgramIndex, NgramTable
from forerun.speculation.ngram import NgramProposer
from harness import engine_of
from tiny_models import write_tiny_llama


@dataclass(eq=False)
class SequenceView:
    tokens: list
    prompt_length: int = 1
    params: SamplingParams = field(default_factory=SamplingParams)
    prediction: NgramTable | None = None
    length_limit: int = 10_000
    grammar = None

    def __post_init__(self):
        self.ngrams = NgramIndex(self.tokens, NgramTable(self.tokens[: self.prompt_length]))


def chain(cursor, length):
    tokens = []
    while cursor and cursor.guesses() and len(tokens) < length:
        tokens.append(cursor.guesses()[0][0])
        cursor = cursor.after(tokens[-1])
    return tokens


def test_the_longest_match_wins_over_the_latest():
    reply = SequenceView([1, 2, 3, 40, 41, 9, 3, 50, 1, 2, 3])
    assert chain(NgramProposer().cursor(reply), 2) == [40, 41]
    assert chain(NgramProposer(1, 1).cursor(reply), 2) == [50, 1]
    assert NgramProposer(4).cursor(reply) is None


def test_a_loop_goes_round_again():
    assert chain(NgramProposer().cursor(SequenceView([9, 1, 2, 1])), 5) == [2, 1, 2, 1, 2]


def test_a_long_match_is_kept_through_a_phrase_that_recurs():
    drafter, reply = NgramProposer(1, 2), SequenceView([1, 2, 3, 4, 60, 3, 4, 70, 1, 2])
    [(_, first_confidence)] = drafter.cursor(reply).guesses()
    reply.tokens += [3, 4]
    [(token, confidence)] = drafter.cursor(reply).guesses()
    assert token == 60 and confidence > first_confidence


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 3))
def test_a_guess_exists_when_a_scan_finds_one(tokens, size):
    drafter, reply = NgramProposer(size, size + 1), SequenceView([], 0)
    for token in tokens:
        reply.tokens.append(token)
        known = reply.tokens
        followers = {
            known[at] for at in range(size, len(known)) if known[at - size : at] == known[-size:]
        }
        guessed = chain(drafter.cursor(reply), 1)
        assert guessed[0] in followers if followers else not guessed


def test_a_step_reads_no_more_of_a_longer_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    def reads(length):
        drafter, reply = NgramProposer(), SequenceView(Counted(range(length)), length)
        drafter.cursor(reply)
        reply.tokens.reads = 0
        reply.tokens.append(3)
        assert chain(drafter.cursor(reply), 2) == [4, 5]
        return reply.tokens.reads

    assert reads(10_000) == reads(10)


@pytest.mark.parametrize("prompt_length", [0, 2, 100])
def test_the_index_finds_what_a_scan_does(monkeypatch, prompt_length):
    monkeypatch.setattr(index, "_MAX_BACKLOG", 8)
    monkeypatch.setattr(index, "_MAX_RECENT", 12)
    rng = random.Random(prompt_length)
    reply = SequenceView(tokens := rng.choices(range(4), k=prompt_length), prompt_length)
    for _ in range(200):
        tokens += rng.choices(range(4), k=rng.choice([0, 1, 1, 3, 20]))
        size = rng.choice([1, 2, 4])
        ngram = tuple(rng.choices(range(4), k=size))
        places = [at for at in range(size, len(tokens)) if tuple(tokens[at - size : at]) == ngram]
        assert list(reply.ngrams.places(ngram)) == places[::-1]


def test_long_texts_are_indexed_once_and_before_any_step(tmp_path, monkeypatch):
    llm = LLM(write_tiny_llama(tmp_path, max_position_embeddings=8300), kv_cache_tokens=9000)
    indexed, build = [], NgramTable.build

    def watched(table, sizes):
        indexed.append((len(table.tokens), bool(engine_of(llm)._requests)))
        build(table, sizes)

    monkeypatch.setattr(NgramTable, "build", watched)
    params = SamplingParams(n=4, max_tokens=20, ignore_eos=True, prediction="\x01" * 9000)
    [result] = llm.generate({"prompt_token_ids": [5, 6] * 4100}, params)
    assert result.metrics.generated_tokens == 80
    assert indexed == [(8200, False), (9000, False)]
