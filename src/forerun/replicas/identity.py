"""All that a replica's results depend on. Only equal replicas can continue each other's replies."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import mmh3

from forerun.config import SamplingParams
from forerun.engine.engine import Engine
from forerun.engine.request import InputProcessor
from forerun.text import Tokenizer

Identity = Mapping[str, str]  # by the words that an error uses, with the likeliest causes first

ISA, TOKENIZER, _ARITHMETIC = "instruction set", "tokenizer", "arithmetic"
_CHUNK_BYTES = 1 << 20
_PROBE = SamplingParams(seed=0, temperature=1, max_tokens=4, logprobs=8, speculate=False)
_PROBE_TOKENS = 12  # which fill no page, so that the probe leaves no trace


def identify(engine: Engine, processor: InputProcessor) -> Identity:
    """The formats are no part of it, since every replica is given the same options."""
    return {
        ISA: engine.runner.backend.isa,
        TOKENIZER: digest_of_tokenizer(processor.tokenizer),
        **digests_of_files(engine),
        # Another release, maths library or GPU can round differently under the same names.
        _ARITHMETIC: _probe(engine, processor),
    }


def digests_of_files(engine: Engine) -> dict[str, str]:
    """Journals of jobs store these, so the hash must stay as it is."""
    return {name: _digest_of_file(path) for name, path in sorted(engine.runner.read_from.items())}


def files_of(identity: Identity) -> dict[str, str]:
    return {name: it for name, it in identity.items() if name not in (ISA, TOKENIZER, _ARITHMETIC)}


def difference(one: Identity, other: Identity) -> str | None:
    for name in {**one, **other}:
        if one.get(name) != other.get(name):
            return f"{name} ({one.get(name, 'none')} and {other.get(name, 'none')})"
    return None


def digest_of_tokenizer(tokenizer: Tokenizer) -> str:
    return _digest([tokenizer.definition().encode()])


def _digest(chunks: Iterable[bytes]) -> str:
    """It guards against mistakes, and must keep up with a disk."""
    hasher = mmh3.mmh3_x64_128()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()[:8].hex()


def _digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return _digest(iter(partial(file.read, _CHUNK_BYTES), b""))


def _probe(engine: Engine, processor: InputProcessor) -> str:
    length = max(1, min(_PROBE_TOKENS, processor.max_len // 2))
    ids = [at * processor.vocab_size // length for at in range(length)]
    engine.add(-1, processor.prepare({"prompt_token_ids": ids}, _PROBE))
    scores = []
    while engine.has_work:
        scores += [event.delta.logprobs for event in engine.step()]
    return _digest([repr(scores).encode()])
