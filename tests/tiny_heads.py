"""Tiny draft heads in their published layouts, and references that say what they should give."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tiny_blocks import BlockReference, sliding
from tiny_models import random_weight, write_tiny, write_tiny_tokenizer

EAGLE_TARGET_LAYERS = 8  # so that the default taps, 2, 4 and 5, all differ
TAPS = "eagle_aux_hidden_state_layer_ids"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    kept = {name: each.clone() for name, each in tensors.items() if each is not None}
    save_file(kept, path, {"format": "pt"})
    return folder


def load_target(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_with_mtp(family, folder, **overrides):
    """A model with its own head, which is named as in the published checkpoints."""
    write_tiny(family, folder, **overrides)
    config, stored = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    hidden, depth = config.hidden_size, config.num_hidden_layers
    if family == "ernie4_5_moe":
        like, block = "model.layers.0.", "model.mtp_block.0."
        norms = ["model.mtp_emb_norm.0", "model.mtp_hidden_norm.0"]
        projection = "model.mtp_linear_proj.0"
    elif family.startswith("qwen"):
        like, block = "model.layers.1.", "mtp.layers.0."
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
        projection = "mtp.fc"
    else:
        like, block = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
        norms = [block + name for name in ("enorm", "hnorm", "shared_head.norm")]
        projection = block + "eh_proj"
    generator = torch.Generator().manual_seed(1)
    shapes = {
        name.replace(like, block): each.shape for name, each in stored.items() if like in name
    } | {f"{projection}.weight": (hidden, 2 * hidden)}
    head = {name: random_weight(name, shape, generator) for name, shape in shapes.items()}
    head |= {f"{name}.weight": random_weight("norm.weight", hidden, generator) for name in norms}
    if not family.startswith("qwen"):
        edit_config(folder, num_nextn_predict_layers=1, num_mtp_layers=1)
    elif family != "qwen3_next":  # which does not declare its head
        edit_config(folder, mtp_num_hidden_layers=1)
    return edit_tensors(folder, head)


def split_mtp(source, target, head):
    """Writes the model without its head's tensors, and a folder of those alone."""
    depth = AutoConfig.from_pretrained(source).num_hidden_layers
    stored = load_file(source / "model.safetensors")
    own = {name: stored[name] for name in stored if "mtp" in name or f"layers.{depth}." in name}
    edit_tensors(shutil.copytree(source, target), dict.fromkeys(own))
    head.mkdir()
    shutil.copy(source / "config.json", head)
    save_file(own, head / "model.safetensors")
    return target, head


class MtpReference(nn.Module):
    """transformers' own head, which finds its tensors in the folder by itself."""

    def __init__(self, target):
        super().__init__()
        if target.config.model_type != "ernie4_5_moe":  # it knows only the published depths
            depth = target.config.num_hidden_layers
            target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{depth}.*"]
        self.mtp = MtpModel.from_pretrained(target)

    def first_states(self, target, ids):
        return target.model(ids).last_hidden_state

    def forward(self, ids, states):
        """From each token and the state before it: the next states, and the logits."""
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        states = self.mtp.forward_layer(0, states, positions, None, input_ids=ids)
        return states, self.mtp.shared_head(states)


class QwenMtpReference(nn.Module):
    """transformers has no such head. This is vLLM's arrangement of its layers."""

    def __init__(self, folder, scratch):
        super().__init__()
        self.target, stored = load_target(folder), load_file(folder / "model.safetensors")
        own = {name[4:]: it for name, it in stored.items() if name.startswith("mtp.")}
        self.fc = own.pop("fc.weight")
        self.gains = [1 + own.pop(f"pre_fc_norm_{it}.weight") for it in ("embedding", "hidden")]
        shutil.copytree(folder, scratch)
        edit_config(scratch, num_hidden_layers=1, layer_types=["full_attention"])
        layers = dict.fromkeys(name for name in stored if "layers." in name or "mtp" in name)
        edit_tensors(scratch, layers | {f"model.{name}": it for name, it in own.items()})
        self.block = load_target(scratch).model

    def first_states(self, target, ids):
        return target.model(ids).last_hidden_state

    def forward(self, ids, states):
        parts, epsilon = (
            (self.target.model.embed_tokens(ids), states),
            self.target.config.rms_norm_eps,
        )
        normed = [
            nn.functional.rms_norm(x, it.shape, it, epsilon)
            for x, it in zip(parts, self.gains, strict=True)
        ]
        states = self.block(inputs_embeds=torch.cat(normed, -1) @ self.fc.T).last_hidden_state
        return states, self.target.lm_head(states)


