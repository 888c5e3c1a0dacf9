"""Chooses which guesses a step checks: best first across the batch, while tokens a second rise."""

import heapq
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from forerun.speculation.tree import Node, Tree

_LEAST_CHANCE = 0.01


class Plan(NamedTuple):
    nodes: dict[Tree, list[Node]]
    tokens_per_second: float


def plan_by_cost(
    trees: Sequence[Tree], base_seconds: float, extra_seconds: Sequence[float]
) -> Plan:
    """`extra_seconds[n]` is what n drafted rows add to a step that takes `base_seconds` without."""
    order = count()  # settles ties, since nodes have no order
    frontier = [
        (-node.chance, next(order), node, tree) for tree in trees for node in tree.open(tree.root)
    ]
    heapq.heapify(frontier)
    room = {tree: tree.most_nodes for tree in trees}
    taken: list[tuple[Tree, Node]] = []
    tokens = float(len(trees))
    best_rate, best_count = tokens / base_seconds, 0
    while frontier:
        _, _, node, tree = heapq.heappop(frontier)
        if not room[tree]:
            continue
        # No later node is likelier than this one, which bounds what any larger plan can give.
        if node.chance < _LEAST_CHANCE or not any(
            tokens + node.chance * more > best_rate * (base_seconds + seconds)
            for more, seconds in enumerate(extra_seconds[len(taken) + 1 :], 1)
        ):
            break
        room[tree] -= 1
        taken.append((tree, node))
        tokens += node.chance
        rate = tokens / (base_seconds + extra_seconds[len(taken)])
        if rate > best_rate:
            best_rate, best_count = rate, len(taken)
        for child in tree.open(node):
            heapq.heappush(frontier, (-child.chance, next(order), child, tree))

    nodes: dict[Tree, list[Node]] = {tree: [] for tree in trees}
    for tree, node in taken[:best_count]:
        nodes[tree].append(node)
    return Plan(nodes, best_rate)


def plan_chains(trees: Sequence[Tree], most_rows: int) -> dict[Tree, list[Node]]:
    """Each tree's first guesses, as far as its limits go, whatever they cost."""
    chains: dict[Tree, list[Node]] = {}
    for tree in trees:
        node, chain = tree.root, chains.setdefault(tree, [])
        while len(chain) < min(tree.most_nodes, most_rows) and (children := tree.open(node)):
            node = next(iter(children))
            chain.append(node)
        most_rows -= len(chain)
    return chains
