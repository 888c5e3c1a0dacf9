"""Chooses which guesses a step checks: best first across the batch, while they pay."""

import heapq
import math
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from forerun.speculation.cost import Array
from forerun.speculation.proposer import MAX_CATCH_UP_TOKENS, Proposer
from forerun.speculation.tree import Node, Tree

_MIN_PROBABILITY = 0.01
_LEAST_GAIN = 0.03  # of a node. Its children gain less still, which does not repay looking for them
# A drafter's passes run in the hard stretches of a text, where a token saves far more time than in
# the copied runs that raise the going rate.
_MAX_SPEEDUP_FOR_PASSES = 1.5


class Prices:
    """What drafted rows cost, in the tokens that their time would give at the going rate.

    Pricing time at the long-run rate, rather than making each step's own ratio as large as it can
    be, is what gives the most tokens a second over many steps.
    """

    def __init__(self, extra_seconds: Array, plain_rate: float, speedup: float = 1) -> None:
        self.pass_rate = plain_rate * min(speedup, _MAX_SPEEDUP_FOR_PASSES)  # tokens a second
        self.totals: list[float] = (extra_seconds * plain_rate * speedup).tolist()  # by rows
        # The least probability that can pay after each count of rows is the best price of any run
        # of further rows, since the first row of a tile is dear and the rest are cheap.
        self.thresholds = [math.inf] * len(self.totals)
        run_end = list(range(len(self.totals)))
        for rows in reversed(range(len(self.totals) - 1)):
            end = rows + 1
            while (each := (self.totals[end] - self.totals[rows]) / (end - rows)) > self.thresholds[
                end
            ]:
                end = run_end[end]
            self.thresholds[rows], run_end[rows] = each, end


class Plan(NamedTuple):
    nodes: dict[Tree, list[Node]]  # parents first
    rows: int
    tokens: float  # that the drafts should add
    threshold: float  # the probability that another node would need to get in


def plan_by_price(trees: Sequence[Tree], prices: Prices) -> Plan:
    order = count()  # settles ties, since nodes have no order
    least = max(min(prices.thresholds), _MIN_PROBABILITY)
    frontier = [
        (-node.probability, next(order), node, tree)
        for tree in trees
        for node in tree.open(tree.root)
        if node.probability >= least
    ]
    heapq.heapify(frontier)
    room = {tree: tree.max_nodes for tree in trees}
    taken: list[tuple[Tree, Node]] = []
    tokens = best_tokens = best_profit = 0.0
    best_rows = 0
    while frontier:
        _, _, node, tree = heapq.heappop(frontier)
        if not room[tree]:
            continue
        if node.probability < max(prices.thresholds[len(taken)], _MIN_PROBABILITY):
            break  # no later node is likelier
        room[tree] -= 1
        taken.append((tree, node))
        tokens += node.probability
        if (profit := tokens - prices.totals[len(taken)]) > best_profit:
            best_profit, best_tokens, best_rows = profit, tokens, len(taken)
        if node.guesses or node.probability > least + min(least, _LEAST_GAIN):
            for child in tree.open(node):
                if child.probability >= least:
                    heapq.heappush(frontier, (-child.probability, next(order), child, tree))

    nodes: dict[Tree, list[Node]] = {tree: [] for tree in trees}
    for tree, node in taken[:best_rows]:
        nodes[tree].append(node)
    weakest = taken[best_rows - 1][1].probability if best_rows else math.inf
    return Plan(
        nodes,
        best_rows,
        best_tokens,
        max(min(prices.thresholds[best_rows], weakest), _MIN_PROBABILITY),
    )


def plan_chains(
    trees: Sequence[Tree], max_rows: int, model: Proposer | None, model_steps: int
) -> dict[Tree, list[Node]]:
    """For `"adaptive": false`: each tree's first guesses, as far as its limits go.

    A model guesses the first `model_steps` levels, and lookups go on from there.
    """
    chains: dict[Tree, list[Node]] = {tree: [] for tree in trees}
    tips = {tree: tree.root for tree in (_caught_up(model, trees) if model else trees)}
    for depth in range(max_rows):
        tips = dict(
            [(tree, tip) for tree, tip in tips.items() if depth < tree.max_depth][:max_rows]
        )
        if not tips:
            break
        leader = model if depth < model_steps else None
        if leader:
            guesses = leader.guess({tree.seq: [tip.path] for tree, tip in tips.items()})
            for tree, tip in tips.items():
                tree.add(tip, leader.name, guesses.get(tree.seq, [[]])[0])
        tips = {tree: first for tree, tip in tips.items() if (first := _first(tree, tip, leader))}
        for tree, tip in tips.items():
            chains[tree].append(tip)
        max_rows -= len(tips)
    return chains


def _first(tree: Tree, tip: Node, leader: Proposer | None) -> Node | None:
    children = list(tree.open(tip))
    if leader:
        own = tip.guesses[leader.name][:1]
        children = [child for child in children if own and child.path[-1] == own[0][0]]
    return children[0] if children else None


def _caught_up(model: Proposer, trees: Sequence[Tree]) -> list[Tree]:
    placed = model.allocate([tree.seq for tree in trees if model.uncomputed(tree.seq)])
    for seq in placed:
        while (uncomputed := model.uncomputed(seq) or 0) > MAX_CATCH_UP_TOKENS:
            model.prefill(seq, min(uncomputed - 1, model.chunk_tokens))
    return [tree for tree in trees if tree.seq in placed]
