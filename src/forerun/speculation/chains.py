"""Drafts of a fixed length, whatever they cost, for `"adaptive": false`."""

from collections.abc import Sequence

from forerun.speculation.draft_model import MOST_TRUNK, ModelDrafter
from forerun.speculation.tree import Node, Tree


def plan_chains(
    trees: Sequence[Tree], most_rows: int, model: ModelDrafter | None
) -> dict[Tree, list[Node]]:
    """Each tree's first guesses, a level at a time, as far as its limits go."""
    chains: dict[Tree, list[Node]] = {tree: [] for tree in trees}
    tips = {tree: tree.root for tree in (_caught_up(model, trees) if model else trees)}
    for depth in range(most_rows):
        tips = dict(
            [(tree, tip) for tree, tip in tips.items() if depth < tree.most_depth][:most_rows]
        )
        if not tips:
            break
        if model:
            guesses = model.guess({tree.reply: [tip.path] for tree, tip in tips.items()})
            for tree, tip in tips.items():
                tree.add(tip, model.name, guesses.get(tree.reply, [[]])[0])
        tips = {
            tree: first for tree, tip in tips.items() if (first := next(iter(tree.open(tip)), None))
        }
        for tree, tip in tips.items():
            chains[tree].append(tip)
        most_rows -= len(tips)
    return chains


def _caught_up(model: ModelDrafter, trees: Sequence[Tree]) -> list[Tree]:
    placed = model.make_room([tree.reply for tree in trees if model.backlog(tree.reply)])
    for reply in placed:
        while (backlog := model.backlog(reply) or 0) > MOST_TRUNK:
            model.read(reply, min(backlog - 1, model.chunk_tokens))
    return [tree for tree in trees if tree.reply in placed]
