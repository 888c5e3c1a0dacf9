"""Heads trained on a toy language: what they gain, and how the planner treats them."""

from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import cross_entropy

from forerun import LLM, SamplingParams
from harness import engine_of, essence, plain_llm, simulate_time, solo
from head_harness import chains
from tiny_heads import (
    TAPS,
    Eagle3Reference,
    MtpReference,
    edit_tensors,
    load_target,
    write_with_mtp,
)
from tiny_models import write_tiny

WORDS, FIRST_WORD, LENGTH = 6, 100, 32
# The next word depends on the last two, and the heads cannot learn to look back, so they need both
# their token and the target's state. Every text repeats within 13 words, as lookups need.
NEXT = torch.rand(WORDS, WORDS, generator=torch.Generator().manual_seed(25)).argsort(0)
SHAPE = {"num_hidden_layers": 1, "rope_theta": 30.0}  # which tells neighbours apart sharply
PAIRS = torch.cartesian_prod(torch.arange(WORDS), torch.arange(WORDS))
PARAMS = SamplingParams(temperature=0, max_tokens=LENGTH - 3, ignore_eos=True)


def texts():
    words = list(PAIRS.T)
    while len(words) < LENGTH:
        words.append(NEXT[words[-2], words[-1]])
    return torch.stack(words, 1) + FIRST_WORD


TEXTS = texts()
PROMPTS = [{"prompt_token_ids": text[:3].tolist()} for text in TEXTS[::3]]


def train(parameters, loss_of, steps):
    """Mostly on random words, labelled by the rule, so that learning by heart cannot do."""
    parameters = [each for each in parameters if each.requires_grad]
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.95))
    generator = torch.Generator().manual_seed(0)
    for step in range(steps):
        words = torch.randint(WORDS, (8, LENGTH), generator=generator)
        words = torch.cat([words, TEXTS[step % 9 :: 9] - FIRST_WORD])
        optimizer.param_groups[0]["lr"] = 6e-3 * (1 - step / steps)
        optimizer.zero_grad()
        loss_of(words + FIRST_WORD, NEXT[words[:, :-1], words[:, 1:]] + FIRST_WORD).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()


def train_target(folder):
    def loss_of(ids, labels):
        return cross_entropy(target(ids).logits[:, 1:].mT, labels)

    target = load_target(folder)
    for name, tensor in target.named_parameters():
        if "proj" in name:  # the tiny models' sharp random attention is slow to unlearn
            tensor.data /= 5
    train(target.parameters(), loss_of, 200)
    return target.requires_grad_(False)


def train_head(target, head):
    def loss_of(ids, labels):
        states, loss = head.first_states(target, ids[:, :-1]), 0
        for _ in range(3):  # on the target's states, and then on its own
            following, logits = head(ids[:, 1:], states)
            loss += cross_entropy(logits.mT, labels)
            states = torch.cat([states[:, :1], following[:, :-1]], 1)
        return loss

    train(head.parameters(), loss_of, 130)


class Toy(NamedTuple):
    folder: object
    speculation: dict

    def llm(self, **more):
        return LLM(self.folder, speculative_config=self.speculation | more, threads=1)


def mtp_toy(folder):
    write_with_mtp("ernie4_5_moe", folder, **SHAPE)
    target = train_target(folder)
    edit_tensors(folder, target.state_dict())
    head = MtpReference(target)
    layer = head.mtp.layers[0]
    layer.post_norm.requires_grad_(False)  # the target's own
    layer.mtp_block.self_attn.requires_grad_(False)
    train_head(target, head)
    parts = {
        "mtp_emb_norm": layer.enorm,
        "mtp_hidden_norm": layer.hnorm,
        "mtp_linear_proj": layer.eh_proj,
        "mtp_block": layer.mtp_block,
    }
    for name, part in parts.items():
        edit_tensors(folder, part.state_dict(prefix=f"model.{name}.0."))
    return Toy(folder, {"method": "mtp"})


def eagle3_toy(folder):
    target = train_target(write_tiny("llama", folder, **SHAPE))
    edit_tensors(folder, target.state_dict())
    head = Eagle3Reference(
        target, 40, {"sliding_window": 1}, norm_before_residual=True, **{TAPS: [0, 1]}
    )
    head.ids = torch.arange(40) + FIRST_WORD - 7
    train_head(target, head)
    return Toy(folder, {"method": "eagle3", "model": head.write(folder / "head")})


