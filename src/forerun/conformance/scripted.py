"""Drafts of a chosen shape, made from replies that are known in advance."""

import random
from collections.abc import Callable, Sequence

from forerun.config import SpeculativeConfig
from forerun.outputs import RequestOutput
from forerun.sampling.verify import Draft
from forerun.speculation.cost import Load
from forerun.speculation.speculator import Source, Speculator

# From the newest token and those that will follow it.
Shape = Callable[[int, Sequence[int], random.Random], Draft]


def tree(vocabulary: int, max_right: int = 8, decoys: int = 12) -> Shape:
    """Drafts whose right path lies scattered among wrong branches."""

    def shape(root: int, future: Sequence[int], chooser: random.Random) -> Draft:
        tokens, parents, depths = [root], [-1], [0]
        tip, right = 0, chooser.randint(0, max_right)
        moves = [True] * right + [False] * decoys
        chooser.shuffle(moves)
        for is_right in moves:
            parent = tip if is_right else chooser.randrange(len(tokens))
            if depths[parent] >= len(future):
                continue
            truth = future[depths[parent]]
            tokens.append(truth if is_right else (truth + len(tokens)) % vocabulary)
            parents.append(parent)
            depths.append(depths[parent] + 1)
            tip = len(tokens) - 1 if is_right else tip
        return Draft(tokens, parents, ["script"] * len(tokens))

    return shape


class ScriptedSpeculator(Speculator):
    """Drafts in every step, whatever it costs."""

    def __init__(self, results: Sequence[RequestOutput], shape: Shape) -> None:
        super().__init__(SpeculativeConfig(method="naive"), [])
        self._texts = [r.prompt_token_ids + o.token_ids for r in results for o in r.outputs]
        self._shape = shape
        self._chooser = random.Random(0)

    def propose(self, seqs: Sequence[Source], load: Load, spare_rows: int) -> dict[Source, Draft]:
        drafts = {}
        for seq in seqs:
            known = len(seq.tokens)
            text = next((text for text in self._texts if text[:known] == seq.tokens), [])
            future = text[known : seq.length_limit - 1]
            drafts[seq] = self._shape(seq.tokens[-1], future, self._chooser).head(spare_rows + 1)
            spare_rows -= len(drafts[seq].tokens) - 1
        return drafts
