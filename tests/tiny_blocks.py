"""Tiny block drafters in their published layouts, and a reference for their logits."""

import json

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tiny_models import random_weight

KINDS = ["dflash", "dflash2", "dspark"]
FULL, SLIDING = "full_attention", "sliding_attention"
_AUTHORS = {
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "Qwen3DSparkModel",
}
_SPECULATORS = _AUTHORS | {"dspark": "DSparkDraftModel"}
_OPTIONS = {
    "dflash": {},
    "dflash2": {
        "conv_kernel_size": 3,
        "conv_group_size": 16,
        "selector_rank": 8,
        "selector_top_k": 200,
    },
    "dspark": {"markov_rank": 8, "markov_head_type": "vanilla"},
}
_SELECTOR = "candidate_selector"


class BlockReference:
    """`layer` has Qwen3's settings, and `options` the drafter's own. `taps` are layers' outputs."""

    def __init__(self, target, kind, taps=(0, 1), layer=None, draft_vocab_size=None, **options):
        text = target.config.get_text_config()
        self.target, self.kind, self.taps = target, kind, list(taps)
        self.hidden, self.size = text.hidden_size, text.vocab_size
        self.options = {"block_size": 6, "mask_token_id": 311} | _OPTIONS[kind] | options
        self.layer = {
            "model_type": "qwen3",
            "hidden_size": self.hidden,
            "vocab_size": self.size,
            "num_hidden_layers": 2,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5000.0,
            **(layer or {}),
        }
        self.from_anchor = self.options.get("sample_from_anchor", kind == "dspark")
        generator = torch.Generator().manual_seed(5)
        self.ids = torch.randperm(self.size, generator=generator)[:draft_vocab_size].sort().values
        self.tensors = {
            name: random_weight(name, shape, generator) * (0.3 if "q_norm" in name else 1)
            for name, shape in self._shapes().items()
        }
        if draft_vocab_size:
            self.tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            self.tensors["t2d"] = torch.isin(torch.arange(self.size), self.ids)

    def _shapes(self):
        hidden, own, width = self.hidden, self.options, self.layer["intermediate_size"]
        queries, keys = (self.layer[f"num_{it}_heads"] * 32 for it in ("attention", "key_value"))
        projections = {"q": queries, "k": keys, "v": keys, "o": hidden}
        layer = {
            **{f"self_attn.{it}_proj": (projections[it], hidden) for it in "qkv"},
            "self_attn.o_proj": (hidden, queries),
            **{f"self_attn.{it}_norm": (32,) for it in "qk"},
            **{f"mlp.{it}_proj": (width, hidden) for it in ("gate", "up")},
            "mlp.down_proj": (hidden, width),
            **{f"{it}_layernorm": (hidden,) for it in ("input", "post_attention")},
        }
        rest = {
            "fc": (hidden, len(self.taps) * hidden),
            "hidden_norm": (hidden,),
            "norm": (hidden,),
        }
        bare = {}
        if self.layer.get("attention_bias"):
            bare |= {f"self_attn.{it}_proj.bias": (rows,) for it, rows in projections.items()}
        if self.kind == "dflash2":
            taps, rank = own["conv_kernel_size"], own["selector_rank"]
            for conv in ("attention_conv", "mlp_conv"):
                bare[f"{conv}.base_kernel"] = 2, taps, hidden
                groups = hidden // own["conv_group_size"]
                layer[f"{conv}.kernel_projection"] = 2 * taps * groups, hidden
            rest[f"{_SELECTOR}.hidden_projection"] = rank, hidden
            for it in ("predecessor", "successor"):
                rest[f"{_SELECTOR}.{it}_codebook"] = self.size, rank
        if self.kind == "dspark":
            rest["embed_tokens"] = self.size, hidden
            rest["markov_head.markov_w1"] = self.size, own["markov_rank"]
            rest["markov_head.markov_w2"] = len(self.ids), own["markov_rank"]
        if self.kind == "dspark" or len(self.ids) < self.size:
            rest["lm_head"] = len(self.ids), hidden
        bare |= {f"{name}.weight": shape for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in rest.items()} | {
            f"layers.{at}.{name}": shape
            for at in range(self.layer["num_hidden_layers"])
            for name, shape in bare.items()
        }

    def config(self, layout="authors"):
        if layout == "speculators":
            return self.options | {
                "architectures": [_SPECULATORS[self.kind]],
                "speculators_model_type": self.kind,
                "transformer_layer_config": self.layer,
                "aux_hidden_state_layer_ids": [it + 1 for it in self.taps],
                "draft_vocab_size": len(self.ids),
                "sample_from_anchor": self.from_anchor,
                "sliding_window_non_causal": self.layer.get("is_causal") is False,
            }
        own = self.options | {"target_layer_ids": self.taps}
        own = own if self.kind == "dspark" else {"dflash_config": own}
        return {"architectures": [_AUTHORS[self.kind]], **self.layer, **own}

    def stored(self):
        return {name.replace("book.weight", "book"): it for name, it in self.tensors.items()}

    def write(self, folder, layout="authors"):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config(layout)))
        save_file(self.stored(), folder / "model.safetensors")
        return folder

    def inputs(self, tokens):
        """The target's states for all but the newest token, and the block's embeddings."""
        states = self.target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        ids = [tokens[-1], *[self.options["mask_token_id"]] * (self.options["block_size"] - 1)]
        usual = self.target.get_input_embeddings()
        table = self.tensors.get("embed_tokens.weight", usual.weight)
        is_usual = table is usual.weight and "input_embedding_scale" not in self.options
        scale = self.options.get("input_embedding_scale", 1)
        block = usual(torch.tensor(ids)) if is_usual else table[ids] * scale
        return torch.cat([states[it + 1][0] for it in self.taps], -1), block

    @torch.no_grad()
    def logits(self, tokens, path):
        """A row for the end of `tokens`, and for each step down `path`, with nothing cached."""
        tapped, x = self.inputs(tokens)
        context = self._norm(self._linear(tapped, "fc"), "hidden_norm")
        for at in range(self.layer["num_hidden_layers"]):
            x = self._layer(x, context, at)
        final = self._norm(x, "norm")[1 - self.from_anchor :][: len(path) + 1]
        own = final @ self.tensors.get("lm_head.weight", self.target.lm_head.weight).T
        own *= self.options.get("output_multiplier", 1)
        if cap := self.options.get("final_logit_softcapping"):
            own = cap * torch.tanh(own / cap)
        previous = [tokens[-1], *path]
        if self.kind == "dspark":
            before = self.tensors["markov_head.markov_w1.weight"][previous]
            own += self._linear(before, "markov_head.markov_w2")
        if self.kind == "dflash2":
            least = own.topk(self.options["selector_top_k"]).values[:, -1:]
            before = self.tensors[f"{_SELECTOR}.predecessor_codebook.weight"][previous]
            gated = before * self._linear(final, f"{_SELECTOR}.hidden_projection")
            term = self._linear(gated, f"{_SELECTOR}.successor_codebook")
            own = torch.where(own >= least, own + term, -torch.inf)
        return self.spread(own)

    def spread(self, logits):
        rows = torch.full((len(logits), self.size), -torch.inf)
        return rows.index_copy(1, self.ids, logits).numpy()

    def _layer(self, x, context, at):
        def attention(normed):
            both, positions = torch.cat([context, normed]), torch.arange(len(context) + len(x))
            q, k, v = (
                self._linear(both, f"{name}self_attn.{it}_proj").unflatten(1, (-1, 32))
                for it in "qkv"
            )
            turns = torch.polar(
                torch.ones(()),
                positions[:, None, None] * self.layer["rope_theta"] ** -(torch.arange(16) / 16),
            )
            q, k = (
                torch.complex(*self._norm(it, f"{name}self_attn.{own}_norm").chunk(2, -1)) * turns
                for it, own in ((q, "q"), (k, "k"))
            )
            q, k = (torch.cat([it.real, it.imag], -1) for it in (q, k))
            behind = positions[:, None] - positions
            slides = self.layer.get("layer_types", [FULL] * (at + 1))[at] == SLIDING
            seen = behind < (self.layer["sliding_window"] if slides else torch.inf)
            if self.layer.get("is_causal", slides):
                seen &= behind >= 0
            heads = (it.transpose(0, 1) for it in (q, k, v))
            attended = functional.scaled_dot_product_attention(*heads, seen, enable_gqa=True)
            own = attended.transpose(0, 1).flatten(1)[len(context) :]
            return self._linear(own, f"{name}self_attn.o_proj")

        def mlp(normed):
            gate, up = (self._linear(normed, f"{name}mlp.{it}_proj") for it in ("gate", "up"))
            return self._linear(functional.silu(gate) * up, f"{name}mlp.down_proj")

        name = f"layers.{at}."
        for sublayer, norm in ((attention, "input"), (mlp, "post_attention")):
            normed, conv = (
                self._norm(x, f"{name}{norm}_layernorm"),
                f"{name}{sublayer.__name__}_conv",
            )
            result = sublayer(self._convolved(normed, normed, conv, 0))
            x = x + self._convolved(result, normed, conv, 1)
        return x

    def _convolved(self, x, source, name, side):
        if self.kind != "dflash2":
            return x
        base = self.tensors[f"{name}.base_kernel"]
        corrections = self._linear(source, f"{name}.kernel_projection")
        corrections = corrections.repeat_interleave(self.options["conv_group_size"], 1)
        kernels = (base + corrections.view(-1, *base.shape))[:, side]
        return torch.stack(
            [
                (own[: row + 1] * x[: row + 1].flip(0)[: len(own)]).sum(0)
                for row, own in enumerate(kernels)
            ]
        )

    def _linear(self, x, name):
        return functional.linear(
            x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        )

    def _norm(self, x, name):
        gains = self.tensors[f"{name}.weight"]
        return functional.rms_norm(x, gains.shape, gains, self.layer["rms_norm_eps"])


def sliding(window=9, types=(SLIDING, FULL), **more):
    return {
        "layer_types": list(types),
        "sliding_window": window,
        "use_sliding_window": True,
        **more,
    }