class Eagle3Reference(nn.Module):
    """EAGLE-3 out of transformers' layers. `options` are those of the speculators package."""

    def __init__(self, target, draft_vocab_size=200, layer=None, seed=2, **options):
        super().__init__()
        hidden, size, depth = (
            target.config.hidden_size,
            target.config.vocab_size,
            target.config.num_hidden_layers,
        )
        self.options = {"draft_vocab_size": draft_vocab_size, **options}
        self.taps = sorted(options.get(TAPS, [2, depth // 2, depth - 3]))
        self.layer_config = {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": hidden,
            "vocab_size": size,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5000.0,
            **(layer or {}),
        }
        config = AutoConfig.for_model(**self.layer_config)
        model = AutoModel.from_config(config, attn_implementation="eager")
        self.layers, self.norm, self.rotary_emb = model.layers, model.norm, model.rotary_emb

        def norm(width):
            return type(model.norm)(width, config.rms_norm_eps)

        attention = self.layers[0].self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(attention, name).out_features
            setattr(attention, name, nn.Linear(2 * hidden, outputs, config.attention_bias))
        self.layers[0].hidden_norm = norm(hidden)
        self.embed_tokens = model.embed_tokens
        self.fc = nn.Linear(len(self.taps) * hidden, hidden, bias=False)
        self.lm_head = nn.Linear(hidden, draft_vocab_size, bias=False)
        if options.get("norm_before_fc"):
            self.input_norm = norm(len(self.taps) * hidden)
        if options.get("fc_norm"):
            self.fc_norm = nn.ModuleList(norm(hidden) for _ in self.taps)

        generator = torch.Generator().manual_seed(seed)
        for name, tensor in self.named_parameters():
            kind = "norm.weight" if "norm" in name else name
            tensor.data = random_weight(kind, tensor.shape, generator)
        self.ids = torch.randperm(size, generator=generator)[:draft_vocab_size].sort().values

    def first_states(self, target, ids):
        # transformers lists the last layer's output only after the final norm.
        last = []
        with target.model.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
            states = [*target.model(ids, output_hidden_states=True).hidden_states[:-1], *last]
        self.tapped = tapped = [states[tap] for tap in self.taps]
        if hasattr(self, "fc_norm"):
            tapped = [norm(each) for norm, each in zip(self.fc_norm, tapped, strict=True)]
        return self.fc(getattr(self, "input_norm", nn.Identity())(torch.cat(tapped, -1)))

    def forward(self, ids, states):
        layer, positions = self.layers[0], torch.arange(1, ids.shape[1] + 1)
        distance = positions[:, None] - positions
        unseen = (distance < 0) | (distance >= self.layer_config.get("sliding_window", 1e9))
        normed = layer.hidden_norm(states)
        x = torch.cat([layer.input_layernorm(self.embed_tokens(ids)), normed], -1)
        attended, _ = layer.self_attn(
            x, self.rotary_emb(x, positions[None]), torch.where(unseen, -torch.inf, 0)[None, None]
        )
        x = attended + (normed if self.options.get("norm_before_residual") else states)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = torch.full((*ids.shape, self.embed_tokens.num_embeddings), -torch.inf)
        logits[..., self.ids] = self.lm_head(self.norm(x))
        return self.norm(x) if self.options.get("norm_output") else x, logits

    def tensors(self):
        tensors, size = self.state_dict(), self.embed_tokens.num_embeddings
        if len(self.ids) < size:
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(size), self.ids)
        return tensors

    def write(self, folder: Path, layout="original"):
        tensors = self.tensors()
        if layout == "original":
            tensors = {name.replace("layers.0", "midlayer"): tensors[name] for name in tensors}
            config = {"architectures": ["LlamaForCausalLM"], **self.layer_config, **self.options}
            if TAPS in config:
                config["eagle_config"] = {TAPS: config.pop(TAPS)}
        else:
            config = {
                "architectures": ["Eagle3DraftModel"],
                "speculators_model_type": "eagle3",
                "transformer_layer_config": self.layer_config,
                **self.options,
            }
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file({name: tensors[name].clone() for name in tensors}, folder / "model.safetensors")
        return folder


@torch.no_grad()
def reference_logits(target, head, tokens, path):
    """A row for the end of `tokens`, and for each step down `path`, with nothing cached."""
    states, rows = head.first_states(target, torch.tensor([tokens[:-1]])), []
    for depth in range(len(path) + 1):
        following, logits = head(torch.tensor([[*tokens[1:], *path[:depth]]]), states)
        states = torch.cat([states, following[:, -1:]], 1)
        rows.append(logits[0, -1])
    return torch.stack(rows).numpy()


def write_assistant(target, folder, **overrides):
    """For the tiny Gemma 4 in `target`, with other sizes wherever the cache allows."""
    text = json.loads((target / "config.json").read_text()) | {
        "hidden_size": 32,
        "intermediate_size": 96,
        "num_attention_heads": 2,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "num_experts": None,
    }
    text["per_layer_config"] = {"2": next(iter(text["per_layer_config"].values()))}
    wide = AutoConfig.from_pretrained(target).hidden_size
    config = AutoConfig.for_model(
        "gemma4_assistant", text_config=text, backbone_hidden_size=wide, **overrides
    )
    model, generator = AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(4)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("token_ordering"):
            tensor.data = torch.randperm(len(tensor), generator=generator)
        elif "inv_freq" not in name and tensor.ndim:
            gain = 0.3 if "q_norm" in name else 1
            tensor.data = gain * random_weight(name, tensor.shape, generator)
    model.save_pretrained(folder)
    return write_tiny_tokenizer(folder)


@torch.no_grad()
def assistant_logits(target, assistant, tokens, path):
    """transformers' own, given the keys that the newest token's window leaves it."""
    known = target.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
    state, shared, rows = known.last_hidden_state[:, -1:], dict(known.shared_kv_states), []
    first = 1 - target.config.sliding_window
    shared["sliding_attention"] = [it[:, :, first:] for it in shared["sliding_attention"]]
    for token in [tokens[-1], *path]:
        inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
        position = torch.tensor([[len(tokens) - 1]])
        step = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
        state = step.last_hidden_state
        rows.append(step.logits[0, 0])
    return torch.stack(rows).numpy()


def write_every_head(folder):
    """For each kind of head, its target and the `speculative_config` that selects it alone."""
    llama = write_tiny("llama", folder / "llama", num_hidden_layers=EAGLE_TARGET_LAYERS)
    target = load_target(llama)
    original = Eagle3Reference(target, 300).write(folder / "original")
    window = {"sliding_window": 5, "layer_types": ["sliding_attention"]}
    windowed = Eagle3Reference(target, 320, window, norm_before_residual=True)
    windowed.write(folder / "windowed", "speculators")
    gemma = write_tiny("gemma4_text", folder / "gemma")
    hybrid = write_tiny("qwen3_5_text", folder / "hybrid")

    def block(own, kind, method, **options):
        reference = BlockReference(load_target(own), kind, **options)
        layout = "speculators" if "draft_vocab_size" in options else "authors"
        return own, {"method": method, "model": reference.write(folder / kind, layout)}

    return {
        "ernie": (write_with_mtp("ernie4_5_moe", folder / "ernie"), {"method": "mtp"}),
        "glm": (write_with_mtp("glm4_moe", folder / "glm"), {"method": "mtp"}),
        "latent": (write_with_mtp("deepseek_v3", folder / "latent"), {"method": "mtp"}),
        "qwen3.5": (write_with_mtp("qwen3_5_text", folder / "qwen"), {"method": "mtp"}),
        "eagle3": (llama, {"method": "eagle3", "model": original}),
        "windowed": (llama, {"method": "eagle3", "model": folder / "windowed"}),
        "assistant": (gemma, {"method": "mtp", "model": write_assistant(gemma, folder / "aide")}),
        "dflash": block(llama, "dflash", "dflash", taps=[1, 4, 7], layer=sliding()),
        "dflash2": block(gemma, "dflash2", "dflash"),
        "dspark": block(hybrid, "dspark", "dspark", draft_vocab_size=300),
    }
