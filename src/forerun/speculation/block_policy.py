"""For which replies a block drafter's one pass is worth its time."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from forerun.speculation.cost import BatchShape, CostCurve
from forerun.speculation.draft_policy import RETRY_SHARE
from forerun.speculation.planner import Plan, Prices, plan_by_price
from forerun.speculation.proposer import Proposer
from forerun.speculation.tree import Tree

_MEMORY = 30  # replies' passes


class _Yield:
    """What a pass adds to a reply's profit, in tokens, where no lookup has its next token."""

    def __init__(self) -> None:
        self.tokens, self._weight = 1.0, 1.0

    def record(self, tokens: float, uncovered: float) -> None:
        self._weight = min(self._weight + uncovered, _MEMORY)
        self.tokens += (tokens - self.tokens * uncovered) / self._weight

    def doubt(self) -> None:
        """What is known is old, so let new evidence outweigh it."""
        self._weight = 1.0


class BlockPolicy:
    """A plan's profit rests on calibrated rates, so the difference that a pass makes to it is a
    far steadier measure than the tokens that are then kept."""

    reading_seconds = 0.0  # it has nothing to catch up on

    def __init__(self, model: Proposer, clock: Callable[[], float]) -> None:
        self.model = model
        self._clock = clock
        self._costs = CostCurve()
        self._yields: dict[int, _Yield] = defaultdict(_Yield)  # rows cost more in a larger batch
        self._retry_seconds = 0.0

    def improve(self, trees: Sequence[Tree], plan: Plan, prices: Prices, target: CostCurve) -> Plan:
        if not self._costs.measured:
            self._costs = target.scaled(self.model.relative_size)
        usual = self._yields[len(trees).bit_length()]
        ranked = sorted((it for it in trees if it.max_depth), key=lambda it: it.root.best_rate)
        chosen = ranked[: self._count_that_pays(ranked, usual.tokens, prices)]
        is_retry = not chosen
        if is_retry:
            # Its own times may be from a bad spell, so its size sets the price of a try.
            price = self.model.relative_size * target.seconds(self._load(chosen := ranked[:1]))
            if not chosen or price > self._retry_seconds:
                return plan
            usual.doubt()

        start, by_seq = self._clock(), {tree.seq: tree for tree in chosen}
        guessed = self.model.guess({seq: [()] for seq in self.model.allocate(list(by_seq))})
        if not (ran := [by_seq[seq] for seq in guessed]):
            return plan
        uncovered = sum(1 - tree.root.best_rate for tree in ran)
        for tree in ran:
            if cursor := self.model.cursor(tree.seq):
                tree.regrow(self.model.name, cursor)
        better = plan_by_price(trees, prices)
        self._costs.record(self._load(ran), seconds := self._clock() - start)
        self._retry_seconds = self._retry_seconds - seconds if is_retry else 0.0
        usual.record(_profit(better, prices) - _profit(plan, prices), uncovered)
        return better

    def learn(self, tree: Tree, drawn: Sequence[int]) -> None:
        """The tree's calibration is all that it needs."""

    def end_step(self, seconds: float) -> None:
        self._retry_seconds += RETRY_SHARE * seconds

    def _count_that_pays(self, ranked: Sequence[Tree], tokens: float, prices: Prices) -> int:
        if not ranked:
            return 0
        first, rows = self._load(ranked[:1]), self.model.block_rows
        extra = self._costs.extra_seconds(first, rows * (len(ranked) - 1), first.keys, hope=0)
        seconds = self._costs.seconds(first) + extra[::rows]
        gain, profits = 0.0, [0.0]
        for tree, own in zip(ranked, seconds.tolist(), strict=True):
            gain += tokens * (1 - tree.root.best_rate)
            profits.append(gain - own * prices.pass_rate)
        return profits.index(max(profits))

    def _load(self, trees: Sequence[Tree]) -> BatchShape:
        return BatchShape.of((self.model.block_rows, len(it.seq.tokens)) for it in trees)


def _profit(plan: Plan, prices: Prices) -> float:
    return plan.tokens - prices.totals[plan.rows]
