"""One tree of guesses from all drafters, grown only where someone looks."""

from collections.abc import Iterable, Mapping, Sequence

from forerun.sampling.verify import Draft
from forerun.speculation.acceptance import Acceptance
from forerun.speculation.drafter import Cursor, Guess, Reply


class Node:
    __slots__ = ("chance", "children", "cursors", "depth", "guesses", "rate", "token")

    def __init__(self, token: int, depth: int, cursors: Mapping[str, Cursor]) -> None:
        self.token = token
        self.depth = depth
        self.rate = 1.0  # the chance of being kept if its parent is
        self.chance = 1.0  # of being kept
        self.cursors = cursors  # its parent's, until it is opened
        self.guesses: dict[str, Sequence[Guess]] | None = None  # each drafter's, for its children
        self.children: dict[int, Node] = {}


class Tree:
    def __init__(
        self, reply: Reply, cursors: Mapping[str, Cursor], acceptance: Acceptance, most_nodes: int
    ) -> None:
        self.reply = reply
        self.root = Node(reply.tokens[-1], 0, cursors)
        self.most_nodes = most_nodes
        # A pass gives one token more than it keeps drafts.
        self.most_depth = reply.length_limit - len(reply.tokens) - 1
        self._acceptance = acceptance

    def open(self, node: Node) -> Iterable[Node]:
        """The node's children, with their chances."""
        if node.depth >= self.most_depth:
            return ()
        if node.guesses is None:
            if node.depth:
                moved = ((name, cursor.after(node.token)) for name, cursor in node.cursors.items())
                node.cursors = {name: cursor for name, cursor in moved if cursor is not None}
            node.guesses = {name: cursor.guesses() for name, cursor in node.cursors.items()}
            for token, rate in self._acceptance.rates(node.guesses).items():
                node.children[token] = Node(token, node.depth + 1, node.cursors)
                node.children[token].rate = rate
        for child in node.children.values():
            child.chance = node.chance * child.rate
        return node.children.values()

    def draft(self, chosen: Iterable[Node]) -> Draft:
        """Depth first and best first, so that the likeliest path needs no moving in the cache."""
        wanted = set(chosen)
        tokens: list[int] = []
        parents: list[int] = []
        stack = [(self.root, -1)]
        while stack:
            node, parent = stack.pop()
            children = [child for child in node.children.values() if child in wanted]
            stack += [(child, len(tokens)) for child in sorted(children, key=lambda at: at.rate)]
            tokens.append(node.token)
            parents.append(parent)
        return Draft(tokens, parents)

    def learn(self, drawn: Sequence[int]) -> None:
        node: Node | None = self.root
        for token in drawn:
            if node is None or node.guesses is None:
                return
            self._acceptance.record(node.guesses, token)
            node = node.children.get(token)
