"""One tree of guesses from all drafters, grown only where someone looks."""

from collections.abc import Iterable, Sequence

from forerun.sampling.verify import Draft
from forerun.speculation.acceptance import Acceptance
from forerun.speculation.proposer import Cursor, Guess, Path, ProposerError, SequenceView


class Node:
    __slots__ = ("children", "cursors", "guesses", "path", "probability", "rate")

    def __init__(self, path: Path, cursors: dict[str, Cursor]) -> None:
        self.path = path
        self.rate = 1.0  # the probability of being kept if its parent is
        self.probability = 1.0  # of being kept
        self.cursors = cursors  # its parent's, until it is opened
        self.guesses: dict[str, Sequence[Guess]] = {}  # each drafter's, for its children
        self.children: dict[int, Node] | None = None  # until it is opened

    @property
    def best_rate(self) -> float:
        return max((child.rate for child in (self.children or {}).values()), default=0.0)


class Tree:
    """Drafters that guess the same token share its node."""

    def __init__(
        self, seq: SequenceView, cursors: dict[str, Cursor], acceptance: Acceptance, max_nodes: int
    ) -> None:
        self.seq = seq
        self.root = Node((), cursors)
        self.max_nodes = max_nodes
        # A pass gives one token more than it keeps drafts.
        self.max_depth = min(max_nodes, seq.length_limit - len(seq.tokens) - 1)
        self.nodes = {self.root.path: self.root}
        self._acceptance = acceptance

    def open(self, node: Node) -> Iterable[Node]:
        """The node's children, with their probabilities."""
        if node.children is None:
            if len(node.path) >= self.max_depth:
                return ()
            self._look_up(node)
            node.children = self._rated_children(node)
        for child in node.children.values():
            child.probability = node.probability * child.rate
        return node.children.values()

    def add(self, node: Node, drafter: str, guesses: Sequence[Guess]) -> None:
        """Takes the guesses of a drafter that has no cursor."""
        node.guesses[drafter] = guesses
        if node.children is not None:
            node.children = self._rated_children(node)

    def regrow(self, drafter: str, cursor: Cursor) -> None:
        """Starts again from the root, with one more drafter."""
        self.root = Node((), self.root.cursors | {drafter: cursor})
        self.nodes = {self.root.path: self.root}

    def draft(self, chosen: Iterable[Node]) -> Draft:
        """Depth first and best first, so that the likeliest path needs no moving in the cache."""
        wanted = set(chosen)
        rows = [(self.seq.tokens[-1], -1, "")]

        def descend(node: Node, row: int) -> None:
            children = [child for child in (node.children or {}).values() if child in wanted]
            for child in sorted(children, key=lambda child: -child.rate):
                rows.append((child.path[-1], row, _most_confident(node, child.path[-1])))
                descend(child, len(rows) - 1)

        descend(self.root, 0)
        return Draft(*zip(*rows, strict=True))

    def outcomes(self, drawn: Sequence[int]) -> Iterable[tuple[Node, int]]:
        """Each node that proved right, with the token that followed it."""
        for depth, token in enumerate(drawn):
            yield self.nodes[tuple(drawn[:depth])], token

    def learn(self, drawn: Sequence[int]) -> None:
        for node, token in self.outcomes(drawn):
            self._acceptance.record(node.guesses, token)

    def _look_up(self, node: Node) -> None:
        grammar, tokens, path = self.seq.grammar, self.seq.tokens, node.path
        parents, node.cursors = node.cursors, {}
        for name, parent in parents.items():
            try:
                if (cursor := parent.after(path[-1]) if path else parent) is None:
                    continue
                node.cursors[name], own = cursor, cursor.guesses()
                for token, _ in own:  # not every device checks the rows that it embeds
                    if not 0 <= token < self.seq.vocab_size:
                        raise IndexError(f"there is no token {token}")
                if grammar:
                    own = [guess for guess in own if grammar.allows(tokens, path, guess[0])]
                if own:
                    node.guesses[name] = own
            except Exception as error:
                raise ProposerError(name) from error

    def _rated_children(self, node: Node) -> dict[int, Node]:
        children = {}
        for token, rate in self._acceptance.rates(node.guesses).items():
            if not (child := self.nodes.get(path := (*node.path, token))):
                child = self.nodes[path] = Node(path, node.cursors)
            children[token], child.rate = child, rate
        return children


def _most_confident(node: Node, token: int) -> str:
    best = (-1.0, "")
    for name, guesses in node.guesses.items():
        best = max(best, (dict(guesses).get(token, -1.0), name))
    return best[1]
