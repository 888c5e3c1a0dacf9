"""Speculation as the engine sees it: ask for drafts, and say what came of them."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from forerun.backends.contract import Logits
from forerun.config import SpeculativeConfig
from forerun.sampling.verify import Draft
from forerun.speculation.acceptance import Acceptance
from forerun.speculation.chains import plan_chains
from forerun.speculation.consulting import Consultant
from forerun.speculation.cost import CostCurve, Load
from forerun.speculation.drafter import Checked, Drafter, Reply
from forerun.speculation.forced import forced_drafts
from forerun.speculation.ledger import Ledger
from forerun.speculation.planner import Prices, plan_by_price
from forerun.speculation.reach import ExpertReach
from forerun.speculation.stepwise import StepwiseDrafter
from forerun.speculation.tree import Node, Tree

_DEFAULT_CEILING = 31


class Speculator:
    """Timing may steer every choice here, because the output cannot depend on a draft."""

    def __init__(
        self,
        config: SpeculativeConfig,
        drafters: Sequence[Drafter],
        model: StepwiseDrafter | None = None,
        clock: Callable[[], float] = time.perf_counter,
        reach: ExpertReach | None = None,
    ) -> None:
        self.config = config
        self.drafters = drafters
        self.model = model
        self.runners = [model.runner] if model else []
        self.clock = clock
        self._ceiling = config.num_speculative_tokens or _DEFAULT_CEILING
        self._most_passes = config.num_model_steps or self._ceiling
        self._consultant = Consultant(model, self._most_passes, clock) if model else None
        self.reach = reach
        self._costs = CostCurve(reach)
        self._ledger = Ledger()
        # Sampling keeps fewer guesses than greedy decoding, so each is calibrated apart.
        self._acceptance: dict[bool, Acceptance] = defaultdict(Acceptance)
        self._trees: dict[Reply, Tree] = {}
        self._plain_load = Load(0, 0, 0)
        self._proposing_seconds = 0.0

    def propose(self, replies: Sequence[Reply], load: Load, spare_rows: int) -> dict[Reply, Draft]:
        """Drafts for the decoding replies of a step that carries `load` without them."""
        self._trees, self._plain_load, self._proposing_seconds = {}, load, 0.0
        willing = [reply for reply in replies if reply.params.speculate]
        if not ((self.drafters or self.model) and willing and spare_rows):
            return {}
        if not self._ledger.is_open:
            return forced_drafts(willing, spare_rows, self._ceiling)
        start = self.clock()
        self._trees = {reply: self._plant(reply) for reply in willing}
        trees = list(self._trees.values())
        most_rows = min(spare_rows, self._ceiling * len(trees))
        if self.config.adaptive:
            chosen = self._plan(trees, replies, load, most_rows)
        else:
            chosen = plan_chains(trees, most_rows, self.model, self._most_passes)
        drafts = {tree.reply: tree.draft(nodes) for tree, nodes in chosen.items() if nodes}
        self._proposing_seconds = self.clock() - start
        return drafts

    def observe(
        self, checked: Sequence[Checked], logits: Logits, load: Load, seconds: float
    ) -> None:
        """Hears what came of each decode, and what the whole step carried and took."""
        if not (self.drafters or self.model):
            return
        if not self._trees and load.rows == len(checked):
            self._ledger.rest()  # and does no other work, so that a pause costs nothing
            return
        start = self.clock()
        for one in checked:
            if tree := self._trees.get(one.reply):
                self._learn(tree, one, logits)
        if not self.config.adaptive:
            return
        self._costs.record(load, seconds - self._proposing_seconds, logits.experts_read)
        spent = self._proposing_seconds + self.clock() - start
        if self._consultant:
            spent -= self._consultant.reading_seconds  # an investment that later steps repay
            self._consultant.end_step(seconds)
        if not self._trees:
            self._ledger.rest()
            return
        spent += self._costs.seconds(load) - self._costs.seconds(self._plain_load)
        kept = sum(len(one.drawn) - 1 for one in checked)
        plain = _decodes([one.reply for one in checked])
        saved, step = kept * self._token_seconds(plain), self._costs.seconds(plain)
        self._ledger.record(len(checked), saved / step, spent / step)

    def forget(self, reply: Reply) -> None:
        self._trees.pop(reply, None)
        if reply.params.speculate:
            for drafter in self.drafters:
                drafter.forget(reply)
            if self.model:
                self.model.forget(reply)

    def _plant(self, reply: Reply) -> Tree:
        found = ((drafter.name, drafter.cursor(reply)) for drafter in self.drafters)
        cursors = {name: cursor for name, cursor in found if cursor is not None}
        acceptance = self._acceptance[reply.sampler.filters.temperature > 0]
        return Tree(reply, cursors, acceptance, self._ceiling)

    def _plan(
        self, trees: Sequence[Tree], replies: Sequence[Reply], load: Load, most_rows: int
    ) -> dict[Tree, list[Node]]:
        plain = _decodes(replies)
        # Steps that all carry drafts cannot tell the drafts' cost from the rest.
        if self._costs.is_unsure(plain):
            return {}
        context = sum(len(tree.reply.tokens) for tree in trees) / len(trees)
        # A large batch has too little to gain from a cheaper row to go hoping for one.
        extra = self._costs.extra_seconds(load, most_rows, context, hope=1 / len(replies))
        prices = Prices(extra, 1 / self._token_seconds(plain), self._ledger.speedup(len(replies)))
        plan = plan_by_price(trees, prices)
        # A prompt in this step is waiting for its first token, which a draft model must not delay.
        if self._consultant and load.rows == len(replies):
            plan = self._consultant.improve(trees, plan, prices, self._costs)
        return plan.nodes

    def _token_seconds(self, plain: Load) -> float:
        """The time that one kept draft saves.

        A batch runs until its slowest reply ends. So a kept draft surely saves its own row, but its
        share of the fixed cost only if the slowest gains too, which counts here for a half.
        """
        whole, count = self._costs.seconds(plain), plain.rows
        if count == 1:
            return whole
        fewer = Load(count - 1, *(total * (count - 1) // count for total in plain[1:]))
        return min(whole / count, (whole / count + whole - self._costs.seconds(fewer)) / 2)

    def _learn(self, tree: Tree, checked: Checked, logits: Logits) -> None:
        for drafter in self.drafters:
            drafter.learn(checked, logits)
        if self.config.adaptive:
            tree.learn(checked.drawn)
            if self._consultant:
                self._consultant.learn(tree, checked.drawn)


def _decodes(replies: Sequence[Reply]) -> Load:
    """Without the prompts that share the step, which take their time either way."""
    return Load.of((1, len(reply.tokens)) for reply in replies)
