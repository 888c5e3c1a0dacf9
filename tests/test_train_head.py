"""`forerun train-head`, on a clock that steps of work advance, so that every run is the same."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch.nn import functional

from forerun import LLM, ModelError, SamplingParams
from forerun.config import EngineConfig
from forerun.conformance.random_model import write_random_model
from forerun.engine.engine import Engine
from forerun.models.heads import hints
from forerun.training import clock, gathering, shards, trainer
from forerun.training.author import Author
from forerun.training.batches import Batch
from forerun.training.block import BlockNetwork
from forerun.training.folder import Folder
from forerun.training.stepping import SteppingNetwork
from forerun.training.target import Target
from harness import engine_of, essence, plain_llm, prompt
from head_harness import ask_head, record_logits
from tiny_heads import edit_config, load_target
from tiny_models import FAMILIES, write_tiny, write_tiny_llama

FIXTURE = Path(__file__).parent / "fixtures/head-v1"
CHAINS = {"adaptive": False, "num_speculative_tokens": 3}


@pytest.fixture(autouse=True)
def time_of_work(monkeypatch):
    """A reply's step takes 5 ms, and one of training takes 2 s. `stop_at` presses Ctrl-C."""
    time = SimpleNamespace(now=0.0, stop_at=np.inf)

    def charge(owner, name, seconds):
        work = getattr(owner, name)

        def charged(*arguments):
            time.now += seconds(arguments[0])
            if time.now > time.stop_at:
                time.stop_at = np.inf
                raise KeyboardInterrupt
            return work(*arguments)

        monkeypatch.setattr(owner, name, charged)

    charge(Engine, "step", lambda engine: 0.005 * max(1, len(engine.scheduler.running)))
    charge(trainer.Trainer, "_learn", lambda _: 2.0)
    monkeypatch.setattr(clock, "monotonic", lambda: time.now)
    threads = torch.get_num_threads()
    yield time
    torch.set_num_threads(threads)


