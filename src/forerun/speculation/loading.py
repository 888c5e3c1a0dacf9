"""Makes the drafters that the options ask for."""

import logging
import os

from forerun.config import EngineConfig, SpeculativeConfig
from forerun.config.speculative import BLOCK_METHODS
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.heads.assistant import AssistantHead, is_assistant
from forerun.models.heads.blocks.config import block_method
from forerun.models.heads.blocks.head import BlockHead
from forerun.models.heads.eagle3 import Eagle3Head, is_eagle3
from forerun.models.heads.head import Head, require_fit
from forerun.models.heads.mtp import MtpHead
from forerun.models.heads.trained import VERSION_KEY, TrainedBlock, TrainedHead
from forerun.models.loader import build_model, drafters_beside, head_beside, open_drafter
from forerun.models.model import Model
from forerun.models.quantized.schemes import refuse_quantized
from forerun.models.runner import Runner
from forerun.models.weights import Progress
from forerun.speculation.block import BlockProposer
from forerun.speculation.cost import ActiveExperts
from forerun.speculation.draft_model import DraftModelProposer
from forerun.speculation.forced import GrammarProposer
from forerun.speculation.head import HeadProposer
from forerun.speculation.ngram import NgramProposer
from forerun.speculation.prediction import PredictionProposer
from forerun.speculation.primed import PrimedProposer
from forerun.speculation.proposer import Proposer, ProposerContext
from forerun.speculation.recycle import RecycleProposer
from forerun.speculation.speculator import Speculator
from forerun.speculation.suffix import SuffixProposer
from forerun.text import Tokenizer

PROPOSERS: list[type[Proposer]] = [
    NgramProposer,
    SuffixProposer,
    RecycleProposer,
    PrimedProposer,
    PredictionProposer,
    GrammarProposer,
    HeadProposer,
    BlockProposer,
    DraftModelProposer,
]

DraftSource = Head | tuple[Checkpoint, Model] | None

_FIRST_LAYER = "model.layers.0.input_layernorm.weight"
_AUTO = "auto"

_log = logging.getLogger("forerun")


def find_drafter(
    config: SpeculativeConfig, checkpoint: Checkpoint, target: Model, tokenizer: Tokenizer
) -> DraftSource:
    """The head or the draft model that the options call for, checked against the target."""
    model, method = config.model, config.method
    if (model == _AUTO and not os.path.exists(model)) or (not model and method in BLOCK_METHODS):
        return _published(method, checkpoint, target, tokenizer)
    if model:
        return _named(open_drafter(model, method), method, checkpoint, target, tokenizer)
    if not (head := _own_head(method, checkpoint, target)):
        config.refuse_model_keys()
    return head


def _published(
    method: str | None, checkpoint: Checkpoint, target: Model, tokenizer: Tokenizer
) -> Head | None:
    """The best that fits, of the drafters beside the model and its own head."""
    has_own = not method and target.mtp and f"{target.mtp.projection}.weight" in checkpoint
    for filename, open_file in drafters_beside(checkpoint, method):
        try:
            found = _named(open_file(), method, checkpoint, target, tokenizer)
            if not isinstance(found, Head):
                raise ModelError("it is a whole model")
        except ModelError as error:
            _log.warning("passing over the drafter %s: %s", filename, error)
            continue
        if isinstance(found, BlockHead) or not has_own:
            _log.warning("drafting with %s", filename)
            return found
    lack = f"no {f'{method} ' if method else ''}drafter that runs is published beside it"
    checkpoint.require(method in (None, "mtp"), lack)
    if own := _own_head(method, checkpoint, target):
        _log.warning("drafting with the model's own MTP head")
    else:
        _log.warning("%s: %s; going on with the default drafters", checkpoint.name, lack)
    return own


def _named(
    other: Checkpoint,
    asked: str | None,
    checkpoint: Checkpoint,
    target: Model,
    tokenizer: Tokenizer,
) -> DraftSource:
    if own := block_method(other):
        other.require(
            asked in (None, own, "dflash"), f"this is a block drafter; its method is {own!r}"
        )
        refuse_quantized(other)
        is_trained = VERSION_KEY in other.config
        return TrainedBlock(other, target, checkpoint) if is_trained else BlockHead(other, target)
    other.require(asked not in BLOCK_METHODS, "this is not a block drafter")
    if VERSION_KEY in other.config:
        other.require(asked in (None, "mtp"), "this is a trained head; its method is 'mtp'")
        return TrainedHead(other, target, checkpoint)
    if is_assistant(other):
        other.require(asked in (None, "mtp"), "this is an assistant; its method is 'mtp'")
        refuse_quantized(other)
        return AssistantHead(other, target)
    method = asked or _recognize(other, target)
    if method == "draft_model":
        other.require(not is_eagle3(other), "this is an EAGLE-3 head; its method is 'eagle3'")
        model = build_model(other)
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
    found: DraftSource, target: Runner, config: EngineConfig, on_load: Progress | None
) -> Speculator:
    setup = ProposerContext(config, target, found if isinstance(found, tuple) else None, on_load)
    drafters = [drafter for kind in PROPOSERS if (drafter := kind.load(setup))]
    experts = target.model.experts
    share = target.expert_bytes / target.active_bytes
    active_experts = ActiveExperts(experts.count, experts.chosen, share) if experts else None
    return Speculator(setup.options, drafters, active_experts=active_experts)


def _own_head(method: str | None, checkpoint: Checkpoint, target: Model) -> Head | None:
    if method in (None, "mtp") and target.mtp and (own := head_beside(checkpoint)):
        require_fit(own, target)
        return _mtp_head(own, target)
    if method == "mtp":
        return _mtp_head(checkpoint, target)
    if method or not (target.mtp and (checkpoint.declared_head_layers or target.mtp_is_implied)):
        return None
    return MtpHead(checkpoint, target, target.mtp, optional=True)


def _mtp_head(checkpoint: Checkpoint, target: Model) -> Head:
    if target.mtp is None:
        raise ModelError(
            f"{checkpoint.name}: 'mtp' needs a model of a family that has such heads, "
            "as ERNIE 4.5 MoE, GLM-4.5 and Qwen3.5 do"
        )
    return MtpHead(checkpoint, target, target.mtp)


def _recognize(other: Checkpoint, target: Model) -> str:
    if is_eagle3(other):
        return "eagle3"
    other.only("speculators_model_type", "eagle3")
    # A head's folder has the head's tensors, or declares them, and lacks the target's layers.
    fits = target.mtp and f"{target.mtp.projection}.weight" in other
    is_head = (fits or other.declared_head_layers) and _FIRST_LAYER not in other
    return "mtp" if is_head else "draft_model"
