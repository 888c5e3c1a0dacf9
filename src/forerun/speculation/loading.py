"""Makes the drafters that the options ask for."""

import dataclasses

from forerun.config import EngineConfig, SpeculativeConfig
from forerun.errors import ModelError
from forerun.models.checkpoint import HEAD_COUNTS, Checkpoint
from forerun.models.decoder import Decoder
from forerun.models.family import describe, refuse_quantized
from forerun.models.heads.eagle3 import Eagle3Head, is_eagle3
from forerun.models.heads.head import Head, require_fit
from forerun.models.heads.mtp import MtpHead
from forerun.models.heads.trained import VERSION_KEY, TrainedHead
from forerun.models.opening import open_checkpoint
from forerun.models.runner import Runner
from forerun.models.weights import Progress
from forerun.speculation.active_experts import ActiveExperts
from forerun.speculation.draft_model import DraftModelProposer
from forerun.speculation.forced import GrammarProposer
from forerun.speculation.head import HeadProposer
from forerun.speculation.ngram import NgramProposer
from forerun.speculation.prediction import PredictionProposer
from forerun.speculation.proposer import Proposer
from forerun.speculation.recycle import RecycleProposer
from forerun.speculation.speculator import Speculator
from forerun.speculation.suffix import SuffixProposer
from forerun.text import Tokenizer

Found = Head | tuple[Checkpoint, Decoder] | None

_TREE_TOKENS = 128  # of cache that the draft model gets beyond a size that the user chose
_FIRST_LAYER = "model.layers.0.input_layernorm.weight"


def find_drafter(
    config: SpeculativeConfig, checkpoint: Checkpoint, target: Decoder, tokenizer: Tokenizer
) -> Found:
    """The head or the draft model that the options call for, checked against the target."""
    if not config.model:
        if not (head := _own_head(config.method, checkpoint, target)):
            config.refuse_model_keys()
        return head
    other = open_checkpoint(config.model)
    if VERSION_KEY in other.config:
        other.require(config.method in (None, "mtp"), "this is a trained head; its method is 'mtp'")
        return TrainedHead(other, target, checkpoint)
    method = config.method or _recognize(other, target)
    if method == "draft_model":
        other.require(not is_eagle3(other), "this is an EAGLE-3 head; its method is 'eagle3'")
        model = describe(other)
        if (token := Tokenizer(other.files).differing_token(tokenizer)) is not None:
            raise ModelError(
                f"{other.name} cannot draft for this model: the tokenizers differ, as at {token!r}"
            )
        return other, model
    refuse_quantized(other)
    if method == "eagle3":
        other.require(is_eagle3(other), "this is not an EAGLE-3 head")
        return Eagle3Head(other, target)
    require_fit(other, target)
    return _mtp_head(other, target)


def load_speculator(
    found: Found, target: Runner, config: EngineConfig, on_load: Progress | None
) -> Speculator:
    speculation, experts = config.speculative_config, target.model.experts
    drafters = lookup_proposers(speculation)
    if target.head:
        drafters.append(HeadProposer(target.head, target, speculation.adaptive))
    elif isinstance(found, tuple):
        drafters.append(_load_draft_model(*found, target, config, on_load))
    share = target.expert_bytes / target.active_bytes
    active_experts = ActiveExperts(experts.count, experts.chosen, share) if experts else None
    return Speculator(speculation, drafters, active_experts=active_experts)


def lookup_proposers(config: SpeculativeConfig) -> list[Proposer]:
    method = config.method or (None if config.adaptive else "draft_model")
    extends = config.mtp_strategy == "with_ngram"
    drafters: list[Proposer] = []
    if method in (None, "ngram") or extends:
        drafters.append(NgramProposer(config.min_ngram_size, config.max_ngram_size, extends))
    if method in (None, "suffix"):
        drafters.append(SuffixProposer(config))
    if method in (None, "recycle"):
        drafters.append(RecycleProposer())
    if method != "naive" and config.adaptive:
        drafters += [PredictionProposer(), GrammarProposer()]
    return drafters


def _own_head(method: str | None, checkpoint: Checkpoint, target: Decoder) -> Head | None:
    if method == "mtp":
        return _mtp_head(checkpoint, target)
    if method or not (_declares_head(checkpoint) and target.mtp):
        return None
    return MtpHead(checkpoint, target, target.mtp, optional=True)


def _mtp_head(checkpoint: Checkpoint, target: Decoder) -> Head:
    if target.mtp is None:
        raise ModelError(
            f"{checkpoint.name}: 'mtp' needs a model of a family that has such heads, "
            "as ERNIE 4.5 MoE and GLM-4.5 do"
        )
    return MtpHead(checkpoint, target, target.mtp)


def _declares_head(checkpoint: Checkpoint) -> bool:
    return any(checkpoint.config.get(key) for key in HEAD_COUNTS)


def _recognize(other: Checkpoint, target: Decoder) -> str:
    if is_eagle3(other):
        return "eagle3"
    other.only("speculators_model_type", "eagle3")
    # A head's folder has its target's config, or one like it, and lacks the target's layers.
    fits = target.mtp and other.config.get("hidden_size") == target.hidden
    is_head = (fits or _declares_head(other)) and _FIRST_LAYER not in other
    return "mtp" if is_head else "draft_model"


def _load_draft_model(
    checkpoint: Checkpoint,
    model: Decoder,
    target: Runner,
    config: EngineConfig,
    on_load: Progress | None,
) -> DraftModelProposer:
    speculation = config.speculative_config
    own = dataclasses.replace(
        config,
        model=checkpoint.files.name,
        quantization=None
        if speculation.quantization == "none"
        else speculation.quantization or "int8",
        max_model_len=min(target.max_len, model.max_positions),
        kv_cache_tokens=config.kv_cache_tokens
        and min(config.kv_cache_tokens + _TREE_TOKENS, 2**30),
    )
    runner = Runner(checkpoint, model, target.backend, own, on_load)
    return DraftModelProposer(runner, target, config.max_num_batched_tokens, speculation.adaptive)