def scale_weights(folder, factor, name_part=""):
    [shard] = folder.glob("*.safetensors")
    weights = load_file(shard)
    chosen = {name: it * it.dtype.type(factor) for name, it in weights.items() if name_part in name}
    save_file(weights | chosen, shard)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Random attention is noise to a head, so this model has less of it."""
    folder = write_tiny_llama(tmp_path_factory.mktemp("model"), num_hidden_layers=1, hidden_size=32)
    scale_weights(folder, 0.25, "o_proj")
    return folder


@pytest.fixture
def train(forerun, model, tmp_path):
    def run(*flags, minutes=1, model=model):
        common = ["--output", tmp_path / "head", "--threads", 1]
        common += ["--minutes", minutes] if minutes else []
        return forerun("train-head", model, *common, *flags)

    return run


def figures(ran):
    """By depth: the trainer's and the engine's."""
    assert ran.status == 0, ran.err
    return np.array(re.findall(r"^ +\d +([\d.]+)% +([\d.]+)%$", ran.out, re.M), float)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_prompts(path, texts):
    path.write_text("".join(json.dumps(text) + "\n" for text in texts))
    return path


def test_acceptance_rises_and_the_engine_agrees(train, model, tmp_path, time_of_work):
    ran = train(minutes=5)
    progress = [float(it) for it in re.findall(r"([\d.]+)% of held-out.*left", "\n".join(ran.err))]
    own, engine = figures(ran).T
    assert len(progress) > 1 and engine[0] > progress[0] + 20 and engine[1] > 5
    assert int(re.search(r"of (\d+) held-out replies", ran.out)[1]) > 15
    np.testing.assert_allclose(engine, own, atol=2)
    assert re.search(r"Speed-up over plain decoding.*: \d+\.\d\dx", ran.out)
    assert 270 < time_of_work.now <= 300

    head = tmp_path / "head"
    assert sorted(path.name for path in head.iterdir()) == ["config.json", "model.safetensors"]
    params = SamplingParams(seed=1, max_tokens=30, logprobs=1, ignore_eos=True)
    expected = essence(plain_llm(model).generate(prompt(9), params))
    for config in ({}, {"method": "mtp"}, CHAINS):
        found = LLM(model, speculative_config={"model": head, **config}).generate(prompt(9), params)
        assert essence(found) == expected
    assert found[0].metrics.by_drafter["mtp"].accepted

    before = contents(head)
    again = train(minutes=9)
    assert "is finished" in again.err[0] and contents(head) == before
    np.testing.assert_allclose(*figures(again).T, atol=2)


def test_a_block_drafter_learns_and_resumes_as_one(train, model, tmp_path, time_of_work):
    time_of_work.stop_at = 220
    with pytest.raises(KeyboardInterrupt):
        train("--kind", "block", minutes=5)
    assert "holds a head of --kind block" in train("--kind", "mtp", minutes=5).err[-1]
    assert "--kind" in train("--kind", "tree").err[-1]
    own, engine = figures(train(minutes=None)).T
    assert engine[0] > 30 and engine[1] > 1
    np.testing.assert_allclose(engine, own, atol=2)

    speculation = {"model": tmp_path / "head", "method": "dflash"}
    assert engine_of(LLM(model, speculative_config=speculation)).runner.head.head.common_ids.any()
    other = write_tiny_llama(tmp_path / "other", num_hidden_layers=1, hidden_size=32, seed=1)
    with pytest.raises(ModelError, match="made for another model"):
        LLM(other, speculative_config=speculation)


def export_at_random(network_type, folder, head, monkeypatch):
    """Gives a recorded text, and the trainer's logits for its reply's first three drafts."""
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    monkeypatch.setattr(gathering, "GREEDY", params)
    config = EngineConfig(model=str(folder), threads=1, kv_cache_dtype="float32")
    target, head = Target(config), Folder(head)
    settings = network_type.describe(target) | target.identity() | {"sliding_window": 6}
    network = network_type(target, settings, torch.device("cpu"))
    network.compute_dtype, generator = torch.float32, torch.Generator().manual_seed(0)
    for weight in network.weights.values():
        noise = (0.02 + weight.abs().mean()) * torch.randn(weight.shape, generator=generator)
        weight.data = (weight + noise / 2).bfloat16().float()
    with head.locked():
        head.claim(settings)
    gatherer = gathering.Gatherer(config, head, clock.Clock(60))
    ids = np.random.default_rng(0).permutation(target.model.vocab_size).tolist()  # hints for all
    [sample] = gatherer.held_out([ids + ids[:9]], 3)
    shards.add(head, [sample], 0)
    trainer.Trainer(network, shards.find(head), head).export()
    with torch.no_grad():
        other = sample._replace(tokens=sample.tokens[::-1], written=sample.written - 40)
        batch = Batch.of([other, sample], network.device)
        root = batch.starts[1] + sample.written
        states = [it.states[it.rows == root + at][0] for at, it in enumerate(network(batch, 3))]
        return sample.tokens.tolist(), (torch.stack(states) @ network.scorer(slice(None)).T).numpy()


def differ_by_a_constant(found, expected):
    return np.ptp(np.subtract(found, expected), axis=1).max() < 0.2


@pytest.mark.parametrize("network_type", [SteppingNetwork, BlockNetwork])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_runs_what_the_trainer_trained(family, network_type, tmp_path, monkeypatch):
    """Over three steps, on recorded states, and past the head's window."""
    folder, head = write_tiny(family, tmp_path / "model"), tmp_path / "head"
    text, expected = export_at_random(network_type, folder, head, monkeypatch)
    llm = LLM(folder, speculative_config={"model": head, "quantization": "none", **CHAINS})
    seen = record_logits(llm)
    ask_head(llm, text[:-4], text[-4:-2])
    assert differ_by_a_constant(list(seen[tuple(text[:-4])].values()), expected)


def test_dflashs_own_code_runs_a_trained_block(model, tmp_path, monkeypatch):
    """Opt-in: see docs/internals/training.md."""
    package, target = pytest.importorskip("dflash.model"), load_target(model)
    text, expected = export_at_random(BlockNetwork, model, tmp_path, monkeypatch)
    theirs = package.DFlashDraftModel.from_pretrained(tmp_path, dtype=torch.float32)
    block = torch.tensor([[text[-5], *[theirs.mask_token_id] * (theirs.block_size - 1)]])
    scale = theirs.config.dflash_config["input_embedding_scale"]
    with torch.no_grad():
        states = target(torch.tensor([text[:-5]]), output_hidden_states=True).hidden_states
        final = theirs(
            torch.arange(len(text) - 5 + theirs.block_size)[None],
            noise_embedding=target.model.embed_tokens(block) * scale,
            target_hidden=package.extract_context_feature(states, theirs.target_layer_ids),
        )
        assert differ_by_a_constant(target.lm_head(final)[0, 1:4].numpy(), expected)


