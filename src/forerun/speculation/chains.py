"""Drafts of a fixed length, whatever they cost, for `"adaptive": false`."""

from collections.abc import Sequence

from forerun.speculation.model_proposer import MAX_PREFIX, ModelProposer
from forerun.speculation.tree import Node, Tree


def plan_chains(
    trees: Sequence[Tree], max_rows: int, model: ModelProposer | None, model_steps: int
) -> dict[Tree, list[Node]]:
    """Each tree's first guesses, a level at a time, as far as its limits go.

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


def _first(tree: Tree, tip: Node, leader: ModelProposer | None) -> Node | None:
    children = list(tree.open(tip))
    if leader:
        own = tip.guesses[leader.name][:1]
        children = [child for child in children if own and child.path[-1] == own[0][0]]
    return children[0] if children else None


def _caught_up(model: ModelProposer, trees: Sequence[Tree]) -> list[Tree]:
    placed = model.make_room([tree.seq for tree in trees if model.uncomputed(tree.seq)])
    for seq in placed:
        while (uncomputed := model.uncomputed(seq) or 0) > MAX_PREFIX:
            model.read(seq, min(uncomputed - 1, model.chunk_tokens))
    return [tree for tree in trees if tree.seq in placed]