@pytest.fixture(scope="module", params=[mtp_toy, eagle3_toy])
def toy(request, tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # quicker at this size, and the same sums on any machine
    try:
        return request.param(tmp_path_factory.mktemp("toy"))
    finally:
        torch.set_num_threads(threads)


def acceptance(llm):
    results = solo(llm, PROMPTS, PARAMS)
    words = (
        torch.tensor([r.prompt_token_ids + r.outputs[0].token_ids for r in results]) - FIRST_WORD
    )
    assert (NEXT[words[:, :-2], words[:, 1:-1]] == words[:, 2:]).float().mean() > 0.95
    return sum(r.metrics.accepted for r in results) / sum(r.metrics.drafted for r in results)


@pytest.mark.parametrize("length", [1, 4])
def test_a_trained_heads_drafts_are_kept(toy, length):
    assert acceptance(toy.llm(**chains(length))) > 0.9


def test_a_state_that_is_one_token_old_destroys_acceptance(toy):
    llm = toy.llm(**chains(1))
    head = engine_of(llm).runner.head
    commit = head.commit
    head.commit = lambda table, first_state, rows: commit(table, first_state, rows[:-1])
    assert acceptance(llm) < 0.6


def test_a_token_that_is_one_place_old_destroys_acceptance(toy):
    llm = toy.llm(**chains(1))
    engine = engine_of(llm)
    engine.speculator.model._embeddable = lambda _: [engine.scheduler.running[0].tokens[-2]]
    assert acceptance(llm) < 0.6


def tokens_per_step(results):
    tokens = sum(result.metrics.generated_tokens for result in results)
    return tokens / sum(result.metrics.steps for result in results)


def mislead(llm, is_lost):
    """The head reads nonsense for the replies that `is_lost` names."""
    drafter = engine_of(llm).speculator.model
    guess = drafter.guess

    def misled(wanted):
        return {
            reply: [[(7, 0.9)]] * len(own) if is_lost(reply) else own
            for reply, own in guess(wanted).items()
        }

    drafter.guess = misled


def test_the_planner_drafts_deep_with_a_good_head(toy):
    llm = toy.llm()
    simulate_time(llm, row=0.06, drafter=0.08)
    results = solo(llm, PROMPTS, PARAMS)
    assert tokens_per_step(results) > 4
    assert essence(results) == essence(plain_llm(toy.folder).generate(PROMPTS, PARAMS))


def test_num_model_steps_bounds_the_passes_and_the_depth(toy):
    llm = toy.llm(num_model_steps=2)
    clock = simulate_time(llm, row=0.01, drafter=0.01)
    results = solo(llm, PROMPTS, PARAMS)
    assert {depth for result in results for depth in result.metrics.by_depth} == {1, 2}
    assert "ddd" not in "".join(who[0] for who, _ in clock.passes)


def test_num_speculative_tokens_bounds_a_tree(toy):
    llm = toy.llm(num_speculative_tokens=3)
    clock = simulate_time(llm, row=0.01, drafter=0.01)
    solo(llm, PROMPTS, PARAMS)
    assert max(rows[0] for who, rows in clock.passes if who == "target") == 4


@pytest.mark.parametrize("drafts", [{}, chains(5)], ids=["adaptive", "fixed"])
def test_lookups_extend_the_heads_draft(toy, drafts):
    llm = toy.llm(mtp_strategy="with_ngram", num_model_steps=1, **drafts)
    clock = simulate_time(llm, row=0.01, drafter=0.01)
    results = solo(llm, PROMPTS, PARAMS)
    assert "dd" not in "".join(who[0] for who, _ in clock.passes)
    assert sum(r.metrics.by_depth[3].accepted for r in results if 3 in r.metrics.by_depth) > 5
    drafters = {name for result in results for name in result.metrics.by_drafter}
    assert drafters == {toy.speculation["method"], "ngram"}


@pytest.mark.parametrize("drafter", [0.03, 0.15])
def test_it_backs_off_from_a_useless_head_and_returns(toy, drafter):
    llm, lost = toy.llm(), True
    clock = simulate_time(llm, row=0.06, drafter=drafter)
    mislead(llm, lambda _: lost)
    results = solo(llm, PROMPTS, PARAMS)
    assert sum(r.metrics.decode_time for r in results) < len(PROMPTS) * (LENGTH - 4) / 0.97
    assert sum(who == "drafter" for who, _ in clock.passes[100:]) * drafter < 0.01 * clock.now
    lost = False
    assert tokens_per_step(solo(llm, PROMPTS, PARAMS)[-4:]) > 3


def test_it_backs_off_past_the_length_that_a_head_knows_and_returns(toy):
    llm = toy.llm()
    clock = simulate_time(llm, row=0.06, drafter=0.08)
    mislead(llm, lambda reply: len(reply.tokens) > LENGTH)
    assert tokens_per_step(solo(llm, PROMPTS[:3], PARAMS)) > 3
    long = SamplingParams(temperature=0, max_tokens=400, ignore_eos=True)
    times = [clock.now for _ in llm.stream({"prompt_token_ids": TEXTS[0].tolist()}, long)]
    # The eight steps of credit that the short replies earned go first, and deep drafts overshoot.
    assert times[99] - times[0] < 99 + 16 and times[399] - times[99] < 300 * 1.015
    assert tokens_per_step(solo(llm, PROMPTS, PARAMS)[-4:]) > 3


def test_a_head_returns_after_a_slow_spell(toy):
    llm = toy.llm()
    clock = simulate_time(llm, row=0.06, drafter=0.1)
    solo(llm, PROMPTS[:3], PARAMS)
    clock.drafter = 1.5
    assert tokens_per_step(solo(llm, PROMPTS, PARAMS)[-4:]) < 1.2
    clock.drafter = 0.1
    assert tokens_per_step(solo(llm, PROMPTS * 2, PARAMS)[-4:]) > 3


def test_a_batch_gains_from_a_head(toy):
    llm = toy.llm()
    simulate_time(llm, row=0.02, drafter=0.08)
    assert tokens_per_step(llm.generate(PROMPTS * 2, PARAMS)) > 2