def test_the_gradient_is_that_of_the_loss(model, tmp_path):
    target, folder = Target(EngineConfig(model=str(model))), Folder(tmp_path)
    network = SteppingNetwork(
        target, SteppingNetwork.describe(target) | target.identity(), torch.device("cpu")
    )
    network.compute_dtype = torch.float32
    shard = SimpleNamespace(tokens=np.arange(9))
    guessed, true = torch.randn(2, 300, 32, generator=torch.Generator().manual_seed(0))
    found = trainer.Trainer(network, [shard], folder)._gradient(guessed, true, torch.arange(3))

    scorer = network.scorer(slice(None)).T
    loss = functional.cross_entropy(guessed.requires_grad_() @ scorer, (true @ scorer).softmax(1))
    (loss + trainer._STATE_WEIGHT * functional.mse_loss(guessed, true)).backward()
    torch.testing.assert_close(found, guessed.grad)


def test_votes_are_an_interpolated_ngram_model():
    text = np.random.default_rng(0).integers(3, size=60)
    text[40:52] = text[10:22]
    votes = hints.vote(text, hints.tails_of(text), np.arange(len(text)))
    found = np.zeros((len(text), 3))
    np.add.at(found, (votes.rows, votes.tokens), votes.shares)
    for row in range(len(text)):
        expected = np.zeros(3)
        for size in range(1, min(hints.TAIL, row + 1) + 1):
            tail = text[row + 1 - size : row + 1]
            after = [text[at] for at in range(size, row + 1) if all(text[at - size : at] == tail)]
            expected = (np.bincount(after, minlength=3) + 3 * expected) / (len(after) + 3)
        np.testing.assert_allclose(found[row], expected, atol=1e-6)


@pytest.mark.parametrize(("stop_at", "saved"), [(100, "data-*"), (220, "trainer.*")])
def test_the_same_command_resumes(stop_at, saved, train, tmp_path, time_of_work):
    time_of_work.stop_at = stop_at
    with pytest.raises(KeyboardInterrupt):
        train(minutes=5)
    work = tmp_path / "head/unfinished"
    assert list(work.glob(saved))
    (work / "trainer.safetensors.partial").write_bytes(b"as a crash leaves it")
    before = contents(work)
    assert "has already used" in train(minutes=0.5).err[-1] and contents(work) == before
    ran = train(minutes=None)
    assert figures(ran)[0, 1] > 20 and not work.exists()
    assert 270 < time_of_work.now < 300 + 70  # it lost about a minute at most
    if saved.startswith("trainer"):
        assert "making data" not in str(ran.err) and "training: 0 tokens" not in str(ran.err)


def test_a_full_disk_leaves_the_checkpoint_whole(train, model, tmp_path, time_of_work, monkeypatch):
    time_of_work.stop_at = 220
    with pytest.raises(KeyboardInterrupt):
        train(minutes=5)
    before = contents(tmp_path / "head")

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        ran = train(minutes=5)
    assert ran.status == 1 and re.match("error: cannot write .*No space left", ran.err[-1])
    assert contents(tmp_path / "head") == before
    LLM(model, speculative_config={"model": tmp_path / "head"})
    assert train(minutes=5).status == 0


def test_recorded_states_stay_within_their_bound(train, tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "finish", lambda _: None)
    assert train("--max-data-gb", 0.0002).status == 0
    size = sum(load_file(it)["states"].nbytes for it in tmp_path.glob("head/unfinished/data-*"))
    assert 1.8e5 < size <= 2e5


@pytest.mark.parametrize("with_own_file", [False, True])
def test_given_prompts_are_used_and_held_out_ones_are_not(
    with_own_file, train, tmp_path, monkeypatch
):
    asked, answer = {True: set(), False: set()}, Author.answer

    def noting(self, ids, params=None):
        asked[params is None].add(tuple(ids))
        return answer(self, ids, params)

    monkeypatch.setattr(Author, "answer", noting)
    monkeypatch.setattr(Author, "invent", None)
    texts = [f"Question {number}?" for number in range(20)]
    flags = ["--prompts", write_prompts(tmp_path / "prompts", texts + texts[:1])]
    if with_own_file:
        flags += ["--held-out", write_prompts(tmp_path / "apart", texts[:2])]
    assert train(*flags).status == 0
    assert (len(asked[True]), len(asked[False]), asked[True] & asked[False]) == (18, 2, set())
    later = train("--held-out", write_prompts(tmp_path / "later", ["A", "B", "C"]))
    assert "of 3 held-out replies" in later.out


