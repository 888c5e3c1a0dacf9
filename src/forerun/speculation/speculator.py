"""Speculation as the engine sees it: ask for drafts, and say what came of them."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from forerun.backends.contract import Logits
from forerun.config import SamplingParams, SpeculativeConfig
from forerun.errors import type_and_message
from forerun.sampling.verify import Draft
from forerun.speculation.acceptance import Acceptance
from forerun.speculation.auto_disable import AutoDisable
from forerun.speculation.block_policy import BlockPolicy
from forerun.speculation.cost import ActiveExperts, BatchShape, CostCurve
from forerun.speculation.draft_policy import DraftPolicy
from forerun.speculation.forced import forced_drafts
from forerun.speculation.planner import Prices, plan_by_price, plan_chains
from forerun.speculation.proposer import Proposer, ProposerError, SequenceView, VerifiedDraft
from forerun.speculation.tree import Node, Tree

_DEFAULT_CEILING = 31

_log = logging.getLogger("forerun.speculation")


class TargetSequence(Protocol):
    """A sequence in the engine. It hashes by identity, and drafters see only its `view`."""

    tokens: list[int]
    length_limit: int
    params: SamplingParams

    @property
    def takes_drafts(self) -> bool: ...

    def view(self) -> SequenceView: ...


class Verified(NamedTuple):
    """As `VerifiedDraft`, with the sequence itself."""

    target: TargetSequence
    draft: Draft
    first_row: int
    drawn: tuple[int, ...]


class Speculator:
    """Timing may steer every choice here, because the output cannot depend on a draft. For the
    same reason nothing here can fail a request: what raises is switched off."""

    def __init__(
        self,
        config: SpeculativeConfig,
        drafters: Sequence[Proposer],
        clock: Callable[[], float] = time.perf_counter,
        active_experts: ActiveExperts | None = None,
    ) -> None:
        self.config = config
        self.drafters = drafters
        self.model = model = next((it for it in drafters if it.runner), None)
        self.runners = [it.runner for it in drafters if it.runner]
        self.clock = clock
        self._ceiling = config.num_speculative_tokens or _DEFAULT_CEILING
        self._max_passes = config.num_model_steps or self._ceiling
        self._policy: BlockPolicy | DraftPolicy | None = None
        if model and model.block_rows:
            self._policy = BlockPolicy(model, clock)
        elif model:
            self._policy = DraftPolicy(model, self._max_passes, clock)
        self.active_experts = active_experts
        self._costs = CostCurve(active_experts)
        self._auto_disable = AutoDisable()
        # Sampling keeps fewer guesses than greedy decoding, so each is calibrated apart.
        self._acceptance: dict[bool, Acceptance] = defaultdict(Acceptance)
        self._views: dict[TargetSequence, SequenceView] = {}
        self._trees: dict[TargetSequence, Tree] = {}
        self._plain_load = BatchShape(0, 0, 0)
        self._proposing_seconds = 0.0

    def propose(
        self, targets: Sequence[TargetSequence], load: BatchShape, draft_budget: int
    ) -> dict[TargetSequence, Draft]:
        """Drafts for the decoding sequences of a step that carries `load` without them."""
        self.sit_out()
        self._plain_load = load
        if not (self.drafters and draft_budget):
            return {}
        drafters = self.drafters
        try:
            drafts = self._propose(targets, load, draft_budget)
        except Exception as error:
            self._switch_off_culprit(error)
            return {}
        finally:
            self._tell(drafters, lambda drafter: drafter.end_proposal())
        return {
            target: draft._replace(tokens=(target.tokens[-1], *draft.tokens[1:]))
            for target, draft in drafts.items()
        }

    def sit_out(self) -> None:
        """In place of `propose`, for a step that takes no drafts."""
        self._trees, self._proposing_seconds = {}, 0.0
        if self._policy:
            self._policy.reading_seconds = 0.0

    def may_draft(self, targets: Sequence[TargetSequence]) -> bool:
        """In the next step."""
        is_on = bool(self.drafters) and self._auto_disable.is_enabled
        return is_on and any(it.takes_drafts for it in targets)

    def foresee(self, logits: Logits) -> None:
        """So that what drafters learn from comes back from a device with the draws."""
        is_read = self._trees and any(it.reads_logits for it in self.drafters)
        if is_read and hasattr(logits, "foresee_guesses"):
            logits.foresee_guesses()

    def observe(
        self, verified: Sequence[Verified], logits: Logits, load: BatchShape, seconds: float
    ) -> None:
        """Hears what came of each decode, and what the whole step carried and took."""
        if not self.drafters:
            return
        if not self._trees and load.rows == len(verified):
            self._auto_disable.record_plain_step()  # and no more, so that a pause costs nothing
            return
        try:
            self._observe(verified, logits, load, seconds)
        except Exception as error:
            self._switch_off_culprit(error)

    def forget(self, target: TargetSequence) -> None:
        self._trees.pop(target, None)
        if target.params.speculate and self.drafters:
            seq = self.view_of(target)
            self._tell(self.drafters, lambda drafter: drafter.forget(seq))
        self._views.pop(target, None)

    def view_of(self, target: TargetSequence) -> SequenceView:
        if seq := self._views.get(target):
            seq.tokens += target.tokens[len(seq.tokens) :]
            return seq
        return self._views.setdefault(target, target.view())

    def _tell(self, drafters: Sequence[Proposer], call: Callable[[Proposer], None]) -> None:
        for drafter in drafters:
            try:
                call(drafter)
            except Exception as error:
                self._switch_off(drafter.name, error)

    def _switch_off(self, name: str, error: BaseException) -> None:
        _log.warning(
            "the %s drafter is switched off, since it raised %s", name, type_and_message(error)
        )
        self._trees = {}
        self.drafters = [drafter for drafter in self.drafters if drafter.name != name]
        if self.model and self.model.name == name:
            self.model = self._policy = None

    def _switch_off_culprit(self, error: Exception) -> None:
        """A `ProposerError` names its drafter. Any other is the model's, or the planner's."""
        if isinstance(error, ProposerError):
            self._switch_off(str(error), error.__cause__ or error)
        elif self.model:
            self._switch_off(self.model.name, error)
        else:
            for drafter in self.drafters:
                self._switch_off(drafter.name, error)

    def _propose(
        self, targets: Sequence[TargetSequence], load: BatchShape, draft_budget: int
    ) -> dict[TargetSequence, Draft]:
        willing = {target: self.view_of(target) for target in targets if target.takes_drafts}
        if not willing:
            return {}
        if not self._auto_disable.is_enabled:
            forced = forced_drafts(willing.values(), draft_budget, self._ceiling)
            return {target: forced[seq] for target, seq in willing.items() if seq in forced}
        start = self.clock()
        self._trees = {target: self._new_tree(seq) for target, seq in willing.items()}
        trees = list(self._trees.values())
        max_rows = min(draft_budget, self._ceiling * len(trees))
        if self.config.adaptive:
            chosen = self._plan(trees, targets, load, max_rows)
        else:
            chosen = plan_chains(trees, max_rows, self.model, self._max_passes)
        drafts = {
            target: tree.draft(nodes)
            for target, tree in self._trees.items()
            if (nodes := chosen.get(tree))
        }
        self._proposing_seconds = self.clock() - start
        return drafts

    def _observe(
        self, verified: Sequence[Verified], logits: Logits, load: BatchShape, seconds: float
    ) -> None:
        start = self.clock()
        for target, draft, first_row, drawn in verified:
            if tree := self._trees.get(target):
                self._learn(tree, VerifiedDraft(tree.seq, draft, first_row, drawn), logits)
        if not self.config.adaptive:
            return
        self._costs.record(load, seconds - self._proposing_seconds, logits.experts_read)
        spent = self._proposing_seconds + self.clock() - start
        if self._policy:
            spent -= self._policy.reading_seconds  # an investment that later steps repay
            self._policy.end_step(seconds)
        if not self._trees:
            self._auto_disable.record_plain_step()
            return
        spent += self._costs.seconds(load) - self._costs.seconds(self._plain_load)
        kept = sum(len(one.drawn) - 1 for one in verified)
        plain = _decodes([one.target for one in verified])
        saved, step = kept * self._token_seconds(plain), self._costs.seconds(plain)
        self._auto_disable.record(len(verified), saved / step, spent / step)

    def _new_tree(self, seq: SequenceView) -> Tree:
        cursors = {}
        for drafter in self.drafters:
            try:
                if (cursor := drafter.cursor(seq)) is not None:
                    cursors[drafter.name] = cursor
            except Exception as error:
                raise ProposerError(drafter.name) from error
        acceptance = self._acceptance[seq.sampler.filters.temperature > 0]
        return Tree(seq, cursors, acceptance, self._ceiling)

    def _plan(
        self, trees: Sequence[Tree], seqs: Sequence[TargetSequence], load: BatchShape, max_rows: int
    ) -> dict[Tree, list[Node]]:
        plain = _decodes(seqs)
        # Steps that all carry drafts cannot tell the drafts' cost from the rest.
        if self._costs.is_unsure(plain):
            return {}
        context = sum(len(tree.seq.tokens) for tree in trees) / len(trees)
        # A large batch has too little to gain from a cheaper row to go hoping for one.
        extra = self._costs.extra_seconds(load, max_rows, context, hope=1 / len(seqs))
        prices = Prices(
            extra, 1 / self._token_seconds(plain), self._auto_disable.speedup(len(seqs))
        )
        plan = plan_by_price(trees, prices)
        # A prompt in this step is waiting for its first token, which a draft model must not delay.
        if self._policy and load.rows == len(seqs):
            plan = self._policy.improve(trees, plan, prices, self._costs)
        return plan.nodes

    def _token_seconds(self, plain: BatchShape) -> float:
        """The time that one kept draft saves.

        A batch runs until its slowest reply ends. So a kept draft surely saves its own row, but its
        share of the fixed cost only if the slowest gains too, which counts here for a half.
        """
        whole, count = self._costs.seconds(plain), plain.rows
        if count == 1:
            return whole
        fewer = BatchShape(count - 1, *(total * (count - 1) // count for total in plain[1:]))
        return min(whole / count, (whole / count + whole - self._costs.seconds(fewer)) / 2)

    def _learn(self, tree: Tree, checked: VerifiedDraft, logits: Logits) -> None:
        for drafter in self.drafters:
            try:
                drafter.learn(checked, logits)
            except Exception as error:
                raise ProposerError(drafter.name) from error
        if self.config.adaptive:
            tree.learn(checked.drawn)
            if self._policy:
                self._policy.learn(tree, checked.drawn)


def _decodes(seqs: Sequence[TargetSequence]) -> BatchShape:
    """Without the prompts that share the step, which take their time either way."""
    return BatchShape.of((1, len(seq.tokens)) for seq in seqs)
