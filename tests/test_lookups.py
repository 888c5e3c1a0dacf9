"""The suffix, recycling and prediction drafters, and the tree that merges guesses."""

import random
from types import SimpleNamespace

import pytest

from forerun import LLM, SamplingParams
from forerun.config import SpeculativeConfig
from forerun.sampling.verify import Draft
from forerun.speculation import recycle, suffix
from forerun.speculation.acceptance import Acceptance
from forerun.speculation.prediction import PredictionProposer, index_prediction
from forerun.speculation.proposer import VerifiedDraft
from forerun.speculation.suffix import SuffixProposer
from forerun.speculation.tree import Tree
from harness import SMOLLM, engine_of, prompt, simulate_time
from test_ngram import SequenceView, chain


def suffix_drafter(*earlier, **options):
    drafter = SuffixProposer(
        SpeculativeConfig(**{f"suffix_decoding_{k}": v for k, v in options.items()})
    )
    for tokens in earlier:
        drafter.forget(SequenceView(tokens))
    return drafter


def tokens_of(cursor):
    return [token for token, _ in cursor.guesses()]


def test_suffix_ranks_by_frequency_at_each_level():
    cursor = suffix_drafter().cursor(
        SequenceView([1, 2, 7, 50, 1, 2, 8, 51, 1, 2, 7, 60, 1, 3, 52, 1])
    )
    assert tokens_of(cursor) == [2, 3]
    assert tokens_of(cursor.after(2)) == [7, 8]
    assert cursor.after(9) is None


def test_suffix_remembers_earlier_replies_under_their_salt():
    drafter = suffix_drafter([1, 2, 3, 4, 5])
    assert chain(drafter.cursor(SequenceView([9, 2])), 9) == [3, 4, 5]
    assert drafter.cursor(SequenceView([9, 2], params=SamplingParams(cache_salt="other"))) is None


def test_salts_stay_apart_when_their_buckets_collide(monkeypatch):
    monkeypatch.setattr(suffix, "_BUCKETS", 1)
    drafter = suffix_drafter([1, 2, 3])
    assert chain(drafter.cursor(SequenceView([2])), 9) == [3]
    assert drafter.cursor(SequenceView([2], params=SamplingParams(cache_salt="other"))) is None


def test_suffix_forgets_the_oldest_replies(monkeypatch):
    monkeypatch.setattr(suffix, "_MAX_REMEMBERED", 64)
    drafter = suffix_drafter(*(list(range(start, start + 10)) for start in range(0, 500, 10)))
    known = [start for start in range(0, 500, 10) if drafter.cursor(SequenceView([start + 1]))]
    assert known == list(range(440, 500, 10))
    assert chain(drafter.cursor(SequenceView([441])), 20) == list(range(442, 450))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3, 4, 5, 6]),
        ({"max_tree_depth": 3}, [3, 4, 5]),
        ({"max_spec_factor": 0.5}, [3]),
        ({"min_token_prob": 0.7}, [3]),
        ({"max_cached_requests": 1}, [3, 9]),
        ({"max_cached_requests": 0}, []),
    ],
)
def test_the_suffix_limits(options, expected):
    drafter = suffix_drafter([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6], [1, 2, 3, 9], **options)
    assert chain(drafter.cursor(SequenceView([1, 2])), 9) == expected


TEXT = random.Random(0).choices(range(40), k=400)


@pytest.mark.parametrize(
    ("written", "max_misses"),
    [
        (TEXT, 0),
        ([90, 91, 92, *TEXT], 3),
        ([*TEXT[:100], 90, 91, *TEXT[100:]], 2),
        ([*TEXT[:100], 90, *TEXT[101:]], 3),
        (TEXT[:100] + TEXT[110:], 3),
        (TEXT[:100] + TEXT[300:] + TEXT[100:300], 8),
    ],
    ids=["same", "preamble", "insertion", "replacement", "deletion", "move"],
)
def test_a_prediction_finds_its_place_again(written, max_misses):
    drafter, reply = PredictionProposer(), SequenceView([99], prediction=index_prediction(TEXT))
    misses = 0
    for token in written:
        misses += chain(drafter.cursor(reply), 1) != [token]
        reply.tokens.append(token)
    assert misses <= max_misses