def test_short_of_time_it_holds_out_fewer_replies_and_not_shorter_ones(model, tmp_path):
    gatherer = gathering.Gatherer(EngineConfig(model=str(model)), Folder(tmp_path), clock.Clock(1))
    prompts = [prompt(5, seed)["prompt_token_ids"] for seed in range(40)]
    some, every = ({tuple(it.tokens) for it in gatherer.held_out(prompts, at)} for at in (5, 99))
    assert 4 < len(some) < 20 and some < every


def test_a_model_with_no_template_and_a_short_context(train, tmp_path):
    base = write_tiny_llama(tmp_path / "base", num_hidden_layers=1, max_position_embeddings=48)
    (base / "chat_template.jinja").unlink()
    assert figures(train(model=base)).shape == (3, 2)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (['"Fine"', "{broken"], "line 2"),
        ([], "holds no prompts"),
        (['"Fine"', '{"prompt_token_ids": [99999]}'], "line 2: in the prompt, token id 99999"),
    ],
)
def test_a_bad_prompts_file_is_one_line(rows, reason, train, tmp_path):
    (tmp_path / "prompts").write_text("\n".join(rows))
    ran = train("--prompts", tmp_path / "prompts")
    assert ran.status == 1 and len(ran.err) == 1 and reason in ran.err[0]
    assert not contents(tmp_path / "head")


def test_a_folder_that_holds_something_else_is_left_alone(train, model, tmp_path):
    def refused(reason, *flags, **options):
        before = contents(tmp_path)
        ran = train(*flags, **options)
        assert ran.status == 1 and len(ran.err) == 1 and reason in ran.err[0]
        assert contents(tmp_path) == before

    shutil.copytree(model, head := tmp_path / "head")
    refused("already holds something else")
    shutil.rmtree(head)
    head.write_text("a file")
    refused("is a file")
    head.unlink()
    head.symlink_to(tmp_path / "gone")
    refused("is a link to nothing")
    head.unlink()

    assert train().status == 0
    other = write_tiny_llama(tmp_path / "other", num_hidden_layers=1, hidden_size=32, seed=1)
    refused("a head for another model", model=other)
    with Folder(head).locked():
        refused("another train-head is using")
    (head / "unfinished").mkdir()
    refused("from other prompts", "--prompts", write_prompts(tmp_path / "prompts", ["Hi"]))


def test_too_little_time_is_one_line(train):
    ran = train(minutes=0.02)
    assert ran.status == 1 and ran.err[-1].endswith("raise --minutes")


def test_a_missing_extra_is_one_line(model, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from forerun.cli import main; main()"
    command = [sys.executable, "-c", code, "train-head", model, "--output", tmp_path / "head"]
    ran = subprocess.run(command, capture_output=True, text=True)
    [line] = ran.stderr.splitlines()
    assert ran.returncode == 1 and 'pip install ".[train]"' in line


def fixture_llm(target=FIXTURE / "target", head=FIXTURE / "head", **options):
    return LLM(target, speculative_config={"model": head, **CHAINS}, **options)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_head_of_format_1_still_drafts_well(quantization):
    prompts = [{"prompt_token_ids": [first, 7, 3 * first]} for first in range(1, 20)]
    llm = fixture_llm(quantization=quantization)
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24))
    for depth, least in {1: 0.37, 2: 0.18}.items():  # it was saved with 0.40 and 0.21
        counts = [result.metrics.by_depth[depth] for result in results]
        assert sum(it.accepted for it in counts) > least * sum(it.drafted for it in counts)


def test_a_head_knows_its_model_in_another_format_and_no_other(model, tmp_path):
    config = json.loads((FIXTURE / "target/config.json").read_text())
    fixture_llm(write_random_model(tmp_path / "rounded", config, "bfloat16"))

    tuned = shutil.copytree(FIXTURE / "target", tmp_path / "tuned")
    scale_weights(tuned, 1.02, "mlp")
    for other in (tuned, model):
        with pytest.raises(ModelError, match="this head was made for another model, 'target'"):
            fixture_llm(other)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"forerun_head_version": 2}, "format 2, from a newer Forerun"),
        ({"fingerprint": {"weights": "none"}}, "another model"),
        ({"draft_vocab_size": 5}, "no tensor common_ids of 5 integers"),
    ],
)
def test_a_damaged_or_newer_head_is_refused(change, reason, tmp_path):
    head = edit_config(shutil.copytree(FIXTURE / "head", tmp_path / "head"), **change)
    with pytest.raises(ModelError, match=reason):
        fixture_llm(head=head)
