"""The kinds of file: what each holds of a model's cache, and its name."""

import hashlib
from collections.abc import Sequence
from typing import Literal

import numpy as np

from forerun.backends.contract import Bytes, Persistent

# A page of the layers that keep all of theirs, and of a draft head; a page of the sliding layers;
# the recurrent layers' snapshot at the end of a page.
Kind = Literal["page", "window", "state"]


class Shelf:
    """A file holds the same place of each of its parts."""

    def __init__(self, key: bytes, kind: Kind, parts: Sequence[Persistent]) -> None:
        self.kind = kind
        self._prefix, self._parts = key + kind.encode(), parts
        self._ends = np.cumsum([0, *map(len, self.read(0))]).tolist()
        self.size: int = self._ends[-1]

    def name(self, page_hash: bytes) -> str:
        return hashlib.sha256(self._prefix + page_hash).hexdigest()

    def read(self, place: int) -> list[Bytes]:
        return [part.read(place) for part in self._parts]

    def write(self, data: Bytes, place: int) -> None:
        for part, start, end in zip(self._parts, self._ends, self._ends[1:], strict=False):
            part.write(place, data[start:end])
