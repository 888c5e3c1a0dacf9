"""When a draft model's passes are worth their time: catching up, another level, another try."""

from collections.abc import Callable, Sequence

from forerun.speculation.cost import BatchShape, CostCurve
from forerun.speculation.planner import Plan, Prices, plan_by_price
from forerun.speculation.proposer import MAX_CATCH_UP_TOKENS, Path, Proposer, SequenceView
from forerun.speculation.tree import Tree

RETRY_SHARE = 0.005  # of all time, for trying a model that has stopped paying
_TRIAL_TOKENS = 16
_HOPEFUL_AGREEMENT = 0.85
_USUAL_REPLY = 64  # tokens that a reply is expected to go on for, until it has run longer
_MAX_ROWS = 48  # drafted by one pass


class Agreement:
    """How often the model's first guess is right, lately."""

    def __init__(self) -> None:
        self.rate, self._weight = 0.6, 2.0

    def record(self, right: bool) -> None:
        self._weight = min(self._weight + 1, 60)
        self.rate += (right - self.rate) / self._weight

    def doubt(self) -> None:
        """What is known is old, so let new evidence outweigh it."""
        self._weight = 3.0


class DraftPolicy:
    def __init__(self, model: Proposer, max_passes: int, clock: Callable[[], float]) -> None:
        self.model = model
        self.reading_seconds = 0.0  # in this step, catching up
        self._max_passes = max_passes
        self._clock = clock
        self._costs = CostCurve()
        self._agreement = Agreement()
        self._retry_seconds = 0.0

    def improve(self, trees: Sequence[Tree], plan: Plan, prices: Prices, target: CostCurve) -> Plan:
        """Has the model extend the plan's likeliest nodes, a pass at a time, while that pays."""
        if not self._costs.measured:
            self._costs = target.scaled(self.model.relative_size)
        worthwhile = self._worthwhile(trees, plan, prices)
        if not worthwhile:
            self._retry(trees, plan, prices, target)
            return plan
        self._retry_seconds = min(self._retry_seconds, 0.0)
        ready = self._catch_up(worthwhile)
        if not ready:
            return plan
        keys = sum(len(tree.seq.tokens) for tree in ready)
        first_row = BatchShape(1, keys, keys // len(ready))
        seconds_by_rows = self._costs.seconds(first_row) + self._costs.extra_seconds(
            first_row, _MAX_ROWS, keys / len(ready)
        )
        pass_prices = (seconds_by_rows * prices.pass_rate).tolist()
        for _ in range(self._max_passes):
            wanted, load = self._choose(ready, plan, pass_prices)
            if not wanted:
                break
            start = self._clock()
            guesses = self.model.guess({tree.seq: paths for tree, paths in wanted.items()})
            seconds = self._clock() - start
            if len(guesses) == len(wanted):
                self._costs.record(load, seconds)
            for tree, paths in wanted.items():
                if tree.seq not in guesses:
                    del ready[tree]
                    continue
                ready[tree] = 1
                for path, own in zip(paths, guesses[tree.seq], strict=True):
                    tree.add(tree.nodes[path], self.model.name, own)
            plan = plan_by_price(trees, prices)
        return plan

    def learn(self, tree: Tree, drawn: Sequence[int]) -> None:
        for node, token in tree.outcomes(drawn):
            if (guesses := node.guesses.get(self.model.name)) is not None:
                self._agreement.record(bool(guesses) and guesses[0][0] == token)

    def end_step(self, seconds: float) -> None:
        self._retry_seconds += RETRY_SHARE * seconds

    def _worthwhile(
        self, trees: Sequence[Tree], plan: Plan, prices: Prices
    ) -> dict[SequenceView, Tree]:
        """The replies that should repay the model's passes, and its reading of what it missed."""
        pass_price = _pass_price(self._costs, trees, prices)
        if not _worth(self._agreement.rate, 0.0, plan.threshold, pass_price):
            return {}
        worthwhile = {}
        for tree in trees:
            uncomputed = self.model.uncomputed(tree.seq)
            if uncomputed is None or not tree.max_depth:
                continue
            if uncomputed > MAX_CATCH_UP_TOKENS:
                each_step = _worth(
                    self._agreement.rate, tree.root.best_rate, plan.threshold, pass_price
                )
                steps = _expected_tokens(tree.seq) * (1 - self._agreement.rate * 0.9)
                price = (
                    self._costs.seconds(_reading(tree.seq, uncomputed, uncomputed))
                    * prices.pass_rate
                )
                # A batch changes as replies come and go, so there the reading must pay twice over.
                if each_step * steps <= price * min(len(trees), 2):
                    continue
            worthwhile[tree.seq] = tree
        return worthwhile

    def _catch_up(self, worthwhile: dict[SequenceView, Tree]) -> dict[Tree, int]:
        """The trees that the model is ready to guess for, each with its count of unread tokens."""
        ready, budget = {}, self.model.chunk_tokens  # so that no step stalls the batch for long
        for seq in self.model.allocate(list(worthwhile)):
            uncomputed = self.model.uncomputed(seq) or 0
            if uncomputed > MAX_CATCH_UP_TOKENS and (count := min(uncomputed - 1, budget)):
                self._read(seq, uncomputed, count)
                uncomputed, budget = uncomputed - count, budget - count
            if uncomputed <= MAX_CATCH_UP_TOKENS:
                ready[worthwhile[seq]] = uncomputed
        return ready

    def _choose(
        self, ready: dict[Tree, int], plan: Plan, pass_prices: Sequence[float]
    ) -> tuple[dict[Tree, list[Path]], BatchShape]:
        """The nodes for the next pass, and the ancestors that they need, if they repay it."""
        name = self.model.name
        gains = [
            (gain, tree, node)
            for tree in ready
            for node in (tree.root, *plan.nodes[tree])
            if name not in node.guesses
            and len(node.path) < tree.max_depth
            and (
                gain := _gain(
                    self._agreement.rate, node.probability, node.best_rate, plan.threshold
                )
            )
        ]
        gains.sort(key=lambda entry: -entry[0])
        picked: dict[tuple[Tree, Path], None] = {}
        rows, total, best_profit, best_count = 0, 0.0, 0.0, 0
        for gain, tree, node in gains:
            for depth in range(len(node.path) + 1):
                path = node.path[:depth]
                if name not in tree.nodes[path].guesses and (tree, path) not in picked:
                    picked[tree, path] = None
                    rows += 1 if path else ready[tree]
            if rows > _MAX_ROWS:
                break
            total += gain
            if (profit := total - pass_prices[rows - 1]) > best_profit:
                best_profit, best_count = profit, len(picked)

        wanted: dict[Tree, list[Path]] = {}
        for tree, path in list(picked)[:best_count]:
            wanted.setdefault(tree, []).append(path)
        slots = (
            (len(paths) + ready[tree] - 1, len(tree.seq.tokens)) for tree, paths in wanted.items()
        )
        return wanted, BatchShape.of(slots)

    def _retry(self, trees: Sequence[Tree], plan: Plan, prices: Prices, target: CostCurve) -> None:
        """Once time is saved up, scores the model on a reply's latest tokens, and times it anew.

        Its own measurements may be from a bad spell, so only its size can rule it out.
        """
        size = self.model.relative_size
        if not _worth(
            _HOPEFUL_AGREEMENT, 0.0, plan.threshold, size * _pass_price(target, trees, prices)
        ):
            return
        for tree in trees:
            seq, uncomputed = tree.seq, self.model.uncomputed(tree.seq) or 0
            if not self.model.needs_prefill:
                return self._trial_guess(tree, size * target.seconds(_reading(seq, 1, 1)))
            if (
                min(uncomputed - 1, len(seq.tokens) - seq.prompt_length) >= _TRIAL_TOKENS
                and size * target.seconds(_reading(seq, uncomputed, uncomputed))
                <= self._retry_seconds
                and self.model.allocate([seq])
            ):
                self._costs = CostCurve()
                self._agreement.doubt()
                while uncomputed > 1:
                    # The short chunk goes first, so that the last one is the one to score.
                    count = (uncomputed - 2) % self.model.chunk_tokens + 1
                    scored = min(count, _TRIAL_TOKENS) if count == uncomputed - 1 else 0
                    for right in self._read(seq, uncomputed, count, scored):
                        self._agreement.record(right)
                    uncomputed -= count
                self._retry_seconds -= self.reading_seconds
                return

    def _trial_guess(self, tree: Tree, likely_seconds: float) -> None:
        """A head cannot be scored on past tokens, so it guesses one, which `learn` scores."""
        if tree.max_depth and likely_seconds <= self._retry_seconds:
            start = self._clock()
            self.model.allocate([tree.seq])
            guesses = self.model.guess({tree.seq: [()]})
            seconds = self._clock() - start
            self._retry_seconds -= seconds
            if guesses:
                self._costs.record(_reading(tree.seq, 1, 1), seconds)
                self._agreement.doubt()
                tree.add(tree.root, self.model.name, guesses[tree.seq][0])

    def _read(self, seq: SequenceView, uncomputed: int, count: int, scored: int = 0) -> list[bool]:
        start = self._clock()
        results = self.model.prefill(seq, count, scored)
        seconds = self._clock() - start
        self.reading_seconds += seconds
        self._costs.record(_reading(seq, uncomputed, count), seconds)
        return results


def _reading(seq: SequenceView, uncomputed: int, count: int) -> BatchShape:
    return BatchShape.of([(count, len(seq.tokens) - uncomputed)])


def _pass_price(costs: CostCurve, trees: Sequence[Tree], prices: Prices) -> float:
    """Each tree's share of a pass with one row for each, in tokens."""
    seconds = costs.seconds(BatchShape.of((1, len(tree.seq.tokens)) for tree in trees))
    return seconds * prices.pass_rate / len(trees)


def _gain(agreement: float, probability: float, covered: float, threshold: float) -> float:
    """The tokens that asking about a node should add, less the price of verifying them.

    `covered` is the rate of the node's best child so far: the model adds only where that misses.
    """
    return max(probability * (1 - covered) * agreement - threshold, 0.0)


def _worth(agreement: float, covered: float, threshold: float, pass_price: float) -> float:
    """The profit of one step's passes, down a chain from the root."""
    profit, probability = 0.0, 1.0
    for _ in range(MAX_CATCH_UP_TOKENS):
        if (level := _gain(agreement, probability, covered, threshold) - pass_price) <= 0:
            break
        profit, probability, covered = profit + level, probability * (1 - covered) * agreement, 0.0
    return profit


def _expected_tokens(seq: SequenceView) -> int:
    generated = len(seq.tokens) - seq.prompt_length
    return min(seq.length_limit - len(seq.tokens), max(_USUAL_REPLY, generated))