def test_a_predicted_reply_takes_few_steps():
    llm = LLM(SMOLLM, quantization="int8")
    simulate_time(llm)
    options = {"temperature": 0, "max_tokens": 50}
    [first] = llm.generate("A list of fruits:", SamplingParams(speculate=False, **options))
    text = first.outputs[0].text
    prediction = text[:60] + " something else" + text[70:]
    deltas = list(llm.stream("A list of fruits:", SamplingParams(prediction=prediction, **options)))
    result = deltas[-1].result
    assert result.outputs == first.outputs and result.metrics.steps <= 12
    drafters = [name for delta in deltas for name in delta.token_drafters]
    assert drafters.count("prediction") == result.metrics.by_drafter["prediction"].accepted > 25
    assert "".join(piece for delta in deltas for piece in delta.token_texts) == text
    for table in (result.metrics.by_drafter, result.metrics.by_depth):
        assert sum(counts.drafted for counts in table.values()) == result.metrics.drafted
        assert sum(counts.accepted for counts in table.values()) == result.metrics.accepted


def test_recycled_guesses_are_the_targets_runners_up(tiny, monkeypatch):
    monkeypatch.setattr(recycle, "_MAX_ENTRIES", 30)
    llm = LLM(
        tiny,
        speculative_config={"method": "recycle", "adaptive": False, "num_speculative_tokens": 1},
    )
    [drafter] = engine_of(llm).speculator.drafters
    params = SamplingParams(seed=2, max_tokens=60, ignore_eos=True, logprobs=6, cache_salt="a")
    [output] = llm.generate(prompt(5), params)[0].outputs
    ranked = sorted(output.logprobs[-1], key=lambda id: output.logprobs[-1][id].rank)
    guessed = tokens_of(drafter.cursor(SequenceView(output.token_ids[:-1], params=params)))
    assert len(guessed) > 1 and guessed == ranked[: len(guessed)]
    assert tokens_of(drafter.cursor(SequenceView(output.token_ids[:-1]))) == []
    assert len(drafter._table) == 30


def test_what_followed_wrong_guesses_is_guessed_after_the_true_token():
    """7 was kept. Then 8 and 9 were guessed, and 5 was drawn."""
    draft = Draft((1, 7, 8, 9, 6), (-1, 0, 1, 1, 0), ("",) * 5)
    ranked = [[(7, 0.9)], [(5, 0.5), (9, 0.3), (8, 0.1)], [(20, 0.9)], [(21, 0.6)], [(22, 1.0)]]
    drafter, seq = recycle.RecycleProposer(), SequenceView([0, 1])
    logits = SimpleNamespace(guesses=lambda *_: ranked)
    drafter.learn(VerifiedDraft(seq, draft, 0, (7, 5)), logits)
    seq.tokens += [7, 5]
    assert tokens_of(cursor := drafter.cursor(seq)) == [21, 20] and not tokens_of(cursor.after(21))
    seq.tokens += [3]  # by a step that it did not see
    assert not tokens_of(drafter.cursor(seq))


def test_guesses_of_the_same_token_share_a_node_and_raise_its_chance():
    def grown(*votes):
        tree = Tree(SequenceView([0]), {}, Acceptance(), 9)
        for name, guesses in votes:
            tree.add(tree.root, name, guesses)
        return tree, list(tree.open(tree.root))

    _, [alone] = grown(("a", [(5, 0.5)]))
    tree, children = grown(("a", [(5, 0.5)]), ("b", [(5, 0.6), (6, 0.1)]))
    assert alone.probability == pytest.approx(0.5) and 0.6 < children[0].probability < 0.9
    assert tuple(tree.draft(children)) == ((0, 5, 6), (-1, 0, 0), ("", "b", "b"))
