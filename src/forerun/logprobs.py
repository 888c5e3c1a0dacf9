"""Logprobs as the engine gives them, packed, and as the API returns them, in dictionaries."""

import dataclasses
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence

from forerun.outputs import Delta, Logprob, TokenLogprobs

Entry = tuple[int, float, int]  # a token, its logprob and its rank

_ENTRY = struct.Struct("=idi")
_OVERHEAD = 112  # of the two objects, the allocator's and a list's pointer


class PackedLogprobs(Mapping[int, Logprob]):
    """One position's, in 16 bytes an entry, where objects would take ten times that."""

    __slots__ = ("_data",)

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._data = b"".join(itertools.starmap(_ENTRY.pack, entries))

    @property
    def size(self) -> int:
        """The bytes that it takes in memory."""
        return len(self._data) + _OVERHEAD

    def entries(self) -> Iterator[Entry]:
        """The position's own token comes first."""
        return _ENTRY.iter_unpack(self._data)

    def __len__(self) -> int:
        return len(self._data) // _ENTRY.size

    def __iter__(self) -> Iterator[int]:
        return (token for token, _, _ in self.entries())

    def __getitem__(self, token: int) -> Logprob:
        for id, value, rank in self.entries():
            if id == token:
                return Logprob(value, rank)
        raise KeyError(token)

    def __repr__(self) -> str:
        return repr(list(self.entries()))


def packed(scores: TokenLogprobs) -> PackedLogprobs:
    """For a position of a delta that came straight from an engine."""
    assert isinstance(scores, PackedLogprobs)
    return scores


def size_of(delta: Delta) -> int:
    """The bytes that a delta's logprobs take. A prompt's are shared by its choices."""
    prompt = delta.prompt_logprobs if not delta.index else None
    return sum(packed(it).size for it in (*(prompt or ()), *(delta.logprobs or ())) if it)


class Unpacker:
    """Gives deltas their dictionaries, and a result the logprobs of all its deltas. The engine
    keeps none, so that a stream takes no memory for what it has sent."""

    def __init__(self, spell: Callable[[int], str | None] = lambda _: None) -> None:
        self._spell = functools.cache(spell)
        self._replies: dict[tuple[int, int], list[TokenLogprobs]] = {}
        self._prompts: dict[int, list[TokenLogprobs | None]] = {}

    def __call__(self, delta: Delta) -> Delta:
        id, result = delta.prompt_index, delta.result
        if delta.prompt_logprobs and id not in self._prompts:
            self._prompts[id] = [each and self._unpack(each) for each in delta.prompt_logprobs]
        if delta.logprobs is None and id not in self._prompts:
            return delta
        logprobs = None if delta.logprobs is None else list(map(self._unpack, delta.logprobs))
        if logprobs is not None:
            self._replies.setdefault((id, delta.index), []).extend(logprobs)
        prompt = delta.prompt_logprobs and self._prompts[id]
        if result:
            outputs = [
                dataclasses.replace(it, logprobs=self._replies.pop((id, it.index), None))
                for it in result.outputs
            ]
            whole = self._prompts.pop(id, None)
            result = dataclasses.replace(result, outputs=outputs, prompt_logprobs=whole)
        return dataclasses.replace(delta, logprobs=logprobs, prompt_logprobs=prompt, result=result)

    def _unpack(self, scores: TokenLogprobs) -> TokenLogprobs:
        entries = packed(scores).entries()
        return {token: Logprob(value, rank, self._spell(token)) for token, value, rank in entries}
