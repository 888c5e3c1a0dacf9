"""A family may give each layer its own window, RoPE and head size."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from forerun import LLM, SamplingParams
from forerun.models import Settings, loader
from forerun.models.families.gemma import FULL, SLIDING, Gemma3
from harness import assert_idle, engine_of, essence, plain_llm, prompt, script, tree
from test_families import config_of
from tiny_models import write_tiny, write_tiny_tokenizer

LAYERS = [
    {"head_dim": 16, "sliding_window": 9, "layer_types": [SLIDING], "theta": 100.0},
    {"head_dim": 32, "num_key_value_heads": 1, "layer_types": [FULL], "theta": 9000.0},
    {"head_dim": 64, "sliding_window": 45, "layer_types": [SLIDING], "theta": 700.0},
    {"head_dim": 16, "layer_types": [FULL], "theta": 50.0},
]


class Uneven(Gemma3):
    def build_layers(self, settings):
        return [Gemma3(Settings("layer", own))._stack[0] for own in settings.config["layers"]]


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    """Models of one layer each, and the checkpoint that has all their layers."""
    models, configs, tensors = [], [], {}
    for index, layer in enumerate(LAYERS):
        own = {key: value for key, value in layer.items() if key != "theta"}
        rope = {
            kind: {"rope_type": "default", "rope_theta": layer["theta"]} for kind in (FULL, SLIDING)
        }
        folder = tmp_path_factory.mktemp("layer")
        write_tiny(
            "gemma3_text", folder, seed=index, num_hidden_layers=1, rope_parameters=rope, **own
        )
        models.append(AutoModelForCausalLM.from_pretrained(folder))
        configs.append(config_of(folder))
        state = models[-1].state_dict()
        tensors |= {name.replace(".0.", f".{index}."): it for name, it in state.items()}
    folder = write_tiny_tokenizer(tmp_path_factory.mktemp("stacked"))
    save_file(tensors, folder / "model.safetensors")
    whole = {"architectures": ["Uneven"], "num_hidden_layers": len(LAYERS), "layers": configs}
    (folder / "config.json").write_text(json.dumps(configs[-1] | whole))
    return folder, models


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(loader._families, "Uneven", Uneven)


@pytest.mark.parametrize("device", ["cpu", "torch:cpu", "cuda"])
@torch.no_grad()
def test_logprobs_match_the_layers_run_in_turn(stacked, device):
    folder, [*others, last] = stacked
    llm = LLM(folder, device=device, kv_cache_dtype="float32", kv_cache_tokens=128)
    [result] = llm.generate(prompt(70), SamplingParams(max_tokens=0, prompt_logprobs=0))
    x = last.model.embed_tokens(torch.tensor([result.prompt_token_ids]))
    for model in others:
        model.model.norm = torch.nn.Identity()
        x = model.model(inputs_embeds=x).last_hidden_state
    expected = last(inputs_embeds=x).logits[0].log_softmax(-1)
    rows = zip(expected[:-1], result.prompt_logprobs[1:], strict=True)
    assert max(abs(row[id] - it.logprob) for row, own in rows for id, it in own.items()) < 1e-3


def test_trees_forks_and_prefix_hits_change_nothing(stacked):
    prompts = [prompt(150), prompt(3), prompt(150)]
    params = SamplingParams(seed=2, n=2, max_tokens=60, ignore_eos=True, logprobs=1)
    expected = plain_llm(stacked[0]).generate(prompts, params)
    llm = script(LLM(stacked[0], max_num_batched_tokens=37, max_num_seqs=3), expected, tree())
    assert essence(results := llm.generate(prompts, params)) == essence(expected)
    assert results[2].metrics.cached_tokens == 128 and results[0].metrics.accepted
    assert len(engine_of(llm).runner.kv.layout.groups) == len(LAYERS)
    assert_idle(llm)
