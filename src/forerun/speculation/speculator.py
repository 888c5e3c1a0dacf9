"""Speculation as the engine sees it: ask for drafts, and say what came of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from forerun.config import SpeculativeConfig
from forerun.sampling.verify import Draft
from forerun.speculation.acceptance import Acceptance
from forerun.speculation.cost import CostCurve, Load
from forerun.speculation.drafter import Drafter, Reply
from forerun.speculation.ngram import NgramDrafter
from forerun.speculation.planner import plan_by_cost, plan_chains
from forerun.speculation.tree import Tree

_DEFAULT_CEILING = 31


def drafters_for(config: SpeculativeConfig) -> list[Drafter]:
    if config.method == "naive":
        return []
    return [NgramDrafter(config.min_ngram_size, config.max_ngram_size)]


class Speculator:
    def __init__(self, drafters: Sequence[Drafter], config: SpeculativeConfig) -> None:
        self.drafters = drafters
        self._adaptive = config.adaptive
        self._ceiling = config.num_speculative_tokens or _DEFAULT_CEILING
        self._costs = CostCurve()
        # Sampling keeps fewer guesses than greedy decoding, so each is calibrated apart.
        self._acceptance: dict[bool, Acceptance] = defaultdict(Acceptance)
        self._trees: dict[Reply, Tree] = {}

    def propose(self, replies: Sequence[Reply], load: Load, spare_rows: int) -> dict[Reply, Draft]:
        """Drafts for a step that carries `load` without them."""
        self._trees = {}
        if not (self.drafters and replies and spare_rows):
            return {}
        self._trees = {reply: self._plant(reply) for reply in replies}
        trees = list(self._trees.values())
        most_rows = min(spare_rows, self._ceiling * len(trees))
        if self._adaptive:
            keys = sum(len(reply.tokens) for reply in replies)
            # Prompts that share the step take their time with or without drafts.
            base = self._costs.seconds(Load(len(trees), keys, keys))
            extra = self._costs.extra_seconds(load, most_rows, keys / len(trees))
            chosen = plan_by_cost(trees, base, extra.tolist()).nodes
        else:
            chosen = plan_chains(trees, most_rows)
        return {tree.reply: tree.draft(nodes) for tree, nodes in chosen.items() if nodes}

    def observe(self, drawn: Mapping[Reply, Sequence[int]], load: Load, seconds: float) -> None:
        """Hears the tokens that a step drew, and what it took with its drafts."""
        if not (self.drafters and self._adaptive):
            return
        self._costs.record(load, seconds)
        for reply, tree in self._trees.items():
            tree.learn(drawn[reply])

    def forget(self, reply: Reply) -> None:
        for drafter in self.drafters:
            drafter.forget(reply)

    def _plant(self, reply: Reply) -> Tree:
        found = ((drafter.name, drafter.cursor(reply)) for drafter in self.drafters)
        cursors = {name: cursor for name, cursor in found if cursor is not None}
        acceptance = self._acceptance[reply.sampler.filters.temperature > 0]
        return Tree(reply, cursors, acceptance, self._ceiling)
