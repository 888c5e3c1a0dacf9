"""Which of a repository's GGUF files a name such as Q4_K_M means."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from forerun.errors import ModelError

_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf", re.DOTALL)
# Vision encoders, calibration data and draft heads are published beside a model. As in llama.cpp,
# capitals within a name, as in Model-MTP-Q8_0, mark a whole model that has the feature.
_SIDE_FILE = re.compile(r"imatrix|mtp-|(?i:^imatrix|^mtp-|mmproj|eagle3-|dflash-|dspark-)")
# A block keeps more tokens a step than a head, and DSpark's rows also know the token before them.
_DRAFTERS = ("dspark", "dflash", "mtp", "eagle3")
_QUANT = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?\d\d|[A-Z]{2}FP\d)\w*", re.IGNORECASE)


def parts_of(filename: str) -> list[str]:
    """Every file of the model that this file belongs to, in order."""
    match = _PART.fullmatch(filename)
    if not match:
        return [filename]
    return [f"{match[1]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)]


def choose(repository: str, quant: str, filenames: Sequence[str]) -> str:
    """The first file of the one model that `quant`, or a file's own name, picks."""
    matches = _matches(quant, filenames)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ModelError(
            f"{repository} has several files for {quant}; after the colon, "
            f"name one of {', '.join(matches)}"
        )
    if not filenames:
        raise ModelError(f"{repository} has no GGUF model; leave out :{quant}")
    if offered := choices(filenames):
        passed = [name for name in filenames if _has_quant(name, quant)]
        raise ModelError(
            f"{repository} has no GGUF for {quant!r}; it has {', '.join(offered)}"
            + (f", and {_side_files(passed)}" if passed else "")
        )
    raise unchosen(repository, filenames)


def unchosen(repository: str, filenames: Sequence[str]) -> ModelError:
    """Says what to write after the name of a repository that has GGUF files."""
    if not (offered := choices(filenames)):
        return ModelError(f"{repository} has no GGUF model, only {_side_files(filenames)}")
    usual = next((quant for quant in ("Q8_0", "Q4_K_M") if quant in offered), offered[0])
    return ModelError(
        f"{repository} holds GGUF files: choose one of {', '.join(offered)}, "
        f"as in {repository}:{usual}"
    )


def choices(filenames: Sequence[str]) -> list[str]:
    """For each model, the shortest name that picks it."""
    names = []
    for filename in _models(filenames):
        quants = _QUANT.findall(_stem(filename))
        is_unique = quants and _matches(quants[-1], filenames) == [filename]
        names.append(quants[-1].upper() if is_unique else filename)
    return sorted(names)


def choose_drafter(
    repository: str, quant: str, filenames: Sequence[str], method: str | None
) -> str:
    """As `choose`, but a side file serves if it is of the kind asked for, or if no model does."""
    sides = [name for name in drafters("", filenames, method) if _has_quant(name, quant)]
    if sides and (method or not _matches(quant, filenames)):
        return sides[0]
    return choose(repository, quant, filenames)


def drafters(model: str, filenames: Sequence[str], method: str | None) -> list[str]:
    """The draft heads for the model in this file, the best first: by kind, and then by nearness to
    its folder, its name and its bits. Those in other models' folders are left out."""
    folders, bits = list(PurePosixPath(model).parents) or [PurePosixPath()], _bits(model)
    ranked = [
        (
            rank,
            folders.index(path.parent),
            len(_words(name) ^ _words(model)),
            abs(_bits(name) - bits),
            name,
        )
        for name, path in zip(filenames, map(PurePosixPath, filenames), strict=True)
        if path.parent in folders and name != model and name == parts_of(name)[0]
        for rank, kind in enumerate(_DRAFTERS)
        if method in (None, kind) and (f"{kind}-" in path.name or _is_side(path.name, kind))
    ]
    return list(dict.fromkeys(entry[-1] for entry in sorted(ranked)))


def _words(filename: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", _QUANT.sub("", _stem(PurePosixPath(filename).name)).lower()))


def _is_side(filename: str, kind: str) -> bool:
    name = filename.lower()
    return name.startswith("mtp-") if kind == "mtp" else f"{kind}-" in name


def _bits(filename: str) -> int:
    quants = _QUANT.findall(_stem(filename))
    return int(re.findall(r"\d+", quants[-1])[0]) if quants else 16


def _matches(quant: str, filenames: Sequence[str]) -> list[str]:
    named = [name for name in filenames if name.lower() in (quant.lower(), f"{quant.lower()}.gguf")]
    return named or [name for name in _models(filenames) if _has_quant(name, quant)]


def _has_quant(filename: str, quant: str) -> bool:
    # No underscore may follow, or Q4_0 would also mean Q4_0_4_4.
    word = rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)"
    return bool(re.search(word, _stem(filename), re.IGNORECASE))


def _side_files(filenames: Sequence[str]) -> str:
    return f"side files, which must be named in full after a colon: {', '.join(sorted(filenames))}"


def _models(filenames: Sequence[str]) -> list[str]:
    """A file for each model: the whole one if there is one, and otherwise its first part."""
    by_stem: dict[str, str] = {}
    for name in sorted(filenames, key=lambda name: (bool(_PART.fullmatch(name)), name)):
        if not _SIDE_FILE.search(PurePosixPath(name).name):
            by_stem.setdefault(_stem(name), name)
    return sorted(by_stem.values())


def _stem(filename: str) -> str:
    match = _PART.fullmatch(filename)
    return match[1] if match else filename.removesuffix(".gguf")
