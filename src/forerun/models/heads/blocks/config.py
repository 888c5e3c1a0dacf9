"""A block drafter's settings, from its authors' config or that of the `speculators` package."""

from typing import NamedTuple

from forerun.models.attention import FULL, SLIDING, Attention, AttentionShape
from forerun.models.feed_forward import Mlp
from forerun.models.heads.head import flattened, require_fit
from forerun.models.model import Model
from forerun.models.settings import Settings

MAX_BLOCK = 64
_SPECULATORS = "speculators_model_type"
_INPUT_TAPS, _OUTPUT_TAPS = "aux_hidden_state_layer_ids", "target_layer_ids"
_DFLASH2 = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
# Others have their target's own kind of layer.
_ARCHITECTURES = (
    *("DFlashDraftModel", "DFlashSpeculator", "DFlash2DraftModel"),
    *("Qwen3DSparkModel", "DSparkDraftModel", "DSparkSpeculator"),
    *("Lfm2DSparkDraftModel", "LingDSparkModel"),
)


def block_method(settings: Settings) -> str | None:
    """None if it is no block drafter."""
    config = settings.config
    named = f"{config.get('architectures')} {config.get(_SPECULATORS)}".lower()
    if "dspark" in named or ("dflash" in named and config.get("markov_rank")):
        return "dspark"
    return "dflash" if "dflash" in named else None


class Sight(NamedTuple):
    """What a layer's rows attend to."""

    window: int
    two_way: bool


class BlockConfig:
    def __init__(self, given: Settings, target: Model) -> None:
        own = flattened(given, "transformer_layer_config", "dflash_config")
        given.only("architectures", *([it] for it in _ARCHITECTURES))
        if isinstance(rope := own.config.get("rope_parameters"), dict) and SLIDING in rope:
            own = Settings(own.name, own.config | {"rope_parameters": rope[SLIDING]})
        own.only(_SPECULATORS, "dflash", "dflash2", "dspark")
        own.only("hidden_act", "silu", "swish")
        own.only("markov_head_type", "vanilla")
        own.only("attention_value_scale", 1)
        require_fit(own, target, "target_hidden_size")
        self.method = block_method(given) or "dflash"
        self._is_speculators = is_speculators = _SPECULATORS in own.config
        is_dspark = self.method == "dspark"
        self._is_dflash2 = "dflash2" in str(own.config.get(_SPECULATORS)) or any(
            key in own.config for key in _DFLASH2
        )
        own = own.with_defaults(**_DFLASH2) if self._is_dflash2 else own

        self.size = own.integer("block_size", 8 if is_speculators else 16, most=MAX_BLOCK)
        # The first row is the newest token's, and guesses only where each row guesses the next.
        from_anchor = is_dspark and _INPUT_TAPS not in own.config  # as llama.cpp tells them apart
        self.guessed = self.size - (not own.flag("sample_from_anchor", from_anchor))
        own.require(self.guessed, "a block_size of 1 leaves nothing to guess")
        self.mask_id = own.integer("mask_token_id", least=0, most=target.vocab_size - 1)
        self.vocab_size = own.integer("draft_vocab_size", target.vocab_size, most=target.vocab_size)
        self.embedding_scale = own.number("input_embedding_scale", 1.0)
        # Gemma scales its embedding, and so do the drafters that DFlash's authors make for it.
        self.embeds_as_target = not (is_speculators or "input_embedding_scale" in own.config)
        self.logit_scale = own.number("output_multiplier", 1.0)
        self.logit_cap = max(own.number("final_logit_softcapping", 0.0), 0.0)

        depth = own.integer("num_hidden_layers", most=64)
        self.taps = _taps(own, depth, target.depth)
        self.sights = self._sights(own, depth)
        bias = own.flag("attention_bias", False)
        kind = Attention(
            qkv_bias=bias,
            out_bias=bias,
            head_norms=True,
            interleaved_rope=not own.flag("rope_is_neox_style", True),
            partial_rope=True,
        )
        epsilon = own.number("rms_norm_eps", 1e-6, least=0)
        self.attention = AttentionShape(own, kind, target.hidden, epsilon)
        self.mlp = Mlp(own.integer("intermediate_size"))
        self.mlp.check(own)

        self.conv_taps = self.conv_groups = self.selector_rank = self.selector_top_k = 0
        if self._is_dflash2:
            self.conv_taps = own.integer("conv_kernel_size", most=self.size)
            self.conv_groups, rest = divmod(target.hidden, own.integer("conv_group_size"))
            own.require(not rest, "conv_group_size must divide hidden_size")
            self.selector_rank = own.integer("selector_rank", most=4096)
            self.selector_top_k = own.integer("selector_top_k", most=self.vocab_size)
        self.markov_rank = own.integer("markov_rank", 256 * is_dspark, least=0, most=4096)
        own.require(
            not (self.markov_rank and self.selector_rank),
            "a selector together with a Markov head is not supported",
        )

    def _sights(self, own: Settings, depth: int) -> list[Sight]:
        if own.flag("use_swa", False):
            kinds, window = [SLIDING] * depth, own.config.get("swa_window_size")
            own = Settings(own.name, own.config | ({"sliding_window": window} if window else {}))
        else:
            kinds = own.layer_types([FULL] * depth, FULL, SLIDING)
        # Qwen3's config drops a window that this flag does not turn on.
        is_qwen = not self._is_speculators or own.config.get("model_type", "qwen3") == "qwen3"
        has_window = own.flag("use_swa", False) or own.flag("use_sliding_window", not is_qwen)
        window = 0
        if SLIDING in kinds and has_window:
            window = own.integer("sliding_window", least=self.size, most=2**30)
        if self._is_speculators:
            slides_both_ways = own.flag("sliding_window_non_causal", self._is_dflash2) or not window
            two_way = {FULL: True, SLIDING: slides_both_ways}
        else:
            usual = {FULL: False, SLIDING: True}
            two_way = {
                kind: not own.flag("is_causal", own.flag("causal", usual[kind])) for kind in usual
            }
        return [Sight(window if kind == SLIDING else 0, two_way[kind]) for kind in kinds]


def _taps(own: Settings, depth: int, target_depth: int) -> list[int]:
    """Indexes into `Model.hidden_states`, in the order that `fc` takes them."""
    if taps := own.integers(_INPUT_TAPS):
        listed, last = taps, target_depth
    else:
        span = target_depth - 4
        spread = [round(1 + at * span / max(depth - 1, 1)) for at in range(depth)]
        listed = own.integers(_OUTPUT_TAPS) or (spread if depth > 1 else [target_depth // 2])
        # The authors read transformers' states, whose last has been through the final norm.
        taps, last = [it + 1 for it in listed], target_depth + 1
    own.require(
        all(0 <= it <= target_depth for it in taps),
        f"the drafter reads layers {listed}, and the model has {target_depth}",
    )
    return [last if it == target_depth else it for it in taps]
